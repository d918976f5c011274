"""The Dispatcher and RandomChoice on GPUs. An entry that only copies keeps its values there."""

import operator
import threading
import unittest
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

import distdispatch as dd
from tests.gpu.cases import counted, engines, on_null_gpus, slow_cases

X = np.arange(1, 11, dtype=np.float32).reshape(5, 2)


def on_host(value):
    with tf.device("CPU:0"):
        return tf.constant(value)


def all_sum(x):
    return tf.distribute.get_replica_context().all_reduce("SUM", x)


def dense():
    return keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)])


@pytest.mark.slow
@engines
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["eager", "function"])
@on_null_gpus(4)
def test_shards_go_straight_to_their_own_gpus_and_nothing_to_the_others(engine, wrap):
    strategy = dd.mirrored_strategy(["GPU:2", "GPU:3"])
    with strategy.scope():
        entries = {"plain": lambda x: x * x + x, "traced": tf.function(tf.sin), "model": dense()}
    x = on_host(np.ones((5000, 2), "float32"))
    with counted() as in_all:
        call = wrap(dd.Dispatcher(entries, engine=engine, policy=dd.policies.cycle()))
        with tf.device("CPU:0" if wrap is tf.function else None):  # The user's own function.
            for _ in entries:
                call(x)
            with counted() as counts:
                shapes = [call(x).value.numpy().shape for _ in entries]
    assert shapes == [x.shape] * 3
    assert not in_all.allocations[:2].any() and not in_all.peer_copies.any()
    assert counts.written_bytes[2:4] == pytest.approx(3 * 20_000, abs=100)
    assert counts.reads[:4].tolist() == [0, 0, 3, 3] and counts.launches[2:4].all()


@pytest.mark.slow
@engines
@on_null_gpus(2)
def test_virtual_cpus_beside_gpus_compute_the_true_values(engine):
    strategy = dd.mirrored_strategy(["CPU:0", "CPU:1"])
    with counted() as counts:
        options = {"strategy": strategy, "engine": engine, "combine": "mean"}
        value = dd.Dispatcher({"f": lambda x: tf.reduce_mean(x * 2, 0)}, **options)(X).value
    np.testing.assert_allclose(value, 2 * X.mean(0), rtol=1e-6)
    assert not counts.allocations.any()


@pytest.mark.slow
@engines
@on_null_gpus(2)
def test_without_a_strategy_an_entry_runs_on_the_first_gpu(engine):
    with counted() as counts:
        dd.Dispatcher({"f": tf.sin}, engine=engine)(X)
    assert counts.launches[0] and not counts.allocations[1]


@engines
@on_null_gpus(2)
def test_every_dtype_is_split_and_combined(engine):
    options = {"strategy": dd.mirrored_strategy(), "engine": engine}
    rows = dd.Dispatcher({"f": tf.identity}, **options)
    total = dd.Dispatcher({"f": lambda x: tf.reshape(x, [-1])}, combine="sum", **options)
    for dtype in ("float16", "bfloat16", "float64", "int32", "int64", "uint8", "complex64"):
        x = X.astype(dtype)
        np.testing.assert_array_equal(rows(x).value.numpy(), x, strict=True)
        np.testing.assert_array_equal(total(x[:2]).value.numpy(), x[0] + x[1], strict=True)
    with tf.device("CPU:0"):
        ragged, sparse = tf.ragged.constant([[1.0], [], [2.0, 3.0]]), tf.sparse.from_dense(X[:3])
    same = dd.Dispatcher({"f": lambda *batch: batch}, **options)
    found = same(np.array(["a", "bb", ""]), X[:3] > 2, ragged, sparse).value
    assert found[0].numpy().tolist() == [b"a", b"bb", b""]
    np.testing.assert_array_equal(found[1], X[:3] > 2)
    with tf.device("CPU:0"):
        assert found[2].to_list() == [[1], [], [2, 3]]
        np.testing.assert_array_equal(tf.sparse.to_dense(found[3]), X[:3])


@engines
@on_null_gpus(2)
def test_picks_inside_a_graph_follow_the_plan(engine):
    strategy = dd.mirrored_strategy()
    entries = {"never": tf.identity, "same": tf.identity, "zeros": tf.function(tf.zeros_like)}
    registry = dd.Registry()
    for name, entry in entries.items():
        registry.add(name, entry, weight=float(name != "never"))
    planned, x = dd.plan(registry, 8), on_host(X)

    def dispatcher():
        return dd.Dispatcher(registry, strategy=strategy, engine=engine)

    def fields(dispatch):
        return lambda x: operator.attrgetter("name", "value")(dispatch(x))

    on_replicas, in_map = fields(dispatcher()), dd.Dispatcher(registry, engine=engine)
    run = tf.function(lambda x: strategy.experimental_local_results(strategy.run(on_replicas, [x])))
    function = tf.function(fields(dispatcher()))
    names = tf.data.Dataset.from_tensors(x).repeat(8).map(lambda x: in_map(x).name)
    assert [name.numpy().decode() for name in names] == planned
    for name in planned:
        for picked, value in (function(x), *run(x)):
            assert picked.numpy().decode() == name
            assert np.array_equal(value, X) == (name == "same")


@on_null_gpus(2)
def test_a_plain_entry_inside_strategy_run_stays_on_its_replicas_gpu():
    strategy, devices = dd.mirrored_strategy(), []

    def entry(x):
        devices.append(tf.sin(x).device[-5:])
        return x

    signature = tf.TensorSpec([None, 2])
    dispatch = dd.Dispatcher({"f": entry}, strategy=strategy, output_signature=signature)
    tf.function(lambda x: strategy.run(lambda: dispatch(x).value))(X)
    assert sorted(devices) == ["GPU:0", "GPU:1"]


@engines
@on_null_gpus(2, seconds=30)
def test_a_sum_that_one_gpu_uses_does_not_hang(engine):
    def entry(x):
        total = all_sum(x)
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        return x if tf.get_static_value(replica) else total

    dispatch = dd.Dispatcher({"f": entry}, strategy=dd.mirrored_strategy(), engine=engine)
    np.testing.assert_array_equal(dispatch(X[:2]).value, [X[0] + X[1], X[1]])


@engines
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["plain", "traced"])
@on_null_gpus(2, seconds=30)
def test_an_error_on_one_gpu_is_raised_and_the_next_call_works(engine, wrap):
    def entry(x, flags):
        with tf.control_dependencies([tf.Assert(flags[0] == 1, ["a bad row"])]):
            return all_sum(tf.identity(x))

    dispatch = dd.Dispatcher({"f": wrap(entry)}, strategy=dd.mirrored_strategy(), engine=engine)
    for _ in range(3):
        with pytest.raises(tf.errors.InvalidArgumentError, match="a bad row"):
            dispatch(X[:2], np.int32([1, 0]))
        np.testing.assert_array_equal(dispatch(X[:2], np.int32([1, 1])).value, [X[0] + X[1]] * 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: [dd.mirrored_strategy(2)] * 2,
        lambda: [
            dd.mirrored_strategy(["GPU:0", "GPU:1"]),
            dd.mirrored_strategy(["GPU:2", "GPU:1"]),
        ],
        lambda: [tf.distribute.MirroredStrategy(["GPU:0", "GPU:1"]), dd.mirrored_strategy(2)],
    ],
    ids=["one strategy", "two strategies", "the user's"],
)
@on_null_gpus(3, seconds=60)
def test_threads_never_mix_their_sums(make):
    entries = {"plain": all_sum, "traced": tf.function(all_sum)}
    dispatchers = [dd.Dispatcher(entries, strategy=strategy) for strategy in make()]

    def check(number):
        found = dispatchers[number % 2](X[:2] * number).value
        np.testing.assert_array_equal(found, [(X[0] + X[1]) * number] * 2)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(check, range(150)))


@pytest.mark.parametrize("wrap", [lambda f: f, tf.function], ids=["plain", "traced"])
@on_null_gpus(2, seconds=30)
def test_an_entry_may_wait_for_another_dispatcher(wrap):
    strategy, arrived, answered = dd.mirrored_strategy(), threading.Event(), threading.Event()

    def wait():
        arrived.set()
        answered.wait()

    def waiting(x):
        tf.numpy_function(wait, [], [])
        return x

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(dd.Dispatcher({"f": wrap(waiting)}, strategy=strategy), X)
        arrived.wait()
        second = dd.Dispatcher({"f": wrap(all_sum)}, strategy=strategy)(X[:2])
        answered.set()
    np.testing.assert_array_equal(first.result().value, X)
    np.testing.assert_array_equal(second.value, [X[0] + X[1]] * 2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (lambda: keras.layers.LSTM(4), "cuDNN"),
        (lambda: keras.layers.Bidirectional(keras.layers.GRU(4)), "cuDNN"),
        (lambda: keras.layers.BatchNormalization(synchronized=True), "replicas meet"),
    ],
    ids=["LSTM", "GRU", "BatchNormalization"],
)
@on_null_gpus(2)
def test_what_xla_cannot_run_on_gpus_runs_without_it_and_warns_once(layer, reason):
    with dd.mirrored_strategy().scope():
        model = keras.Sequential([keras.Input((3, 2)), layer()])
    dispatch = dd.Dispatcher({"odd": model}, jit_compile=True)
    with unittest.TestCase().assertLogs("distdispatch") as logs:
        for rows in (4, 6):
            assert len(dispatch(np.ones((rows, 3, 2), "float32"), training=True).value) == rows
    (warning,) = logs.output
    assert "'odd' runs without XLA" in warning and reason in warning


@on_null_gpus(2)
def test_xla_compiles_an_entry_for_each_gpu():
    with dd.mirrored_strategy().scope():
        model = dense()
    with unittest.TestCase().assertNoLogs("distdispatch"), counted() as counts:
        assert dd.Dispatcher({"f": model}, jit_compile=True)(X).value.shape == (5, 2)
    assert counts.launches[:2].all()


@pytest.mark.slow
@pytest.mark.parametrize("per_example", [False, *slow_cases(True)])
@on_null_gpus(2)
def test_random_choice_runs_in_a_model_and_in_a_pipeline(per_example):
    def choice():
        return dd.RandomChoice([keras.layers.Identity(), tf.negative], per_example=per_example)

    with dd.mirrored_strategy().scope():
        model = keras.Sequential([keras.Input((2,)), choice()])
    dispatch = dd.Dispatcher({"f": model})
    with counted() as counts:
        assert dispatch(X, training=True).value.shape == X.shape
    assert counts.launches[:2].all() and not counts.peer_copies.any()
    layer = choice()
    data = tf.data.Dataset.from_tensors(X).repeat(3).map(lambda x: layer(x, training=True))
    assert [np.abs(x).tolist() for x in data] == [X.tolist()] * 3
