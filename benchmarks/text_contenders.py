"""One way to train the `text` recipe, in a process of its own that steps in its turn."""

import dataclasses
import itertools
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, cast

import keras
import tensorflow as tf

import distdispatch as dd
from benchmarks.contenders import OURS
from benchmarks.measuring import peak_megabytes
from benchmarks.text import SAVE_EVERY
from distdispatch.recipes import text

# Called after every step.
Stepped = Callable[[], None]
FOR_EVER = 10**6
# Training on a few batches would learn them, and leave slow denormal numbers.
RATE = 1e-8


def sources_of(job: dd.Job) -> dict[str, tf.data.Dataset]:
    return cast(dict[str, tf.data.Dataset], job.data)


def typical(job: dd.Job) -> dd.Job:
    """Keeps the batches of each entry's commonest width. Their specs still leave it open."""

    def of_one_width(source: tf.data.Dataset) -> tf.data.Dataset:
        width = statistics.mode(batch[0].shape[1] for batch in source.take(48))
        return source.filter(lambda ids, *_: tf.shape(ids)[1] == width).repeat()

    data = {name: of_one_width(source) for name, source in sources_of(job).items()}
    return dataclasses.replace(job, data=data)


def ours(name: str, job: dd.Job, stepped: Stepped) -> None:
    """Takes the entries in turn, as the hand-written loop does, whatever their weights."""
    turns = itertools.cycle(job.registry)

    def after_step(report: dd.Report) -> None:
        if list(report.metrics) != [expected := next(turns)]:
            raise RuntimeError(f"Step {report.step} trained {[*report.metrics]}, not {expected}.")
        stepped()

    options = {"policy": dd.policies.cycle(), "steps_per_loop": 1, **OURS[name]}
    trainer = dd.Trainer(dict(job.registry), job.data, **options)
    trainer.train(FOR_EVER, callbacks=[after_step], progress=False)


def saving(job: dd.Job, folder: str, stepped: Stepped) -> None:
    options: dict[str, Any] = {
        "steps_per_loop": 1,
        "checkpoint_every": SAVE_EVERY,
        "directory": folder,
    }
    trainer = dd.Trainer(
        job.registry, job.data, policy=dd.policies.mixture({"intent": 1}), **options
    )
    trainer.train(FOR_EVER, callbacks=[lambda report: stepped()], progress=False)


def hand_written(strategy: tf.distribute.Strategy, job: dd.Job, stepped: Stepped) -> None:
    """A `tf.function` for each task over distributed datasets, with the recipe's optimizers."""
    models = cast(list[keras.Model], list(job.registry.values()))
    # Keras's MultiOptimizer takes no subset of its variables, so the loop calls its two parts.
    optimizers = {part.name: part for part in models[0].optimizer.optimizers}
    trunk = models[0].get_layer("encoder").trainable_variables
    with strategy.scope():
        optimizers["trunk"].build(trunk)
        optimizers["heads"].build([v for model in models for v in model.layers[-1].weights])

    def task(model: keras.Model, source: tf.data.Dataset) -> Callable[[], object]:
        batches = iter(strategy.experimental_distribute_dataset(source))
        with strategy.scope():
            accuracy = keras.metrics.SparseCategoricalAccuracy()

        def on_replica(ids: tf.Tensor, y: tf.Tensor, weights: tf.Tensor | None = None) -> tf.Tensor:
            weights = tf.ones_like(y, tf.float32) if weights is None else weights
            count = tf.distribute.get_replica_context().all_reduce("SUM", tf.reduce_sum(weights))
            with tf.GradientTape() as tape:
                logits = model(ids, training=True)
                losses = tf.nn.sparse_softmax_cross_entropy_with_logits(y, logits)
                loss = tf.reduce_sum(losses * weights) / count
            variables = {"trunk": trunk, "heads": model.layers[-1].weights}
            for name, gradients in tape.gradient(loss, variables).items():
                optimizers[name].apply(gradients, variables[name])
            accuracy.update_state(y, logits, weights)
            return loss

        @tf.function
        def step() -> tf.Tensor:
            return strategy.reduce("SUM", strategy.run(on_replica, args=next(batches)), None)

        return lambda: step().numpy()

    for step in itertools.cycle(map(task, models, sources_of(job).values())):
        step()
        stepped()


def fit(job: dd.Job, stepped: Stepped) -> None:
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: stepped())
    callback.async_safe = False
    model, source = cast(keras.Model, job.registry["intent"]), sources_of(job)["intent"]
    model.fit(source, steps_per_epoch=FOR_EVER, callbacks=[callback], verbose=0, shuffle=False)


def main(name: str, devices: str, data_dir: str, encoder: str) -> None:
    strategy = dd.mirrored_strategy(int(devices))
    keras.utils.set_random_seed(0)
    with strategy.scope():
        job = typical(text.job(data_dir, encoder=encoder or text.ENCODER, learning_rate=RATE))
    folder, began = tempfile.TemporaryDirectory(), time.perf_counter()

    def stepped() -> None:
        nonlocal began
        found = {"seconds": time.perf_counter() - began, "memory": peak_megabytes()}
        print(json.dumps(found), flush=True)
        if not sys.stdin.readline():
            folder.cleanup()
            os._exit(0)  # Freeing the graphs is slow.
        began = time.perf_counter()

    if name == "hand-written":
        hand_written(strategy, job, stepped)
    elif name == "fit":
        fit(job, stepped)
    elif name == "saving":
        saving(job, folder.name, stepped)
    else:
        ours(name, job, stepped)


if __name__ == "__main__":
    main(*sys.argv[1:])
