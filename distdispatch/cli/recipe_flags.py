"""The built-in recipes' own flags. Each is an argument of the recipe's `job`."""

from absl import flags

from distdispatch.cli import parsing
from distdispatch.cli.errors import UsageError

# {recipe: {flag: (kind, meaning)}}. Each exists only when its recipe is run.
_FLAGS: dict[str, dict[str, tuple[type, str]]] = {
    "supernet": {"fair": (bool, "Use every layer once in each update.")},
    "text": {
        "data_dir": (str, "A folder with CLINC150's two files and a .conllu treebank."),
        "encoder": (str, "A BERT on the Hugging Face Hub, or its folder."),
        "batch_size": (int, "The queries in a batch."),
        "learning_rate": (float, "The trunk's peak rate."),
    },
}
_REQUIRED = ("data_dir",)


def describe(recipe: str) -> str:
    """Returns a line of help for each of the recipe's flags."""
    return "".join(
        f"\n{'':17}{f'--{name}' + '=' * (kind is not bool):17} {meaning}"
        for name, (kind, meaning) in _FLAGS.get(recipe, {}).items()
    )


def names(recipe: str) -> list[str]:
    return list(_FLAGS.get(recipe, {}))


def parse(recipe: str, values: flags.FlagValues, rest: list[str]) -> dict[str, object]:
    """Adds the recipe's flags to `values`, sets them from `rest`, and returns those given.

    Raises:
        UsageError: `rest` holds anything else, or lacks a flag that the recipe needs.
    """
    own, known = flags.FlagValues(), _FLAGS.get(recipe, {})
    for name, (kind, meaning) in known.items():
        if kind is bool:
            flags.DEFINE_bool(name, None, meaning, flag_values=own)
        elif kind is str:
            flags.DEFINE_string(name, None, meaning, flag_values=own)
        elif kind is int:
            flags.DEFINE_integer(name, None, meaning, lower_bound=1, flag_values=own)
        else:
            flags.DEFINE_float(name, None, meaning, lower_bound=0, flag_values=own)
    parsing.refuse_extra(parsing.parse_known(own, rest), [*values, *own])
    values.append_flag_values(own)
    for name, (_, meaning) in known.items():
        if name in _REQUIRED and not own[name].value:
            raise UsageError(f"The recipe {recipe} needs --{name}. {meaning}")
    return {name: own[name].value for name in known if own[name].value is not None}
