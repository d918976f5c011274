import contextlib
import gc
import json
import math
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

import distdispatch as dd
from distdispatch.data.dataset_stream import DatasetStream
from distdispatch.data.python_stream import PythonStream
from distdispatch.data.stream import Cancelled, ShardedStream
from tests.data.pipelines import as_lists
from tests.processes import python

ROWS = np.arange(3).reshape(3, 1)
SPEC = tf.TensorSpec([1], tf.int64)


class Indexed(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return ROWS[index]


SOURCES = {
    "list": lambda: list(ROWS),
    "feeder": lambda: dd.Feeder(dd.slices(ROWS[:, 0], epochs=1), batch_size=1),
    "indexed": Indexed,
    "iterable": lambda: dict(enumerate(ROWS)).values(),
    "dataset": lambda: tf.data.Dataset.from_tensor_slices(ROWS),
    "generated": lambda: tf.data.Dataset.from_generator(lambda: ROWS, output_signature=SPEC),
}


def stream_of(source, repeats=True):
    if isinstance(source, tf.data.Dataset):
        return DatasetStream("The source", repeats, source, 1, True)
    return PythonStream("The source", repeats, source)


@pytest.mark.parametrize("kind", SOURCES)
@settings(max_examples=6, deadline=None, derandomize=True, database=None)
@given(st.lists(st.sampled_from(["next", "next", "request", "peek", "back"]), min_size=8))
def test_a_saved_place_lies_before_every_batch_that_was_not_trained(kind, actions):
    stream, held = stream_of(SOURCES[kind]()), []
    for action in actions:
        if action == "next":
            held.append(stream.next(lambda: False))
            assert int(held[-1][0]) == (len(held) - 1) % 3
        elif action == "request":
            stream.request()
        elif action == "peek":
            stream.peek_signature()
        elif held:
            stream.put_back(held.pop())
            assert stream.has_waiting
    state = stream.get_state()
    resumed = stream_of(SOURCES[kind]())
    resumed.set_state(json.loads(json.dumps(state)))
    for one in (stream, resumed):
        assert one.taken == len(held)
        assert [int(one.next()[0]) for _ in range(4)] == [(len(held) + i) % 3 for i in range(4)]


@pytest.mark.parametrize("kind", ["generator", "dataset", "sharded"])
def test_a_blocked_read_can_be_given_up_and_loses_nothing(kind, monkeypatch):
    monkeypatch.setattr("distdispatch.data.stream._GRACE_SECONDS", 0)
    gate = threading.Event()

    def rows():
        yield ROWS[0]
        gate.wait(30)
        yield from ROWS[1:]

    dataset = tf.data.Dataset.from_generator(rows, output_signature=SPEC)
    stream = stream_of(dataset if kind == "dataset" else rows(), repeats=False)
    if kind == "sharded":
        stream, before = ShardedStream(stream, 2), []
    else:
        before = [stream.next()]
    with pytest.raises(Cancelled):
        stream.next(lambda: True)
    assert stream.get_state()["taken"] == stream.taken == len(before)
    gate.set()
    while (batch := stream.next()) is not None:
        before.append(batch)
    assert np.concatenate(tf.nest.flatten([list(b) for b in before]), None).tolist() == [0, 1, 2]


def test_a_read_that_is_only_slow_is_not_given_up():
    def rows():
        is_asked.wait(30)
        yield ROWS[1]

    is_asked = threading.Event()
    assert stream_of(rows(), repeats=False).next(lambda: is_asked.set() or True) is not None


def test_the_error_of_a_requested_read_comes_with_its_batch():
    stream = stream_of(np.array([1 // n]) for n in (1, 0))
    stream.request(2)
    assert int(stream.next()[0]) == 1
    with pytest.raises(ZeroDivisionError):
        stream.next()


def test_flat_batches_and_filled_shards_can_be_put_back():
    stream = stream_of(tf.data.Dataset.from_tensor_slices({"y": ROWS, "x": -ROWS}).skip(1))
    stream.put_back(stream.next_flat())
    assert {key: int(value[0]) for key, value in stream.next().items()} == {"x": -1, "y": 1}
    sharded = ShardedStream(stream_of(list(ROWS), repeats=False), 2)
    for batch in reversed([sharded.next(), sharded.next()]):
        sharded.put_back(batch)
    assert sharded.get_state()["taken"] == 0
    parts = [part.numpy().tolist() for _ in range(2) for part in sharded.next()]
    assert parts == [[0], [1], [2], []] and sharded.next() is None


def test_a_resumed_shard_counts_its_steps_and_takes_a_batch_back():
    sharded, resumed = (ShardedStream(stream_of(list(ROWS)), 2) for _ in range(2))
    sharded.next()
    resumed.set_state(sharded.get_state())
    resumed.put_back(resumed.next())
    assert resumed.taken == 1 and [int(part[0]) for part in resumed.next()] == [2, 0]


def test_a_py_dataset_is_told_of_the_epochs_before_a_resume():
    class Shifting(Indexed):
        shift = 0

        def __getitem__(self, index):
            return ROWS[index] + self.shift

        def on_epoch_end(self):
            self.shift += 10

    stream, resumed = stream_of(Shifting()), stream_of(Shifting())
    for _ in range(7):
        stream.next()
    resumed.set_state(stream.get_state())
    assert [int(resumed.next()[0]) for _ in range(3)] == [21, 22, 30]


def generator(seed):
    rng = np.random.default_rng(seed)
    return (rng.integers(10**9, size=1) for _ in range(99))


class Drawn(Indexed):
    def __init__(self, seed):
        super().__init__()
        self.seed = seed

    def __getitem__(self, index):
        return np.random.default_rng(self.seed and [self.seed, index]).integers(10**9, size=1)


def generated(seed):
    return tf.data.Dataset.from_generator(lambda: generator(seed), output_signature=SPEC)


def shuffled_ragged(seed):
    return tf.data.Dataset.range(99).shuffle(99, seed=seed).map(tf.range).ragged_batch(2)


def noisy_ragged(seed):
    return shuffled_ragged(1).map(lambda rows: rows + tf.random.uniform([], 0, 99, tf.int64, seed))


@pytest.mark.parametrize("make", [generator, Drawn, generated, shuffled_ragged, noisy_ragged])
@pytest.mark.parametrize("seed", [1, None])
@pytest.mark.parametrize("taken", [3, 13])
def test_a_resume_says_that_the_batches_differ_just_when_they_do(make, seed, taken, caplog):
    tf.random.set_seed(None)
    stream, resumed = stream_of(make(seed)), stream_of(make(seed))
    for _ in range(taken):
        stream.next()
    stream.put_back(stream.next())
    resumed.set_state(stream.get_state())
    assert resumed.get_state()["taken"] == taken
    assert (as_lists(resumed.next()) == as_lists(stream.next())) == (seed is not None)
    assert ["gives other batches" in text for text in caplog.messages] == [True] * (seed is None)


def test_a_feeder_that_has_changed_is_skipped_forward(caplog):
    def fed(rows, batch_size):
        return stream_of(dd.Feeder(dd.slices(np.arange(rows), epochs=1), batch_size=batch_size))

    stream, resumed = fed(4, 2), fed(9, 3)
    for _ in range(4):
        stream.next()
    resumed.set_state(stream.get_state())
    assert resumed.next().numpy().tolist() == [3, 4, 5] and "has changed" in caplog.text


def test_lengths():
    lengths = {kind: stream_of(make()).length for kind, make in SOURCES.items()}
    assert lengths == {**dict.fromkeys(SOURCES, 3), "generated": None}
    assert stream_of(SOURCES["dataset"]().repeat()).length == math.inf
    assert stream_of(dd.Feeder(dd.slices(ROWS), batch_size=2)).length == math.inf
    assert stream_of(dd.Feeder(list(ROWS), batch_size=2, drop_remainder=True)).length == 1
    assert stream_of(iter(ROWS)).length is None
    assert ShardedStream(stream_of(list(ROWS)), 2).length == 2


@pytest.mark.parametrize("divisor", [1, 0])
def test_the_reading_thread_ends_with_its_stream(divisor):
    before = set(threading.enumerate())
    stream = stream_of(np.array([1 // n]) for n in [divisor])
    with contextlib.suppress(ZeroDivisionError):
        stream.next(lambda: False)
    threads = set(threading.enumerate()) - before
    del stream
    for thread in [*threads] * 20:
        gc.collect()
        thread.join(0.2)
        if not any(thread.is_alive() for thread in threads):
            break
    assert threads and not any(thread.is_alive() for thread in threads)


BLOCKED = """
import os, sys, threading, time
import numpy as np, tensorflow as tf
import distdispatch as dd
from distdispatch.data.stream import Cancelled
from tests.data.test_stream import SPEC, stream_of

def rows():
    yield np.array([1])
    time.sleep(999)

os.mkfifo(sys.argv[1])
generated = tf.data.Dataset.from_generator(rows, output_signature=SPEC)
piped = tf.data.Dataset.from_tensors(b"").concatenate(tf.data.TextLineDataset(sys.argv[1])).batch(1)
for source in [rows(), dd.Feeder(rows()), generated, generated.prefetch(1), piped]:
    stream = stream_of(source)
    stream.next()
    deadline = time.monotonic() + 0.2
    try:
        stream.next(lambda: time.monotonic() > deadline)
    except Cancelled:
        print(stream.get_state()["taken"], end="")
sys.exit(3)
"""


@pytest.mark.slow
def test_a_program_exits_while_its_sources_are_blocked(tmp_path):
    assert python("-c", BLOCKED, tmp_path / "pipe", status=3, timeout=40).stdout == "11111"
