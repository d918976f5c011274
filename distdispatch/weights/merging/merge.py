"""Combines several weights files into one."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence

from distdispatch.weights import adapters, conflicts
from distdispatch.weights.conflicts import Choice, Offer, OnConflict
from distdispatch.weights.merging import grouping
from distdispatch.weights.merging.output import Output
from distdispatch.weights.methods.base import Method
from distdispatch.weights.report import FuseReport
from distdispatch.weights.selection import Selection
from distdispatch.weights.source import PathLike, Sources
from distdispatch.weights.tensors import Tensor, Value

_logger = logging.getLogger("distdispatch")


def merge(
    sources: Sources,
    output: PathLike,
    *,
    on_conflict: OnConflict = "last",
    overwrite: bool = False,
    dry_run: bool = False,
    on_progress: Callable[[int, int], object] | None = None,
) -> FuseReport:
    """Writes the tensors of `sources` to `output`, one at a time, whole or not at all.

    >>> np.savez("one.npz", w=[1.0, 2.0])
    >>> np.savez("two.npz", w=[3.0, 6.0])
    >>> dd.merge(["one.npz", "two.npz"], "mean.npz", on_conflict="mean", overwrite=True).averaged
    ['w']
    >>> dd.open_weights("mean.npz")["w"]
    array([2., 4.])

    Args:
        sources: Paths or `Source`s.
        output: A TensorFlow checkpoint prefix, or a name that ends in ".npz", ".safetensors" or
            ".weights.h5".
        on_conflict: Which of several sources of one name wins: "last" or "first". "mean" averages
            them by their `weight`, "error" raises, and a method from `fusing` combines them.
        overwrite: Whether to replace an existing output.
        dry_run: Whether to check and report only.
        on_progress: Called with the bytes read so far, and their total.

    Raises:
        FileNotFoundError: A source does not exist.
        FileExistsError: The output exists, and `overwrite` is not set.
        ValueError: A source cannot be read, the sources do not fit each other or the method, or
            the output's format cannot hold them.
        RuntimeError: Another merge is writing the same output.
    """
    checked = conflicts.checked_sources(sources, on_conflict)
    destination = Output(output)
    with contextlib.ExitStack() as stack:
        selections = [stack.enter_context(Selection(source)) for source in checked]
        destination.require_free(selections, overwrite)
        groups = _grouped(selections, on_conflict)
        offers = {tensor.name: some for tensor, some in groups.items()}
        choices, report = conflicts.settle(offers, on_conflict, selections)
        fused = {_like(tensor, choices[tensor.name]): choices[tensor.name] for tensor in groups}
        total, done = sum(tensor.nbytes for tensor in fused), 0

        def read(tensor: Tensor) -> Value:
            nonlocal done
            value = fused[tensor].read()
            done += tensor.nbytes
            if on_progress:
                on_progress(done, total)
            return value

        pending = [(tensor, functools.partial(read, tensor)) for tensor in fused]
        write = destination.prepare(pending, list(groups.values()), selections)
        for selection in selections:
            _warn_of_torch_kernels(selection)
        if not dry_run:
            write()
    return report


def _grouped(selections: Sequence[Selection], rule: OnConflict) -> dict[Tensor, list[Offer]]:
    """Folds LoRA adapters in first where they would be blended: a mean of factors is no mean."""
    if not isinstance(rule, Method):
        adapted = [adapters.find(selection.chosen) for selection in selections]
        if rule != "mean" or not any(adapted) or not _share_a_layer(selections):
            return grouping.group(selections)
    for selection in selections:
        adapters.fold_all(selection)
    return grouping.group(selections)


def _share_a_layer(selections: Sequence[Selection]) -> bool:
    """Sources that each have a prefix of their own lie side by side."""
    return len({selection.source.prefix for selection in selections}) < len(selections)


def _like(tensor: Tensor, choice: Choice) -> Tensor:
    """A group is named by its first source, but has the shape and dtype of the one that wins."""
    offer, place = choice.offers[-1], tensor.place
    winner = offer.tensor
    if place is not None:
        scale = adapters.scale_of(winner, offer.selection) if adapters.is_factor(winner) else None
        place = place._replace(lora_scale=scale)
    return dataclasses.replace(tensor, shape=winner.shape, dtype=winner.dtype, place=place)


def _warn_of_torch_kernels(selection: Selection) -> None:
    source = selection.source
    if source.layout == "keras" or source.transform or not selection.file.looks_like_torch():
        return
    if any(
        t.name.endswith("kernel") and old.endswith("weight") for t, old in selection.chosen.items()
    ):
        _logger.warning(
            "%s looks like PyTorch's weights, and merge does not transpose those that are renamed "
            'to kernels. Load the output with layout="torch".',
            selection.label,
        )
