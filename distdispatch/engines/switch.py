"""The graph engine: every entry is traced, and a switch runs the picked one."""

from collections.abc import Callable, Mapping
from typing import TypeVar

import numpy as np
import tensorflow as tf

from distdispatch.devices.batches import on_host

_Result = TypeVar("_Result")


def switch(
    index: tf.Tensor,
    branches: Mapping[int, Callable[[], _Result]],
    case: Callable[..., _Result] = tf.switch_case,
) -> _Result:
    """Runs `branches[index]`. Entries may share a branch, and those never picked need none."""
    distinct = list(dict.fromkeys(branches.values()))
    if len(distinct) == 1:
        with tf.control_dependencies([index]):
            return distinct[0]()
    places = np.zeros(max(branches) + 1, np.int32)
    for entry, branch in branches.items():
        places[entry] = distinct.index(branch)
    if not np.array_equal(places, np.arange(len(places))):
        with on_host():
            index = tf.gather(places, index)
    return case(index, distinct)
