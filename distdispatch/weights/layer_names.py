"""Keras's conventions for naming layers, and for storing them."""

import difflib
import itertools
import re
from collections.abc import Iterable, Mapping

from distdispatch.weights.tensors import Link

MODEL_KINDS = ("sequential", "functional", "model")
OLD_LAYERS = "_layer_checkpoint_dependencies"  # What Keras 2.13 has for "layers" in a key.
# Keras's classes that hold weights, for files that do not record a layer's class.
_BUILT_IN = re.compile(
    r"sequential|functional|model|(einsum_)?dense|(reversible_)?embedding|p_re_lu|bidirectional"
    r"|(separable_|depthwise_)?conv[123]d(_transpose)?|((batch|layer|group|rms|spectral)_)?normalization"
    r"|(forward_|backward_)?(lstm|gru|simple_rnn|rnn|conv_lstm[123]?d?)(_cell)?|stacked_rnn_cells"
    r"|(multi_head_|grouped_query_|additive_)?attention|time_distributed"
)
# What Keras 1 and early Keras 2 called them.
_FORMER = re.compile(
    r"(separable|atrous|de)?convolution[123]d|batchnormalization|simplernn|timedistributed|prelu"
    r"|conv_?lst_?m2d|sync_batch_normalization|(forward_|backward_)?cu_dnn(lstm|gru)"
)


def snake_case(class_name: str) -> str:
    """The stem of the automatic names that Keras gives to a class's layers."""
    spaced = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", re.sub(r"\W", "", class_name))
    return spaced.lower()


def split_number(name: str) -> tuple[str, int]:
    """Splits "dense_3" into "dense" and 3."""
    stem, _, number = name.rpartition("_")
    return (stem, int(number)) if stem and number.isdecimal() else (name, 0)


def kind_of(link: Link, custom: set[str]) -> str | None:
    """A layer's class, from its name where no class is recorded. `custom` adds known classes."""
    stem = split_number(link.label)[0]
    if stem in (f"forward_{link.kind}", f"backward_{link.kind}"):
        return stem  # Bidirectional's two copies.
    return link.kind or (stem if stem in custom or _BUILT_IN.fullmatch(stem) else None)


def is_chosen(link: Link, custom: set[str]) -> bool:
    """Whether someone chose a layer's name. Automatic ones change each time a model is built."""
    if link.pinned or link.name is None:
        return link.pinned
    stem, kind = split_number(link.name)[0], kind_of(link, custom)
    return not (stem == kind or (kind in MODEL_KINDS and stem in MODEL_KINDS))


def looks_automatic(name: str, classes: Iterable[str]) -> bool:
    """Whether any version of Keras could have made up a name, for its own classes or these."""
    stem = re.sub(r"(_\d+)+$", "", name)
    squashed = {kind.replace("_", "").lower() for kind in classes}
    is_built_in = _BUILT_IN.fullmatch(stem) or _FORMER.fullmatch(stem)
    return bool(is_built_in) or stem.replace("_", "") in squashed


def stored_chain(key: str, names: Mapping[str, str | None]) -> tuple[Link, ...]:
    """The layers along a Keras 3 key. `names` holds every layer's key and name."""
    parts, chain, start = key.split("/") if key else [], [], 0
    for end in range(1, len(parts) + 1):
        if (reached := "/".join(parts[:end])) in names or end == len(parts):
            # A layer in a list is stored under its class, and any other under its attribute.
            kind = split_number(parts[end - 1])[0] if end - start > 1 else None
            chain.append(Link(names.get(reached), kind, "/".join(parts[start:end])))
            start = end
    return tuple(chain)


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the names of which `name` may be a typo, or else nothing."""
    alike = difflib.get_close_matches(name, list(known), n=20)
    close = [other for other in alike if _is_typo(name, other)][:3]
    return f"Did you mean {' or '.join(map(repr, close))}?" if close else ""


def shared_start(one: Iterable[str], other: Iterable[str]) -> int:
    """Returns how many leading parts two names share."""
    pairs = zip(one, other, strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def _is_typo(name: str, other: str) -> bool:
    """Compares only the parts that differ, since unrelated long names share most of theirs."""
    ours, theirs = re.split("[./]", name), re.split("[./]", other)
    start = shared_start(ours, theirs)
    ours, theirs = ours[start:][::-1], theirs[start:][::-1]
    end = shared_start(ours, theirs)
    return difflib.SequenceMatcher(None, "/".join(ours[end:]), "/".join(theirs[end:])).ratio() > 0.7
