"""Trains several models in threads while they serve predictions."""

import atexit
import collections
import copy
import dataclasses
import functools
import logging
import os
import threading
import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import keras

from distdispatch.devices.local import Devices
from distdispatch.feeding import Feeder, feeder
from distdispatch.feeding.stacking import Item
from distdispatch.group import folder, placing
from distdispatch.group.fitting import Data, Fitter, History
from distdispatch.group.generation import Generation
from distdispatch.group.member import Snapshot
from distdispatch.text import listing, suggestion

Trained = tuple[History, Snapshot]

_logger = logging.getLogger("distdispatch")
_GRACE_SECONDS = 10.0
_open_groups: "weakref.WeakSet[ModelGroup]" = weakref.WeakSet()


@dataclasses.dataclass(frozen=True)
class Prediction:
    """A model's output as NumPy arrays, and the generation whose weights gave it.

    Attributes:
        value: The output, in the nest that the model returns.
        generation: How many generations had finished. 0 means the initial weights.
    """

    value: Item
    generation: int


class _Served(NamedTuple):
    generation: int
    snapshots: dict[str, Snapshot]


class ModelGroup:
    """Trains several models at once, a thread each, and serves the last finished generation.

    Args:
        models: Maps names to compiled Keras models, or to functions that build one.
        devices: As for `mirrored_strategy`. The models take them in turn.

    Raises:
        TypeError: A model is no Keras model.
        ValueError: A model is not compiled or was built in a strategy's scope, or two share
            variables, an optimizer or a metric.

    >>> def build():
    ...     model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    ...     model.compile("sgd", "mse")
    ...     return model
    >>> x = np.ones((8, 2), "float32")
    >>> with dd.ModelGroup({"sum": build}) as group:
    ...     group.learn((x, x.sum(1)), epochs=2)
    ...     len(group.wait()["sum"]["loss"]), group.predict("sum", x).generation
    (2, 1)
    """

    def __init__(self, models: Mapping[str, placing.Buildable], *, devices: Devices = None) -> None:
        self._members = placing.place(models, devices)
        self._fitters = {name: Fitter(member) for name, member in self._members.items()}
        # Replaced as a whole, so that readers need no lock.
        self._served = _Served(0, {name: {} for name in self._members})
        self._training: Generation[Trained] | None = None
        self._histories: dict[str, History] = {}
        self._lock = threading.RLock()
        self._is_closed = False
        _open_groups.add(self)

    @property
    def generation(self) -> int:
        """How many generations have finished."""
        return self._served.generation

    @property
    def is_learning(self) -> bool:
        """Whether a generation is under way."""
        return self._training is not None and not self._training.done.is_set()

    @property
    def models(self) -> dict[str, keras.Model]:
        """The Keras models. They hold the served weights except during a generation."""
        return {name: member.model for name, member in self._members.items()}

    @property
    def devices(self) -> dict[str, str]:
        """Each model's device."""
        return {name: member.device for name, member in self._members.items()}

    def learn(self, data: Data | Mapping[str, Data], **fit_options: Any) -> None:
        """Starts one generation, and returns at once.

        Args:
            data: Maps names to `(x, y)` or to a source of batches; models left out are not
                trained. One value alone is given to all.
            **fit_options: For Keras's `fit`. `validation_data` and `callbacks` may map names to
                values; otherwise each model gets shallow copies of the callbacks.

        Raises:
            RuntimeError: A generation is under way, or the group is closed.
            TypeError: Some data is neither `(x, y)` nor a source of batches.
            ValueError: A name is unknown, or two models share a source that can be read only once.
        """
        sources = dict(data) if isinstance(data, Mapping) else dict.fromkeys(self._members, data)
        with self._lock:
            self._require_idle("learn")
            jobs = {
                name: functools.partial(
                    self._train, name, source, _own_options(name, fit_options, len(sources))
                )
                for name, source in _unshared({n: sources[n] for n in self._known(sources)}).items()
            }
            self._training = Generation(jobs, self._finish)

    def predict(self, name: str, x: Item) -> Prediction:
        """Calls a model with the last finished generation's weights, from any thread.

        Args:
            name: The model.
            x: One batch of inputs: arrays, tensors or SciPy's sparse rows, in any nest.

        Raises:
            ValueError: The name is unknown, or the arrays differ in their number of rows.
        """
        served = self._served
        member = self._members[self._known([name])[0]]
        return Prediction(member.predict(served.snapshots[name], x), served.generation)

    def wait(self, timeout: float | None = None) -> dict[str, History]:
        """Waits for the generation, and returns each model's history.

        Args:
            timeout: The most seconds to wait; `None` waits for ever.

        Raises:
            TimeoutError: Some models still train after `timeout` seconds. They go on.
            FloatingPointError: Training made a weight NaN or infinite.
            Exception: Whatever a model's training raised, with that model's name.
        """
        training = self._training
        if training and not training.wait(timeout):
            raise TimeoutError(
                f"After {timeout:g} s, {listing(training.unfinished)} still train(s)."
            )
        if training and (error := training.error):
            training.error = None
            raise error
        return self._histories

    def save_weights(
        self, directory: str | os.PathLike[str], names: Iterable[str] | None = None
    ) -> None:
        """Saves the served generation as a `.weights.h5` per model, all or nothing, at any time.

        Args:
            directory: The folder. It is made if need be, and other models' files in it stay.
            names: The models to save; `None` means all.

        Raises:
            ValueError: A name is unknown, or a model is not built yet.
        """
        served = self._served
        writers = {
            n: functools.partial(self._members[n].save, served.snapshots[n])
            for n in self._known(names)
        }
        folder.save(Path(directory).expanduser(), served.generation, writers)

    def load_weights(
        self, directory: str | os.PathLike[str], names: Iterable[str] | None = None
    ) -> None:
        """Loads all or nothing. Loading every model also restores `generation`.

        Args:
            directory: A folder that `save_weights` wrote.
            names: The models to load; `None` means all.

        Raises:
            FileNotFoundError: `directory` holds no saved group.
            RuntimeError: A generation is under way.
            ValueError: The folder is damaged, lacks a model, or holds other layers than it has.
        """
        chosen = self._known(names)
        with self._lock, folder.opened(Path(directory).expanduser(), chosen) as (generation, files):
            self._require_idle("load_weights")
            served = self._served
            try:
                for name in chosen:
                    self._members[name].load(files[name])
            except BaseException as error:
                error.add_note(f"Raised in loading model {name!r}. Nothing was loaded.")
                self._finish(None)
                raise
            finally:
                for name in chosen:
                    if self._members[name].refresh_after_load():
                        self._fitters[name].forget_traces()
            snapshots = {name: self._members[name].snapshot() for name in chosen}
            generation = generation if len(chosen) == len(self._members) else served.generation
            self._served = _Served(generation, served.snapshots | snapshots)

    def close(self) -> None:
        """Abandons a generation that is under way. The group can still predict and save."""
        with self._lock:
            self._is_closed, training = True, self._training
        if training and self.is_learning:
            _logger.warning("The group is closing, so it abandons its unfinished generation.")
            training.stop.set()
        if training and not training.wait(_GRACE_SECONDS):
            _logger.warning("%s did not stop: it waits for data.", listing(training.unfinished))

    def __enter__(self) -> "ModelGroup":
        return self

    def __exit__(self, kind: object, error: object, trace: object) -> None:
        self.close()
        if error is None and not self.is_learning:
            self.wait()

    def _train(
        self, name: str, source: Data, options: dict[str, Any], stop: threading.Event
    ) -> Trained:
        return self._fitters[name].fit(source, options, stop), self._members[
            name
        ].checked_snapshot()

    def _finish(self, results: dict[str, Trained] | None) -> None:
        served = self._served
        self._histories = {name: history for name, (history, _) in (results or {}).items()}
        if results is None:
            for name, member in self._members.items():
                member.restore(served.snapshots[name])
        else:
            snapshots = {name: snapshot for name, (_, snapshot) in results.items()}
            self._served = _Served(served.generation + 1, served.snapshots | snapshots)

    def _require_idle(self, action: str) -> None:
        if self.is_learning:
            raise RuntimeError(
                f"Generation {self.generation + 1} is still training. "
                f"Call wait() before {action}()."
            )
        if self._is_closed and action == "learn":
            raise RuntimeError("The group is closed. Call learn() inside its `with` block.")
        self.wait()  # An error that nobody has seen must not be lost.

    def _known(self, names: Iterable[str] | None) -> list[str]:
        if isinstance(names, str):
            names = [names]
        chosen = list(dict.fromkeys(self._members if names is None else names))
        for name in chosen:
            if name not in self._members:
                raise ValueError(
                    f"There is no model {name!r}. {suggestion(str(name), self._members)}"
                )
        if not chosen:
            raise ValueError(f"No model is named. Choose from {listing(self._members)}.")
        return chosen


def _own_options(name: str, options: Mapping[str, Any], models: int) -> dict[str, Any]:
    own = dict(options)
    for key in ("validation_data", "callbacks"):
        if isinstance(own.get(key), Mapping):
            own[key] = own[key].get(name)
        elif key == "callbacks" and own.get(key) and models > 1:
            own[key] = list(map(copy.copy, own[key]))  # A callback belongs to one model.
    return own


def _unshared(sources: dict[str, Data]) -> dict[str, Data]:
    """Gives each model its own pass over a shared stream, or each would get half of it."""
    uses = collections.Counter(map(id, sources.values()))
    for name, source in sources.items():
        if not isinstance(source, (Iterable, keras.utils.PyDataset)) or hasattr(source, "shape"):
            raise TypeError(
                f"The data of {name!r} must be (x, y) or a source of batches; "
                f"got {type(source).__name__}."
            )
        if uses[id(source)] > 1 and isinstance(source, (Iterator, Feeder)):
            if not feeder.is_restartable(source):
                raise ValueError(
                    f"Model {name!r} shares a source that can be read only once. "
                    "Give each model its own."
                )
            sources[name] = _OwnPasses(source)
    return sources


@dataclasses.dataclass(frozen=True)
class _OwnPasses:
    source: Iterable[Item]

    def __iter__(self) -> Iterator[Item]:
        return feeder.read_from(self.source, 0)


@atexit.register
def _close_all() -> None:
    """A thread that is inside TensorFlow when Python ends would abort the process."""
    for group in list(_open_groups):
        group.close()
