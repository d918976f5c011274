import pytest
from tensorflow.tsl.profiler.protobuf import xplane_pb2

import distdispatch as dd
from tests.toys import assert_identical, dataset, heads, state_of
from tests.training.runs import Crash, crash_at


def profiled_steps(directory):
    """Returns (number, name) for each step in a run's only trace."""
    [path] = directory.glob("tensorboard/plugins/profile/*/*.xplane.pb")
    return sorted(
        (stat.int64_value or stat.uint64_value, plane.event_metadata[event.metadata_id].name)
        for plane in xplane_pb2.XSpace.FromString(path.read_bytes()).planes
        for line in plane.lines
        for event in line.events
        for stat in event.stats
        if plane.stat_metadata[stat.metadata_id].name == "step_num"
    )


def trainer_of(**options):
    models = dict(zip(["a", "c#\n"], heads().values(), strict=True))
    return dd.Trainer(models, dataset(), policy=dd.policies.cycle(), **options), models


@pytest.mark.parametrize("engine", ["py_function", pytest.param("graph", marks=pytest.mark.slow)])
def test_the_trace_names_its_steps_and_changes_no_result(engine, tmp_path):
    trainer, models = trainer_of(engine=engine, directory=tmp_path, profile=(3, 5))
    plain, expected = trainer_of(engine=engine)
    assert trainer.train(8) == plain.train(8)
    assert_identical(state_of(models), state_of(expected))
    assert profiled_steps(tmp_path) == [(3, "train c%23\\n"), (4, "train a"), (5, "train c%23\\n")]


@pytest.mark.slow
def test_an_error_ends_the_trace_and_a_run_that_is_past_it_says_so(tmp_path, caplog):
    options = {"directory": tmp_path, "steps_per_loop": 1, "picks_per_step": 2}
    with pytest.raises(Crash):
        trainer_of(profile=(1, 9), **options)[0].train(9, callbacks=[crash_at(2)])
    assert profiled_steps(tmp_path) == [(1, "train a + c%23\\n")]
    trainer_of(profile=(0, 1), **options)[0].train(2)
    assert "Nothing is profiled: the run is already at step 2" in caplog.text


def test_a_profile_needs_a_directory():
    with pytest.raises(ValueError, match="run's directory"):
        trainer_of(profile=(0, 1))[0].train(2)
