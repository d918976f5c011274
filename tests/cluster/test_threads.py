"""This module imports no TensorFlow, so that only the workers spend time on that."""

import psutil

import distdispatch as dd
from tests.processes import isolated


def threads_at_steps_20_and_100(strategy):
    from tests.toys import built, dataset, heads

    counts = []
    trainer = dd.Trainer(built(strategy, heads, names="a"), dataset(), steps_per_loop=20)
    trainer.train(100, callbacks=[lambda report: counts.append(psutil.Process().num_threads())])
    return counts[0], counts[-1]


@isolated
def threads_of_each_worker():
    return dd.testing.run_workers(threads_at_steps_20_and_100, timeout=100)


def test_a_worker_gains_no_threads_as_it_steps():
    for early, late in threads_of_each_worker():
        assert late - early < 10  # A timeout on each collective adds about 300.
