"""An open source: the tensors to take from its file, under their new names."""

import contextlib
import dataclasses
import fnmatch
import functools
import os
import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from distdispatch.text import listing
from distdispatch.weights import renaming
from distdispatch.weights.formats.base import WeightFile
from distdispatch.weights.layer_names import did_you_mean
from distdispatch.weights.source import Source, Transform, patterns
from distdispatch.weights.tensors import LazyTensor, Reader, Tensor, Value, as_array, plain_name
from distdispatch.weights.transforming import Transformer


class Selection:
    """An open source. Use it in a `with` block, inside that of its file.

    Attributes:
        tensors: Every tensor under its new name. Those left out still show the model's structure.
        chosen: The tensors to take, each with its name in the file.
        new_names: What the renames put at the start of names, behind the prefix.
        spelled_out: Tensors to which a rename gave a whole name or their own layer's. Such a name
            is trusted even if it looks automatic.
        base: For a PEFT adapter, the source that it has been folded into.
    """

    base: "Selection | None" = None

    def __init__(self, source: Source, file: WeightFile) -> None:
        self.source, self.file = source, file
        self.label = os.fspath(source.path)
        self.tensors: list[Tensor] = []
        self.chosen: dict[Tensor, str] = {}
        self.spelled_out: set[Tensor] = set()
        self.new_names: set[str] = set()
        self._readers: dict[Tensor, Reader] = {}
        with contextlib.ExitStack() as stack:
            self._choose()
            if source.transform is not None:
                self._transform(stack, source.transform)
            self._open = stack.pop_all()

    def __enter__(self) -> "Selection":
        return self

    def __exit__(self, *_: object) -> None:
        self._open.close()

    def read(self, tensor: Tensor) -> Value:
        return self._readers[tensor]()

    def reader(self, tensor: Tensor) -> Reader:
        return self._readers[tensor]

    def is_inherited(self, tensor: Tensor) -> bool:
        """Whether a tensor is one of `base` that the adapter leaves as it is."""
        return False

    def is_reordered(self, tensor: Tensor) -> bool:
        """Whether the source's transform moved a tensor's values, and so has set their layout."""
        if self.source.transform is None:
            return False
        now = as_array(self.read(tensor))
        before = self.file[self.chosen[tensor]].astype(now.dtype)
        return not np.array_equal(now, before) and np.array_equal(
            np.sort(now, axis=None), np.sort(before, axis=None)
        )

    def replace(self, changes: Mapping[Tensor, LazyTensor | None]) -> None:
        """Puts other tensors, with their readers, in the place of chosen ones. None drops one."""
        kept = {tensor: tensor for tensor in self.tensors}
        for old, change in changes.items():
            if change is None:
                del kept[old]
            else:
                kept[old], self._readers[change[0]] = change
        self.tensors = list(kept.values())
        self.chosen = {kept[old]: name for old, name in self.chosen.items() if old in kept}
        self.spelled_out = {kept[old] for old in self.spelled_out if old in kept}

    def _choose(self) -> None:
        in_file = {self._in_layout(tensor): name for name, tensor in self.file.tensors.items()}
        taken = self._filter(list(in_file))
        folders = set(map(_folder, taken))
        renames = self._renames()
        unused = dict(renames)
        owners: dict[str, Tensor] = {}
        for tensor, stored_name in in_file.items():
            rule, new = renaming.renamed(tensor, renames)
            if callable(self.source.rename) and tensor in taken:
                rule, new = renaming.by_function(tensor, self.source.rename)
            is_spelled_out = rule is not None and renaming.is_spelled_out(tensor, new, rule)
            new = renaming.prefixed(new, self.source.prefix)
            if tensor in taken or (self.file.is_one_model and _folder(tensor) in folders):
                self.tensors.append(new)
            if tensor not in taken:
                continue
            if (other := owners.setdefault(new.name, tensor)) is not tensor:
                raise ValueError(
                    f"The rename gives both {other.name!r} and {tensor.name!r} of {self.label} the "
                    f"name {new.name!r}. Exclude one of them."
                )
            self.chosen[new] = stored_name
            self._readers[new] = functools.partial(self.file.read, stored_name)
            if rule is not None:
                unused.pop(rule.old, None)
                self.new_names.add(self.source.prefix + rule.new)
            if is_spelled_out:
                self.spelled_out.add(new)
        for old in unused:
            raise self._no_match(f"The rename of {old!r}", old, taken)

    def _renames(self) -> dict[str, str]:
        given = self.source.rename if isinstance(self.source.rename, Mapping) else {}
        return {self._spelled(old).strip("/"): new for old, new in given.items()}

    def _spelled(self, name: str) -> str:
        """Spells a name or a pattern as the layout has it."""
        plain = plain_name(name)
        return plain.replace(".", "/") if self.source.layout == "torch" else plain

    def _in_layout(self, tensor: Tensor) -> Tensor:
        if self.source.layout != "torch":
            return tensor
        name = self._spelled(tensor.name)
        return dataclasses.replace(tensor, name=name, route=tensor.route and name)

    def _transform(self, stack: contextlib.ExitStack, transform: Transform) -> None:
        transformer = stack.enter_context(contextlib.closing(Transformer(transform, self.label)))
        self.replace({t: transformer.apply(t, self._readers[t]) for t in self.chosen})

    def _filter(self, stored: list[Tensor]) -> set[Tensor]:
        weights = {t for t in stored if self.source.optimizer_state or not t.is_optimizer}
        taken = set() if patterns(self.source.include) else set(weights)
        for pattern in patterns(self.source.include):
            if not (found := self._matching(pattern, stored) & weights):
                raise ValueError(
                    f"{pattern!r} matches only optimizer state in {self.label}. To take that, "
                    "set optimizer_state."
                )
            taken |= found
        for pattern in patterns(self.source.exclude):
            taken -= self._matching(pattern, stored)
        if not taken:
            raise ValueError(f"Nothing is left to take from {self.label}. Check its patterns.")
        return taken

    def _matching(self, pattern: str, tensors: list[Tensor]) -> set[Tensor]:
        plain = self._spelled(pattern).rstrip("/")
        found = {t for t in tensors if any(_matches(name, plain) for name in _known_as(t))}
        if not found:
            raise self._no_match(f"The pattern {pattern!r}", plain.strip("*/"), tensors)
        return found

    def _no_match(self, what: str, text: str, tensors: Iterable[Tensor]) -> ValueError:
        names = sorted({name for t in tensors for name in (t.name, t.layer_name or t.name)})
        starts = (name[: end.start()] for name in names for end in re.finditer("[./]|$", name))
        advice = did_you_mean(text.rstrip("."), set(starts)) or f"It holds {listing(names, 4)}."
        hint = f"{advice} {self.layout_hint()}".strip()
        return ValueError(f"{what} matches nothing taken from {self.label}. {hint}")

    def layout_hint(self) -> str:
        """A sentence for a file that seems to need a layout, and otherwise nothing."""
        if self.source.layout is None and self.file.looks_like_torch():
            return f'{self.label} looks like PyTorch\'s weights: give its Source layout="torch".'
        return ""


def _folder(tensor: Tensor) -> str:
    chain = tensor.place.chain if tensor.place else ()
    return "/".join(link.label for link in chain if link.is_folder)


def _known_as(tensor: Tensor) -> Iterator[str]:
    yield from (tensor.name, tensor.route or tensor.name, *tensor.aliases)
    # A layer's name works however deep the layer is nested.
    parts = tensor.place.parts if tensor.place else []
    yield from ("/".join(parts[start:]) for start in range(len(parts) - 1))


def _matches(name: str, pattern: str) -> bool:
    return f"{name}/".startswith(f"{pattern}/") or fnmatch.fnmatchcase(name, pattern)
