"""A task's labels, which stay text and are numbered in alphabetical order."""

import collections
from collections.abc import Callable, Iterable, Sequence

from distdispatch.job_files.spec import Task
from distdispatch.tables.table import folded
from distdispatch.text import suggestion

MOST_LABELS = 10_000


class Tally:
    """Counts the labels of a training file, and remembers where each came first."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self.counts: collections.Counter[str] = collections.Counter()
        self.places: dict[str, str] = {}

    def add(self, labels: Iterable[str], place: Callable[[str], str]) -> None:
        """`place` says where in the file a label is."""
        for label in labels:
            self.counts[label] += 1
            if label not in self.places:
                self.places[label] = place(label)
                if len(self.places) > MOST_LABELS:
                    raise ValueError(
                        f"{self.places[label]} brings the labels to over {MOST_LABELS:,}, which is "
                        f"the limit. Is {self._task.label!r} the right column?"
                    )

    def labels(self) -> list[str]:
        """Returns the labels. Those that are merged keep their commonest spelling.

        Raises:
            ValueError: Two differ only in case or spaces, and the task does not say what to do.
        """
        if self._task.similar_labels == "keep":
            return sorted(self.counts)
        spellings: dict[str, str] = {}
        for label in sorted(self.counts, key=lambda label: (-self.counts[label], label)):
            usual = spellings.setdefault(folded(label), label)
            if usual != label and self._task.similar_labels is None:
                remedy = self._task.dialect.setting("similar_labels", "merge", "keep")
                raise ValueError(
                    f"{self.places[label]} has the label {label!r}, and {self.places[usual]} has "
                    f"{usual!r}. They differ only in case or spaces. {remedy}"
                )
        return sorted(spellings.values())


class Numbering:
    """Gives a label's place among those that the task is trained with."""

    def __init__(self, labels: Sequence[str], task: Task) -> None:
        self._labels = labels
        self._exact = {label: number for number, label in enumerate(labels)}
        merges = task.similar_labels == "merge"
        self._merged = {folded(label): n for label, n in self._exact.items()} if merges else {}

    def number(self, label: str, place: Callable[[str], str]) -> int:
        number = self._exact.get(label)
        number = self._merged.get(folded(label)) if number is None else number
        if number is None:
            raise ValueError(
                f"{place(label)} has the label {label!r:.80}, which the training file does not "
                f"have. {suggestion(label, self._labels)}"
            )
        return number
