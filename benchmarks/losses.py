"""What a loss on the whole batch costs, beside the same loss declared per row."""

import argparse
import json
import statistics
import time

from benchmarks.measuring import figures_from, machine, peak_megabytes

ROWS, LENGTH, WIDTH = 32, 32, 256
CLASSES = (10, 8000)


def measure(way: str, devices: int, classes: int) -> dict[str, float]:
    """Trains a tagger with so many classes for each token."""
    import keras
    import numpy as np
    import tensorflow as tf

    import distdispatch as dd

    def loss(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        return keras.ops.sparse_categorical_crossentropy(labels, logits, from_logits=True)

    with dd.mirrored_strategy(devices).scope():
        hidden = [keras.layers.Dense(WIDTH, "relu") for _ in range(4)]
        layers = [keras.Input((LENGTH, WIDTH)), *hidden, keras.layers.Dense(classes)]
        model = keras.Sequential(layers)
        model.compile(keras.optimizers.SGD(1e-5), dd.per_row(loss) if way == "per_row" else loss)
    rng = np.random.default_rng(0)
    batch = rng.random((ROWS, LENGTH, WIDTH), np.float32), rng.integers(0, classes, (ROWS, LENGTH))
    before, seconds = peak_megabytes(), []
    trainer = dd.Trainer({"tags": model}, tf.data.Dataset.from_tensors(batch).repeat())
    trainer.train(2, progress=False)
    for _ in range(5):
        began = time.perf_counter()
        trainer.train(trainer.step + 3, progress=False)
        seconds.append((time.perf_counter() - began) / 3)
    return {"step": statistics.median(seconds), "memory": peak_megabytes() - before}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=4)
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(measure(options.one[0], options.devices, int(options.one[1]))))
        return
    print(f"{machine()}. {options.devices} devices.\n")
    print("| Output, MB | Way | Step, ms | Ratio | Memory added, MB | Ratio |\n" + "|---" * 6 + "|")
    for classes in CLASSES:
        found = {way: _in_a_process(way, options.devices, classes) for way in ("per_row", "whole")}
        for way, figures in found.items():
            step, memory = (figures[key] / found["per_row"][key] for key in ("step", "memory"))
            print(
                f"| {ROWS * LENGTH * classes * 4 / 2**20:.2f} | {way} | {figures['step'] * 1e3:.0f}"
                f" | {step:.2f} | {figures['memory']:,.0f} | {memory:.2f} |"
            )


def _in_a_process(way: str, devices: int, classes: int) -> dict[str, float]:
    return figures_from("benchmarks.losses", f"--devices={devices}", "--one", way, str(classes))


if __name__ == "__main__":
    main()
