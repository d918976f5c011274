"""Combines several weights files into one."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Sequence

from distdispatch.checks import one_of
from distdispatch.weights import conflicts
from distdispatch.weights.conflicts import FuseReport, Offer
from distdispatch.weights.merging import grouping
from distdispatch.weights.merging.output import Output
from distdispatch.weights.selection import Selection
from distdispatch.weights.source import Sources, as_sources
from distdispatch.weights.tensors import Value


def merge(
    sources: Sources,
    output: str | os.PathLike[str],
    *,
    on_conflict: str = "last",
    overwrite: bool = False,
    dry_run: bool = False,
    on_progress: Callable[[int, int], object] | None = None,
) -> FuseReport:
    """Writes the tensors of `sources` to `output`, one at a time, whole or not at all.

    Args:
        sources: Paths or `Source`s.
        output: A TensorFlow checkpoint prefix, or a name that ends in ".npz", ".safetensors" or
            ".weights.h5".
        on_conflict: Which of several sources of one name wins: "last" or "first". "mean" averages
            them by their `weight`, and "error" raises.
        overwrite: Whether to replace an existing output.
        dry_run: Whether to check and report only.
        on_progress: Called with the bytes read so far, and their total.
    """
    one_of("on_conflict", on_conflict, conflicts.ON_CONFLICT)
    destination = Output(output)
    with contextlib.ExitStack() as stack:
        selections = [stack.enter_context(Selection(source)) for source in as_sources(sources)]
        conflicts.require_weights([selection.source for selection in selections])
        destination.require_free(selections, overwrite)
        groups = grouping.group(selections)
        used, report = conflicts.settle({t.name: some for t, some in groups.items()}, on_conflict)
        # A group is named by its first source, but has the shape and dtype of the one that wins.
        fused = {
            dataclasses.replace(t, shape=won[-1].tensor.shape, dtype=won[-1].tensor.dtype): won
            for t, won in zip(groups, used.values(), strict=True)
        }
        total, done = sum(tensor.nbytes for tensor in fused), 0

        def read(offers: Sequence[Offer]) -> Value:
            nonlocal done
            value = conflicts.value_of(offers)
            done += offers[-1].tensor.nbytes
            if on_progress:
                on_progress(done, total)
            return value

        pending = [(tensor, functools.partial(read, offers)) for tensor, offers in fused.items()]
        write = destination.prepare(pending, list(groups.values()), selections)
        if not dry_run:
            write()
    return report
