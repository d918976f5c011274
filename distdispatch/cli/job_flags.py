"""The flags that override a training Job's settings.

Recipes often have flags of their own with these names, and those then take their place.
"""

import dataclasses
from typing import Any

from absl import flags

from distdispatch.cli.errors import UsageError
from distdispatch.job import Job
from distdispatch.step.surgery import COMBINES
from distdispatch.training.hooks.validation import Validation

NAMES = ("epochs", "eval_every", "monitor", "patience", "init_from", "picks_per_step", "combine")


def define(values: flags.FlagValues) -> None:
    meaning = "In place of --steps: run for this many passes over all the data."
    flags.DEFINE_float("epochs", None, meaning, 0, flag_values=values)
    meaning = "The steps between validations, on the recipe's validation data or its eval_data."
    flags.DEFINE_integer("eval_every", None, meaning, 1, flag_values=values)
    meaning = "The ENTRY/METRIC that decides which weights are best."
    flags.DEFINE_string("monitor", None, meaning, flag_values=values)
    meaning = "Stop after this many validations in a row without a new best."
    flags.DEFINE_integer("patience", None, meaning, 0, flag_values=values)
    meaning = "A run or weights file to start a new run from. It may be given several times."
    flags.DEFINE_multi_string("init_from", None, meaning, flag_values=values)
    meaning = "How many picks make one update. Default: the recipe's."
    flags.DEFINE_integer("picks_per_step", None, meaning, 1, flag_values=values)
    meaning = "How the gradients of a step's picks are joined."
    flags.DEFINE_enum("combine", None, COMBINES, meaning, flag_values=values)


def applied(job: Job, values: flags.FlagValues) -> Job:
    """Returns `job` with the settings that the flags give, --steps among them."""
    given: dict[str, Any] = {name: values[name].value for name in NAMES if name in values}
    given = {name: value for name, value in given.items() if value is not None}
    if given and not job.train:
        raise UsageError(f"--{next(iter(given))} needs a job that trains.")
    if "epochs" in given and values.steps is not None:
        raise UsageError("Give either --steps or --epochs. A flagfile may hold one of them.")
    if "epochs" in given or values.steps is not None:
        given |= {"steps": values.steps, "epochs": given.get("epochs")}
    if "combine" in given:
        given["combine_gradients"] = given.pop("combine")
    validation: dict[str, Any] = {
        n: given.pop(n) for n in ("eval_every", "monitor", "patience") if n in given
    }
    if validation:
        given["validation"] = _validation(job, validation)
    return dataclasses.replace(job, **given)


def _validation(job: Job, settings: dict[str, Any]) -> Validation:
    flag = next(iter(settings))
    if "eval_every" in settings:
        settings["every"] = settings.pop("eval_every")
    if job.validation is not None:
        if settings.get("monitor", job.validation.monitor) != job.validation.monitor:
            settings["mode"] = "auto"
        return dataclasses.replace(job.validation, **settings)
    if job.eval_data is None:
        raise UsageError(f"--{flag} needs a recipe whose Job has validation or eval_data.")
    if "every" not in settings:
        raise UsageError(f"--{flag} needs --eval_every, since the recipe does not validate.")
    return Validation(job.eval_data, **settings)
