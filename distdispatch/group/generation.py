"""One round of training: a thread for each model, which all finish or all give up."""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Generic, TypeVar

from distdispatch.group.fitting import StoppedError

Result = TypeVar("Result")
Job = Callable[[threading.Event], Result]


class Generation(Generic[Result]):
    """Runs the jobs. The last thread to end calls `finish` with the results, or with None."""

    def __init__(
        self, jobs: Mapping[str, Job[Result]], finish: Callable[[dict[str, Result] | None], None]
    ) -> None:
        self.stop = threading.Event()
        self.done = threading.Event()
        self.error: BaseException | None = None
        self._finish = finish
        self._names = list(jobs)
        self._results: dict[str, Result] = {}
        self._running = len(jobs)
        self._lock = threading.Lock()
        self._threads = [
            threading.Thread(
                target=functools.partial(self._run, name, job),
                name=f"distdispatch-{name}",
                daemon=True,
            )
            for name, job in jobs.items()
        ]
        for thread in self._threads:
            thread.start()

    def wait(self, timeout: float | None) -> bool:
        if finished := self.done.wait(timeout):
            for thread in self._threads:
                thread.join()
        return finished

    @property
    def unfinished(self) -> list[str]:
        return [
            name
            for name, thread in zip(self._names, self._threads, strict=True)
            if thread.is_alive()
        ]

    def _run(self, name: str, job: Job[Result]) -> None:
        try:
            self._results[name] = job(self.stop)
        except StoppedError:
            pass
        except BaseException as error:
            with self._lock:
                self.error = self.error or _naming(error, name)
            self.stop.set()
        with self._lock:
            self._running -= 1
            if self._running:
                return
        try:
            has_all = len(self._results) == len(self._names)
            self._finish({name: self._results[name] for name in self._names} if has_all else None)
        except BaseException as error:
            self.error = self.error or error
        finally:
            self._results = {}  # They hold copies of the weights.
            self.done.set()


def _naming(error: BaseException, name: str) -> BaseException:
    note = f"Raised in training model {name!r}."
    if len(error.args) == 1 and error.args[0] == str(error):
        error.args = (f"{error}\n{note}",)
    else:
        error.add_note(note)
    return error
