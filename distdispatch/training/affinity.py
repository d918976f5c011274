"""The cosines between entries' gradients, on the variables that each pair shares."""

import collections
import contextlib
import itertools
import math
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from distdispatch.data.stream import Stream
from distdispatch.devices.batches import Batch, on_host
from distdispatch.devices.cluster.messages import Exchange
from distdispatch.step.entry import Entry
from distdispatch.step.parts import SparseRows
from distdispatch.step.step import Step
from distdispatch.training import evaluation

_VALUES_AT_ONCE = 1 << 22


def affinity(
    step: Step,
    entries: Mapping[str, Entry],
    streams: Mapping[str, Stream],
    batches: int,
    exchange: Exchange,
) -> dict[str, dict[str, float]]:
    """Each entry's gradient is summed over its stream's next batches, which are then put back.

    The gradients wait on disk, so that memory holds one at a time.
    """
    names = list(streams)
    users = collections.Counter(id(v) for name in names for v in entries[name].task.trainable)
    files: dict[int, dict[int, Path]] = collections.defaultdict(dict)
    with tempfile.TemporaryDirectory() as folder:
        for index, name in enumerate(names):
            with _borrowed(streams[name], batches, exchange) as borrowed:
                gradients = _summed_gradients(step, entries[name], borrowed)
            for key in (key for key in gradients if users[key] > 1):
                files[key][index] = Path(folder, f"{index}-{key}")
                gradients[key].tofile(files[key][index])
            del gradients
        products, squares = np.zeros((2, len(names), len(names)))
        for by_entry in files.values():
            gram, places = _gram(list(by_entry.values())), np.ix_(list(by_entry), list(by_entry))
            products[places] += gram
            squares[places] += np.diag(gram)[:, None]
    norms = np.sqrt(squares * squares.T)
    cosines: dict[str, dict[str, float]] = {name: {} for name in names}
    for i, j in itertools.permutations(range(len(names)), 2):
        if 0 < norms[i, j] < np.inf:
            cosines[names[i]][names[j]] = float(np.clip(products[i, j] / norms[i, j], -1, 1))
    return cosines


@contextlib.contextmanager
def _borrowed(stream: Stream, count: int, exchange: Exchange) -> Iterator[list[Batch]]:
    taken: list[Batch] = []
    before = stream.taken
    try:
        taken.extend(itertools.islice(evaluation.batches_of(stream, exchange), count))
        yield taken
    finally:
        # A worker whose own shard has ended was given empty batches, which are not the stream's.
        for batch in reversed(taken[: stream.taken - before]):
            stream.put_back(batch)


def _summed_gradients(step: Step, entry: Entry, batches: Sequence[Batch]) -> dict[int, np.ndarray]:
    """Returns them by their variables' ids."""
    if entry.task.runs_own_step():
        raise ValueError(
            f"Entry {entry.task.name!r} has its own train_step, which does not show its gradients. "
            "Give affinity data for the other entries alone."
        )
    sums: dict[int, np.ndarray] = {}
    for batch in batches:
        with on_host():
            for pack, gradient in step.gradients(entry.work(batch)):
                for variable in (v for v in pack.variables if id(v) not in sums):
                    sums[id(variable)] = np.zeros(variable.shape, np.float32)
                if isinstance(gradient, SparseRows):
                    indices, values = gradient.indices.numpy(), gradient.values.numpy()
                    np.add.at(sums[id(pack.variables[0])], indices, values)
                    continue
                for variable, part in zip(pack.variables, pack.unpack(gradient), strict=True):
                    sums[id(variable)] += part.numpy().astype(np.float32)
    return sums


def _gram(files: Sequence[Path]) -> np.ndarray:
    gram, item = np.zeros((len(files), len(files))), np.dtype(np.float32).itemsize
    count = math.ceil(_VALUES_AT_ONCE / len(files))
    for offset in range(0, files[0].stat().st_size, count * item):
        parts = [np.fromfile(file, np.float32, count, offset=offset) for file in files]
        rows = np.array(parts, np.float64)
        gram += rows @ rows.T
    return gram
