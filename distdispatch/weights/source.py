"""Which tensors of a file to take, and under which names."""

import dataclasses
import fnmatch
import os
from collections.abc import Iterable, Mapping, Sequence

from distdispatch.checks import positive_number
from distdispatch.text import suggestion
from distdispatch.weights import renaming
from distdispatch.weights.formats.detect import open_weights
from distdispatch.weights.tensors import Tensor, Value, plain_name

PathLike = str | os.PathLike[str]


@dataclasses.dataclass(frozen=True)
class Source:
    """A weights file, and what to take from it. The options apply in the order listed.

    Args:
        path: Anything that `open_weights` takes.
        include: Glob patterns on stored names or layer names; by default, every tensor.
        exclude: Patterns of tensors to leave out.
        rename: Maps a name, or its leading parts, to a new one.
        prefix: Put in front of every name, such as "teacher/".
        weight: This source's weight under `on_conflict="mean"`.
        optimizer_state: Whether to take optimizer state too.
    """

    path: PathLike
    _: dataclasses.KW_ONLY
    include: str | Sequence[str] = ()
    exclude: str | Sequence[str] = ()
    rename: Mapping[str, str] | None = None
    prefix: str = ""
    weight: float = 1.0
    optimizer_state: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.path, (str, os.PathLike)):
            raise TypeError(f"A source is a path or a Source; got {type(self.path).__name__}.")
        if self.rename is not None and not isinstance(self.rename, Mapping):
            raise TypeError(f"rename maps old names to new ones; got {self.rename!r}.")
        texts = [*_patterns(self.include), *_patterns(self.exclude), self.prefix]
        for text in [*texts, *(part for pair in (self.rename or {}).items() for part in pair)]:
            if not isinstance(text, str):
                raise TypeError(f"Patterns, renames and the prefix are strings; got {text!r}.")
        positive_number("weight", self.weight, zero=True)


Sources = PathLike | Source | Sequence[PathLike | Source]


def as_sources(sources: Sources) -> list[Source]:
    given = [sources] if isinstance(sources, (str, os.PathLike, Source)) else sources
    listed = [source if isinstance(source, Source) else Source(source) for source in given]
    if not listed:
        raise ValueError("There are no sources. Give at least one path.")
    return listed


class Selection:
    """An open source.

    Attributes:
        tensors: Every tensor under its new name. Those left out still show the model's structure.
        chosen: The tensors to take, each with its stored name.
    """

    def __init__(self, source: Source) -> None:
        self.source = source
        self.label = os.fspath(source.path)
        self.file = open_weights(source.path)
        stored = list(self.file.tensors.values())
        taken = self._filter(stored)
        renames = {plain_name(old).strip("/"): new for old, new in (source.rename or {}).items()}
        self.tensors: list[Tensor] = []
        self.chosen: dict[Tensor, str] = {}
        folders = set(map(_folder, taken))
        unused, owners = dict(renames), dict[str, str]()
        for tensor in stored:
            old, new = renaming.renamed(tensor, renames)
            new = renaming.prefixed(new, source.prefix)
            if tensor in taken or (self.file.is_one_model and _folder(tensor) in folders):
                self.tensors.append(new)
            if tensor in taken:
                self.chosen[new] = tensor.name
                unused.pop(old or "\0", None)
                if (other := owners.setdefault(new.name, tensor.name)) != tensor.name:
                    raise ValueError(
                        f"The rename gives both {other!r} and {tensor.name!r} of {self.label} the "
                        f"name {new.name!r}. Exclude one of them."
                    )
        for old in unused:
            raise self._no_match(f"The rename of {old!r}", old, taken)

    def read(self, tensor: Tensor) -> Value:
        return self.file.read(self.chosen[tensor])

    def _filter(self, stored: list[Tensor]) -> set[Tensor]:
        weights = {t for t in stored if self.source.optimizer_state or not t.is_optimizer}
        taken = set() if _patterns(self.source.include) else set(weights)
        for pattern in _patterns(self.source.include):
            if not (found := self._matching(pattern, stored) & weights):
                raise ValueError(
                    f"{pattern!r} matches only optimizer state in {self.label}. To take that, "
                    "set optimizer_state."
                )
            taken |= found
        for pattern in _patterns(self.source.exclude):
            taken -= self._matching(pattern, stored)
        if not taken:
            raise ValueError(f"Nothing is left to take from {self.label}. Check its patterns.")
        return taken

    def _matching(self, pattern: str, tensors: list[Tensor]) -> set[Tensor]:
        plain = plain_name(pattern).rstrip("/")
        found = {t for t in tensors if any(_matches(name, plain) for name in _known_as(t))}
        if not found:
            raise self._no_match(f"The pattern {pattern!r}", plain.strip("*/"), tensors)
        return found

    def _no_match(self, what: str, text: str, tensors: Iterable[Tensor]) -> ValueError:
        names = sorted({name for t in tensors for name in (t.name, t.layer_name or t.name)})
        depth = text.count("/") + 1
        near = dict.fromkeys([*("/".join(name.split("/")[:depth]) for name in names), *names])
        return ValueError(
            f"{what} matches nothing taken from {self.label}. {suggestion(text, near)}"
        )


def _patterns(patterns: str | Sequence[str]) -> Sequence[str]:
    return [patterns] if isinstance(patterns, str) else patterns or ()


def _folder(tensor: Tensor) -> str:
    chain = tensor.place.chain if tensor.place else ()
    return "/".join(link.label for link in chain if link.is_folder)


def _known_as(tensor: Tensor) -> list[str]:
    """A layer's name works however deep the layer is nested."""
    parts = tensor.place.parts if tensor.place else []
    by_layer = ["/".join(parts[start:]) for start in range(len(parts) - 1)]
    return [tensor.name, tensor.route or tensor.name, *tensor.aliases, *by_layer]


def _matches(name: str, pattern: str) -> bool:
    return f"{name}/".startswith(f"{pattern}/") or fnmatch.fnmatchcase(name, pattern)
