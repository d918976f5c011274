"""Notices that entries were frozen, unfrozen, compiled again or given LoRA."""

from collections.abc import Sequence

import keras

from distdispatch.compat import keras as keras_compat
from distdispatch.step.tasks import Task, Variable, identities


class Changes:
    """Remembers what each entry's trace depends on, in a form that is quick to compare."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._seen = {task.name: _Look(task) for task in tasks}

    def since_last(self) -> list[Task]:
        """Returns the entries that have changed."""
        changed = [look.task for look in self._seen.values() if look.has_changed()]
        self._seen.update({task.name: _Look(task) for task in changed})
        return changed


class _Look:
    def __init__(self, task: Task) -> None:
        self.task = task
        self._layers: list[keras.Layer] = task.layers
        self._variables: list[Variable] = task.variables
        self._compiled = task.compiled_with()  # Held, so that no new object gets one of their ids.
        self._state = self._now()

    def has_changed(self) -> bool:
        return self._now() != self._state

    def _now(self) -> tuple[object, ...]:
        return (
            identities(self.task.compiled_with()),
            [variable.trainable for variable in self._variables],
            [(layer.trainable, keras_compat.count_own_weights(layer)) for layer in self._layers],
        )
