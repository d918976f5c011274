import pytest
import tensorflow as tf

import distdispatch as dd
from distdispatch.training.data.positions import SavableIterator
from tests.toys import dataset, heads

numbers = tf.data.Dataset.range
PIPELINES = {
    "plain": lambda: numbers(11).shuffle(11, seed=1).batch(4),
    "prefetched": lambda: numbers(11).shuffle(5, seed=1).batch(4).prefetch(2),
    "cached": lambda: numbers(11).cache().shuffle(11, seed=1).batch(4).prefetch(-1),
    "repeated": lambda: numbers(11).shuffle(11, seed=1).batch(4).repeat(2),
    "taken": lambda: numbers(11).shuffle(11, seed=1).take(7).map(tf.negative, 2).batch(3),
    "joined": lambda: numbers(3).concatenate(numbers(8).shuffle(8, seed=1)).batch(4),
    "files": lambda: (
        numbers(4)
        .shuffle(4, seed=1)
        .interleave(lambda i: numbers(3 * i, 3 * i + 3).shuffle(3, seed=2), 2)
        .shuffle(12, seed=3)
        .batch(5)
    ),
}


def take(iterator, count):
    return [next(iterator).numpy().tolist() for _ in range(count)]


@pytest.mark.parametrize("name", PIPELINES)
def test_a_position_saved_at_any_batch_keeps_the_order_of_later_epochs(name):
    expected = take(SavableIterator(PIPELINES[name]().repeat()).iterator, 20)
    if name not in ("joined", "files"):  # Their shuffles open late, and start an epoch further on.
        assert expected == take(iter(PIPELINES[name]().repeat()), 20)
    running = SavableIterator(PIPELINES[name]().repeat())
    for taken in range(10):
        resumed = SavableIterator(PIPELINES[name]().repeat())
        resumed.restore(running.save())
        assert take(resumed.iterator, 10) == expected[taken : taken + 10]
        assert take(running.iterator, 1) == [expected[taken]]


def test_a_shuffle_that_two_sources_share_is_reported(tmp_path, caplog):
    shuffled = dataset().shuffle(3, seed=1)
    dd.Trainer(heads(), shuffled, directory=tmp_path / "one source")
    assert not caplog.text
    dd.Trainer(heads(), {"a": shuffled, "b": shuffled.take(2)}, directory=tmp_path / "two")
    assert caplog.text.count("shares a shuffle") == 1
