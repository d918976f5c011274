"""Finds which of a run's tasks a new file has the columns for."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec

from distdispatch.job_files.spec import Task
from distdispatch.tables.opening import format_of, open_table
from distdispatch.tables.table import Column, Dialect, Table
from distdispatch.text import printable

_logger = logging.getLogger("distdispatch")


@dataclasses.dataclass(frozen=True)
class Request:
    """A file, and what the user has said about it.

    Attributes:
        tasks: Those that it must be read for. If there are none, it is read for all that fit.
        text: The columns of the text, in place of each task's.
        label: The same for the label.
    """

    path: Path
    dialect: Dialect
    tasks: Sequence[str] = ()
    text: Sequence[Column] = ()
    label: Column | None = None


def match(
    tasks: Mapping[str, Task], request: Request, is_labelled: bool
) -> tuple[Table, dict[str, Task]]:
    """Opens the file. Returns it and the tasks that fit, each with its columns there.

    Raises:
        ValueError: No task fits, or one that was asked for does not.
    """
    tasks = {name: tasks[name] for name in request.tasks or tasks}
    known = [column for task in tasks.values() for column in task.columns]
    given = [*request.text, *filter(None, [request.label])]
    dialect = request.dialect
    if dialect.header is None and all(task.header for task in tasks.values()):
        dialect = dataclasses.replace(dialect, header=True)
    # Numbers say nothing of this file's layout, since it need not have the labels.
    columns = given + [column for column in known if isinstance(column, str)]
    of_words = any(task.kind == "tagging" for task in tasks.values())
    table = open_table(request.path, dialect, columns or known, of_words)
    fitting, causes = {}, {}
    for name, task in tasks.items():
        try:
            fitting[name] = _fitted(task, table, request, is_labelled)
        except ValueError as error:
            causes[name] = str(error)
    if causes and (request.tasks or not fitting):
        name, cause = next(iter(causes.items()))
        flags = "--text and --label name" if is_labelled else "--text names"
        raise ValueError(f"For the task {name!r}: {cause} {flags} other columns.")
    for name, cause in causes.items():
        _logger.info("%s", printable(f"Left out {name!r}: {cause}"))
    return table, fitting


def _fitted(task: Task, table: Table, request: Request, is_labelled: bool) -> Task:
    if table.has_sentences and task.kind != "tagging":
        raise ValueError(f"{table.path} has a word on each line, which only tagging reads.")
    own = task.text_columns
    if task.kind == "embedding" and not is_labelled:
        own = [next((column for column in own if table.find(column) is not None), own[0])]
    if request.text and len(request.text) != len(own):
        raise ValueError(f"It reads {len(own)} text(s), and --text has {len(request.text)}.")
    text = list(request.text) or _text_columns(task, own, table, is_labelled, bool(request.tasks))
    label = (request.label or task.label) if is_labelled and task.label else None
    fitted = msgspec.structs.replace(task, text=text, label=label)
    for column in fitted.columns:
        table.index_of(column)
    return fitted


def _text_columns(
    task: Task, own: list[Column], table: Table, is_labelled: bool, is_asked_for: bool
) -> list[Column]:
    """A column's number is trusted only in a file of the training file's kind."""
    are_numbers = all(isinstance(column, int) for column in own)
    trained_on = task.format or format_of(Path(task.train)) or "txt"
    from_treebank = trained_on == "conllu"
    if table.has_sentences:
        is_alike = from_treebank == (table.format == "conllu") and (from_treebank or are_numbers)
        usual: list[Column] = ["form" if table.format == "conllu" else 1]
        return own if is_alike and table.find(own[0]) is not None else usual
    is_alike = table.format == trained_on and (table.names is None or bool(task.header))
    is_trusted = are_numbers and (is_alike or is_asked_for)
    has_only_texts = table.names is None and table.width == len(own) and not is_labelled
    if has_only_texts and (is_trusted or table.format == "txt"):
        return list(range(1, len(own) + 1))
    from_conll = task.kind == "tagging" and trained_on in ("conll", "conllu", "txt", "tsv")
    if from_treebank or (are_numbers and (from_conll or not is_trusted)):
        raise ValueError(f"Its training file's column numbers say nothing of {table.path}.")
    return own
