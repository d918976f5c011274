"""Random numbers that depend on the seed and the position alone.

They are Philox's raw bits, with the seed as key: NumPy keeps that stream stable across versions,
and does not promise so for `Generator` methods.
"""

import numpy as np

_WORDS_PER_COUNTER = 4


def raw_bits(seed: int, start: int, count: int, stream: int = 0) -> np.ndarray:
    """Returns the 64-bit words at `start`, `start + 1`, ... of one of the seed's streams."""
    counter, skipped = divmod(start, _WORDS_PER_COUNTER)
    generator = np.random.Philox(key=seed, counter=counter + (stream << 128))
    return np.asarray(generator.random_raw(skipped + count))[skipped:]


def uniforms(seed: int, start: int, count: int) -> np.ndarray:
    """Returns one float64 in [0, 1) for each pick from `start`."""
    return (raw_bits(seed, start, count) >> np.uint64(11)) * 2.0**-53


def permutation(seed: int, turn: int, size: int) -> np.ndarray:
    """Returns the seed's order of `size` things for one round or epoch."""
    return np.argsort(raw_bits(seed, 0, size, stream=turn + 1), kind="stable")
