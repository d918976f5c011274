import numpy as np
import pytest

import distdispatch as dd


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"eval_data": np.ones(3)}, "eval_data needs a job that trains"),
        ({"callbacks": [print]}, "callbacks needs a job that trains"),
        ({"train": True, "on_result": print}, "does not use on_result"),
        ({"train": True, "combine": "mean"}, "use combine_gradients"),
        ({"train": True, "steps": 1, "epochs": 1}, "either steps or epochs"),
        ({"train": True, "keep": 0}, "keep must be a whole number"),
    ],
)
def test_a_setting_that_cannot_apply_is_refused(fields, cause):
    with pytest.raises(ValueError, match=cause):
        dd.Job({"a": abs}, [], **fields)


def test_a_job_that_calls_takes_an_empty_list_of_callbacks():
    assert dd.Job({"a": abs}, [], callbacks=[], combine="mean").options.combine == "sum"
