import itertools
import random
import threading
import traceback

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import distdispatch as dd

two_devices = pytest.mark.parametrize("dd_strategy", [2], indirect=True)
FACTORS = {"a": 1.0, "b": 2.0, "c": 3.0}
X = np.arange(10, dtype=np.float32).reshape(5, 2)


def scalers():
    registry = dd.Registry()
    registry.add("a", lambda x: x * 1.0)
    registry.add("never", lambda x: 1 / 0, weight=0)
    registry.add("b", tf.function(lambda x: x * 2.0), weight=2)
    registry.add("c", keras.layers.Rescaling(3.0))
    return registry


def on_replicas(strategy, dispatch):
    def call(x):
        first, *others = strategy.experimental_local_results(strategy.run(dispatch, args=(x,)))
        for other in others:
            tf.debugging.assert_equal(other.value, first.value)
        return first

    return call


CALLERS = {
    "eager": lambda strategy, dispatch: dispatch,
    "function": lambda strategy, dispatch: tf.function(dispatch),
    "run": on_replicas,
    "function_run": lambda strategy, dispatch: tf.function(on_replicas(strategy, dispatch)),
}


@pytest.mark.parametrize("caller", CALLERS)
def test_picks_equal_the_plan_however_it_is_called(dd_strategy, dd_engine, caller):
    dispatch = dd.Dispatcher(scalers(), strategy=dd_strategy, engine=dd_engine, seed=5)
    call = CALLERS[caller](dd_strategy, dispatch)
    planned = dd.plan(scalers(), 20, seed=5)
    for step, name in enumerate(planned):
        result = call(tf.constant(X))
        assert (result.step, result.name) == (step, name)
        assert result.index == list(scalers()).index(name)
        np.testing.assert_array_equal(result.value, X * FACTORS[name])
    assert dispatch.counts == {name: planned.count(name) for name in scalers()}
    dispatch.step = 10**9
    assert call(tf.constant(X)).name == dd.plan(scalers(), 1, seed=5, start=10**9)[0]


def test_every_device_computes_its_own_shard(dd_strategy, dd_engine):
    with dd_strategy.scope():
        tally = tf.Variable(
            0.0,
            synchronization=tf.VariableSynchronization.ON_READ,
            aggregation=tf.VariableAggregation.SUM,
        )
    entries = {"add": lambda x: tally.assign_add(tf.reduce_sum(x))}
    dd.Dispatcher(entries, strategy=dd_strategy, engine=dd_engine, combine="sum")(X)
    count = dd_strategy.num_replicas_in_sync
    assert [float(v) for v in tally.values] == [s.sum() for s in np.array_split(X, count)]
    assert len({v.device for v in tally.values}) == count


@two_devices
def test_the_default_engine_calls_the_entry_inside_a_py_function(dd_strategy, monkeypatch):
    depth, seen, original = [], [], tf.py_function

    def watched(function, *args):
        return original(lambda: (depth.append(1), function(), depth.pop())[1], *args)

    monkeypatch.setattr(tf, "py_function", watched)
    dispatch = dd.Dispatcher({"a": lambda x: seen.append(len(depth)) or x}, strategy=dd_strategy)
    dispatch(X), dispatch(X)
    assert seen == [1] * 4


@pytest.mark.parametrize("jit", [False, True])
def test_any_batch_gives_what_one_device_gives(dd_strategy, dd_engine, jit):
    options = {"strategy": dd_strategy, "engine": dd_engine, "jit_compile": jit}
    rows = dd.Dispatcher({"f": lambda d, y, scale: (d["x"] * scale, {"y": y[0]}, None)}, **options)
    total = dd.Dispatcher({"f": tf.reduce_sum}, combine="sum", **options)
    mean = dd.Dispatcher({"f": lambda x: tf.reduce_mean(x, 0)}, combine="mean", **options)

    @settings(max_examples=4 if jit else 12, derandomize=True, deadline=None)
    @given(st.integers(1, 9))
    def check(size):
        x = np.random.default_rng(size).normal(size=(size, 3)).astype("float32")
        scale = np.float32([1, 2, size])
        scaled, rest, nothing = rows({"x": x}, [np.arange(size), None], scale=scale).value
        np.testing.assert_allclose(scaled, x * scale)
        assert rest["y"].numpy().tolist() == list(range(size)) and nothing is None
        np.testing.assert_allclose(total(x).value, x.sum(), atol=1e-5)
        np.testing.assert_allclose(mean(x).value, x.mean(0), atol=1e-6)

    check()


def test_strings_ragged_and_sparse_tensors_are_split(dd_strategy, dd_engine):
    def measure(text, ragged, sparse):
        return tf.strings.length(text), ragged * 2, tf.sparse.to_dense(sparse)

    dispatch = dd.Dispatcher({"f": measure}, strategy=dd_strategy, engine=dd_engine)
    batch = np.array(["a", "bb", ""]), tf.ragged.constant([[1], [], [2, 3]])
    lengths, doubled, dense = dispatch(*batch, tf.sparse.from_dense(X[:3])).value
    assert lengths.numpy().tolist() == [1, 2, 0] and doubled.to_list() == [[2], [], [4, 6]]
    np.testing.assert_array_equal(dense, X[:3])


def test_numpy_code_that_rejects_an_empty_shard_still_works(dd_strategy):
    dispatch = dd.Dispatcher({"f": lambda x: np.asarray(x) / np.max(x)}, strategy=dd_strategy)
    np.testing.assert_array_equal(dispatch(X[:1]).value, [[0, 1]])


@two_devices
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function])
def test_combine_none_keeps_each_replicas_value(dd_strategy, dd_engine, wrap):
    dispatch = dd.Dispatcher(scalers(), strategy=dd_strategy, engine=dd_engine, combine="none")
    value = wrap(lambda x: dispatch(x).value)(X)
    assert [len(part) for part in dd_strategy.experimental_local_results(value)] == [3, 2]


@two_devices
@pytest.mark.parametrize("signature", [None, tf.TensorSpec([5, 2])])
def test_a_plain_function_stays_python_inside_a_tf_function(dd_strategy, signature):
    noisy = {"f": lambda x: (x.numpy() if signature else x) + random.random()}
    dispatch = dd.Dispatcher(noisy, strategy=dd_strategy, output_signature=signature)
    call = tf.function(lambda x: dispatch(x).value)
    assert call.get_concrete_function(X).structured_outputs.shape == (5, 2)
    assert len({float(call(X)[0, 0]) for _ in range(4)}) == 4


@two_devices
@pytest.mark.parametrize("rows", [5, None])
def test_static_shapes_survive(dd_strategy, dd_engine, rows):
    dispatch = dd.Dispatcher(scalers(), strategy=dd_strategy, engine=dd_engine)
    graph = tf.function(dispatch).get_concrete_function(tf.TensorSpec([rows, 2]))
    assert graph.structured_outputs.value.shape.as_list() == [rows, 2]


def test_one_trace_of_dataset_map_reaches_every_entry(dd_engine):
    dispatch = dd.Dispatcher(scalers(), engine=dd_engine)
    names = tf.data.Dataset.from_tensors(X).repeat(30).map(lambda x: dispatch(x).name)
    assert [name.numpy().decode() for name in names] == dd.plan(scalers(), 30)


@two_devices
def test_tracing_stops_though_the_batch_size_varies(dd_strategy, dd_engine):
    traces = []
    entries = {name: tf.function(lambda x, name=name: traces.append(name) or x) for name in "ab"}
    cycle = dd.policies.cycle()
    dispatch = dd.Dispatcher(entries, strategy=dd_strategy, engine=dd_engine, policy=cycle)
    dispatch(X)
    assert set(traces) == ({"a"} if dd_engine == "py_function" else {"a", "b"})
    for size in range(1, 12):
        dispatch(np.ones((size, 2), "float32"))
    assert sorted(traces) == ["a", "a", "b", "b"]  # Once for each replica.
    for width in range(3, 12):
        dispatch(np.ones((4, width), "float32"))
    assert len(traces) == 8


@two_devices
def test_control_flow_and_all_reduce_work_in_an_entry(dd_strategy, dd_engine):
    @tf.function
    def centred(x):
        total = tf.distribute.get_replica_context().all_reduce("SUM", tf.reduce_sum(x))
        if total > 0:
            x -= total
        return x

    value = dd.Dispatcher({"f": centred}, strategy=dd_strategy, engine=dd_engine)(X).value
    np.testing.assert_array_equal(value, X - X.sum())


@two_devices
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function])
def test_seeded_draws_differ_everywhere_and_repeat_on_a_rerun(dd_strategy, dd_engine, wrap):
    def draws():
        tf.random.set_seed(1)
        entries = {name: tf.function(lambda: tf.random.uniform([1])) for name in "ab"}
        cycle = dd.policies.cycle()
        call = wrap(dd.Dispatcher(entries, strategy=dd_strategy, engine=dd_engine, policy=cycle))
        return [number for _ in range(4) for number in call().value.numpy().tolist()]

    try:
        first = draws()
        assert len(set(first)) == 8 and draws() == first
    finally:
        tf.random.set_seed(None)


@two_devices
def test_replicas_draw_different_dropout_masks(dd_strategy):
    with dd_strategy.scope():
        dropout = keras.layers.Dropout(0.5)
    first, second = dd.Dispatcher({"f": dropout})(np.ones((2, 64), "float32"), training=True).value
    assert (first.numpy() != second.numpy()).any()
    dd.testing.assert_replicas_equal(dropout)


@two_devices
@pytest.mark.parametrize("where", ["eager", "around_function", "inside_function"])
def test_a_gradient_is_never_silently_missing(dd_strategy, dd_engine, where):
    with dd_strategy.scope():
        w = tf.Variable(1.0)
    dispatch = dd.Dispatcher({"f": lambda x: x * w}, strategy=dd_strategy, engine=dd_engine)

    def gradient(call):
        with tf.GradientTape() as tape:
            y = call(X).value
        return tape.gradient(y, w)

    with pytest.raises(RuntimeError, match=r"dd\.Trainer.*dd\.RandomChoice"):
        if where == "inside_function":
            tf.function(gradient)(dispatch)
        else:
            gradient(dispatch if where == "eager" else tf.function(dispatch))


@two_devices
def test_gradients_inside_strategy_run_are_right(dd_strategy, dd_engine):
    with dd_strategy.scope():
        w = tf.Variable(1.0)
    entries = {"f": lambda x: x * w, "g": lambda x: 2 * x * w}
    cycle = dd.policies.cycle()
    dispatch = dd.Dispatcher(entries, strategy=dd_strategy, engine=dd_engine, policy=cycle)

    def gradient():
        with tf.GradientTape() as tape:
            y = dispatch(X).value
        return tape.gradient(y, w)

    step = tf.function(lambda: dd_strategy.reduce("MEAN", dd_strategy.run(gradient), None))
    assert [float(step()), float(step())] == [X.sum(), 2 * X.sum()]


@two_devices
def test_calls_that_tensorflow_cannot_run_are_explained(dd_strategy):
    dispatch = dd.Dispatcher(scalers(), strategy=dd_strategy)
    with pytest.raises(RuntimeError, match=r"XLA.*RandomChoice"):
        tf.function(dispatch, jit_compile=True)(X)

    def maybe(x):
        return tf.cond(x[0, 0] > 0, lambda: dispatch(x).value, lambda: x)

    with pytest.raises(RuntimeError, match=r"control flow(.|\n)*RandomChoice"):
        tf.function(lambda x: dd_strategy.run(maybe, args=(x,)))(tf.constant(X))
    with pytest.raises(ValueError, match="XLA cannot compile entry 'text'"):
        dd.Dispatcher({"text": tf.strings.as_string}, strategy=dd_strategy, jit_compile=True)(X)


@two_devices
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function])
@pytest.mark.parametrize("kind", [KeyError, StopIteration])
def test_an_exception_keeps_its_type_and_the_dispatcher_goes_on(dd_strategy, dd_engine, wrap, kind):
    def fragile(x, fail):
        if fail:
            raise kind("mine")
        return x

    dispatch = dd.Dispatcher({"f": wrap(fragile)}, strategy=dd_strategy, engine=dd_engine)
    with pytest.raises(kind, match="mine") as caught:
        dispatch(X, fail=True)
    assert caught.type is kind and "fragile" in "".join(traceback.format_tb(caught.tb))
    np.testing.assert_array_equal(dispatch(X, fail=False).value, X)


@two_devices
@pytest.mark.parametrize("wrap", [lambda f: f, tf.function])
def test_sixteen_threads_share_one_dispatcher(dd_strategy, dd_engine, wrap):
    double = tf.function(lambda x: x * 2.0)
    entries = {"a": lambda x: double(x) / 2, "b": double}
    call = wrap(dd.Dispatcher(entries, strategy=dd_strategy, engine=dd_engine))
    results = [[] for _ in range(16)]

    def work(number):
        results[number] += [(call(tf.constant(X + number)), number) for _ in range(8)]

    threads = [threading.Thread(target=work, args=(i,), daemon=True) for i in range(16)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    ordered = sorted(itertools.chain(*results), key=lambda pair: int(pair[0].step))
    for name, (result, number) in zip(dd.plan(entries, 128), ordered, strict=True):
        np.testing.assert_array_equal(result.value, (X + number) * FACTORS[name])


def test_a_plain_entry_inside_a_tf_function_may_call_another_such_function():
    inner = tf.function(dd.Dispatcher({"double": lambda x: 2 * x}))
    inner.get_concrete_function(tf.TensorSpec(X.shape))
    outer = tf.function(dd.Dispatcher({"f": lambda x: inner(x).value + 1}))
    found = []
    thread = threading.Thread(target=lambda: found.append(outer(X).value), daemon=True)
    thread.start()
    thread.join(30)
    np.testing.assert_array_equal(found, [2 * X + 1])


@two_devices
def test_an_entry_whose_replicas_meet_runs_without_xla_and_warns_once(dd_strategy, caplog):
    def centred(x):
        return x - tf.distribute.get_replica_context().all_reduce("SUM", tf.reduce_sum(x))

    dispatch = dd.Dispatcher({"f": centred}, strategy=dd_strategy, jit_compile=True)
    for _ in range(2):
        np.testing.assert_array_equal(dispatch(X).value, X - X.sum())
    assert caplog.text.count("'f' runs without XLA") == 1


@two_devices
@pytest.mark.parametrize(
    ("entry", "batch", "combine", "cause"),
    [
        (tf.add, (X, X[:3]), "concat", r"leading dimensions that disagree.*\(5, 2\), \(3, 2\)"),
        (tf.add, (X, 2.0), "concat", "scalar.*by keyword"),
        (tf.reduce_sum, (X,), "concat", "'f' returned a scalar"),
        (tf.transpose, (X,), "concat", r"'f' returned float32 \(2, 3\) on one replica"),
        (tf.strings.as_string, (X,), "sum", "'f' returned string values"),
        (lambda x: object(), (X,), "concat", "'f' returned a object"),
    ],
)
def test_bad_batches_and_outputs_are_explained(dd_strategy, entry, batch, combine, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        dd.Dispatcher({"f": entry}, strategy=dd_strategy, combine=combine)(*batch)


@two_devices
def test_outputs_may_differ_eagerly_but_not_in_a_graph(dd_strategy, dd_engine):
    entries = {"wide": lambda x: x, "narrow": lambda x: x[:, :1]}
    options = {"strategy": dd_strategy, "engine": dd_engine, "policy": dd.policies.cycle()}
    dispatch = dd.Dispatcher(entries, **options)
    assert [dispatch(X).value.shape[1] for _ in range(2)] == [2, 1]
    with pytest.raises(ValueError, match=r"'narrow' returns.*but entry 'wide' returns"):
        tf.function(dispatch)(X)
    call = tf.function(dd.Dispatcher(entries, output_signature=tf.TensorSpec([5, None]), **options))
    assert [call(X).value.shape[1] for _ in range(2)] == [2, 1]


@two_devices
def test_a_model_must_be_built_in_the_scope_and_gives_its_strategy(dd_strategy):
    def build():
        return keras.Sequential([keras.Input((2,)), keras.layers.Dense(3)])

    with pytest.raises(ValueError, match="'outside' was built outside the strategy's scope"):
        dd.Dispatcher({"outside": build()}, strategy=dd_strategy)
    with dd_strategy.scope():
        model = build()
    parts = dd.Dispatcher({"inside": model}, combine="none")(X).value.values
    np.testing.assert_allclose(np.concatenate(parts), X @ model.get_weights()[0], rtol=1e-5)
