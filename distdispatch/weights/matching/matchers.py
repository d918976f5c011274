"""The ordered list of matchers, which `load_into`, `init_from` and `merge` all go through."""

import enum
from collections.abc import Callable

from distdispatch.weights.matching import keras_order, layers, names, torch_modules
from distdispatch.weights.matching.match import Match, Model


class Case(enum.Flag):
    """What is being matched."""

    TORCH = enum.auto()  # PyTorch's modules, with any target of a load.
    MODEL = enum.auto()  # Another source, with a Keras model or layer,
    VARIABLES = enum.auto()  # with a list of Keras variables, whose paths name their layers,
    NAMES = enum.auto()  # with a dict, a tf.Module or a list of TensorFlow's variables,
    FILE = enum.auto()  # or with an earlier source of a merge.


# Each one pairs only tensors that those before it have left.
MATCHERS: list[tuple[Callable[[Match], None], Case]] = [
    (torch_modules.by_module, Case.TORCH),
    (names.by_rename, Case.MODEL | Case.VARIABLES),
    (keras_order.by_position, Case.MODEL),
    (layers.by_layer, Case.MODEL | Case.VARIABLES | Case.FILE),
    (names.by_route, Case.NAMES),
    (names.by_name, Case.NAMES),
    (names.by_stored_name, Case.FILE),
    (keras_order.by_optimizer_key, Case.MODEL | Case.VARIABLES),
]


def match(source: Model, target: Model) -> Match:
    """Finds the target's variable for each of the source's tensors that has one.

    Raises:
        ValueError: A name is ambiguous, or layers cannot be told apart.
    """
    found = Match(source, target)
    case = _case_of(found)
    for matcher, cases in MATCHERS:
        if case in cases:
            matcher(found)
    return found


def _case_of(match: Match) -> Case:
    if match.is_merge:
        return Case.FILE
    if match.selection.source.layout == "torch":
        return Case.TORCH
    if match.target.keras_model is not None:
        return Case.MODEL
    return Case.VARIABLES if match.target.has_layers else Case.NAMES
