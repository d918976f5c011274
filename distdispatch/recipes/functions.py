"""The smallest job: one of four functions per step, on a tensor split across the devices."""

import numpy as np
import tensorflow as tf

import distdispatch as dd


def job() -> dd.Job:
    registry = dd.Registry()
    registry.add("double", lambda x: 2 * x)
    registry.add("square", tf.square)
    registry.add("sine", tf.sin)
    registry.add("matmul", tf.function(lambda x: x @ x))
    tensor = np.linspace(0, 1, 125, dtype=np.float32).reshape(5, 5, 5)

    def show(result: dd.Result) -> None:
        total = np.sum(result.value)
        print(f"step {result.step}: {result.name} gave {result.value.shape}, sum {total:.3f}")

    return dd.Job(registry, [tensor], steps=8, on_result=show)
