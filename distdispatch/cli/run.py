"""`distdispatch run`: sets up devices, builds a recipe's job, runs it and reports."""

import contextlib
import dataclasses
import json

from absl import flags

from distdispatch.cli import (
    flagfiles,
    job_flags,
    policy_flags,
    recipe_lookup,
    redirects,
    startup,
    summary,
    workers,
)

USAGE = f"distdispatch run [RECIPE] [flags]\n\n{recipe_lookup.RECIPES_HELP}"
# These say where a run happens and how it is shown, so a replay leaves them to the user.
_NOT_RECORDED = ("json", "verbose", "profile", *workers.NOT_RECORDED)


def define_flags(values: flags.FlagValues) -> None:
    recipe_lookup.define_flag(values)
    job_flags.define(values)
    policy_flags.define(values)
    startup.define_devices(values)
    startup.define_determinism(values)
    workers.define_flags(values)
    meaning = "Print one JSON object, and nothing else, on standard output."
    flags.DEFINE_bool("json", False, meaning, flag_values=values)
    startup.define_verbose(values)


def execute(values: flags.FlagValues, arguments: list[str]) -> None:
    recipe = recipe_lookup.parse(values, arguments)
    policy_flags.check_name(values)
    startup.parse_devices(values.devices)  # A wrong value fails before TensorFlow loads.
    if workers.launch_if_needed(values, ["run", *arguments]):
        return
    startup.load_tensorflow(values.verbose)
    import keras

    from distdispatch.cli import jobs

    strategy = startup.make_strategy(values)
    is_chief = jobs.is_chief(strategy)
    with (
        startup.on_first_device(strategy),
        redirects.stdout_to_stderr() if values.json or not is_chief else contextlib.nullcontext(),
    ):
        # Datasets and initialisers take their seeds from this when they are made.
        keras.utils.set_random_seed(values.seed % 2**32)
        build = recipe.load(values)
        with strategy.scope():
            job = build()
        job = job_flags.applied(job, values)
        steps = jobs.steps_of(job, strategy)
        policy = policy_flags.resolve(values, steps, job.policy)
        if job.epochs is None:
            values["steps"].value = steps
        if values.policy == "annealed":
            values.anneal_steps = vars(policy)["steps"]  # So that a longer replay anneals alike.
        job = dataclasses.replace(job, steps=steps, epochs=None, policy=policy)
        job_flags.check_profile(job)
        outcome = jobs.run(job, strategy, _as_flagfile(values))
    if is_chief and values.json:
        print(json.dumps(outcome.for_json()))
    elif is_chief:
        summary.show(outcome)


def _as_flagfile(values: flags.FlagValues) -> str:
    left_out = {*_NOT_RECORDED, *job_flags.left_to_the_job(values)}
    return flagfiles.to_text(values[name] for name in values if name not in left_out)
