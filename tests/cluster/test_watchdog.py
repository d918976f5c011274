"""A worker waits for a stuck peer only so long."""

import functools
import os
import time

import pytest
import tensorflow as tf

import distdispatch as dd
from tests.processes import isolated
from tests.toys import arrays, heads


def wait_for_a_stuck_peer(place):
    """Returns on the chief by raising. The other worker's third batch or step never ends."""
    strategy = dd.cluster_strategy(timeout=8)
    calls = []

    def hang_if(here):
        calls.extend([here] if here == place else [])
        if len(calls) == 3 and os.environ["DISTDISPATCH_LOCAL_WORKER"] == "1":
            time.sleep(1000)
        return 1.0

    def factor(here):
        return tf.ensure_shape(tf.py_function(lambda: hang_if(here), [], tf.float32), ())

    def source():
        while hang_if("source"):
            yield arrays()[0]

    if place == "entry":
        dispatch = dd.Dispatcher(
            {"f": tf.function(lambda x: x * factor("entry"))}, strategy=strategy
        )
        for _ in range(5):
            dispatch(arrays()[0])
    with strategy.scope():
        model = heads(names="a")["a"]
        objective = dd.Objective(
            lambda x: tf.reduce_sum(model(x), 1) * factor("loss"),
            trains=model,
            optimizer=model.optimizer,
        )
    trainer = dd.Trainer({"a": objective}, source())
    trainer.train(1, callbacks=[lambda report: [hang_if("callback") for _ in range(3)]])
    trainer.train(9)


@isolated
def error_of_the_waiting_worker(place):
    with pytest.raises(ConnectionError) as raised:
        dd.testing.run_workers(functools.partial(wait_for_a_stuck_peer, place), timeout=60)
    return str(raised.value)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["source", "loss", "callback", "entry"])
def test_a_peer_that_is_alive_but_stuck_is_given_up(place):
    assert "did not answer in time" in error_of_the_waiting_worker(place)
