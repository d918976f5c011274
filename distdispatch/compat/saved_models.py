"""Writes SavedModels that know nothing of the strategy and the devices that they came from."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import keras
import tensorflow as tf
from tensorflow.core.protobuf import saved_model_pb2
from tensorflow.python.saved_model import fingerprinting_utils, save_context

from distdispatch.compat.patches import replaced
from distdispatch.compat.tensorflow import ConcreteFunction

GRAPH_FILE = "saved_model.pb"
_OP_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]*")


@contextlib.contextmanager
def tracing_to_save(layers: Iterable[keras.Layer]) -> Iterator[None]:
    """Makes a mirrored variable stand for its first copy, and keeps these layers off cuDNN.

    Where Keras sees a GPU, it traces recurrent layers into an op that no CPU can run.
    """
    recurrent = (layer for layer in layers if hasattr(layer, "use_cudnn"))
    with (
        save_context.save_context(tf.saved_model.SaveOptions()),
        replaced((layer, "use_cudnn", False) for layer in recurrent),
    ):
        yield


def write(signatures: Mapping[str, ConcreteFunction], folder: Path) -> None:
    """Saves functions from `tracing_to_save`, with the variables and tables that they use."""
    captures = (tensor for function in signatures.values() for tensor in function.captured_inputs)
    owners = (t._parent_trackable() for t in captures if hasattr(t, "_parent_trackable"))
    root = tf.Module()
    root.resources = list({id(owner): owner for owner in owners}.values())
    # TensorFlow names ops after a signature, so one such as "two words" is renamed afterwards.
    names = {
        name if _OP_NAME.fullmatch(name) else f"signature.{name.encode().hex()}": name
        for name in signatures
    }
    tf.saved_model.save(root, str(folder), {key: signatures[name] for key, name in names.items()})

    saved = saved_model_pb2.SavedModel.FromString((folder / GRAPH_FILE).read_bytes())
    [graph] = saved.meta_graphs
    _rename_signatures(graph, {key: name for key, name in names.items() if key != name})
    inner = (node for function in graph.graph_def.library.function for node in function.node_def)
    for node in (*graph.graph_def.node, *inner):
        node.device = ""  # An op such as an embedding lookup is pinned to its variable's device.
    (folder / GRAPH_FILE).write_bytes(saved.SerializeToString(deterministic=True))
    fingerprinting_utils.write_fingerprint(str(folder))


def _rename_signatures(graph: tf.compat.v1.MetaGraphDef, names: Mapping[str, str]) -> None:
    for key, name in names.items():
        graph.signature_def[name].CopyFrom(graph.signature_def[key])
        del graph.signature_def[key]
    for node in graph.object_graph_def.nodes:
        for child in node.children if node.user_object.identifier == "signature_map" else ():
            child.local_name = names.get(child.local_name, child.local_name)
