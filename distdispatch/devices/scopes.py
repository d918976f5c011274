"""Which strategy a job runs under, and whether its variables belong to it."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, TypeAlias

import numpy as np
import tensorflow as tf

from distdispatch.compat import versions

if TYPE_CHECKING:
    import keras

Variable: TypeAlias = "tf.Variable | keras.Variable"


def storage(variable: Variable) -> tf.Variable:
    """Returns the TensorFlow variable behind a Keras variable, or the variable itself."""
    return variable if isinstance(variable, tf.Variable) else variable.value


def copies(variable: Variable) -> Sequence[tf.Variable]:
    """Returns a variable's copy on each device in this process."""
    stored = storage(variable)
    return tuple(getattr(stored, "values", [stored]))


def read(variable: Variable) -> np.ndarray:
    """Returns the first copy's value, without going through another device."""
    copy = copies(variable)[0]
    with tf.device(copy.device):
        return np.asarray(copy.numpy())


def write(variable: Variable, value: np.ndarray) -> None:
    for copy in copies(variable):
        with tf.device(copy.device):
            copy.assign(value, read_value=False)


def variables_of(holder: object) -> list[Variable]:
    """Returns the variables of a model, layer, module, generator or variable; none for the rest."""
    if isinstance(holder, tf.Variable) or isinstance(getattr(holder, "value", None), tf.Variable):
        return [holder]
    if hasattr(holder, "variables"):
        return list(holder.variables)
    return variables_of(holder.state) if hasattr(holder, "state") else []


def mirrors(strategy: tf.distribute.Strategy) -> bool:
    """Whether a variable that is made in its scope has a copy on each of its devices."""
    return isinstance(strategy, _KINDS[:2])


def is_default(strategy: tf.distribute.Strategy) -> bool:
    return not isinstance(strategy, _KINDS)


def choose_strategy(
    strategy: tf.distribute.Strategy | None, variables: Iterable[Variable]
) -> tf.distribute.Strategy:
    """Returns `strategy`, else the current scope's, else the variables', else the default one."""
    versions.require_keras_3()
    if strategy is None:
        owners = (getattr(storage(v), "distribute_strategy", None) for v in variables)
        current = tf.distribute.get_strategy()
        strategy = current if tf.distribute.has_strategy() else next(filter(None, owners), current)
    if (
        not isinstance(strategy, _KINDS)
        and type(strategy).__name__ != "_DefaultDistributionStrategy"
    ):
        raise TypeError(
            "strategy must be a MirroredStrategy, a MultiWorkerMirroredStrategy or a "
            f"OneDeviceStrategy, such as dd.mirrored_strategy(); got {strategy!r}."
        )
    return strategy


def require_in_scope(
    strategy: tf.distribute.Strategy, variables: Iterable[Variable], subject: str
) -> None:
    """Raises if a variable was not made in the strategy's scope. `subject` starts the message."""
    for variable in variables:
        if getattr(storage(variable), "distribute_strategy", None) is not (
            strategy if mirrors(strategy) else None
        ):
            raise ValueError(
                f"{subject} was built outside the strategy's scope, so its variable "
                f"{getattr(variable, 'path', variable.name)!r} is not mirrored on these devices. "
                "Create, build and compile it inside `with strategy.scope():`."
            )


_KINDS = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.OneDeviceStrategy,
)
