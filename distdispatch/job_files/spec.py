"""A job file's keys, and what each may be. Nothing here needs TensorFlow."""

import dataclasses
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn, TypeAlias, get_args

import msgspec
from msgspec import Meta

from distdispatch.tables import opening
from distdispatch.tables.table import Column, Dialect, lines_of
from distdispatch.text import nearest_path, suggestion

Kind: TypeAlias = Literal["classification", "multilabel", "regression", "tagging", "embedding"]
SPLITS = ("train", "validation", "test")
_LARGEST_FILE = 1 << 20

_Name = Annotated[str, Meta(min_length=1)]
_Column = _Name | Annotated[int, Meta(ge=1)]
_Positive = Annotated[float, Meta(gt=0, le=1e12)]
_TEXT_COUNTS = {"multilabel": [1], "tagging": [1], "embedding": [2]}
# What each key takes, for the message about a value that is something else.
_EXPECTED = {
    "text": "a column's name, its number from 1, or a list of two",
    "label": "a column's name, or its number from 1",
    "learning_rate": "a number between 0 and 1, such as 5e-5",
    "max_length": "a whole number, 8 or more",
    "class_weight": '"balanced"',
    "similar_labels": '"merge" or "keep"',
    "tasks": "tables such as [tasks.NAME]",
    **dict.fromkeys(("batch_size", "lora_rank"), "a whole number, 1 or more"),
    **dict.fromkeys(("steps", "patience"), "a whole number, 0 or more"),
    **dict.fromkeys(("epochs", "temperature", "weight"), "a number above 0"),
    **dict.fromkeys(("header", "quotes", "strict_spans"), "true or false"),
}


class Task(msgspec.Struct, frozen=True, omit_defaults=True):
    """A [tasks.NAME] table. docs/job-files.md explains the keys."""

    kind: Kind
    train: _Name
    text: _Column | list[_Column]
    label: _Column | None = None
    validation: _Name | None = None
    test: _Name | None = None
    weight: _Positive | None = None
    class_weight: Literal["balanced"] | None = None
    similar_labels: Literal["merge", "keep"] | None = None
    strict_spans: bool | None = None
    format: str | None = None
    encoding: str | None = None
    delimiter: str | None = None
    quotes: bool | None = None
    header: bool | None = None
    sheet: str | None = None
    decimal: str | None = None
    separator: str | None = None

    @property
    def text_columns(self) -> list[Column]:
        return list(self.text) if isinstance(self.text, list) else [self.text]

    @property
    def columns(self) -> list[Column]:
        return self.text_columns + ([] if self.label is None else [self.label])

    @property
    def joins_pair(self) -> bool:
        """Whether the encoder reads two texts as one."""
        return len(self.text_columns) == 2 and self.kind != "embedding"

    @property
    def dialect(self) -> Dialect:
        names = {field.name for field in dataclasses.fields(Dialect)}
        return Dialect(**{k: v for k, v in msgspec.structs.asdict(self).items() if k in names})


class Spec(msgspec.Struct, frozen=True):
    """A job file. None leaves a setting to the encoder's size and the data's."""

    encoder: _Name
    tasks: dict[str, Task]
    epochs: _Positive | None = None
    steps: Annotated[int, Meta(ge=0)] | None = None
    batch_size: Annotated[int, Meta(ge=1)] = 32
    learning_rate: Annotated[float, Meta(gt=0, lt=1)] | None = None
    max_length: Annotated[int, Meta(ge=8)] = 256
    temperature: _Positive | None = None
    patience: Annotated[int, Meta(ge=0)] | None = None
    lora_rank: Annotated[int, Meta(ge=1, le=4096)] | None = None


def read(path: Path) -> Spec:
    """Returns a job file's settings, with paths that are right from the working directory.

    Raises:
        FileNotFoundError: It, or a file that it names, is missing.
        ValueError: It is not TOML, or a key is wrong. The message has the line.
    """
    file = _JobFile(path)
    top = dict(file.settings)
    tables = top.get("tasks")
    if isinstance(tables, dict):
        top["tasks"] = {name: file.task(name, table) for name, table in tables.items()}
    spec: Spec = file.converted(top, Spec, None)
    if not spec.tasks:
        file.fail(None, "tasks", "There is no task. Add a table such as [tasks.NAME].")
    if spec.epochs is not None and spec.steps is not None:
        file.fail(None, "steps", "Give either epochs or steps.")
    folder = path.parent / Path(spec.encoder).expanduser()
    if folder.is_dir():
        return msgspec.structs.replace(spec, encoder=str(folder))
    if spec.encoder.startswith((".", "~")) or Path(spec.encoder).is_absolute():
        file.fail(None, "encoder", f"There is no folder {str(folder)!r}. {nearest_path(folder)}")
    return spec


class _JobFile:
    def __init__(self, path: Path) -> None:
        if not path.is_file():
            raise FileNotFoundError(f"There is no job file {str(path)!r}. {nearest_path(path)}")
        if path.stat().st_size > _LARGEST_FILE:
            raise ValueError(f"{path} is larger than 1 MB, so it is not a job file.")
        self._path, self._lines = path, list(lines_of(path, None))
        try:
            self.settings = tomllib.loads("".join(self._lines))
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            hint = "Put text in straight quotes, and write a decimal point."
            if "\\" in str(error) or "hex" in str(error):
                hint = "Write a path with / in place of \\, or in 'single quotes'."
            raise ValueError(f"{path} is not TOML: {error}. {hint}") from None

    def task(self, name: str, table: object) -> Task:
        if not isinstance(table, dict) or not name:
            self.fail(None, name, "Each task is a table with a name, such as [tasks.intent].")
        task: Task = self.converted(table, Task, name)
        for key, cause in _faults(task):
            self.fail(name, key, cause)
        try:
            opening.check(task.dialect)
        except ValueError as error:
            self.fail(name, str(error).split()[0], str(error))
        paths = {key: self._file(name, key, table[key]) for key in SPLITS if key in table}
        return msgspec.structs.replace(task, **paths)

    def converted(self, table: dict[str, Any], kind: type[Task | Spec], task: str | None) -> Any:
        fields = {field.name: field for field in msgspec.structs.fields(kind)}
        values = {}
        for key, value in table.items():
            if key not in fields:
                self.fail(task, key, f"There is no key {key!r}. {_advice(key, kind)}")
            is_whole = isinstance(value, float) and value.is_integer()  # As 1e4 is.
            try:
                values[key] = msgspec.convert(int(value) if is_whole else value, fields[key].type)
            except msgspec.ValidationError:
                hint = f"It takes {_EXPECTED.get(key, 'text in quotes')}."
                hint = suggestion(str(value), get_args(Kind)) if key == "kind" else hint
                self.fail(task, key, f"{key} cannot be {value!r:.60}. {hint}")
        for key in (key for key, field in fields.items() if field.required and key not in values):
            self.fail(task, key, f"{'The task' if task else 'The file'} needs the key {key!r}.")
        return kind(**values)

    def fail(self, task: str | None, key: str, cause: str) -> NoReturn:
        within = f", in the task {task!r}" if task else ""
        raise ValueError(
            f"Line {self._line_of(task, key)} of {self._path}{within}: {cause}".strip()
        )

    def _file(self, task: str, key: str, text: str) -> str:
        path = self._path.parent / Path(text).expanduser()
        if not path.is_file():
            self.fail(task, key, f"There is no file {str(path)!r}. {nearest_path(path)}")
        return str(path)

    def _line_of(self, task: str | None, key: str) -> int:
        """tomllib keeps no positions, so this looks for the key below its table's heading."""

        def first(pattern: str, start: int) -> int:
            lines = enumerate(self._lines[start:], start)
            return next((index for index, line in lines if re.search(pattern, line)), start)

        start = first(rf"^[^#=]*(?<![\w-]){re.escape(task)}[\"']?\s*[]=.]", 0) if task else 0
        return first(rf"^[^#]*(?<![\w-]){re.escape(key)}[\"']?\s*[]=.]", start) + 1


def _advice(key: str, kind: type[Task | Spec]) -> str:
    if kind is Task and key in Spec.__struct_fields__:
        return "It holds for all tasks, so put it above the first [tasks.NAME]."
    if kind is Spec and key in Task.__struct_fields__:
        return "Put it below its task's [tasks.NAME]."
    return suggestion(key, kind.__struct_fields__)


def _faults(task: Task) -> Iterator[tuple[str, str]]:
    """Yields the keys that do not suit the task's kind, each with the cause."""
    counts = _TEXT_COUNTS.get(task.kind, [1, 2])
    if len(task.text_columns) not in counts:
        yield "text", f"text must be {' or '.join(map(str, counts))} column(s) for {task.kind}."
    if len(set(task.columns)) < len(task.columns):
        yield "text", "text and label must all be different columns."
    if task.label is None and task.kind != "embedding":
        yield "label", "The task needs the key 'label'."
    unused = {
        "label": task.kind == "embedding",
        "class_weight": task.kind in ("embedding", "regression"),
        "similar_labels": task.kind in ("embedding", "regression"),
        "strict_spans": task.kind != "tagging",
        "decimal": task.kind != "regression",
        "separator": task.kind != "multilabel",
    }
    for key in (key for key in unused if unused[key] and getattr(task, key) is not None):
        yield key, f"{key} does not apply to {task.kind}. Remove it."
