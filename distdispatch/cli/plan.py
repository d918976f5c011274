"""`distdispatch plan`: what will my mix be?"""

import json
import sys

from absl import flags

from distdispatch.cli import parsing, policy_flags
from distdispatch.cli.errors import UsageError
from distdispatch.cli.tables import print_table
from distdispatch.policies.picker import Picker
from distdispatch.text import printable

USAGE = "distdispatch plan --weights=en=3067,ru=756 [flags]"
_BAR_WIDTH = 30


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("weights", None, "NAME=WEIGHT,NAME=WEIGHT,...", flag_values=values)
    flags.DEFINE_integer("steps", 1000, "The length of the run.", 1, 2**62, flag_values=values)
    flags.DEFINE_integer("first", 20, "How many picks to list.", 0, 10**6, flag_values=values)
    flags.DEFINE_bool("json", False, "Print one JSON object.", flag_values=values)
    policy_flags.define(values)


def execute(values: flags.FlagValues, arguments: list[str]) -> None:
    parsing.refuse_extra(parsing.parse_known(values, arguments), values)
    policy = policy_flags.resolve(values, values.steps)
    try:
        picker = Picker(_weights(values.weights), policy, values.seed)
    except ValueError as error:
        raise UsageError(str(error)) from None
    chances = dict(zip(picker.names, picker.probabilities(0).tolist(), strict=True))
    expected = dict(
        zip(picker.names, picker.expected_counts(0, values.steps).tolist(), strict=True)
    )
    picks = [picker.names[index] for index in picker.picks(0, min(values.first, values.steps))]
    if values.json:
        answer = {"probabilities": chances, "expected_picks": expected, "first_picks": picks}
        print(json.dumps({"steps": values.steps, **answer}))
        return
    block = "█" if (sys.stdout.encoding or "").lower().startswith("utf") else "#"
    scale = _BAR_WIDTH / max(expected.values())
    rows = [
        (
            name,
            f"{weight:g}",
            f"{chances[name]:.2%}",
            f"{expected[name]:,.1f}",
            block * round(expected[name] * scale),
        )
        for name, weight in picker.weights.items()
    ]
    print_table(["entry", "weight", "at step 0", f"picks in {values.steps:,}", ""], rows, [1, 2, 3])
    print(f"First picks: {printable(', '.join(picks))}")


def _weights(text: str | None) -> dict[str, float]:
    if not text:
        raise UsageError(f"--weights is missing. Usage: {USAGE}")
    weights = {}
    for pair in filter(str.strip, text.split(",")):
        name, equals, number = (part.strip() for part in pair.rpartition("="))
        if name in weights:
            raise UsageError(f"--weights names {name!r} twice.")
        try:
            weights[name] = float(number if equals else "")
        except ValueError:
            raise UsageError(f"--weights holds {pair!r}. Write NAME=NUMBER.") from None
    return weights
