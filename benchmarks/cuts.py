"""What it costs that shards meet: batch statistics in a ResNet, and a loss on the whole batch."""

import argparse
import functools
from collections.abc import Callable, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf
from keras import layers

import distdispatch as dd
from benchmarks.measuring import in_turns, machine, ratio, seconds, spread

_ROWS, _LENGTH, _WIDTH, _CLASSES = 32, 32, 256, 8000


def residual_network(
    side: int = 32, widths: Sequence[int] = (16, 16, 32, 32, 64, 64), per_row: bool = False
) -> keras.Model:
    """A ResNet for small images, with a block of two convolutions for each width."""

    def normed(x: keras.KerasTensor, width: int, size: int, stride: int = 1) -> keras.KerasTensor:
        norm = dd.per_row(layers.BatchNormalization()) if per_row else layers.BatchNormalization()
        return norm(layers.Conv2D(width, size, stride, "same", use_bias=False)(x))

    images = keras.Input((side, side, 3))
    x = layers.ReLU()(normed(images, widths[0], 3))
    for width in widths:
        stride = 1 if width == x.shape[-1] else 2
        shortcut = x if stride == 1 else normed(x, width, 1, stride)
        inner = normed(layers.ReLU()(normed(x, width, 3, stride)), width, 3)
        x = layers.ReLU()(shortcut + inner)
    return keras.Model(images, layers.Dense(10, "softmax")(layers.GlobalAveragePooling2D()(x)))


def resnet(per_row: bool) -> dd.Trainer:
    model, random = residual_network(per_row=per_row), np.random.default_rng(0)
    model.compile(keras.optimizers.SGD(1e-5), "sparse_categorical_crossentropy")
    batch = random.random((64, 32, 32, 3), np.float32), random.integers(0, 10, 64)
    return dd.Trainer({"a": model}, tf.data.Dataset.from_tensors(batch))


def tagger(is_gathered: bool) -> dd.Trainer:
    """Its logits take 31 MB."""

    def loss(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
        labels, logits = dd.whole_batch((labels, logits)) if is_gathered else (labels, logits)
        return keras.ops.sparse_categorical_crossentropy(labels, logits, from_logits=True)

    hidden, random = [layers.Dense(_WIDTH, "relu") for _ in range(4)], np.random.default_rng(0)
    model = keras.Sequential([keras.Input((_LENGTH, _WIDTH)), *hidden, layers.Dense(_CLASSES)])
    model.compile(keras.optimizers.SGD(1e-5), loss)
    rows = random.random((_ROWS, _LENGTH, _WIDTH), np.float32)
    batch = rows, random.integers(0, _CLASSES, (_ROWS, _LENGTH))
    return dd.Trainer({"a": model}, tf.data.Dataset.from_tensors(batch))


def compare(ways: Mapping[str, Callable[[], dd.Trainer]], steps: int, rounds: int) -> None:
    """Prints a row for each way, with its ratio to the first."""

    def advance(trainer: dd.Trainer, steps: int) -> None:
        trainer.train(trainer.step + steps, progress=False)

    trainers = {name: make() for name, make in ways.items()}
    first = {name: seconds(functools.partial(advance, one, 1)) for name, one in trainers.items()}
    times = in_turns({n: functools.partial(advance, t, steps) for n, t in trainers.items()}, rounds)
    for name, found in times.items():
        against = ratio(found, next(iter(times.values())))
        step = spread(found, 1e3 / steps, digits=1)
        print(f"| {name} | {first[name]:.1f} | {step} | {against:.2f} |", flush=True)


HEADER = "| Way | First step, s | Step, ms | Ratio |\n|---|---|---|---|"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2)
    options = parser.parse_args()
    print(f"{machine()}. {options.devices} devices.\n\n{HEADER}")
    with dd.mirrored_strategy(options.devices).scope():
        statistics = {"ResNet, per_row": True, "ResNet, whole-batch statistics": False}
        compare({name: functools.partial(resnet, on) for name, on in statistics.items()}, 2, 7)
        losses = {"Tagger, loss on shards": False, "Tagger, loss on the whole batch": True}
        compare({name: functools.partial(tagger, on) for name, on in losses.items()}, 2, 5)


if __name__ == "__main__":
    main()
