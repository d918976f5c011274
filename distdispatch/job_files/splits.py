"""A task's training, validation and test rows, and an account of them."""

import collections
import dataclasses
import itertools
import zlib
from collections.abc import Sequence

from distdispatch.job_files import reading
from distdispatch.job_files.reading import Rows
from distdispatch.job_files.spec import Task
from distdispatch.text import listing, printable

_HELD_OUT = 0.1


@dataclasses.dataclass(frozen=True)
class TaskData:
    """`splits` has "train" and "validation", and "test" if the task names such a file."""

    labels: list[str]
    splits: dict[str, Rows]


def read_task(task: Task, labels: Sequence[str] | None = None) -> TaskData:
    """Reads all of a task's files. `labels` are those of a stored run."""
    train, labels = reading.read(task, reading.open_file(task, task.train), labels)
    splits = {"train": train}
    if task.validation is None:
        splits["train"], splits["validation"] = _held_out_tenth(task, train)
    for name, path in {"validation": task.validation, "test": task.test}.items():
        if path is not None:
            splits[name] = reading.read(task, reading.open_file(task, path), labels)[0]
    return TaskData(labels, splits)


def account(name: str, task: Task, data: TaskData) -> list[str]:
    """Returns lines that say what was read, and what was left out and why."""
    labels = f", {len(data.labels):,} labels: {listing(data.labels, 5)}" if data.labels else ""
    lines = [f"{name}: {task.kind}{labels}"]
    for split, rows in data.splits.items():
        path = getattr(task, split) or "a tenth of the training file"
        lines.append(f"  {split:10} {in_words(task, rows)}, from {path}")
    if task.test is None:
        lines.append(f"  {'test':10} none, so the closing figures are of the validation rows")
    return list(map(printable, lines))


def in_words(task: Task, rows: Rows) -> str:
    notes = [f"left out {count:,} {why}" for why, count in rows.left_out.items()]
    if task.kind == "multilabel" and (unlabelled := rows.targets.count([])):
        notes.append(f"{unlabelled:,} have none of the labels")
    unit = "sentences" if task.kind == "tagging" else "rows"
    return f"{len(rows.inputs):,} {unit}" + (f" ({'; '.join(notes)})" if notes else "")


def _held_out_tenth(task: Task, rows: Rows) -> tuple[Rows, Rows]:
    """Holds out each label's share. A row's lot is a checksum of its text.

    So the order of the file does not matter, equal texts stay on one side, and tasks that share a
    file hold out nearly the same rows.
    """
    lots = [zlib.crc32(repr(text).encode()) for text in rows.inputs]
    groups: dict[int, list[int]] = collections.defaultdict(list)
    for index, group in enumerate(_groups(task, rows)):
        groups[group].append(index)
    is_held, due = [False] * len(lots), 0.0
    for _, members in sorted(groups.items()):
        due = min(due, 1.0) + len(members) * _HELD_OUT  # What rounding leaves goes to the next.
        ordered = sorted(lots[index] for index in members)
        first_kept = ordered[min(max(round(due), 0), len(members) - 1)]
        for index in (index for index in members if lots[index] < first_kept):
            is_held[index] = True
            due -= 1
    if not any(is_held):
        raise ValueError(
            f"{task.train} has too few different rows to hold out a tenth. Add rows, or name a "
            "validation file."
        )

    def part(mask: list[bool]) -> list[list[object]]:
        return [list(itertools.compress(column, mask)) for column in (rows.inputs, rows.targets)]

    kept, held = part([not one for one in is_held]), part(is_held)
    return Rows(kept[0], kept[1], rows.left_out), Rows(held[0], held[1])


def _groups(task: Task, rows: Rows) -> list[int]:
    """A row with several labels goes by its rarest."""
    if task.kind == "classification":
        return rows.targets
    if task.kind not in ("multilabel", "tagging"):
        return [0] * len(rows.inputs)
    counts = collections.Counter(itertools.chain.from_iterable(rows.targets))
    return [
        min(some, key=lambda label: (counts[label], label), default=-1) for some in rows.targets
    ]
