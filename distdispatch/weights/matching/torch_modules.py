"""The matcher for PyTorch's files: finds the target's layer for each module."""

import collections
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from distdispatch.text import listing
from distdispatch.weights.matching.match import Conversion, Gap, Match
from distdispatch.weights.matching.torch_variables import PROJECTIONS, conversions
from distdispatch.weights.matching.tree import Layer
from distdispatch.weights.tensors import Tensor, is_inexact

Modules: TypeAlias = dict[str, dict[str, Tensor]]  # Tensors by module and by their own name.


class _Spelling(NamedTuple):
    """One way in which a module's path may lead to a layer."""

    layer: Layer
    is_whole: bool  # It starts at the model, and not further in.
    is_chosen: bool  # Its first name is not an automatic one.


class _Claim(NamedTuple):
    """A module that may be a layer. The rank is how far its path is from the layer's whole one."""

    rank: int
    module: str
    layer: Layer


def by_module(match: Match) -> None:
    """A whole path counts first, then the end of a layer's path, and then that of the module's."""
    spellings = collections.defaultdict(list)
    for key, spelling in _spellings(match.target_layer, parent=None, outer={}):
        spellings[key].append(spelling)
    modules = _modules(match.selection.chosen)
    # timm packs query, key and value in a module of their own.
    for path in [p for p in modules if p.endswith("/qkv") and not _best(p, spellings)]:
        packed = {f"in_proj_{name}": tensor for name, tensor in modules.pop(path).items()}
        modules[path.removesuffix("/qkv")] |= packed
    for _, path, layer in _claims(modules, spellings, match.source.label):
        found = list(conversions(modules[path], layer))
        for conversion in found:
            _add(match, conversion)
        own = layer.unwrapped().variables
        spare = [tensor for tensor in modules[path].values() if is_inexact(tensor.dtype)]
        if own and spare and not found and not layer.unwrapped().sublayers:
            match.gaps.append(Gap(layer.path, spare, list(own)))


def _modules(tensors: Iterable[Tensor]) -> Modules:
    modules: Modules = collections.defaultdict(dict)
    for tensor in tensors:
        # PEFT keeps each factor in a module of its own, inside the one that it adapts.
        path, _, name = re.sub(r"(/lora_[AB])/weight$", r"\1", tensor.name).rpartition("/")
        modules[path][name] = tensor
    return modules


def _add(match: Match, conversion: Conversion) -> None:
    selection, (variable, inputs, convert) = match.selection, conversion
    if rival := match.conversions.get(variable):
        raise ValueError(
            f"Both {rival.inputs[0].name!r} and {inputs[0].name!r} of {selection.label} lead to "
            f"{variable.name!r} of the target, so the name is ambiguous. Exclude one of them."
        )
    is_conv1d = selection.chosen[inputs[0]] in selection.file.conv1d_kernels
    if is_conv1d and variable.name.endswith("kernel") and not selection.is_reordered(inputs[0]):
        conversion = conversion._replace(convert=lambda array: convert(array.T))
    match.conversions[variable] = conversion


def _key(path: str) -> str:
    """A Keras name cannot have slashes, so dots and underscores stand for them."""
    return re.sub(r"[./_]+", "_", path).strip("_")


def _spellings(
    layer: Layer, parent: Layer | None, outer: Mapping[str, _Spelling]
) -> Iterator[tuple[str, _Spelling]]:
    """Yields the spellings of a layer and of those inside it. `outer` has the parent's."""
    names = {layer.name: layer.is_named}
    if parent is None:
        outer = {"": _Spelling(layer, is_whole=True, is_chosen=True)}
    else:
        names |= dict.fromkeys(parent.attributes.get(layer, ()), True)
    names |= dict.fromkeys(PROJECTIONS.get(layer.name, ()), False)
    own = {}
    for name, is_chosen in names.items():
        if parent is not None and (is_chosen or name == layer.name):
            own[_key(name)] = _Spelling(layer, is_whole=False, is_chosen=is_chosen)
    for start, above in outer.items():
        for name, is_chosen in names.items():
            starts_chosen = above.is_chosen if start else is_chosen
            own[_key(f"{start}/{name}")] = _Spelling(layer, above.is_whole, starts_chosen)
    # A path may leave out a model that has no given name. Only models list their `layers`.
    may_be_model = layer.keras_layer is None or hasattr(layer.keras_layer, "layers")
    if parent is None or (may_be_model and not layer.is_named):
        own |= {key: above._replace(layer=layer) for key, above in outer.items()}
    yield from own.items()
    for sublayer in layer.sublayers:
        yield from _spellings(sublayer, layer, own)


def _best(module: str, spellings: Mapping[str, list[_Spelling]]) -> list[_Claim]:
    """Returns a claim for each of the layers that fit a module best."""
    exact = spellings.get(_key(module), [])
    tries = [[spelling for spelling in exact if spelling.is_whole], exact]
    parts = module.split("/")
    for start in range(1, len(parts)):
        ending = spellings.get(_key("/".join(parts[start:])), [])
        tries.append([s for s in ending if s.is_whole and s.is_chosen])
    for rank, found in enumerate(tries):
        if found:
            return [_Claim(rank, module, layer) for layer in _outermost(found)]
    return []


def _outermost(found: Sequence[_Spelling]) -> list[Layer]:
    """An unnamed model has the spellings of its parent, and they mean the parent."""
    distinct = {frozenset(s.layer.tensors()): s.layer for s in reversed(found)}
    return [layer for own, layer in distinct.items() if not any(own < other for other in distinct)]


def _claims(
    modules: Iterable[str], spellings: Mapping[str, list[_Spelling]], label: str
) -> Iterator[_Claim]:
    """Yields the claims that win. Layers are compared by their variables, as some are shared."""
    claims = collections.defaultdict(list)
    for module in modules:
        found = _best(module, spellings)
        if len(found) > 1:
            raise ValueError(
                f"{module!r} of {label} could be {listing(claim.layer.path for claim in found)} "
                "of the target, so the name is ambiguous. Exclude it, or rename it to one of them."
            )
        for claim in found:
            claims[frozenset(claim.layer.tensors())].append(claim)
    for rivals in claims.values():
        # A module that is named in full wins over those that only end alike.
        named = [claim for claim in rivals if claim.rank < 2]
        if not named and len(rivals) > 1:
            raise ValueError(
                f"{listing(claim.module for claim in rivals)} of {label} could each be "
                f"{rivals[0].layer.path!r} of the target, so the name is ambiguous. Choose one, "
                f"as in include={rivals[0].module + '/*'!r}."
            )
        yield from named or rivals
