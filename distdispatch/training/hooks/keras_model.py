"""The one model that a Keras callback expects, for a Trainer of several entries."""

import types
from collections.abc import Sequence

import keras
import numpy as np

from distdispatch.step.tasks import Task, unique
from distdispatch.training import rates
from distdispatch.training.saving.variables import Inventory


def model_of(tasks: Sequence[Task]) -> keras.Model:
    """Returns the only entry if it is a compiled model, and otherwise all entries as one."""
    if len(tasks) == 1 and hasattr(tasks[0], "model"):
        return tasks[0].model
    return Entries(tasks)


class Entries(keras.Model):
    """Has every entry's weights and optimizers. It cannot be called."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        super().__init__(name="entries")
        self._tasks = lambda: tasks  # In a function, where Keras does not look for layers to save.
        holders = (holder for task in tasks for holder in task.holders)
        self.parts = unique(holder for holder in holders if isinstance(holder, keras.Layer))
        self.built = True

    @property
    def optimizer(self) -> keras.Optimizer | types.SimpleNamespace:
        """The only optimizer, or all of them in the form of a `MultiOptimizer`."""
        optimizers = rates.with_rates(self._tasks())
        return (
            optimizers[0] if len(optimizers) == 1 else types.SimpleNamespace(optimizers=optimizers)
        )

    def get_weights(self) -> list[np.ndarray]:
        return Inventory(self._tasks()).values()

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        inventory = Inventory(self._tasks())
        if len(weights) != len(inventory.variables):
            raise ValueError(
                f"The entries have {len(inventory.variables)} weights; got {len(weights)}."
            )
        inventory.assign(enumerate(weights))

    def save(self, filepath: str, *args: object, **options: object) -> None:
        self.joined().save(filepath, *args, **options)

    def joined(self) -> keras.Model:
        """Returns a functional model with an output for each entry.

        Raises:
            ValueError: An entry is no functional or sequential model, or layers' names clash.
        """
        try:
            models = {task.name: task.model for task in self._tasks()}  # type: ignore[attr-defined]
            inputs = unique(tensor for model in models.values() for tensor in model.inputs)
            outputs = {
                name: model.outputs[0] if len(model.outputs) == 1 else model.outputs
                for name, model in models.items()
            }
            return keras.Model(inputs[0] if len(inputs) == 1 else inputs, outputs, name=self.name)
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(
                "These entries cannot be saved as one .keras model, which takes functional or "
                "sequential models with distinct layer names. Pass save_weights_only=True, or let "
                "dd.Validation keep the best weights."
            ) from error
