"""Calls a Keras callback as `fit` would, with a span of steps for an epoch."""

import contextlib
import dataclasses
import functools
import logging
import math
import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import keras
from keras import callbacks

from distdispatch.step.tasks import Task
from distdispatch.training import rates
from distdispatch.training.hooks import keras_checks, monitors
from distdispatch.training.hooks.attributes import Attributes
from distdispatch.training.hooks.callbacks import SavedCallback, StatefulHook, as_json
from distdispatch.training.hooks.keras_model import model_of
from distdispatch.training.reporting.report import Report
from distdispatch.training.run_state import RunState

_logger = logging.getLogger("distdispatch")
# Settings that Keras, or this module, changes in place.
_NOT_STATE = ("params", "mode", "min_delta", "append", "append_header")
_ONLY_WRITE = (callbacks.CSVLogger, callbacks.RemoteMonitor)


@dataclasses.dataclass(kw_only=True)
class Fit:
    """What the Keras callbacks of one Trainer share."""

    tasks: Sequence[Task]
    run_state: RunState
    steps_per_epoch: int
    request_stop: Callable[[], None]
    directory: Path | None
    has_validation: bool
    is_chief: bool
    logs: dict[str, object] = dataclasses.field(default_factory=dict)
    _step_of_logs: int | None = None

    @functools.cached_property
    def model(self) -> keras.Model:
        return model_of(self.tasks)

    def logs_for(self, report: Report) -> dict[str, object]:
        """Returns one dict for each step, so that a callback sees what earlier ones have added."""
        if self._step_of_logs != report.step:
            self._step_of_logs = report.step
            self.logs = monitors.flattened(report.metrics)
            self.logs |= monitors.flattened(report.evaluation or {}, "val_")
        return self.logs


class KerasHook(StatefulHook):
    callback: callbacks.Callback

    def __init__(
        self,
        callback: callbacks.Callback,
        name: str,
        generation: int,
        saved: SavedCallback,
        fit: Fit,
    ) -> None:
        super().__init__(callback, name, generation, saved)
        self.every = fit.steps_per_epoch
        self._fit = fit
        self._monitor = keras_checks.monitor_of(callback)
        self._is_silent = not fit.is_chief and isinstance(callback, _ONLY_WRITE)
        self._attributes = Attributes(callback, _NOT_STATE)
        self._epoch: int | None = None
        keras_checks.check(callback, fit.model, rates.with_rates(fit.tasks), fit.has_validation)

    @property
    def stopped_at(self) -> int | None:
        stops = self._saved.get("stops", {})
        step, settings = stops.get(str(self.generation), (None, None))
        return step if settings == self._stop_settings() else None

    def begin(self, until_step: int) -> None:
        if self._is_silent:
            return
        state = self._own_saved().get("state")
        if state and state["monitor"] != self._monitor:
            state = None
        if until_step < self.every:
            self._report_no_epoch_end(until_step)
        self.callback.set_model(self._fit.model)
        epochs = math.ceil(until_step / self.every)
        self.callback.set_params({"epochs": epochs, "steps": self.every, "verbose": 0})
        self._fit.model.stop_training = False
        self._begin_training(state)
        if state:
            self._epoch = state["epoch"]
            if hasattr(self.callback, "set_state"):
                self.callback.set_state(as_json(state["own"], self.callback))
            else:
                self._attributes.set_state(state["own"])
        self._keep_state()

    def before_span(self, step: int) -> None:
        if not self._is_silent and self._epoch != step // self.every:
            self._epoch = step // self.every
            self.callback.on_epoch_begin(self._epoch, {})
            self._keep_state()
            self._stop_if_asked(step)

    def __call__(self, report: Report) -> None:
        if self._is_silent:
            return
        logs = self._fit.logs_for(report)
        if self._monitor and self._monitor not in logs and self._names_idle_entry(report):
            return
        if self._monitor:
            monitors.value_of(self._monitor, logs)
        if getattr(self.callback, "monitor_op", False) is None and self.callback.mode == "auto":
            # Keras would look for the metric by name, and knows none that starts with an entry.
            self.callback.mode = monitors.direction(self._monitor or "loss")
        is_inspected = self._fit.directory is not None and not hasattr(self.callback, "set_state")
        with self._attributes.refusing_lost_changes() if is_inspected else contextlib.nullcontext():
            self._end_epoch(report, logs)
        self._keep_state()
        self._stop_if_asked(report.step)

    def end(self, has_finished: bool) -> None:
        if has_finished and not self._is_silent:
            self.callback.on_train_end(self._fit.logs)

    def _report_no_epoch_end(self, until_step: int) -> None:
        message = (
            f"{type(self.callback).__name__} will see no epoch end: an epoch is {self.every} "
            f"steps, and training ends at step {until_step}."
        )
        is_only_saver = isinstance(self.callback, callbacks.ModelCheckpoint)
        if is_only_saver and until_step and self._fit.directory is None:
            raise ValueError(
                f"{message} So nothing would be saved. Lower steps_per_loop, or the validation's "
                "`every` if there is one, or give the Trainer a directory."
            )
        _logger.warning("%s", message)

    def _begin_training(self, state: dict[str, Any] | None) -> None:
        self.callback.on_train_begin({})

    def _end_epoch(self, report: Report, logs: dict[str, object]) -> None:
        with self._files_of_chief_only():
            self.callback.on_epoch_end(report.step // self.every - 1, logs)

    def _state(self) -> dict[str, object]:
        if hasattr(self.callback, "set_state"):
            own = as_json(self.callback.get_state(), self.callback)
        else:
            own = self._attributes.get_state()
        return {"epoch": self._epoch, "monitor": self._monitor, "own": own}

    def _keep_state(self) -> None:
        self._own_saved()["state"] = self._state()

    def _stop_if_asked(self, step: int) -> None:
        if self._fit.model.stop_training:
            self._fit.model.stop_training = False
            self._fit.request_stop()
            if hasattr(self.callback, "patience"):
                stops = self._own_saved().setdefault("stops", {})
                stops[str(self.generation)] = step, self._stop_settings()

    def _stop_settings(self) -> list[object]:
        return [self._monitor, str(getattr(self.callback, "patience", None))]

    def _names_idle_entry(self, report: Report) -> bool:
        entry = (self._monitor or "").rpartition("/")[0]
        return entry in report.counts and entry not in report.metrics

    @contextlib.contextmanager
    def _files_of_chief_only(self) -> Iterator[None]:
        """Other workers save too, into a folder that is removed: reading metrics takes them all."""
        if self._fit.is_chief or not isinstance(self.callback, callbacks.ModelCheckpoint):
            yield
            return
        filepath = self.callback.filepath
        with tempfile.TemporaryDirectory() as folder:
            ending = ".weights.h5" if self.callback.save_weights_only else Path(filepath).suffix
            self.callback.filepath = os.path.join(folder, f"unused{ending}")
            try:
                yield
            finally:
                self.callback.filepath = filepath
