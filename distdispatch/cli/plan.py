"""`distdispatch plan`: the mix that weights and a policy give."""

import json
import sys

from absl import flags

from distdispatch.cli import job_flags, mixes, parsing, policy_flags
from distdispatch.cli.errors import UsageError
from distdispatch.cli.tables import print_table
from distdispatch.policies import Policy
from distdispatch.policies.picker import Picker
from distdispatch.policies.planning import names_in, stage_starts
from distdispatch.text import printable

USAGE = "distdispatch plan --weights=en=3067,ru=756 [flags]"
_BAR_WIDTH = 30


def define_flags(values: flags.FlagValues) -> None:
    flags.DEFINE_string("weights", None, "NAME=WEIGHT,NAME=WEIGHT,...", flag_values=values)
    flags.DEFINE_integer("steps", 1000, "The length of the run.", 1, 2**62, flag_values=values)
    flags.DEFINE_integer("first", 20, "How many picks to list.", 0, 10**6, flag_values=values)
    job_flags.define_options(values, ("seed", "picks_per_step", "combine"))
    flags.DEFINE_bool("json", False, "Print one JSON object.", flag_values=values)
    policy_flags.define(values)


def execute(values: flags.FlagValues, arguments: list[str]) -> None:
    parsing.refuse_extra(parsing.parse_known(values, arguments), values)
    policy = policy_flags.resolve(values, values.steps)
    per_step = values.picks_per_step
    try:
        picker = Picker(_weights(values, policy), policy, values.seed, picks_per_step=per_step)
    except ValueError as error:
        raise UsageError(str(error)) from None
    chances = {
        start: dict(zip(picker.names, picker.probabilities(start).tolist(), strict=True))
        for start in stage_starts(policy)
        if start < values.steps
    }
    counts = picker.expected_counts(0, values.steps).tolist()
    expected = dict(zip(picker.names, counts, strict=True))
    listed_steps = min(-(-values.first // per_step), values.steps)
    picks = [picker.names[index] for index in picker.picks(0, listed_steps)]
    if values.json:
        answer = {
            "steps": values.steps,
            "probabilities": chances[0],
            "expected_picks": expected,
            "first_picks": picks[: values.first],
        }
        if per_step > 1:
            answer |= {"picks_per_step": per_step, "combine": values.combine}
        print(json.dumps(answer | ({"stages": chances} if len(chances) > 1 else {})))
        return
    _print_shares({} if values.mixture else picker.weights, chances, expected, values.steps)
    if per_step > 1:
        print(f"Each step has {per_step:,} picks, combined by {values.combine}.")
    steps = (" + ".join(picks[at : at + per_step]) for at in range(0, len(picks), per_step))
    print(f"First picks: {printable(', '.join(steps))}")


def _weights(values: flags.FlagValues, policy: Policy) -> dict[str, float]:
    if values.weights:
        return mixes.read_weights(values.weights)
    if values.mixture:
        return dict.fromkeys(names_in(policy), 1.0)
    raise UsageError(f"--weights is missing. Usage: {USAGE}")


def _print_shares(
    weights: dict[str, float],
    chances: dict[int, dict[str, float]],
    expected: dict[str, float],
    steps: int,
) -> None:
    columns = {"entry": list(expected)}
    if weights:
        columns["weight"] = [f"{weight:g}" for weight in weights.values()]
    for start, stage in chances.items():
        columns[f"at step {start:,}"] = [f"{chance:.2%}" for chance in stage.values()]
    columns[f"picks in {steps:,}"] = [f"{count:,.1f}" for count in expected.values()]
    block = "█" if (sys.stdout.encoding or "").lower().startswith("utf") else "#"
    scale = _BAR_WIDTH / max(expected.values())
    columns[""] = [block * round(count * scale) for count in expected.values()]
    print_table(list(columns), zip(*columns.values(), strict=True), range(1, len(columns) - 1))
