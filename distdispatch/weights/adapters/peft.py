"""Opens the sources of a load or a merge, and folds each PEFT adapter into its base."""

import collections
import contextlib
import dataclasses
import functools
import math
import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from distdispatch.text import listing
from distdispatch.weights.adapters import folding, keras_lora
from distdispatch.weights.formats import conv1d, peft
from distdispatch.weights.formats.base import UnreadableError, WeightFile
from distdispatch.weights.formats.detect import open_weights
from distdispatch.weights.formats.peft import FACTOR, AdapterFile
from distdispatch.weights.selection import Selection
from distdispatch.weights.source import Source
from distdispatch.weights.tensors import Reader, Tensor, Value, as_array

ADD_THE_BASE = "List the PyTorch weights that it was tuned from as a source, before it"


@contextlib.contextmanager
def opened(sources: Sequence[Source], is_base_last: bool = False) -> Iterator[list[Selection]]:
    """Opens each source. An adapter whose base is among them becomes the whole adapted model.

    Args:
        sources: What to open.
        is_base_last: Whether the last one is a method's base, which adapters then try first.
            Otherwise they try the nearest source before them.
    """
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(open_weights(source.path)) for source in sources]
        plain = {
            index: stack.enter_context(Selection(source, file))
            for index, (source, file) in enumerate(zip(sources, files, strict=True))
            if not peft.is_adapter(file, source.lora_scale)
        }
        for selection in plain.values():
            _refuse_factors_without_config(selection)
        selections = []
        for index, source in enumerate(sources):
            order = sorted(plain, key=lambda other: (other > index, abs(other - index)))
            order.sort(key=lambda other: not (is_base_last and other == len(sources) - 1))
            bases = [plain[other] for other in order]
            selections.append(plain.get(index) or _adapted(stack, source, files[index], bases))
        _refuse_split_bases(selections)
        yield selections


def unfolded_factors(selection: Selection) -> list[Tensor]:
    """Returns the factors of a PEFT adapter that has no base among the sources."""
    is_adapter = isinstance(selection.file, AdapterFile)
    return [tensor for tensor in selection.chosen if is_adapter and tensor.is_lora_factor]


def require_base(selection: Selection) -> None:
    if factors := unfolded_factors(selection):
        raise ValueError(
            f"{selection.label} is a PEFT adapter, and no source is its base: none holds the "
            f"kernel of {factors[0].name!r}. {ADD_THE_BASE}."
        )


class _FoldedFile(WeightFile):
    """The base's tensors, with the adapter's products added and its heads put in.

    Attributes:
        changed: A reader for each tensor that is not the base's own.
        heads: The names of those that the adapter saved whole.
    """

    format = "PEFT adapter"

    def __init__(self, base: Selection, adapter: Selection) -> None:
        super().__init__(base.file.path)
        self.files = [*base.file.files, *adapter.file.files]
        self.is_from_torch = base.file.is_from_torch
        self.tensors = dict(base.file.tensors)
        self.conv1d_kernels = base.file.conv1d_kernels
        self.changed: dict[str, Reader] = {}
        self._base, self._adapter = base, adapter
        modules: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
        whole = {}
        for tensor, stored in adapter.chosen.items():
            if factor := FACTOR.fullmatch(stored):
                modules[f"{factor['module']}.weight"][factor["side"]] = tensor
            else:
                whole[tensor] = stored
        in_base = _names_in_base(_kernels(adapter.file), base.file)
        for tensor, stored in whole.items():
            name = (
                tensor.name.replace("/", ".") if adapter.source.layout == "torch" else tensor.name
            )
            # PEFT also saves an adapted embedding, which may have been given more rows.
            name = stored if stored in modules else name
            name = in_base.get(name, name)
            self.tensors[name] = dataclasses.replace(tensor, name=name, aliases=())
            self.changed[name] = adapter.reader(tensor)
        self.heads = set(self.changed)
        for kernel, factors in modules.items():
            self._fold(in_base.get(kernel, kernel), factors)

    def _read(self, name: str) -> Value:
        return self.changed[name]() if name in self.changed else self._base.file.read(name)

    def _fold(self, name: str, factors: dict[str, Tensor]) -> None:
        adapter, kernel = self._adapter, self.tensors.get(name)
        problem = f"Cannot fold {adapter.label} into {self._base.label}:"
        if kernel is None:
            raise ValueError(
                f"{problem} the base has no {name!r}. Give the whole model that it was tuned "
                "from, or exclude that module from the adapter."
            )
        if len(factors) < 2 or any(len(factor.shape) < 2 for factor in factors.values()):
            raise ValueError(f"{problem} {name!r} needs two matrices, lora_A and lora_B.")
        if folding.is_quantized(kernel):
            raise ValueError(
                f"{problem} {name!r} is quantized ({kernel.dtype}). Give an unquantized base."
            )
        a, b = factors["A"], factors["B"]
        shape = (b.shape[0], *a.shape[1:])
        is_transposed = self._is_transposed(kernel, a, shape)
        if kernel.shape != shape[:: -1 if is_transposed else 1] or not (
            0 < a.shape[0] == math.prod(b.shape[1:])
        ):
            raise ValueError(
                f"{problem} {name!r} has the shape {kernel.shape}, and its factors {b.shape} and "
                f"{a.shape}. Give the model that the adapter was tuned from."
            )
        scale = keras_lora.scale_of(a, adapter)
        assert scale is not None
        read_kernel = self.changed.get(name) or functools.partial(self._base.file.read, name)

        def read() -> np.ndarray:
            left, right = (as_array(adapter.read(t)).reshape(t.shape[0], -1) for t in (b, a))
            if is_transposed:
                left, right = right.T, left.T
            return folding.with_product(as_array(read_kernel()), left, right, scale)

        self.changed[name] = read

    def _is_transposed(self, kernel: Tensor, a: Tensor, shape: tuple[int, ...]) -> bool:
        """Whether a kernel is (in, out). Notes it for the load, if only the adapter says so."""
        if "lora_embedding_" in self._adapter.chosen[a]:
            return True
        assert isinstance(self._adapter.file, AdapterFile)
        # PEFT saves one flag, also for a model that has both kinds of linear layer.
        is_known = any(map(conv1d.KERNEL.fullmatch, self.conv1d_kernels))
        may_be = len(shape) == 2 and kernel.shape == shape[::-1]
        if self._adapter.file.fan_in_fan_out and may_be and not is_known:
            self.conv1d_kernels.add(kernel.name)
        return kernel.name in self.conv1d_kernels


class _FoldedSelection(Selection):
    """The adapted model, under the options of the base's source."""

    file: _FoldedFile

    def __init__(self, source: Source, base: Selection, adapter: Selection) -> None:
        self.base = base
        self._shares_patterns = _patterns(source) == _patterns(base.source)
        options = dataclasses.replace(base.source, path=source.path, weight=source.weight)
        super().__init__(options, _FoldedFile(base, adapter))

    def is_inherited(self, tensor: Tensor) -> bool:
        return self.chosen[tensor] not in self.file.changed

    def _filter(self, stored: list[Tensor]) -> set[Tensor]:
        """A pattern that is given for the base alone does not drop the adapter's heads."""
        taken = super()._filter(stored)
        if self._shares_patterns:
            return taken
        return taken | {
            t for t, name in zip(stored, self.file, strict=True) if name in self.file.heads
        }


def _adapted(
    stack: contextlib.ExitStack, source: Source, stored: WeightFile, bases: Sequence[Selection]
) -> Selection:
    file = AdapterFile(stored)
    kernels = _kernels(file)
    held = {base: len(kernels & _names_in_base(kernels, base.file).keys()) for base in bases}
    if not any(held.values()):
        return stack.enter_context(Selection(dataclasses.replace(source, layout="torch"), file))
    base = max(held, key=held.__getitem__)
    if source.prefix not in ("", base.source.prefix):
        raise ValueError(
            f"The adapter {source.path} is folded into {base.label}, and has that source's "
            "prefix. To keep adapted models apart, list the base before each, with a prefix."
        )
    # The base's options apply to the result, so those that both were given must not apply twice.
    shared = {
        option: getattr(Source, option)
        for option in ("rename", "prefix", "transform")
        if getattr(source, option) == getattr(base.source, option)
    }
    if _patterns(source) == _patterns(base.source):
        shared |= {"include": (), "exclude": ()}
    own = dataclasses.replace(source, layout=source.layout or base.source.layout, **shared)
    adapter = stack.enter_context(Selection(own, file))
    return stack.enter_context(_FoldedSelection(source, base, adapter))


def _patterns(source: Source) -> tuple[object, object]:
    return source.include, source.exclude


def _kernels(adapter: WeightFile) -> set[str]:
    return {f"{found['module']}.weight" for found in map(FACTOR.fullmatch, adapter) if found}


def _names_in_base(kernels: Collection[str], base: WeightFile) -> dict[str, str]:
    """Returns the base's name for each of its tensors, by the name that the adapter would use.

    transformers puts a model with a head under one more name, such as "bert" or "transformer", and
    either the base or the adapter may have been saved with it.
    """
    names = {name.replace("/", "."): name for name in base}
    spellings = [names]
    for start in sorted({kernel.partition(".")[0] for kernel in kernels}):
        spellings.append({f"{start}.{dotted}": name for dotted, name in names.items()})
    below: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for dotted, name in names.items():
        start, _, rest = dotted.partition(".")
        below[start][rest] = name
    spellings += below.values()
    counts = [sum(kernel in spelling for kernel in kernels) for spelling in spellings]
    best = max(counts)
    # Of two towers that both fit, neither is known to be the base.
    is_clear = best and (counts[0] == best or counts.count(best) == 1)
    return spellings[counts.index(best)] | names if is_clear else {}


def _refuse_split_bases(selections: Sequence[Selection]) -> None:
    """A base that is listed in parts would get the adapter in only one of them."""
    parts = set(selections) - {s.base for s in selections} - {s for s in selections if s.base}
    for folded in selections:
        if not isinstance(folded, _FoldedSelection):
            continue
        left = folded.file.changed.keys() - set(folded.chosen.values())
        for part in (part for part in parts if part.file.path == folded.file.path):
            if lost := sorted(left.intersection(part.chosen.values())):
                raise ValueError(
                    f"{folded.label} adapts {listing(lost)}, which another Source of "
                    f"{part.label} takes. List the adapter after each of them."
                )


def _refuse_factors_without_config(selection: Selection) -> None:
    factors = [t.name for t in selection.chosen if re.search(r"lora_(embedding_)?[AB]\b", t.name)]
    if factors and selection.file.looks_like_torch():
        raise UnreadableError(
            selection.file.path,
            f"it holds the LoRA factors {listing(factors, 2)}, and no {peft.CONFIG} is beside it. "
            "Give the adapter's folder, or lora_scale=alpha / rank, or exclude='*lora_*'",
        )
