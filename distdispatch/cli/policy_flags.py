"""The flags that choose a policy and set it."""

import dataclasses
import inspect
from collections.abc import Callable

from absl import flags

from distdispatch import policies
from distdispatch.cli import mixes
from distdispatch.cli.errors import UsageError
from distdispatch.text import suggestion

_POLICIES = ("weighted", "annealed", "unimax", "cycle", "even", "mixture", "bandit")
# flag: (policy, its argument, kind, meaning)
_SETTINGS: dict[str, tuple[str, str, Callable[..., object], str]] = {
    "temperature": (
        "weighted",
        "temperature",
        flags.DEFINE_float,
        "1 follows the weights, inf is uniform.",
    ),
    "cap": ("weighted", "cap", flags.DEFINE_float, "The most that a weight counts for."),
    "anneal_steps": (
        "annealed",
        "steps",
        flags.DEFINE_integer,
        "Its length; --steps if not given.",
    ),
    "anneal_start": ("annealed", "start", flags.DEFINE_float, "The first exponent (1)."),
    "anneal_end": ("annealed", "end", flags.DEFINE_float, "The last exponent (0.2)."),
    "stages": ("annealed", "stages", flags.DEFINE_integer, "Move in this many stairs."),
    "budget": ("unimax", "budget", flags.DEFINE_float, "The run's length, in the weights' unit."),
    "max_epochs": (
        "unimax",
        "max_epochs",
        flags.DEFINE_float,
        "The most repeats of an entry's data.",
    ),
    "shuffle": ("cycle", "shuffle", flags.DEFINE_bool, "Permute each round."),
    "mixture": (
        "mixture",
        "parts",
        flags.DEFINE_string,
        "Shares in place of the weights, as in (c=1,go=3)=1,prose=2. STEP: starts a new stage.",
    ),
    "reward": ("bandit", "reward", flags.DEFINE_string, "progress or loss."),
    "update_every": (
        "bandit",
        "update_every",
        flags.DEFINE_integer,
        "The steps between updates (50).",
    ),
    "exploration": ("bandit", "exploration", flags.DEFINE_float, "The share spread evenly (0.1)."),
}


def define(values: flags.FlagValues) -> None:
    flags.DEFINE_string("policy", None, f"One of {', '.join(_POLICIES)}.", flag_values=values)
    for flag, (policy, _, kind, meaning) in _SETTINGS.items():
        owners = "weighted and mixture" if flag == "temperature" else policy
        kind(flag, None, f"For {owners}. {meaning}", flag_values=values)


def resolve(
    values: flags.FlagValues, steps: int | None, default: policies.Policy | None = None
) -> policies.Policy:
    """Returns --policy with its settings. Without --policy, the settings adjust `default`."""
    default = default or policies.weighted()
    given = {flag: values[flag].value for flag in _SETTINGS if values[flag].value is not None}
    if values.policy is None and not given:
        return default
    name = values.policy or ("mixture" if "mixture" in given else type(default).__name__.lower())
    check_name(values)
    for flag in given:
        owner = _SETTINGS[flag][0]
        if owner != name and (flag, name) != ("temperature", "mixture"):
            raise UsageError(
                f"--{flag} is a setting of --policy={owner}, and the policy is {name}."
            )
    if "mixture" in given:
        temperature = 1.0 if values.temperature is None else values.temperature
        return mixes.read_mixture(values.mixture, temperature)
    settings: dict[str, object] = {"steps": steps} if name == "annealed" and steps else {}
    if values.policy is None and dataclasses.is_dataclass(default):
        settings = {
            field.name: getattr(default, field.name) for field in dataclasses.fields(default)
        }
    settings |= {_SETTINGS[flag][1]: value for flag, value in given.items()}
    make = getattr(policies, name)
    for flag, (owner, argument, *_) in _SETTINGS.items():
        if owner == name and argument not in settings:
            parameter = inspect.signature(make).parameters[argument]
            if parameter.default is parameter.empty:
                raise UsageError(f"--policy={name} needs --{flag}.")
    try:
        policy: policies.Policy = make(**settings)
    except (TypeError, ValueError) as error:
        raise UsageError(str(error)) from None
    return policy


def check_name(values: flags.FlagValues) -> None:
    if values.policy not in (None, *_POLICIES):
        raise UsageError(
            f"There is no policy {values.policy!r}. {suggestion(values.policy, _POLICIES)}"
        )
