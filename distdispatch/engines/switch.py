"""The graph engine: every entry is traced, and a switch runs the picked one."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf


def switch(
    index: tf.Tensor,
    branches: Mapping[int, Callable[[], Any]],
    case: Callable[..., Any] = tf.switch_case,
) -> Any:
    """Runs `branches[index]`. Entries may share a branch, and those never picked need none."""
    distinct = list(dict.fromkeys(branches.values()))
    if len(distinct) == 1:
        with tf.control_dependencies([index]):
            return distinct[0]()
    places = np.zeros(max(branches) + 1, np.int32)
    for entry, branch in branches.items():
        places[entry] = distinct.index(branch)
    if not np.array_equal(places, np.arange(len(places))):
        index = tf.gather(places, index)
    return case(index, distinct)
