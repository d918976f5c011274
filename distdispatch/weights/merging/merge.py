"""Combines several weights files into one."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

from distdispatch.weights import conflicts
from distdispatch.weights.adapters import keras_lora, peft
from distdispatch.weights.conflicts import Candidate, Choice, OnConflict
from distdispatch.weights.merging import grouping
from distdispatch.weights.merging.output import Output
from distdispatch.weights.methods.base import Method
from distdispatch.weights.report import FuseReport
from distdispatch.weights.selection import Selection
from distdispatch.weights.source import PathLike, Sources
from distdispatch.weights.tensors import Tensor, Value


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
        sources: Paths or `Source`s. A PEFT adapter is folded into its base, which is one of them.
        output: A TensorFlow checkpoint prefix, or a name that ends in ".npz", ".safetensors" or
            ".weights.h5".
        on_conflict: Which of several sources of one name wins: "last" or "first". "mean" averages
            them by their `weight`, "error" raises, and a method from `fusing` combines them.
        overwrite: Whether to replace an existing output.
        dry_run: Whether to check and report only.
        on_progress: Called with the bytes read so far, and their total.

    Returns:
        Where each tensor came from.

    Raises:
        FileNotFoundError: A source does not exist.
        FileExistsError: The output exists, and `overwrite` is not set.
        ValueError: A source cannot be read, the sources do not fit each other or the method, or
            the output's format cannot hold them.
        RuntimeError: Another merge is writing the same output.
    """
    checked = conflicts.checked_sources(sources, on_conflict)
    destination = Output(output)
    has_base = isinstance(on_conflict, Method) and on_conflict.base is not None
    with peft.opened(checked, is_base_last=has_base) as selections:
        for selection in selections:
            peft.require_base(selection)
            _refuse_torch_kernels(selection)
        destination.require_free(selections, overwrite)
        groups = _grouped(selections, on_conflict)
        candidates = {tensor.name: some for tensor, some in groups.items()}
        choices, report = conflicts.resolve(candidates, on_conflict, selections)
        fused = {_like(tensor, choices[tensor.name]): choices[tensor.name] for tensor in groups}
        total, done = sum(tensor.nbytes for tensor in fused), 0

        def read(tensor: Tensor) -> Value:
            nonlocal done
            value = fused[tensor].read()
            done += tensor.nbytes
            if on_progress:
                on_progress(done, total)
            return value

        lazy = [(tensor, functools.partial(read, tensor)) for tensor in fused]
        write = destination.prepare(lazy, list(groups.values()), selections)
        if not dry_run:
            write()
    return report


def _grouped(selections: Sequence[Selection], rule: OnConflict) -> dict[Tensor, list[Candidate]]:
    """Folds Keras's adapters in before a blend: a mean of factors is not that of products."""
    # Sources that each have a prefix of their own lie side by side, and are not blended.
    may_overlap = len({selection.source.prefix for selection in selections}) < len(selections)
    if isinstance(rule, Method) or (rule == "mean" and may_overlap):
        for selection in selections:
            keras_lora.fold_all(selection)
    return grouping.group(selections)


def _like(tensor: Tensor, choice: Choice) -> Tensor:
    """A group is named by its first source, but has the shape and dtype of the one that wins."""
    candidate, place = choice.candidates[-1], tensor.place
    winner = candidate.tensor
    if place is not None:
        scale = keras_lora.scale_of(winner, candidate.selection) if winner.is_lora_factor else None
        place = place._replace(lora_scale=scale)
    return dataclasses.replace(tensor, shape=winner.shape, dtype=winner.dtype, place=place)


def _refuse_torch_kernels(selection: Selection) -> None:
    """Under Keras's name, a kernel that was never transposed would look as if it had been."""
    if selection.source.layout == "keras" or not selection.file.looks_like_torch():
        return
    for tensor, stored in selection.chosen.items():
        is_renamed = tensor.name.endswith("kernel") and stored.endswith("weight")
        if is_renamed and not selection.is_reordered(tensor):
            raise ValueError(
                f"{selection.label} looks like PyTorch's weights, and merge does not transpose "
                f"{stored!r}, which is renamed to a kernel. Leave its name ending in 'weight' and "
                'load the output with layout="torch". If it is in Keras\'s order, give '
                'layout="keras".'
            )
