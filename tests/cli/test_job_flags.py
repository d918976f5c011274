import dataclasses

import pytest
from absl import flags

import distdispatch as dd
from distdispatch.cli import job_flags
from distdispatch.cli.errors import UsageError
from distdispatch.options import Options


def applied(arguments, **fields):
    values = flags.FlagValues()
    job_flags.define(values)
    values(["", *arguments.split()])
    return job_flags.applied(dd.Job({"a": abs}, [], **fields), values)


def test_every_option_has_a_flag():
    assert set(job_flags.OPTIONS) == {field.name for field in dataclasses.fields(Options)}


def test_a_flag_that_is_given_wins_over_the_job_even_with_its_default_value():
    own = {"jit_compile": True, "keep": 5, "picks_per_step": 2, "combine_gradients": "mean"}
    job = applied("--nojit_compile --combine=pcgrad --run_dir=run", train=True, **own)
    assert job.options == Options(keep=5, picks_per_step=2, combine="pcgrad", directory="run")


def test_an_empty_run_dir_turns_saving_off():
    assert applied("--run_dir=", train=True, directory="run").options.directory is None


@pytest.mark.parametrize(
    "flag",
    [
        "--epochs=1",
        "--init_from=a",
        "--eval_every=1",
        "--picks_per_step=2",
        "--combine=mean",
        "--profile=1:2",
    ],
)
def test_a_flag_for_training_is_refused_on_a_job_that_calls(flag):
    with pytest.raises(UsageError, match=f"{flag[2:].split('=')[0]}.* needs a job that trains"):
        applied(flag)
