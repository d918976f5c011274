"""Reads a task's texts and labels from its files. Nothing here needs TensorFlow."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from distdispatch.job_files.labels import Numbering, Tally
from distdispatch.job_files.spec import Task
from distdispatch.tables import conll, values
from distdispatch.tables.opening import open_table
from distdispatch.tables.table import MOST_CHARACTERS, Cell, Row, Table, as_text, folded

MOST_ROWS = 5_000_000

Input: TypeAlias = Any  # A text, a pair of texts, or a list of words.
Target: TypeAlias = Any  # A label's number, a list of those, a float, or None.


@dataclasses.dataclass
class Rows:
    """The rows of one file that a task uses.

    Attributes:
        left_out: How many it does not use, by the reason.
    """

    inputs: list[Input] = dataclasses.field(default_factory=list)
    targets: list[Target] = dataclasses.field(default_factory=list)
    left_out: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)


def open_file(task: Task, path: str) -> Table:
    of_words = task.kind == "tagging" and all(isinstance(one, int) for one in task.columns)
    return open_table(Path(path), task.dialect, task.columns, of_words)


def input_of(task: Task, table: Table, row: Row, columns: Sequence[int]) -> Input:
    """Returns a row's text, pair or words, or None if a cell is empty."""
    cells = [row.cells[column] for column in columns]
    if task.kind == "tagging":
        return values.words(cells[0]) or None
    texts = [(" ".join(cell) if table.has_sentences else as_text(cell)).strip() for cell in cells]
    if max(map(len, texts)) > MOST_CHARACTERS:
        raise ValueError(
            f"{table.place(row.line)} has a text of over {MOST_CHARACTERS:,} characters."
        )
    return None if not all(texts) else texts[0] if len(texts) == 1 else tuple(texts)


def read(task: Task, table: Table, labels: Sequence[str] | None) -> tuple[Rows, list[str]]:
    """Returns a file's rows, and the task's labels.

    Args:
        task: Says what to read.
        table: The open file.
        labels: Those of the training file, or None if this is it.

    Raises:
        ValueError: A column or a value is wrong. The message has the file and the line.
    """
    rows, lines, tally = Rows(), list[int](), Tally(task)
    numbering = None if labels is None else Numbering(labels, task)

    def note(found: Sequence[str], place: Callable[[str], str]) -> list[str] | list[int]:
        """Fails at the first label that is wrong, and not after reading the rest."""
        if numbering is not None:
            return [numbering.number(label, place) for label in found]
        tally.add(found, place)
        return list(found)

    for row, text, cell in _usable(task, table, rows.left_out):
        if task.kind == "classification":
            cell = note([_one_label(table, row, cell)], functools.partial(_place, table, row, ()))
        elif task.kind == "tagging":
            tags = _tags(table, row, text, cell)
            cell = note(tags, functools.partial(_place, table, row, tags))
        rows.inputs.append(text)
        rows.targets.append(cell)
        lines.append(row.line)
    if not rows.inputs:
        reasons = " and ".join(f"{count:,} {why}" for why, count in rows.left_out.items())
        raise ValueError(
            f"{table.path} has no rows{f' to use, only {reasons}' if reasons else ''}."
        )
    if task.kind == "regression":
        rows.targets = list(values.numbers(table, lines, rows.targets))
    elif task.kind == "multilabel":
        lists = zip(lines, values.label_lists(table, lines, rows.targets), strict=True)
        rows.targets = [
            note(some, functools.partial(_place, table, Row(line, ()), ())) for line, some in lists
        ]
    if labels is None and task.kind not in ("regression", "embedding"):
        labels = _checked_labels(task, table, tally, rows)
        numbering = Numbering(labels, task)
        rows.targets = [note(some, str) for some in rows.targets]
    if task.kind == "classification":
        rows.targets = [number for [number] in rows.targets]
    return rows, list(labels or ())


def _usable(
    task: Task, table: Table, left_out: collections.Counter[str]
) -> Iterator[tuple[Row, Input, Cell]]:
    """Yields each row with its text and its label's cell, and counts those that lack either."""
    columns = [table.index_of(column) for column in task.columns]
    texts = columns[: len(task.text_columns)]
    if table.format == "conllu" and conll.CONLLU_NAMES[texts[0]] not in ("form", "lemma"):
        raise ValueError(f'The words of {table.path} are in column 2. Set text = "form".')
    header = [folded(table.names[column]) for column in columns] if table.names else None
    for count, row in enumerate(table.rows()):
        if count == MOST_ROWS:
            raise ValueError(f"{table.path} has over {MOST_ROWS:,} rows, which is the limit.")
        cell = None if task.label is None else row.cells[columns[-1]]
        if (text := input_of(task, table, row, texts)) is None:
            left_out["without a text"] += 1
        elif task.kind not in ("multilabel", "embedding") and _is_empty(table, cell):
            left_out["without a label"] += 1
        elif header and _repeats(header, [row.cells[column] for column in columns]):
            left_out["repeating the header"] += 1
        else:
            yield row, text, cell


def _repeats(header: Sequence[str], cells: Sequence[Cell]) -> bool:
    pairs = zip(reversed(header), reversed(cells), strict=True)  # The label is the shortest.
    return all(isinstance(cell, str) and folded(cell) == name for name, cell in pairs)


def _is_empty(table: Table, cell: Cell) -> bool:
    if isinstance(cell, list):
        return not cell or (table.format == "conllu" and set(cell) == {"_"})
    return not as_text(cell).strip()


def _place(table: Table, row: Row, tags: Sequence[str], label: str) -> str:
    is_word = tags and table.has_sentences
    return table.place(conll.line_of_word(table, row, tags.index(label)) if is_word else row.line)


def _one_label(table: Table, row: Row, cell: Cell) -> str:
    if isinstance(cell, list) and len(cell) == 1:
        cell = cell[0]
    if isinstance(cell, list | dict):
        raise ValueError(
            f"{table.place(row.line)} has several labels: {as_text(cell):.60}. That needs "
            'kind = "multilabel", or "tagging".'
        )
    return as_text(cell).strip()


def _tags(table: Table, row: Row, words: Sequence[str], cell: Cell) -> list[str]:
    tags = [tag.strip() for tag in values.words(cell)]
    if len(tags) != len(words) or not all(tags):
        raise ValueError(
            f"{table.place(row.line)} has {len(words)} word(s) and {sum(map(bool, tags))} tag(s). "
            "Give each word one."
        )
    return tags


def _checked_labels(task: Task, table: Table, tally: Tally, rows: Rows) -> list[str]:
    """Refuses what shows that the wrong column or layout was read."""
    labels, counts, column = tally.labels(), tally.counts, f"Column {task.label!r} of {table.path}"
    if len(labels) < (1 if task.kind == "multilabel" else 2):
        found = f"only the label {labels[0]!r}" if labels else "no label"
        raise ValueError(f"{column} has {found}, so there is nothing to learn.")
    if task.kind == "tagging" and max(map(len, rows.inputs)) == 1:
        raise ValueError(
            f"Each sentence of {table.path} has one word. Give a row all words of a sentence, or "
            "use CoNLL's layout: a word on each line, and a blank line after each sentence."
        )
    if task.kind == "classification" and max(counts.values()) == 1 and len(counts) >= 10:
        raise ValueError(f"{column} has another label in each row. Is it the right column?")
    first = next(iter(tally.places))
    is_odd = (
        counts[first] == 1 and list(counts.values()).count(1) == 1 and rows.targets[0] == [first]
    )
    if is_odd and table.names is None and task.header is None and not table.has_sentences:
        raise ValueError(
            f"{tally.places[first]} alone has the label {first!r}, so it may be a header. "
            f"{task.dialect.setting('header', True, False)}"
        )
    return labels
