"""One task of the fusing benchmark. It also runs in mergekit's environment, so it imports late."""

import json
import os
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

TASK, FOLDER, TENSORS = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
SIZE = int(sys.argv[4]) * 2**20 // TENSORS // 4
OUTPUT = FOLDER / TASK
CHECKPOINTS = [str(FOLDER / name) for name in "ab"]
BASE, *TUNED = (str(FOLDER / f"{name}.safetensors") for name in ("base", "a", "b", "c"))
ADAPTER = FOLDER / "lora"
DENSITY, RANK, WIDTH = 0.2, 16, 2048


def measured(function: Callable[[], object]) -> list[float]:
    """Returns the seconds, and the peak memory above that of the libraries, in MB."""
    os.sync()  # So that no way pays for what the one before it left unwritten.
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    function()
    seconds = time.perf_counter() - began
    added = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return [seconds, added / (2**20 if sys.platform == "darwin" else 2**10)]


def checkpoints() -> list[float]:
    import tensorflow as tf

    value = tf.constant(np.random.default_rng(0).random(SIZE, np.float32))
    for prefix in CHECKPOINTS:
        names = [f"{Path(prefix).name}/w{index}" for index in range(TENSORS)]
        tf.raw_ops.SaveV2(
            prefix=prefix,
            tensor_names=names,
            shape_and_slices=[""] * TENSORS,
            tensors=[value] * TENSORS,
        )
    return []


def savers() -> list[float]:
    import tensorflow as tf

    def restore_and_save() -> None:
        v1 = tf.compat.v1
        with tf.Graph().as_default(), v1.Session() as session:
            for source in CHECKPOINTS:
                variables = [
                    v1.get_variable(name, shape, initializer=v1.zeros_initializer())
                    for name, shape in tf.train.list_variables(source)
                ]
                v1.train.Saver(variables).restore(session, source)
            v1.train.Saver().save(session, str(OUTPUT / "m"), write_meta_graph=False)

    tf.constant(0) + 1
    return measured(restore_and_save)


def merge() -> list[float]:
    import tensorflow as tf

    from distdispatch import merge

    tf.constant(0) + 1
    return measured(lambda: merge(CHECKPOINTS, OUTPUT / "m"))


def fine_tunes() -> list[float]:
    from safetensors.numpy import save_file

    rng = np.random.default_rng(0)
    base = {f"w{i}.weight": rng.standard_normal(SIZE, np.float32) / 50 for i in range(TENSORS)}
    save_file(base, BASE)
    for path in TUNED:
        tuned = {name: w + rng.standard_normal(SIZE, np.float32) / 1000 for name, w in base.items()}
        save_file(tuned, path)
    return []


def ties() -> list[float]:
    from distdispatch import fusing, merge

    method = fusing.ties(BASE, density=DENSITY)
    return measured(lambda: merge(TUNED, OUTPUT / "model.safetensors", on_conflict=method))


def mergekit() -> list[float]:
    from mergekit.scripts.merge_raw_pytorch import main

    settings = {
        "merge_method": "ties",
        "base_model": BASE,
        "models": [{"model": path} for path in TUNED],
        "parameters": {"weight": 1.0, "density": DENSITY},
    }
    (config := FOLDER / "ties.yaml").write_text(json.dumps(settings))
    return measured(lambda: main([str(config), str(OUTPUT)], standalone_mode=False))


def adapter() -> list[float]:
    from safetensors.numpy import save_file

    rng, rows = np.random.default_rng(0), SIZE // WIDTH
    kernel = rng.standard_normal((rows, WIDTH), np.float32)
    save_file({f"w{index}.weight": kernel for index in range(TENSORS)}, BASE)
    factors = {
        f"base_model.model.w{index}.lora_{side}.weight": rng.standard_normal(shape, np.float32)
        for index in range(TENSORS)
        for side, shape in [("A", (RANK, WIDTH)), ("B", (rows, RANK))]
    }
    ADAPTER.mkdir()
    save_file(factors, ADAPTER / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2 * RANK}
    (ADAPTER / "adapter_config.json").write_text(json.dumps(config))
    return []


def copy() -> list[float]:
    from distdispatch import merge

    return measured(lambda: merge([BASE], OUTPUT / "model.safetensors"))


def fold() -> list[float]:
    from distdispatch import merge

    return measured(lambda: merge([BASE, ADAPTER], OUTPUT / "model.safetensors"))


def difference() -> list[float]:
    from distdispatch import open_weights

    ours, theirs = open_weights(FOLDER / "ties"), open_weights(FOLDER / "mergekit")
    differing = sum(int(np.sum(abs(ours[name] - theirs[name]) > 1e-6)) for name in theirs)
    return [differing, SIZE * len(theirs)]


if __name__ == "__main__":
    tasks = checkpoints, savers, merge, fine_tunes, ties, mergekit, difference, adapter, copy, fold
    print(json.dumps({task.__name__: task for task in tasks}[TASK]()))
