"""`distdispatch run`: sets up devices, builds a recipe's job, runs it and reports."""

import contextlib
import json
from collections.abc import Sequence

from absl import flags

from distdispatch.cli import (
    flagfiles,
    job_flags,
    parsing,
    policy_flags,
    recipe_flags,
    recipe_lookup,
    redirects,
    startup,
    summary,
    workers,
)
from distdispatch.cli.errors import UsageError
from distdispatch.engines import ENGINES
from distdispatch.job import Job
from distdispatch.recipes import BUILT_IN
from distdispatch.training import WHEN_EXHAUSTED

USAGE = (
    "distdispatch run [RECIPE] [flags]\n\n"
    "RECIPE is FILE.py:FUNCTION, MODULE:FUNCTION, or one of:\n"
    + "\n".join(
        f"  {name:10} {about}{recipe_flags.describe(name)}" for name, about in BUILT_IN.items()
    )
)
# These say where a run happens and how it is shown, so a replay leaves them to the user.
_NOT_RECORDED = ("json", "verbose", *workers.NOT_RECORDED)


def define_flags(values: flags.FlagValues) -> None:
    def count(name: str, default: int | None, meaning: str, least: int = 1) -> None:
        flags.DEFINE_integer(name, default, meaning, least, flag_values=values)

    def choice(name: str, choices: Sequence[str], meaning: str) -> None:
        flags.DEFINE_enum(name, choices[0], choices, meaning, flag_values=values)

    def switch(name: str, meaning: str) -> None:
        flags.DEFINE_bool(name, False, meaning, flag_values=values)

    flags.DEFINE_string("recipe", "digits", "RECIPE, for flagfiles.", flag_values=values)
    count("steps", None, "Run until this step. Default: the recipe's.", least=0)
    startup.define_devices(values)
    startup.define_determinism(values)
    choice("engine", ENGINES, "How the picked entry is run.")
    switch("jit_compile", "Compile the entries with XLA.")
    flags.DEFINE_string("run_dir", None, "Save here, and resume from here.", flag_values=values)
    count("steps_per_loop", 100, "The steps between reports.")
    count("checkpoint_every", 1000, "The steps between checkpoints.")
    count("keep", 3, "How many checkpoints to keep.")
    choice("when_exhausted", WHEN_EXHAUSTED, "What to do when a source ends.")
    policy_flags.define(values)
    job_flags.define(values)
    workers.define_flags(values)
    switch("json", "Print one JSON object, and nothing else, on standard output.")
    startup.define_verbose(values)


def execute(values: flags.FlagValues, arguments: list[str]) -> None:
    yielding = _set_aside(values, (*job_flags.NAMES, "mixture"))
    rest = parsing.parse_known(values, arguments)
    if named := take_recipe(rest):
        values["recipe"].value = named
    recipe = recipe_lookup.find(values.recipe)
    if recipe.is_built_in:
        rest = _parse_unclaimed(values, yielding, rest, claimed=())
        recipe, rest = recipe.given(recipe_flags.parse(values.recipe, values, rest)), []
    policy_flags.check_name(values)
    startup.parse_devices(values.devices)  # A wrong value fails before TensorFlow loads.
    if workers.launch_if_needed(values, ["run", *arguments]):
        return
    startup.load_tensorflow(values.verbose)
    import keras

    from distdispatch.cli import jobs

    strategy = startup.make_strategy(values)
    with (
        startup.on_first_device(strategy),
        redirects.stdout_to_stderr()
        if values.json or not jobs.is_chief(strategy)
        else contextlib.nullcontext(),
    ):
        # Datasets and initialisers take their seeds from this when they are made.
        keras.utils.set_random_seed(values.seed % 2**32)
        known = set(flags.FLAGS)
        function = recipe.load()
        own = [name for name in flags.FLAGS if name not in known]
        if not recipe.is_built_in:
            rest = _parse_unclaimed(values, yielding, rest, claimed=own)
        own_flags = parse_own_flags(values, own, rest)
        with strategy.scope():
            job = function()
        if not isinstance(job, Job):
            raise TypeError(f"The recipe {values.recipe} returned {job!r}. Return a dd.Job.")
        job = job_flags.applied(job, values)
        steps = jobs.steps_of(job, strategy)
        if job.epochs is None:
            values["steps"].value = steps
        policy = policy_flags.resolve(values, steps, job.policy)
        if values.policy == "annealed":
            values.anneal_steps = vars(policy)["steps"]  # So that a longer replay anneals alike.
        outcome = jobs.run(job, steps, strategy, policy, values, _as_flagfile(values) + own_flags)
    if jobs.is_chief(strategy):
        print(json.dumps(outcome.for_json())) if values.json else summary.show(outcome)


def _as_flagfile(values: flags.FlagValues) -> str:
    lines = []
    for name in values:
        flag = values[name]
        if name not in _NOT_RECORDED:
            repeats = (flag.value or ()) if isinstance(flag, flags.MultiFlag) else [flag.value]
            lines += [flagfiles.to_text({name: value}) for value in repeats]
    return "".join(lines)


def _set_aside(values: flags.FlagValues, names: Sequence[str]) -> flags.FlagValues:
    aside = flags.FlagValues()
    for name in names:
        aside[name] = values[name]
        delattr(values, name)
    return aside


def _parse_unclaimed(
    values: flags.FlagValues, aside: flags.FlagValues, rest: list[str], claimed: Sequence[str]
) -> list[str]:
    """Takes back and sets the flags that were set aside, except those that the recipe defines."""
    aside.remove_flag_values([name for name in claimed if name in aside])
    rest = parsing.parse_known(aside, rest)
    values.append_flag_values(aside)
    return rest


def take_recipe(rest: list[str]) -> str | None:
    """Removes the recipe's name from among the recipe's own flags and their values."""
    for index, argument in enumerate(rest):
        may_be_value = index > 0 and rest[index - 1].startswith("-") and "=" not in rest[index - 1]
        if not argument.startswith("-") and (not may_be_value or ".py:" in argument):
            return rest.pop(index)
    return None


def parse_own_flags(values: flags.FlagValues, names: list[str], rest: list[str]) -> str:
    """Sets the absl flags that the recipe defined, and returns them as lines of a flagfile."""
    own = flags.FlagValues()
    for name in names:
        own[name] = flags.FLAGS[name]
    for name in names:
        if name in values:
            raise UsageError(f"The recipe defines --{name}, which is the launcher's. Rename it.")
    parsing.refuse_extra(parsing.parse_known(own, rest), [*values, *names])
    parsing.parse_known(flags.FLAGS, [])  # Marks them as parsed, and runs their validators.
    return "".join(f"{line}\n" for name in names if (line := own[name].serialize()))
