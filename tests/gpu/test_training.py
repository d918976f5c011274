"""The Trainer on GPUs: it never hangs, refuses nothing that CPUs take, and wastes nothing."""

import unittest
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

import distdispatch as dd
from tests.gpu.cases import counted, engines, on_null_gpus, slow_cases
from tests.gpu.replicas import counts_of_a_step, seen_by_each_replica
from tests.toys import arrays, built, dataset, heads

graph_first = pytest.mark.parametrize("engine", ["graph", *slow_cases("py_function")])
BATCH = arrays(rows=8)


def compiled(*layers, shape=(3,), dtype=None, optimizer="sgd", **options):
    model = keras.Sequential([keras.Input(shape, dtype=dtype), *layers])
    model.compile(optimizer, "mse", **options)
    return model


def source_for(engine, *batches):
    """The graph engine loops inside the graph only over a dataset."""
    if engine != "graph":
        return list(batches)
    with tf.device("CPU:0"):
        return tf.data.Dataset.from_tensor_slices(tuple(map(np.stack, zip(*batches, strict=True))))


def trains_and_evaluates(model, batch=BATCH, steps=3, **options):
    """Returns what the GPUs did meanwhile."""
    with counted() as counts:
        trainer = dd.Trainer({"a": model}, source_for(options.get("engine"), batch), **options)
        assert trainer.train(steps).counts == {"a": steps}
        assert "loss" in trainer.evaluate([batch])["a"]
    return counts


def all_sum(x):
    return tf.distribute.get_replica_context().all_reduce("SUM", x)


@engines
@on_null_gpus(4, seconds=60)
def test_one_trace_gives_each_gpu_its_own_variables_and_rows(engine):
    seen = seen_by_each_replica(dd.mirrored_strategy(), engine)
    assert seen == [(10 + replica, [replica]) for replica in range(4)]


# No hangs


@pytest.mark.slow
@graph_first
@on_null_gpus(2, seconds=60)
def test_uneven_and_empty_shards_train_and_evaluate(engine):
    models = built(dd.mirrored_strategy(), heads, "adam", metrics=["mae"])
    trainer = dd.Trainer(models, dataset(), engine=engine, policy=dd.policies.cycle())
    with counted() as counts:
        assert trainer.train(12).counts == {"a": 6, "b": 6}
    assert counts.sums[0] == counts.sums[1] >= 12 and not counts.int32_sums.any()
    assert set(trainer.evaluate(dataset())["b"]) == {"loss", "mae"}


@pytest.mark.slow
@engines
@on_null_gpus(2, seconds=60)
def test_a_model_with_its_own_train_step(engine):
    class Own(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = self.compute_loss(y=data[1], y_pred=self(data[0], training=True))
            self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
            return {"loss": loss}

    with dd.mirrored_strategy().scope():
        model = Own([keras.Input((3,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
    assert trains_and_evaluates(model, engine=engine).sums[:2].min() >= 3


@pytest.mark.slow
@engines
@pytest.mark.parametrize("rows", [99_999, 10])
@on_null_gpus(2, seconds=60)
def test_a_model_that_is_only_an_embedding(engine, rows):
    with dd.mirrored_strategy().scope():
        model = compiled(keras.layers.Embedding(rows, 3), shape=(), dtype="int32")
    counts = trains_and_evaluates(model, (np.arange(8, dtype="int32"), BATCH[0]), engine=engine)
    assert counts.launches[:2].all() and not counts.int32_sums.any()


@pytest.mark.slow
@engines
@on_null_gpus(2, seconds=60)
def test_an_error_on_one_gpu_is_raised_and_a_new_trainer_works(engine):
    strategy = dd.mirrored_strategy()

    def trainer_on(flags):
        with strategy.scope():
            model = compiled(keras.layers.Dense(1))

            def loss(batch):
                x, flags = batch
                with tf.control_dependencies([tf.Assert(flags[0] == 1, ["a bad row"])]):
                    return tf.square(model(tf.identity(x)))[:, 0]

            objective = dd.Objective(loss, trains=model, optimizer=keras.optimizers.SGD())
        batches = [(BATCH[0][:2], np.int32(row)) for row in ([1, 1], flags)]
        return dd.Trainer({"a": objective}, source_for(engine, *batches), engine=engine)

    for flags in ([1, 0], [0, 1]):
        with pytest.raises(tf.errors.InvalidArgumentError, match="a bad row"):
            trainer_on(flags).train(4)
        assert trainer_on([1, 1]).train(4).step == 4
    trainer = trainer_on([1, 1])
    for flags in ([1, 0], [0, 1]):
        with pytest.raises(tf.errors.InvalidArgumentError, match="a bad row"):
            trainer.evaluate([(BATCH[0][:2], np.int32(flags))])
        assert trainer.evaluate([(BATCH[0][:2], np.int32([1, 1]))]) and trainer.train(2).step == 2


@pytest.mark.slow
@engines
@pytest.mark.parametrize(
    "make",
    [*slow_cases(lambda: tf.identity, lambda: tf.function(tf.sin)), lambda: tf.function(all_sum)],
    ids=["plain", "traced", "summing"],
)
@on_null_gpus(2, seconds=60)
def test_a_dispatcher_may_feed_a_trainer_through_a_generator(engine, make):
    strategy = dd.mirrored_strategy()
    dispatch = dd.Dispatcher({"augment": make()}, strategy=strategy)

    def batches():
        for _ in range(3):
            yield dispatch(BATCH[0]).value, BATCH[1]

    specs = tf.TensorSpec([None, 3]), tf.TensorSpec([None, 1])
    data = tf.data.Dataset.from_generator(batches, output_signature=specs)
    trainer = dd.Trainer(built(strategy, heads, names="a"), data, engine=engine)
    assert trainer.train(7).step == 7 and "loss" in trainer.evaluate(data)["a"]
    assert dispatch.step >= 10


@pytest.mark.slow
@engines
@on_null_gpus(2, seconds=60)
def test_a_callback_may_wait_for_a_dispatcher_on_another_thread(engine):
    strategy = dd.mirrored_strategy()
    dispatch = dd.Dispatcher({"sum": tf.function(all_sum)}, strategy=strategy)
    trainer = dd.Trainer(
        built(strategy, heads, names="a"), [BATCH], engine=engine, steps_per_loop=2
    )
    with ThreadPoolExecutor(1) as pool:
        trainer.train(4, callbacks=[lambda report: pool.submit(dispatch, BATCH[0]).result()])
    assert dispatch.step == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: [dd.mirrored_strategy(2), dd.mirrored_strategy(3)],
        *slow_cases(
            lambda: [dd.mirrored_strategy(2)] * 2,
            lambda: [tf.distribute.MirroredStrategy(["GPU:0", "GPU:1"]) for _ in range(2)],
        ),
    ],
    ids=["two strategies", "one strategy", "the user's"],
)
@on_null_gpus(3, seconds=60)
def test_two_threads_train_at_once_and_never_meet_in_a_sum(make):
    # The gradients differ in size, so a sum that paired the two models would fail.
    trainers = []
    for strategy, width, engine in zip(make(), (2, 5), ("py_function", "graph"), strict=True):
        with strategy.scope():
            model = compiled(keras.layers.Dense(width), keras.layers.Dense(1))
        data = source_for(engine, BATCH)
        trainers.append(dd.Trainer({"a": model}, data, engine=engine, steps_per_loop=5))
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda trainer: trainer.train(150).step, trainers)) == [150, 150]


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: dd.mirrored_strategy(1),
        lambda: dd.mirrored_strategy(2, split_gpus=2),
        *slow_cases(
            lambda: tf.distribute.MirroredStrategy(cross_device_ops=tf.distribute.NcclAllReduce()),
            lambda: tf.distribute.OneDeviceStrategy("GPU:1"),
            tf.distribute.get_strategy,
        ),
    ],
    ids=["one GPU", "logical GPUs", "NcclAllReduce", "one device", "no strategy"],
)
@engines
@on_null_gpus(2, seconds=60)
def test_other_strategies_train_and_evaluate(make, engine):
    strategy = make()
    model = built(strategy, heads, names="a", metrics=["mae"])["a"]
    assert trains_and_evaluates(model, strategy=strategy, engine=engine).launches.any()


# No refusals


@pytest.mark.slow
@pytest.mark.parametrize(
    "policy", ["bfloat16", "mixed_float16", *slow_cases("float64", "float16", "mixed_bfloat16")]
)
@on_null_gpus(2)
def test_every_dtype_policy_trains(policy):
    keras.config.set_dtype_policy(policy)
    with dd.mirrored_strategy().scope():
        # The last layer differs, so that one step sums gradients of two types.
        model = compiled(keras.layers.Dense(4), keras.layers.Dense(1, dtype="float32"))
    scales = isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
    assert scales == (policy == "mixed_float16")
    assert trains_and_evaluates(model).sums[:2].min() >= 3


@pytest.mark.slow
@pytest.mark.parametrize("layer", ["LSTM", *slow_cases("GRU")])
@on_null_gpus(2)
def test_a_cudnn_layer_under_xla_runs_uncompiled_with_one_warning(layer):
    with dd.mirrored_strategy().scope():
        model = compiled(getattr(keras.layers, layer)(1), shape=(2, 3))
    with unittest.TestCase().assertLogs("distdispatch", "WARNING") as logs:
        trains_and_evaluates(model, (np.ones((8, 2, 3), "float32"), BATCH[1]), jit_compile=True)
    (warning,) = logs.output
    assert "'a'" in warning and "XLA" in warning


@pytest.mark.slow
@engines
@on_null_gpus(2)
def test_synchronised_statistics_dropout_and_a_random_choice_train(engine):
    with dd.mirrored_strategy().scope():
        model = compiled(
            keras.layers.Dense(4),
            keras.layers.BatchNormalization(synchronized=True),
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.1),
            dd.RandomChoice([keras.layers.Dense(4), keras.layers.Identity()]),
            keras.layers.Dense(1),
        )
    assert trains_and_evaluates(model, engine=engine).sums[:2].min() >= 6


@graph_first
@on_null_gpus(2)
def test_xla_compiles_the_step(engine):
    model = built(dd.mirrored_strategy(), heads, names="a")["a"]
    with unittest.TestCase().assertNoLogs("distdispatch", "WARNING"):
        assert trains_and_evaluates(model, engine=engine, jit_compile=True).sums[:2].min() >= 3


# No waste


@pytest.mark.parametrize(
    ("source", "engine"),
    [
        ("list", "py_function"),
        *slow_cases(("list", "graph"), ("dataset", "py_function"), ("dataset", "graph")),
    ],
)
@on_null_gpus(4)
def test_shards_go_straight_to_their_gpus_and_a_step_reads_once(engine, source, tmp_path):
    models = built(dd.mirrored_strategy(["GPU:2", "GPU:3"]), heads, "adam", metrics=["mae"])
    batch = arrays(rows=4096)
    with tf.device("CPU:0"):
        data = [batch] if source == "list" else tf.data.Dataset.from_tensors(batch).repeat(1000)
    with counted() as in_all:
        options = {"engine": engine, "policy": dd.policies.cycle(), "steps_per_loop": 1000}
        trainer = dd.Trainer(models, data, **options)
        each = counts_of_a_step(trainer)
        trainer.evaluate([batch])
        dd.Trainer(models, data, directory=tmp_path, **options).train(2)
        dd.Trainer(models, data, directory=tmp_path, **options).train(4)
    assert not in_all.allocations[:2].any()
    shard = sum(array.nbytes for array in batch) / 2
    assert each["written_bytes"][2:4] == pytest.approx(shard, rel=0.01)
    assert each["reads"].sum() == 1 and not each["peer_copies"].any()


@pytest.mark.slow
@on_null_gpus(2)
def test_a_warm_up_with_weight_decay_adds_no_read():
    rate = keras.optimizers.schedules.CosineDecay(0.0, 100, warmup_target=1.0, warmup_steps=5)
    with dd.mirrored_strategy().scope():
        optimizer = keras.optimizers.AdamW(rate, global_clipnorm=1.0)
        model = compiled(keras.layers.Dense(1), optimizer=optimizer)
    trainer = dd.Trainer({"a": model}, [BATCH], steps_per_loop=1000)
    assert counts_of_a_step(trainer)["reads"].sum() == 1


@pytest.mark.slow
@on_null_gpus(3)
def test_an_embedding_adds_two_reads_at_most_and_stays_off_other_gpus():
    with dd.mirrored_strategy(["GPU:1", "GPU:2"]).scope():
        table = keras.layers.Embedding(99, 3)
        model = compiled(table, shape=(), dtype="int64", optimizer="adamw")
    with counted() as in_all:
        trainer = dd.Trainer({"a": model}, [(np.arange(8), BATCH[0])], steps_per_loop=1000)
        assert counts_of_a_step(trainer)["reads"].sum() <= 1 + 2 * 2
    assert not in_all.allocations[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "dtype", "clipnorm"),
    [
        ("py_function", "float32", None),
        *slow_cases(("graph", "float32", 1.0), ("py_function", "bfloat16", None)),
    ],
)
@on_null_gpus(2)
def test_gradients_take_little_more_memory_than_the_weights(engine, dtype, clipnorm):
    with dd.mirrored_strategy().scope():
        layers = [keras.layers.Dense(512, use_bias=False, dtype=dtype) for _ in range(24)]
        optimizer = keras.optimizers.SGD(global_clipnorm=clipnorm)
        model = compiled(*layers, shape=(512,), optimizer=optimizer)
    size = sum(tf.as_dtype(dtype).size * np.prod(weight.shape) for weight in model.weights)
    data = source_for(engine, (np.ones((2, 512), "float32"),) * 2)
    trainer = dd.Trainer({"a": model}, data, engine=engine)
    trainer.train(1)
    with counted() as counts:
        trainer.train(4)
    assert 0 < counts.peak_bytes.max() <= 1.3 * size
