"""Tells optimizer state from weights where a file holds only names."""

import re
from collections.abc import Container

_SLOT = re.compile(
    r"(.+)/(Adam|AdamW|AdaMax|Nadam|Momentum|RMSProp|Adagrad|Adadelta|Ftrl|adam_[mv])(_\d+)?"
)
_STATE = re.compile(r"(^|/)(beta[12]_power(_\d+)?$|\.OPTIMIZER_SLOT/|optimizer(_weights)?/)")


def is_optimizer_name(name: str, names: Container[str]) -> bool:
    slot = _SLOT.fullmatch(name)
    if slot and slot[1] in names:
        return True
    # A Keras 3 optimizer lists the model's own variables, which may be stored under it.
    return bool(_STATE.search(name)) and "/_trainable_variables/" not in name
