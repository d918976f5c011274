"""Gives a merged TensorFlow checkpoint its keys, and the object graph that restores them."""

import collections
from collections.abc import Sequence

from distdispatch.weights.conflicts import Candidate
from distdispatch.weights.formats.checkpoint import CheckpointFile
from distdispatch.weights.formats.object_graph import Union
from distdispatch.weights.selection import Selection
from distdispatch.weights.tensors import ATTRIBUTES, VALUE_SUFFIX, Tensor


def keys_and_graph(
    tensors: Sequence[Tensor], candidates: Sequence[Sequence[Candidate]]
) -> tuple[list[str], bytes | None]:
    """A tensor from a Saver keeps its plain key, so that both ways of restoring find it."""
    keys = [
        t.name + VALUE_SUFFIX if t.route and ATTRIBUTES not in t.name else t.name for t in tensors
    ]
    if not any(tensor.route for tensor in tensors):
        return keys, None
    union = Union()
    kept: dict[Selection, dict[int, int]] = collections.defaultdict(dict)
    for tensor, key, some in zip(tensors, keys, candidates, strict=True):
        route = (tensor.route or tensor.name).partition(ATTRIBUTES)[0]
        node = union.detached_node(key) if "/.OPTIMIZER_SLOT/" in route else union.node_at(route)
        for selection, own, *_ in some:
            file = selection.file
            if isinstance(file, CheckpointFile) and file.graph and tensor.route:
                index = file.node_of(selection.chosen[own])
                if index is not None:
                    union.add_value(node, key, file.graph.nodes[index].attributes)
                    # The old edges would also lead a renamed tensor to its old variable.
                    if own.route == selection.source.prefix + (
                        file.tensors[selection.chosen[own]].route or ""
                    ):
                        kept[selection][index] = node
        union.add_value(node, key)
    for selection, nodes in kept.items():
        assert isinstance(selection.file, CheckpointFile) and selection.file.graph
        union.add_shape(selection.file.graph, selection.source.prefix, nodes)
    return keys, union.serialized()
