import collections
import gc
import itertools
import random
import subprocess
import sys
import threading
import time
import traceback

import keras
import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

import distdispatch as dd
from distdispatch.feeding.feeder import read_from


def eventually(condition):
    deadline = time.monotonic() + 10
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def feeder_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("feeder")}


@pytest.fixture(autouse=True)
def no_thread_is_left():
    before = feeder_threads()
    yield
    eventually(lambda: feeder_threads() <= before or gc.collect() < 0)


@pytest.mark.parametrize(("threads", "capacity"), [(2, 1000), (5, 100)])
def test_counting_threads_fill_the_queue_and_lose_nothing(threads, capacity):
    counter = itertools.count()
    feeder = dd.Feeder(lambda: next(counter), threads=threads, capacity=capacity)
    taken = list(itertools.islice(feeder, 300))
    eventually(lambda: feeder.queued == capacity)
    assert repr(counter) == f"count({300 + capacity})"
    taken += itertools.islice(feeder, capacity)
    feeder.request_stop()
    feeder.join()
    assert len(set(taken)) == len(taken)
    assert len(set(range(len(taken))) - set(taken)) < threads  # These were in the making.
    assert feeder.should_stop() and list(feeder) == []


def test_a_function_is_called_until_it_raises_stop_iteration():
    numbers = iter(range(500))
    with dd.Feeder(lambda: next(numbers), threads=5, capacity=3) as feeder:
        assert sorted(feeder) == list(range(500))


@pytest.mark.parametrize("map_fn", [None, lambda row: row])
def test_batches_run_across_epochs_in_order(map_fn):
    rows = dd.slices([[f"img{i}" for i in range(1, 6)], [1, 2, 3, 4, 5]])
    with dd.Feeder(rows, map_fn=map_fn, batch_size=2, threads=2, capacity=5) as feeder:
        batches = list(itertools.islice(feeder, 8))
    expected = [[1, 2], [3, 4], [5, 1], [2, 3], [4, 5], [1, 2], [3, 4], [5, 1]]
    assert [labels.tolist() for _, labels in batches] == expected
    assert [names.tolist() for names, _ in batches] == [[f"img{i}" for i in e] for e in expected]


def test_a_seeds_shuffle_differs_each_epoch_and_never_changes():
    found = list(dd.slices(np.arange(6), epochs=2, shuffle=True, seed=3))
    orders = [
        np.argsort(np.random.Philox(key=3, counter=epoch << 128).random_raw(6)) for epoch in (1, 2)
    ]
    assert found == np.concatenate(orders).tolist() and found[:6] != found[6:]


@settings(max_examples=40, derandomize=True, deadline=None)
@given(*(st.integers(1, n) for n in (9, 3, 7, 3)), st.integers(0, 12), *[st.booleans()] * 2)
def test_reading_from_any_batch_continues_the_sequence(n, epochs, size, threads, start, drop, maps):
    rows = dd.slices(np.arange(n), epochs=epochs, shuffle=True)
    flat = list(rows)
    expected = [flat[i : i + size] for i in range(0, len(flat), size)]
    expected = [batch for batch in expected if len(batch) == size or not drop]
    options = {"batch_size": size, "threads": threads, "drop_remainder": drop, "capacity": 4}
    with dd.Feeder(rows, map_fn=int if maps else None, **options) as feeder:
        assert [batch.tolist() for batch in read_from(feeder, start)] == expected[start:]
        for _ in range(2):
            assert [batch.tolist() for batch in feeder] == expected


def test_nests_strings_and_bytes_are_stacked():
    Pair = collections.namedtuple("Pair", "x y")
    items = [Pair({"text": t, "raw": b"\1\0", "row": [1, 2]}, None) for t in ("a", "long")]
    (batch,) = dd.Feeder(items, batch_size=2)
    assert {key: value.tolist() for key, value in batch.x.items()} == {
        "text": ["a", "long"],
        "raw": [b"\1\0", b"\1\0"],
        "row": [[1, 2], [1, 2]],
    }
    assert batch.y is None


def test_a_memory_map_is_not_copied(tmp_path):
    table = np.lib.format.open_memmap(tmp_path / "table.npy", "w+", np.float32, (4, 3))
    assert np.shares_memory(next(iter(dd.slices({"x": table})))["x"], table)


def test_map_fn_runs_in_parallel_and_keeps_the_order():
    together = threading.Barrier(4, timeout=10)

    def square(number):
        together.wait()
        time.sleep(0.002 * (3 - number % 4))
        return number**2

    with dd.Feeder(range(20), map_fn=square, threads=4, capacity=4) as feeder:
        assert list(feeder) == [number**2 for number in range(20)]
    assert feeder.wait_seconds > 0


def test_an_error_arrives_with_its_type_and_traceback():
    def decode(number):
        return {0: "a", 1: "b"}[number]

    with pytest.raises(KeyError) as caught, dd.Feeder(range(9), map_fn=decode, threads=3) as feeder:
        list(feeder)
    assert "in decode" in "".join(traceback.format_tb(caught.tb))


@pytest.mark.parametrize("culprit", ["map_fn", "source"])
def test_every_item_before_the_one_that_failed_is_given(culprit):
    def source():
        yield from range(3)
        if culprit == "source":
            raise KeyError(3)
        yield from range(3, 9)

    def slow_until_the_fault(number):
        if number >= 3:
            time.sleep(0.05 * (number == 3))  # A later item fails sooner.
            raise KeyError(number)
        eventually(feeder.should_stop)
        time.sleep(0.02)
        return number

    feeder, seen = dd.Feeder(source(), map_fn=slow_until_the_fault, threads=5), []
    with pytest.raises(KeyError, match="3"):
        seen.extend(feeder)
    assert seen == [0, 1, 2]


def test_containers_of_any_class_are_stacked_as_tuples_and_dicts():
    tokens = collections.UserDict(z=[1, 2], a=collections.deque([3, 4]))
    items = [[tokens, np.ones(1)], ({"a": [5, 6], "z": [7, 8]}, np.ones(1))]
    (batch,) = dd.Feeder(items, batch_size=2)
    assert type(batch) is tuple and list(batch[0]) == ["z", "a"]
    assert [rows.tolist() for rows in batch[0].values()] == [[[1, 2], [7, 8]], [[3, 4], [5, 6]]]
    assert type(next(dd.Feeder(items[:1], batch_size=1))) is tuple
    assert next(iter(dd.slices(collections.UserDict(z=[1, 2])))) == {"z": 1}


@pytest.mark.parametrize("kind", [scipy.sparse.coo_matrix, scipy.sparse.csr_array])
@pytest.mark.parametrize("map_fn", [None, lambda row: row])
def test_sparse_rows_stay_sparse(kind, map_fn):
    batches = dd.Feeder(dd.slices(kind(np.eye(3)), epochs=1), map_fn=map_fn, batch_size=2)
    assert [b.toarray().tolist() for b in batches] == [[[1, 0, 0], [0, 1, 0]], [[0, 0, 1]]]


def test_an_error_that_no_consumer_saw_is_raised_by_join():
    feeder = dd.Feeder([1, 0], map_fn=lambda number: 1 / number)
    assert next(feeder) == 1
    with pytest.raises(ZeroDivisionError):
        feeder.join()


def test_stop_iteration_in_map_fn_is_not_the_end_of_the_data():
    with pytest.raises(RuntimeError, match="map_fn raised StopIteration"):
        list(dd.Feeder([[]], map_fn=lambda item: next(iter(item))))


def test_a_stuck_producer_is_named_and_a_waiting_consumer_is_released():
    entered, release = threading.Event(), threading.Event()

    def read_sensor():
        entered.set()
        release.wait()

    feeder = dd.Feeder(read_sensor)
    threading.Thread(target=lambda: entered.wait() and feeder.request_stop()).start()
    assert list(feeder) == []
    with pytest.raises(TimeoutError, match="feeder-0 is in read_sensor"):
        feeder.join(timeout=0.05)
    release.set()
    feeder.join()


def test_a_forgotten_feeder_ends_its_threads():
    for _ in dd.Feeder(itertools.count(), threads=3):
        assert len(feeder_threads()) >= 3
        break


@pytest.mark.parametrize(
    ("ending", "status"),
    [("pass", 0), ("threading.Timer(0.1, os.kill, (os.getpid(), 2)).start(); next(f)", -2)],
)
def test_neither_exit_nor_ctrl_c_waits_for_a_producer(ending, status):
    code = (
        "import os, signal, threading, time, distdispatch as dd;"
        "signal.signal(2, signal.default_int_handler);"
        f"f = dd.Feeder(lambda: time.sleep(999)).__enter__(); {ending}"
    )
    done = subprocess.run([sys.executable, "-c", code], timeout=20, capture_output=True)
    assert done.returncode == status


@pytest.mark.parametrize(
    ("items", "cause"),
    [
        ([{"x": np.ones(2)}, {"x": np.ones(3)}], r"item\['x'\].*\(2,\).*row 1.*\(3,\)"),
        ([(1, 2), (1, "two")], r"item\[1\].*numbers.*text"),
        ([(1, 2), (1, 2, 3)], r"item 0 .*\(\*, \*\).*item 1 .*\(\*, \*, \*\)"),
    ],
)
def test_items_that_cannot_be_stacked_are_pointed_out(items, cause):
    with pytest.raises(ValueError, match=cause):
        list(dd.Feeder(items, batch_size=2))


def test_arrays_of_unequal_length_are_pointed_out():
    with pytest.raises(ValueError, match=r"arrays\[0\] has 3, arrays\[1\]\['y'\] has 2"):
        dd.slices((np.ones(3), {"y": [1, 2]}))


@pytest.mark.parametrize("seed", range(40))
def test_random_stops_and_faults_leave_a_clean_prefix(seed):
    rng = random.Random(seed)
    fault, stop = rng.randrange(120), rng.randrange(120)

    def work(number):
        time.sleep(rng.random() * 2e-4)
        if number == fault:
            raise LookupError(number)
        if number == stop:
            feeder.request_stop()
        return number

    sizes = {"threads": rng.randint(1, 6), "capacity": rng.randint(1, 9)}
    feeder = dd.Feeder(range(80), map_fn=work, **sizes)
    seen, failed = [], False
    try:
        with feeder:
            seen.extend(feeder)
    except LookupError:
        failed = True
    assert seen == list(range(len(seen))) and len(seen) <= min(fault, stop)
    assert failed or not fault < min(stop, 80) - sizes["threads"]
    assert len(seen) == fault or not fault < 80 <= stop
    assert len(seen) == 80 or min(fault, stop) < 80


@pytest.mark.parametrize("is_finite", [False, True])
def test_keras_fit_takes_a_feeder(is_finite):
    x = np.random.default_rng(0).normal(size=(16, 2)).astype("float32")
    y = x.sum(1)
    models = [keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)]) for _ in range(2)]
    for model in models:
        model.set_weights([np.zeros((2, 1)), np.zeros(1)])
        model.compile("sgd", "mse")
    rows, steps = (dd.slices([x, y], epochs=1), None) if is_finite else (dd.slices([x, y]), 4)
    with dd.Feeder(rows, batch_size=4, threads=2) as feeder:
        models[0].fit(feeder, steps_per_epoch=steps, epochs=3, shuffle=False, verbose=0)
    models[1].fit(x, y, batch_size=4, epochs=3, shuffle=False, verbose=0)
    np.testing.assert_allclose(*(model.get_weights()[0] for model in models), rtol=1e-6)
