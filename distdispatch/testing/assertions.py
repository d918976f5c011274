"""Assertions about devices, replicas and picks."""

import collections
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from distdispatch.text import listing

if TYPE_CHECKING:
    from distdispatch.job import Job

_FEWEST_EXPECTED = 5


def assert_same_on_any_devices(
    build: Callable[[], "Job"],
    *,
    devices: int | Sequence[str] = 2,
    steps: int = 3,
    rtol: float = 1e-4,
) -> None:
    """Asserts that a job trains on several devices as it does on one.

    It compares weights, optimizer state and metrics, under the job's own options, such as
    `picks_per_step`, `jit_compile` and `micro_batch`, and with its random draws.

    Args:
        build: Returns a `Job` that trains. It is called twice, each time in a strategy's scope and
            after `keras.utils.set_random_seed(0)`.
        devices: As for `dd.mirrored_strategy`.
        steps: How many steps each entry trains.
        rtol: The largest difference that passes, as a fraction of what a step changes.

    Raises:
        AssertionError: It names the entries and variables that differ, and the likely cause.
        ValueError: The job does not train, or there is only one device.

    Example:
        >>> def build():
        ...     model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
        ...     model.compile("sgd", "mse")
        ...     return dd.Job({"a": model}, [(np.float32([[1], [2], [3]]),) * 2], train=True)
        >>> dd.testing.assert_same_on_any_devices(build)
    """
    __tracebackhide__ = True
    from distdispatch.devices.local import mirrored_strategy
    from distdispatch.testing.comparison import compare

    strategy = mirrored_strategy(devices)
    verdicts = compare(build, strategy, steps, rtol)
    if found := [one.explained(name) for name, one in verdicts.items() if one.variables]:
        first = f"The job does not train on {strategy.num_replicas_in_sync} devices as on one."
        raise AssertionError("\n".join([first, *found]))


def assert_replicas_equal(value: Any, *, atol: float = 0.0) -> None:
    """Asserts that every replica in this process holds the same values.

    `value` is a variable, a model, an optimizer, a per-replica value or a nest of them. Metric
    variables differ between replicas by design, and are passed over.
    """
    __tracebackhide__ = True
    import numpy as np

    found = list(_copies(value, "value"))
    if not found:
        raise AssertionError(f"There is nothing to compare in {value!r}. Is the model built?")
    for name, copies in found:
        first, *others = (np.asarray(copy) for copy in copies)
        for replica, other in enumerate(others, 1):
            message = f"{name} differs between replica 0 and replica {replica}."
            if other.shape != first.shape:
                raise AssertionError(f"{message} The shapes are {first.shape} and {other.shape}.")
            if first.dtype.kind == "f":
                np.testing.assert_allclose(other, first, rtol=0, atol=atol, err_msg=message)
            else:
                np.testing.assert_array_equal(other, first, err_msg=message)


def _copies(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    import tensorflow as tf

    from distdispatch.devices import scopes

    for leaf in tf.nest.flatten(value):
        if variables := scopes.variables_of(leaf):
            for variable in variables:
                stored = scopes.storage(variable)
                if stored.synchronization != tf.VariableSynchronization.ON_READ:
                    label = getattr(variable, "path", variable.name)
                    yield label, scopes.copies(stored)
        elif isinstance(leaf, tf.distribute.DistributedValues):
            yield name, leaf.values
        elif leaf is not None and not hasattr(leaf, "variables"):
            yield name, [leaf]


def assert_frequencies(
    names: Iterable[Any], weights: Mapping[str, Any], *, significance: float = 1e-4
) -> None:
    """Asserts by a chi-square test that `names` were drawn in proportion to `weights`.

    A correct sampler fails with probability `significance`. Rare entries are pooled.
    """
    __tracebackhide__ = True
    from distdispatch.policies.planning import probabilities

    chances = probabilities(weights)
    counts = collections.Counter(map(_as_text, names))
    if impossible := [name for name in counts if not chances.get(name)]:
        raise AssertionError(f"{listing(impossible)} cannot be picked under these weights.")
    total = sum(counts.values())
    cells: list[list[float]] = []
    for name in sorted(filter(chances.get, chances), key=chances.__getitem__):
        if not cells or cells[-1][1] >= _FEWEST_EXPECTED:
            cells.append([0, 0.0])
        cells[-1][0] += counts[name]
        cells[-1][1] += total * chances[name]
    if not total or (len(cells) < 2 and max(chances.values()) < 1):
        raise AssertionError(f"{total} picks are too few to test these weights. Draw more.")
    statistic = sum((seen - expected) ** 2 / expected for seen, expected in cells)
    if len(cells) > 1 and (p := chi_square_tail(statistic, len(cells) - 1)) < significance:
        worst = sorted(chances, key=lambda name: -abs(counts[name] - total * chances[name]))[:5]
        detail = ", ".join(f"{n!r} {counts[n]} times for {total * chances[n]:.1f}" for n in worst)
        raise AssertionError(f"The picks do not follow the weights (p = {p:.2g}): {detail}.")


def chi_square_tail(statistic: float, freedom: int) -> float:
    """The chance of a statistic this large or larger, by the closed form for whole `freedom`."""
    half = statistic / 2
    if half <= 0:
        return 1.0
    powers = (index + freedom % 2 / 2 for index in range(freedom // 2))
    series = sum(math.exp(k * math.log(half) - half - math.lgamma(k + 1)) for k in powers)
    return series + (math.erfc(math.sqrt(half)) if freedom % 2 else 0.0)


def _as_text(name: Any) -> str:
    name = name.numpy() if hasattr(name, "numpy") else name
    return name.decode() if isinstance(name, bytes) else str(name)
