"""Predicts a file's rows, a few thousand at a time, and writes them with the answers."""

import collections
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from distdispatch.job_files import batches, building, reading
from distdispatch.job_files.batches import Examples
from distdispatch.job_files.job import FileJob
from distdispatch.job_files.spec import Task
from distdispatch.tables import writing
from distdispatch.tables.table import Cell, Row, Table, folded
from distdispatch.terminal import progress_bar
from distdispatch.training.trainer import Trainer

_ROWS_AT_ONCE = 8192  # The more rows are sorted by length together, the less is padding.


class Answerer:
    """Predicts with the weights that a job's models hold.

    Args:
        tasks: Those to predict, each with its text's columns in `table`.
        top: How many of a classification's labels to give.

    Attributes:
        added: The type of each column that it adds, by name.
        rows: How many it has written.
    """

    def __init__(
        self, job: FileJob, trainer: Trainer, table: Table, tasks: Mapping[str, Task], top: int
    ) -> None:
        self._job, self._trainer, self._table, self._tasks, self._top = (
            job,
            trainer,
            table,
            tasks,
            top,
        )
        self.added = self._added_columns()
        self.rows = 0
        self._total = sum(1 for _ in table.rows())  # So that a bad line fails now, and not late.
        self._cut: collections.Counter[str] = collections.Counter()

    def write(self, output: Path) -> None:
        with progress_bar(None) as advance:
            writing.write(output, self._table, self.added, self._answered(advance))
        for name, count in self._cut.items():
            building.say_how_many_were_cut(name, count, self._job.record)

    def _added_columns(self) -> dict[str, object]:
        """A name that the file has already gets "_predicted", so that no column is lost."""
        added: dict[str, object] = {}
        for name in self._tasks:
            taken = set(map(folded, [*writing.names_of(self._table), *added]))
            columns, stem = self._job.kinds[name].columns(self._top), name
            while any(folded(stem + ending) in taken for ending in columns):
                stem += "_predicted"
            added |= {stem + ending: kind for ending, kind in columns.items()}
        return added

    def _answered(self, advance: Callable[[str], None]) -> Iterator[tuple[Row, list[Cell]]]:
        rows = self._table.rows()
        while chunk := list(itertools.islice(rows, _ROWS_AT_ONCE)):
            by_task = [self._answers(name, chunk, advance) for name in self._tasks]
            for row, *answers in zip(chunk, *by_task, strict=True):
                yield row, list(itertools.chain.from_iterable(answers))
            self.rows += len(chunk)

    def _answers(
        self, name: str, chunk: Sequence[Row], advance: Callable[[str], None]
    ) -> list[list[Cell]]:
        """A row without a text gets empty cells."""
        task, kind, table = self._tasks[name], self._job.kinds[name], self._table
        columns = [table.index_of(column) for column in task.text_columns]
        inputs = [reading.input_of(task, table, row, columns) for row in chunk]
        present = [one for one in inputs if one is not None]
        predict = functools.partial(self._predicted, name, advance)
        found = iter(kind.answers(present, predict, self._top) if present else ())
        empty = [None] * len(kind.columns(self._top))
        return [empty if one is None else next(found) for one in inputs]

    def _predicted(
        self, name: str, advance: Callable[[str], None], examples: Examples
    ) -> list[np.ndarray]:
        self._cut[name] += examples.cut
        size = building.HELD_OUT_BATCH * self._job.record.spec.batch_size
        outputs: list[np.ndarray] = []
        for batch in self._trainer.predict_batches(name, batches.in_order(examples, size)):
            outputs += list(batch[self._job.kinds[name].output])
            advance(f"batches of {name!r}, after {self.rows:,} of {self._total:,} rows")
        return [outputs[place] for place in np.argsort(examples.shortest_first)]
