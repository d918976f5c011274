"""Programs that run unchanged on local devices and on each worker of a cluster."""

import json
import os
import signal
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import distdispatch as dd
from tests.toys import arrays, built, dataset, heads, state_of, weights_of

POLICIES = {
    "weighted": dd.policies.weighted(),
    "bandit": dd.policies.bandit(update_every=4),
    "annealed": dd.policies.annealed(steps=10),
    "unimax": dd.policies.unimax(budget=9, max_epochs=2),
    "cycle": dd.policies.cycle(shuffle=True),
}


def training(strategy, engine, policy, directory=None, steps=20):
    models = built(
        strategy, heads, lambda: keras.optimizers.SGD(0.1, 0.9, global_clipnorm=1), metrics=["mae"]
    )
    options = {"engine": engine, "policy": POLICIES[policy], "directory": directory}
    trainer = dd.Trainer(models, dataset(), **options)
    start, report = trainer.step, trainer.train(steps)
    scores = trainer.evaluate({"a": dataset()})["a"]
    return start, report.counts, [*weights_of(models), scores["loss"], scores["mae"]]


def dispatching(strategy, engine):
    entries = {"double": lambda x: 2 * x, "sine": tf.function(tf.sin)}
    dispatch = dd.Dispatcher(entries, strategy=strategy, engine=engine)
    results = [dispatch(arrays(rows=rows)[0]) for rows in (5, 1, 4, 7)]
    return [result.name for result in results], [result.value.numpy() for result in results]


def sparse_table(strategy):
    """Batches of several sizes, whose gradients are gathered and not summed."""
    keras.utils.set_random_seed(0)
    with strategy.scope():
        model = keras.Sequential(
            [keras.Input((), dtype="int32"), keras.layers.Embedding(99_999, 4)]
        )
        model.compile("sgd", "mse")
    data = dataset((np.arange(11, dtype="i") % 3, arrays(width=4)[0]))
    dd.Trainer({"a": model}, data).train(4)
    return model.get_weights()[0][:4]


def dropout_masks(strategy):
    rows = strategy.num_replicas_in_sync
    with strategy.scope():
        table, dropout = tf.Variable(tf.zeros((rows, 64))), keras.layers.Dropout(0.5, seed=1)
        objective = dd.Objective(
            lambda ids: tf.reduce_sum(
                dropout(tf.ones((tf.size(ids), 64)), training=True) * tf.gather(table, ids), 1
            ),
            trains=table,
            optimizer=keras.optimizers.SGD(1.0),
            uses=[dropout],
        )
    dd.Trainer({"a": objective}, [np.arange(rows)]).train(1)
    return table.numpy()


def whole_batch(strategy):
    """Losses that need every row, in one update, on uneven and empty shards."""

    def synchronised():
        return [keras.layers.BatchNormalization(synchronized=True)]

    def ranking(batch):
        scores, targets = dd.whole_batch((models["b"](batch[0]), batch[1]))
        return tf.reduce_logsumexp(scores * tf.reverse(targets, [0]))

    def cubed_mean(y, p):
        return tf.reduce_mean(y - p) ** 3

    with strategy.scope():
        models = heads(lambda: keras.optimizers.SGD(0.1), middle=synchronised, loss=cubed_mean)
        objective = dd.Objective(ranking, trains=models["b"], optimizer=models["b"].optimizer)
    entries = {"compiled": models["a"], "objective": objective}
    trainer = dd.Trainer(entries, dataset(), policy=dd.policies.cycle(), picks_per_step=2)
    trainer.train(4)
    return [
        *weights_of(models),
        *(scores["loss"] for scores in trainer.evaluate(dataset()).values()),
    ]


def state_after_draws_and_statistics(strategy):
    def middle():
        return [keras.layers.Dropout(0.5), keras.layers.BatchNormalization()]

    models = built(strategy, heads, "adam", names="a", middle=middle)
    dd.Trainer(models, dataset()).train(4)
    return state_of(models)


def sharded(strategy, directory, stops):
    def shard(context):
        rows = tf.data.Dataset.from_tensor_slices(arrays(rows=23))
        rows = rows.shard(context.num_input_pipelines, context.input_pipeline_id)
        return rows.shuffle(9, seed=1).batch(4)

    for stop in stops:
        models = built(strategy, heads, names="a")
        trainer = dd.Trainer(models, shard, directory=directory)
        trainer.train(stop)
    scores = [trainer.evaluate(data)["a"]["loss"] for data in (shard, dataset(arrays(rows=23)))]
    return state_of(models), scores


def refusals(strategy, folder):
    """What each way of differing between workers raises."""
    index = strategy.cluster_resolver.task_id
    models = built(strategy, heads)
    registry = dd.Registry()
    registry.add("a", models["a"], weight=1 + index)
    attempts = {
        "seed": lambda: dd.Trainer(models, dataset(), seed=index),
        "entries": lambda: dd.Trainer({f"a{index}": models["a"]}, dataset()),
        "weights": lambda: dd.Trainer(registry, dataset()),
        "policy": lambda: dd.Trainer(models, dataset(), policy=list(POLICIES.values())[index]),
        "restored step": lambda: dd.Trainer(
            built(strategy, heads, names="a"),
            dataset(),
            directory=folder / ("none" if index else "unbroken"),
        ),
        "other batches": lambda: dd.Trainer({"a": models["a"]}, dataset(arrays(index))).train(2),
    }
    messages = {}
    for name, attempt in attempts.items():
        try:
            attempt()
        except ValueError as error:
            messages[name] = str(error)
    return messages


def everything(strategy, folder, cases):
    return {
        "training": [training(strategy, *case) for case in cases],
        "moved": training(strategy, *cases[0], folder / "moving", steps=14),
        "dispatching": [dispatching(strategy, engine) for engine in ("py_function", "graph")],
        "table": sparse_table(strategy),
        "masks": dropout_masks(strategy),
        "whole batch": whole_batch(strategy),
        "state": state_after_draws_and_statistics(strategy),
        "unbroken": sharded(strategy, folder / "unbroken", [9]),
        "resumed": sharded(strategy, folder / "resumed", [3, 9]),
        "refusals": refusals(strategy, folder),
    }


def job():
    """A recipe with dropout and a shuffle."""
    models = heads("adam", names="a", middle=lambda: [keras.layers.Dropout(0.2)])
    return dd.Job(models, dataset().shuffle(3, seed=1), train=True, steps=10**9)


def faulty_job():
    """`job`, in which one worker fails once, at step 130, as the variable FAULT says."""
    victim, fault, marker = json.loads(os.environ["FAULT"])
    worker = tf.distribute.get_strategy().cluster_resolver.task_id
    models = heads("adam", names="a", middle=lambda: [keras.layers.Dropout(0.2)])

    def fail(report):
        if worker != victim or report.step != 130 or Path(marker).exists():
            return
        Path(marker).touch()
        if fault == "raise":
            raise KeyError("mine")
        if fault == "nan":
            models["a"].layers[-1].bias.assign([np.nan])
        elif fault == "hang":
            time.sleep(1000)
        else:
            os.kill(os.getpid(), {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}[fault])

    return dd.Job(models, dataset().shuffle(3, seed=1), train=True, callbacks=[fail])
