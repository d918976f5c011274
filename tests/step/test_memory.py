"""A step that does not fit is named and undone, and the run goes on in micro-batches."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import distdispatch as dd
from tests.step.cut.models import Apply
from tests.toys import arrays, assert_close, built, dataset, heads, state_of, strategy_of


def greedy(x):
    """Fails as an allocator does, if it gets more than two rows."""

    def allocate(rows):
        if len(rows) > 2:
            raise MemoryError
        return np.zeros_like(rows)

    return x + tf.ensure_shape(tf.numpy_function(allocate, [tf.stop_gradient(x)], x.dtype), x.shape)


def entries():
    def middle():
        return [keras.layers.Dropout(0.5), dd.per_row(Apply(greedy))]

    return heads("adam", middle=middle)


@pytest.mark.slow
def test_the_steps_before_are_saved_and_the_run_resumes_in_parts(dd_engine, tmp_path):
    def run(directory, **options):
        models = built(strategy_of(2), entries)
        data = {"a": dataset(arrays(rows=12), 4), "b": dataset(arrays(rows=12), 6)}
        policy = dd.policies.staged({0: dd.policies.mixture({"a": 1}), 3: dd.policies.cycle()})
        dd.Trainer(models, data, policy=policy, directory=directory, **options).train(7)
        return state_of(models)

    with pytest.raises(
        MemoryError, match=r"'b' on a batch of shape .*micro_batch.*shard_optimizer"
    ):
        run(tmp_path, engine=dd_engine)
    (saved,) = tmp_path.glob("checkpoints/*.zip")
    assert int("".join(filter(str.isdigit, saved.stem))) in (3, 4)
    assert_close(run(tmp_path, micro_batch=2), run(None, micro_batch=2))
