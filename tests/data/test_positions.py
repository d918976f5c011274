"""A saved place in a tf.data pipeline: exact, small, and safe from changes and other readers."""

import base64
import copy
import gc
import json
import zlib
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from distdispatch.data import dataset_stream
from distdispatch.data.dataset_stream import DatasetStream
from distdispatch.data.python_stream import PythonStream
from distdispatch.training.saving import migrations
from tests.data.pipelines import (
    PIPELINES,
    PLAIN,
    Dataset,
    as_lists,
    labelled,
    numbers,
    shuffled,
    take,
)

# What version 0.1.0 gave, with its position after the first 7 batches.
RELEASED = json.loads((Path(__file__).parents[1] / "samples" / "positions-v1.json").read_text())
QUICK = ("shuffled", "cached", "endless", "endless buffer", "filtered", "chained")
NAMES = [
    name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in PIPELINES
]


@pytest.fixture(autouse=True)
def _no_global_seed():
    tf.random.set_seed(None)


@pytest.fixture
def early_records(monkeypatch):
    monkeypatch.setattr(dataset_stream, "FEWEST_BATCHES_RECORDED", 2)


def opened(dataset, place=None, repeats=True):
    stream = DatasetStream("The source", repeats, dataset, 1, is_trained=True)
    if place is not None:
        stream.set_state(migrations.upgraded_position(copy.deepcopy(place), stream))
    return stream


def place_after(count, dataset):
    stream = opened(dataset)
    take(stream, count)
    return stream.get_state()


def one_pass(dataset):
    stream = DatasetStream("The source", False, dataset, 1, is_trained=False)
    return list(map(as_lists, iter(stream.next, None)))


def released_place(name):
    sample = RELEASED[name]
    position = zlib.decompress(base64.b64decode(sample["position"])) or None
    return sample["state"] | {"source": "format 1", "checksums": [], "position": position}


@pytest.mark.parametrize("name", PLAIN)
def test_a_stream_gives_what_tf_data_gives(name):
    expected = list(map(as_lists, PLAIN[name]().repeat().take(12)))
    assert take(opened(PLAIN[name]()), 12) == expected


@pytest.mark.parametrize("name", NAMES)
def test_resuming_after_every_batch_keeps_the_released_order(name, early_records, caplog):
    expected, place = RELEASED[name]["batches"], None
    for taken in range(1, 9):
        stream = opened(PIPELINES[name](), place)
        take(stream, 1)
        place = stream.get_state()
        assert take(stream, 10) == expected[taken : taken + 10]
    # A few numbers that are shuffled before a flat_map count as a list of files.
    recorded = ("endless buffer", "filtered", "sampled", "files", "windowed")
    assert ("record" in place) == (name in recorded)
    assert not caplog.text


@pytest.mark.parametrize("name", [*NAMES, "evaluated"])
def test_a_released_position_goes_on_with_the_same_batches(name, caplog):
    make, expected = PIPELINES.get(name, PLAIN["shuffled"]), RELEASED[name]["batches"]
    stream = opened(make(), released_place(name))
    assert take(stream, 4) == expected[7:11]
    place = stream.get_state()
    stream = opened(make(), place)
    assert take(stream, 9) == expected[11:20]
    if name == "evaluated":  # No count gives its order, so it keeps to records.
        assert stream.get_state()["record"]["read"] == 20
    # A position of that version has no checksums of the batches before it.
    assert ("none to compare with" in caplog.text) == ("python" in name) == bool(caplog.text)
    if name in QUICK[:3]:
        assert "record" not in place


@pytest.mark.parametrize(
    "change", [{"shift": 100}, {"buffer": 5}, {"buffer": 20}, {"dtype": "float32"}], ids=str
)
def test_a_released_position_gives_way_to_changed_data(change, caplog):
    stream = opened(labelled(**change), released_place("labelled"))
    assert take(stream, 6) == list(map(as_lists, labelled(**change).repeat().skip(7).take(6)))
    assert "has changed" in caplog.text and "record" not in stream.get_state()


@pytest.mark.parametrize(
    "ending", [lambda d: d, Dataset.repeat, lambda d: d.filter(lambda _: True)]
)
@pytest.mark.parametrize("cache", [lambda d: d, Dataset.cache])
def test_a_place_does_not_grow_with_the_dataset(cache, ending, early_records):
    state = place_after(3, ending(cache(numbers(3000)).shuffle(3000, seed=1)).batch(2))
    assert len(json.dumps(state)) < 120


def test_corrected_labels_behind_a_cache_and_a_shuffle_are_used_at_once(early_records):
    stream = opened(labelled(shift=100), place_after(4, labelled()))
    assert take(stream, 5) == list(map(as_lists, labelled(100).repeat().skip(4).take(5)))


def test_a_resume_runs_no_map_for_the_batches_that_it_skips():
    def inverse(n):
        return tf.debugging.check_numerics(1 / tf.cast(n, tf.float32), "It was read again")

    def make():
        return numbers(6).map(inverse).repeat().batch(2)

    state = opened(make()).get_state()
    # Element 0 fails, and batch 3e12 + 1 lies a trillion passes on, just after it.
    stream = opened(make(), {**state, "taken": 3 * 10**12 + 1})
    assert take(stream, 1) == [[pytest.approx([1 / 2, 1 / 3])]]


@pytest.mark.parametrize("kind", ["one shuffle read twice", "a map with state", "a late one"])
def test_passes_that_differ_in_other_ways_are_read_again(kind):
    def make():
        if kind != "one shuffle read twice":
            calls = tf.Variable(0, dtype=tf.int64)
            rows = numbers(4).repeat() if kind == "a late one" else numbers(4)
            return rows.map(lambda n: n + calls.assign_add(10)).batch(2)
        once = shuffled(4)
        return Dataset.zip(once, once).batch(2)

    expected = take(opened(make()), 9)
    state = opened(make()).get_state()
    assert take(opened(make(), {**state, "taken": 5}), 4) == expected[5:]


def test_a_stated_length_after_a_shuffle_is_read_and_resumed():
    def make():
        return PLAIN["filtered"]().apply(tf.data.experimental.assert_cardinality(3))

    expected, stream = list(map(as_lists, make().repeat().take(9))), opened(make())
    assert take(stream, 4) == expected[:4]
    assert take(opened(make(), stream.get_state()), 5) == expected[4:]


def test_a_source_that_ends_does_so_after_a_resume_too():
    stream = opened(PLAIN["twice"](), place_after(4, PLAIN["twice"]()), repeats=False)
    assert list(map(as_lists, iter(stream.next, None))) == RELEASED["twice"]["batches"][4:6]


def test_a_resumed_run_saves_records_that_spare_the_next_resume_its_reading(early_records):
    stream = opened(PLAIN["filtered"](), place_after(1, PLAIN["filtered"]()))
    take(stream, 4)
    place = stream.get_state()
    resumed = opened(PLAIN["filtered"](), place)
    assert "record" in place and resumed.get_state() == place


def test_a_record_made_after_reading_ahead_serves_the_next_checkpoint(early_records):
    expected, stream = RELEASED["filtered"]["batches"], opened(PLAIN["filtered"]())
    for taken, recorded in [(3, None), (6, 4), (9, 7)]:
        take(stream, 3)
        stream.put_back(stream.next())
        place = stream.get_state()
        assert place.get("record", {}).get("read") == recorded
        assert take(opened(PLAIN["filtered"](), place), 8) == expected[taken : taken + 8]


def test_a_record_that_tensorflow_cannot_read_is_done_without(early_records):
    state = place_after(5, PLAIN["filtered"]())
    state["record"]["state"] = b"of another version"
    stream = opened(PLAIN["filtered"](), state)
    assert take(stream, 5) == RELEASED["filtered"]["batches"][5:10]


def endless(buffer=5, size=11, seed=1, batch=4, function=tf.identity):
    return numbers(size).repeat().shuffle(buffer, seed=seed).map(function).batch(batch)


CHANGES = {
    "larger buffer": lambda: endless(buffer=9),
    "smaller buffer": lambda: endless(buffer=2),
    "rows": lambda: endless(size=12),
    "seed": lambda: endless(seed=2),
    "batch": lambda: endless(batch=3),
    "dtype": lambda: endless(function=lambda n: tf.cast(n, tf.float32)),
    "structure": lambda: endless(function=lambda n: {"x": n, "y": n}),
    "function": lambda: endless(function=lambda n: n + 1),
    "stage": lambda: endless().shuffle(2, seed=1),
}


@pytest.mark.parametrize("name", CHANGES)
def test_any_change_is_skipped_forward_and_can_be_undone(name, early_records, caplog):
    stream = opened(CHANGES[name](), place_after(3, endless()))
    assert take(stream, 4) == take(opened(CHANGES[name]()), 7)[3:]
    assert caplog.text.count("has changed, so it is skipped forward") == 1
    assert take(opened(endless(), stream.get_state()), 4) == take(opened(endless()), 11)[7:]


def test_a_source_of_another_kind_is_skipped_forward(caplog):
    listed = PythonStream("The source", True, list(np.arange(4).reshape(4, 1)))
    listed.set_state(place_after(6, numbers(4).batch(1)))
    assert take(listed, 1) == [[[2]]]
    assert take(opened(numbers(4).batch(1), listed.get_state()), 2) == [[[3]], [[0]]]
    assert caplog.text.count("has changed") == 2


@pytest.mark.parametrize("name", ["shuffled", "prefetched", "cached order", "chained", "bucketed"])
def test_evaluating_between_batches_changes_no_order(name):
    dataset, found = PIPELINES[name](), []
    stream = opened(dataset)
    for _ in range(8):
        found += take(stream, 1)
        one_pass(dataset)
    assert found == RELEASED[name]["batches"][:8]


def test_streams_of_one_dataset_have_orders_of_their_own_and_resume_in_any_process():
    orders = list(map(as_lists, shuffled().batch(11).repeat(6)))
    dataset = shuffled().batch(11).prefetch(2)
    next(iter(shuffled_once := shuffled().batch(11)))
    assert take(opened(shuffled_once), 1) == orders[1:2]  # As an iterator that is opened now.
    first, second = opened(dataset), opened(dataset)
    assert take(second, 2) == orders[1:3] and take(first, 3) == orders[:3]
    for again in (dataset, shuffled().batch(11).prefetch(2)):
        assert take(opened(again, second.get_state()), 2) == orders[3:5]


def test_a_resumed_cache_is_filled_in_the_first_runs_order_by_whoever_reads_it():
    peeked = PLAIN["cached order"]()
    next(iter(peeked))
    stream = opened(peeked)
    expected = take(stream, 3)
    resumed = opened(dataset := PLAIN["cached order"](), stream.get_state())
    one_pass(dataset)
    assert take(resumed, 3) == expected


def test_a_split_that_a_cache_keeps_stays_apart():
    def split():
        whole = shuffled().cache()
        assert len(list(whole)) == 11
        return whole.skip(4).shuffle(7, seed=2).batch(7), whole.take(4).batch(4)

    trained, held_out = split()
    for stream in (opened(trained), opened(split()[0], place_after(2, trained))):
        assert sorted(take(stream, 1)[0][0] + one_pass(held_out)[0][0]) == list(range(11))


def test_a_shuffle_that_cannot_be_copied_still_resumes(caplog):
    def make():
        return shuffled().map(lambda n: n[None]).sparse_batch(4, [1]).map(tf.sparse.to_dense)

    stream = opened(make(), place_after(4, make()))
    assert take(stream, 4) == list(map(as_lists, make().repeat().skip(4).take(4)))
    assert not caplog.text


def test_shuffled_files_are_read_through_a_copy(tmp_path):
    for index in range(4):
        (tmp_path / f"{index}.txt").write_text(f"{index}a\n{index}b\n")

    def make():
        names = Dataset.list_files(str(tmp_path / "*.txt"), seed=1)
        return tf.data.TextLineDataset(names, num_parallel_reads=2).batch(3)

    stream = opened(dataset := make(), place_after(4, make()))
    one_pass(dataset)
    assert take(stream, 6) == list(map(as_lists, make().repeat().skip(4).take(6)))


class TestFileCaches:
    @pytest.fixture
    def make(self, tmp_path):
        return lambda shift=0: numbers(shift, shift + 6).cache(str(tmp_path / "c[1]")).batch(1)

    def test_saves_and_other_readers_in_the_first_epoch_do_no_harm(self, make):
        first, second, found = opened(make()), opened(make()), []
        for _ in range(8):
            found += take(first, 1) + take(second, 1)
            first.get_state()
            assert len(one_pass(make())) == 6
        assert np.ravel(found).tolist() == [n % 6 for n in range(8) for _ in range(2)]
        assert one_pass(make(100))[0] == [[0]]  # It was filled.

    def test_what_a_killed_run_left_is_cleared(self, make, tmp_path, caplog):
        stream = opened(make())
        take(stream, 2)
        place, left = stream.get_state(), {path: path.read_bytes() for path in tmp_path.iterdir()}
        del stream
        gc.collect()
        for path, content in left.items():
            path.write_bytes(content)
        assert any(path.suffix == ".lockfile" for path in left)
        assert np.ravel(take(opened(make(), place), 6)).tolist() == [2, 3, 4, 5, 0, 1]
        assert one_pass(make(100))[0] == [[0]] and not caplog.text

    def test_another_programs_files_are_left_alone(self, make, caplog):
        other = iter(make())
        next(other)
        assert len(take(opened(make()), 8)) == 8 and "another program" in caplog.text
        assert len(list(other)) == 5 and one_pass(make(100))[0] == [[0]]
