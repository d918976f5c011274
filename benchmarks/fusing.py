"""Merging two 500 MB checkpoints, beside a graph with a Saver for each source."""

import multiprocessing
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from benchmarks.measuring import machine, peak_megabytes, ratio, seconds, spread
from distdispatch import merge

SOURCE_BYTES = 500 * 2**20
ROUNDS = 3


def write_source(prefix: str, tensors: int) -> None:
    value = tf.constant(np.random.default_rng(0).random(SOURCE_BYTES // tensors // 4, np.float32))
    names = [f"{Path(prefix).name}/w{index}" for index in range(tensors)]
    tf.raw_ops.SaveV2(
        prefix=prefix,
        tensor_names=names,
        shape_and_slices=[""] * tensors,
        tensors=[value] * tensors,
    )


def with_savers(sources: list[str], output: str) -> None:
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        for source in sources:
            variables = [
                v1.get_variable(name, shape, initializer=v1.zeros_initializer())
                for name, shape in tf.train.list_variables(source)
            ]
            v1.train.Saver(variables).restore(session, source)
        v1.train.Saver().save(session, output, write_meta_graph=False)


def measure(way: Callable[..., Any], sources: list[str], output: str) -> tuple[float, float]:
    """Returns the seconds, and the peak memory above that of a started TensorFlow."""
    tf.constant(0) + 1
    before = peak_megabytes()
    return seconds(lambda: way(sources, output)), peak_megabytes() - before


def in_a_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main() -> None:
    print(f"{machine()}\n\n| Tensors | Largest, MB | Way | Seconds | Ratio | Memory, MB |")
    print("|---" * 6 + "|")
    ways: dict[str, Callable[..., Any]] = {"Savers": with_savers, "merge": merge}
    for tensors in (20, 200):
        with tempfile.TemporaryDirectory() as folder:
            sources, output = [f"{folder}/a", f"{folder}/b"], Path(folder, "output")
            for source in sources:
                in_a_new_process(write_source, source, tensors)
            found: dict[str, list[tuple[float, float]]] = {name: [] for name in ways}
            for _ in range(ROUNDS):
                for name, way in ways.items():
                    output.mkdir()
                    found[name].append(in_a_new_process(measure, way, sources, f"{output}/d"))
                    shutil.rmtree(output)
        for name, results in found.items():
            times, memory = zip(*results, strict=True)
            against = ratio(times, [time for time, _ in found["Savers"]])
            print(
                f"| 2 x {tensors} | {SOURCE_BYTES / tensors / 2**20:g} | {name} | "
                f"{spread(times, digits=1)} | {against:.2f} | {max(memory):,.0f} |"
            )


if __name__ == "__main__":
    main()
