"""Ways to train a workload. Each takes built models and returns `advance(steps)`."""

import sys
from collections.abc import Callable
from typing import Any
from unittest import mock

import tensorflow as tf

import distdispatch as dd
from benchmarks.workloads import Workload

Advance = Callable[[int], Any]
OURS: dict[str, dict[str, Any]] = {
    "default": {},
    "graph": {"engine": "graph"},
    "default+xla": {"jit_compile": True},
    "tuned": {"engine": "graph", "jit_compile": True},
}


def ours(
    name: str, strategy: Any, workload: Workload, models: list[Any], **options: Any
) -> Advance:
    import keras

    with strategy.scope():
        optimizer = keras.optimizers.Adam()
        for model in models:
            model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    entries = {str(task): model for task, model in enumerate(models)}
    data = {str(task): workload.dataset(task) for task in range(len(models))}
    trainer = dd.Trainer(entries, data, **OURS[name], **options)
    return lambda steps: trainer.train(trainer.step + steps, progress=False)


def chain(strategy: Any, workload: Workload, models: list[Any]) -> Advance:
    """A `tf.cond` per task over distributed datasets, in a graph loop."""
    step = _hand_written_step(strategy, workload, models)
    datasets = map(workload.dataset, range(len(models)))
    iterators = [iter(strategy.experimental_distribute_dataset(d)) for d in datasets]

    @tf.function
    def loop(steps: tf.Tensor) -> None:
        for _ in tf.range(steps):
            pick = tf.random.uniform([], 0, len(models), tf.int32)
            for task, model in enumerate(models):
                if pick == task:
                    strategy.run(step, args=(model, *next(iterators[task])))

    return lambda steps: loop(tf.constant(steps))


def alone(strategy: Any, workload: Workload, models: list[Any]) -> Advance:
    """One task with no dispatch: a plain iterator, split in a graph loop."""
    step = _hand_written_step(strategy, workload, models[:1])
    iterator = iter(workload.dataset(0))

    def shard(batch: Any) -> Any:
        parts = [
            tf.split(leaf, _sizes(workload.batch, strategy.num_replicas_in_sync)) for leaf in batch
        ]
        return strategy.experimental_distribute_values_from_function(
            lambda context: [part[context.replica_id_in_sync_group] for part in parts]
        )

    @tf.function
    def loop(steps: tf.Tensor) -> None:
        for _ in tf.range(steps):
            strategy.run(step, args=(models[0], *shard(next(iterator))))

    return lambda steps: loop(tf.constant(steps))


def import_garden() -> None:
    # Model Garden imports this package, which contacts cloud hosts; the trainer does not use it.
    sys.modules["tensorflow_datasets"] = mock.MagicMock()
    import official.modeling.multitask.interleaving_trainer  # noqa: F401


def garden(strategy: Any, workload: Workload, models: list[Any]) -> Advance:
    """Model Garden's interleaving trainer, on tf_keras models."""
    import tf_keras
    from official.core import base_task, config_definitions
    from official.modeling.multitask import (
        base_model,
        interleaving_trainer,
        multitask,
        task_sampler,
    )

    class Task(base_task.Task):
        def build_inputs(self, params: Any, input_context: Any = None) -> tf.data.Dataset:
            per_replica = input_context.get_per_replica_batch_size(workload.batch)
            return workload.dataset(int(self.name[1:])).rebatch(per_replica, drop_remainder=True)

        def build_losses(self, labels: Any, model_outputs: Any, aux_losses: Any = None) -> Any:
            return tf.reduce_mean(
                tf.nn.sparse_softmax_cross_entropy_with_logits(labels, model_outputs)
            )

    class Models(base_model.MultiTaskBaseModel):
        def _instantiate_sub_tasks(self) -> dict[str, Any]:
            return {f"t{task}": model for task, model in enumerate(models)}

    with strategy.scope():
        config = config_definitions.TaskConfig()
        tasks = multitask.MultiTask([Task(config, name=f"t{i}") for i in range(len(models))])
        sampler = task_sampler.UniformTaskSampler(tasks.task_weights)
        trainer = interleaving_trainer.MultiTaskInterleavingTrainer(
            tasks, Models(), tf_keras.optimizers.Adam(), sampler
        )
    return lambda steps: trainer.train(tf.constant(steps))


def _hand_written_step(strategy: Any, workload: Workload, models: list[Any]) -> Callable[..., None]:
    import keras

    with strategy.scope():
        optimizer = keras.optimizers.Adam()
        optimizer.build(list({id(v): v for m in models for v in m.trainable_variables}.values()))

    def step(model: Any, x: tf.Tensor, y: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True))
            loss = tf.reduce_sum(losses) / workload.batch
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    return step


def _sizes(rows: int, parts: int) -> list[int]:
    return [(rows + part) // parts for part in reversed(range(parts))]
