"""`distdispatch check`: whether a recipe trains on several devices as it does on one."""

import contextlib
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING

from absl import flags

from distdispatch.cli import job_flags, recipe_lookup, redirects, startup
from distdispatch.cli.errors import UsageError
from distdispatch.cli.tables import print_table
from distdispatch.text import listing, printable

if TYPE_CHECKING:
    import tensorflow as tf

    from distdispatch.testing.comparison import Verdict

USAGE = f"distdispatch check [RECIPE] [flags]\n\n{recipe_lookup.RECIPES_HELP}"


def define_flags(values: flags.FlagValues) -> None:
    recipe_lookup.define_flag(values)
    flags.DEFINE_integer("steps", 3, "The steps that each entry trains.", 1, flag_values=values)
    job_flags.define_options(values, job_flags.STEP_OPTIONS)
    startup.define_devices(values)
    meaning = "The largest difference that passes, as a fraction of what a step changes."
    flags.DEFINE_float("rtol", 1e-4, meaning, 0, 0.99, flag_values=values)
    flags.DEFINE_bool("json", False, "Print one JSON object.", flag_values=values)
    startup.define_verbose(values)


def execute(values: flags.FlagValues, arguments: list[str]) -> None:
    recipe = recipe_lookup.parse(values, arguments)
    startup.parse_devices(values.devices)  # A wrong value fails before TensorFlow loads.
    startup.load_tensorflow(values.verbose)
    from distdispatch.devices.cluster.strategy import replica_names
    from distdispatch.testing.comparison import compare

    strategy = _strategy(values)
    with redirects.stdout_to_stderr() if values.json else contextlib.nullcontext():
        build = recipe.load(values)
        verdicts = compare(
            lambda: job_flags.with_options(build(), values, job_flags.STEP_OPTIONS),
            strategy,
            values.steps,
            values.rtol,
        )
    (_print_json if values.json else _show)(verdicts, replica_names(strategy))
    if differing := [entry for entry, verdict in verdicts.items() if verdict.variables]:
        count = strategy.num_replicas_in_sync
        raise RuntimeError(f"On {count} devices, {listing(differing)} did not train as on one.")


def _strategy(values: flags.FlagValues) -> "tf.distribute.MirroredStrategy":
    strategy = startup.local_strategy(values)
    if strategy.num_replicas_in_sync < 2:
        raise UsageError(
            "check needs two devices or more. With one GPU, give --split_gpus=2 or "
            "--devices=CPU:0,CPU:1."
        )
    return strategy


def _print_json(verdicts: Mapping[str, "Verdict"], devices: list[str]) -> None:
    entries = {
        name: {
            "same": not verdict.variables,
            "difference": verdict.difference,
            "variables": verdict.variables,
            "causes": verdict.causes,
            "warnings": verdict.hints,
        }
        for name, verdict in verdicts.items()
    }
    same = all(entry["same"] for entry in entries.values())
    print(json.dumps({"same": same, "devices": devices, "entries": entries}))


def _show(verdicts: Mapping[str, "Verdict"], devices: list[str]) -> None:
    print(f"{devices[0]} against {', '.join(devices)}\n")
    rows = [
        (name, "differs" if verdict.variables else "same", f"{verdict.difference:.1e}")
        for name, verdict in verdicts.items()
    ]
    print_table(["Entry", "Result", "Difference"], rows, numeric=[2])
    for name, verdict in verdicts.items():
        if verdict.variables:
            print("", *map(printable, verdict.explained(name).splitlines()), sep="\n")
        for hint in () if verdict.variables else verdict.hints:
            print(printable(f"Entry {name!r} was the same in these steps, although {hint}"))
