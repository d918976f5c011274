"""The flags that override a training Job's settings.

Recipes often have flags of their own with these names, and those then take their place.
"""

import dataclasses

from absl import flags

from distdispatch.cli.errors import UsageError
from distdispatch.job import Job
from distdispatch.training.step.surgery import COMBINES

NAMES = ("picks_per_step", "combine")


def define(values: flags.FlagValues) -> None:
    meaning = "How many picks make one update. Default: the recipe's."
    flags.DEFINE_integer("picks_per_step", None, meaning, 1, flag_values=values)
    meaning = "How the gradients of a step's picks are joined."
    flags.DEFINE_enum("combine", None, COMBINES, meaning, flag_values=values)


def applied(job: Job, values: flags.FlagValues) -> Job:
    """Returns `job` with the settings that the flags give."""
    given = {name: values[name].value for name in NAMES if name in values}
    given = {name: value for name, value in given.items() if value is not None}
    if given and not job.train:
        raise UsageError(f"--{next(iter(given))} needs a job that trains.")
    if "combine" in given:
        given["combine_gradients"] = given.pop("combine")
    return dataclasses.replace(job, **given) if given else job
