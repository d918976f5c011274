"""Weights and mixtures, as people type them."""

import logging
import re

from distdispatch import policies
from distdispatch.cli.errors import UsageError

_logger = logging.getLogger("distdispatch")

# A space or a semicolon separates only after a weight, so that names can hold them. The space in
# "en=3 067 ru=1" is no separator.
_AFTER_A_WEIGHT = re.compile(
    r"(=\s*[-+]?[\d.][\d._]*(?:[eE][-+]?\d+)?)[\s;]+(?![\s;=]|\d{3}\s+[^\s=])"
)
_STAGE = re.compile(r"(?:^|[\s,;])(\d[\d_]*(?:[eE]\d{1,2})?)\s*:")
_INNERMOST_LEVEL = re.compile(r"\(([^()]*)\)")
_LEVEL_MARK = re.compile(r"\0\d+\0")


def read_weights(text: str) -> dict[str, float]:
    """Reads `NAME=WEIGHT` pairs, with commas, spaces, semicolons or line ends between them."""
    pairs = _pairs("--weights", text)
    if len(dict(pairs)) < len(pairs) and "," in text:
        # In "lr=0.1 big=3,lr=0.2 big=1" the spaces are part of the names.
        pairs = _comma_pairs("--weights", text)
    weights: dict[str, float] = {}
    for name, weight in pairs:
        if name in weights:
            raise UsageError(f"--weights names {name!r} twice.")
        if "=" in name:
            _logger.warning("%r is read as one name. Put a comma between entries.", name)
        weights[name] = weight
    return weights


def read_mixture(text: str, temperature: float = 1.0) -> policies.Policy:
    """Reads `NAME=WEIGHT` pairs. `(PAIRS)=WEIGHT` is a level, and `STEP:` starts a stage."""
    opening, *rest = _STAGE.split(text)
    texts = {0: opening} if opening.strip() or not rest else {}
    for step, stage in zip(rest[::2], rest[1::2], strict=True):
        if (first := int(float(step.replace("_", "")))) in texts:
            raise UsageError(f"--mixture has two stages that start at step {first}.")
        texts[first] = stage
    if 0 not in texts:
        raise UsageError("--mixture has no stage at step 0. Write one first, as in 0:NAME=WEIGHT.")
    try:
        stages = {first: _nested(stage, temperature) for first, stage in texts.items()}
    except ValueError as error:
        raise UsageError(f"--mixture: {error}") from None
    return policies.staged(stages) if len(stages) > 1 else stages[0]


def names_in_mixture(text: str) -> list[str]:
    """Returns the entries that a sound `--mixture` names, in the order typed."""
    flat = re.sub(r"[()]", ",", _STAGE.sub(",", text))
    return list(dict.fromkeys(name for name, _ in _pairs("--mixture", flat) if name))


def _nested(text: str, temperature: float) -> policies.Policy:
    """Reads the levels from the inside out, and leaves a mark in the text for each."""
    levels: dict[str, policies.Policy] = {}

    def level(pairs: str) -> policies.Policy:
        parts = [(levels.get(name, name), weight) for name, weight in _pairs("--mixture", pairs)]
        if not parts:
            raise UsageError("--mixture has an empty level. Write NAME=NUMBER in it.")
        if any(isinstance(part, str) and re.search(r"^$|[()=\0]", part) for part, _ in parts):
            raise UsageError(
                f"--mixture holds {_as_typed(pairs)!r}. Write NAME=NUMBER or (NAME=NUMBER,...)"
                "=NUMBER, with commas between them."
            )
        return policies.mixture(parts, temperature=temperature)

    while found := _INNERMOST_LEVEL.search(text):
        mark = f"\0{len(levels)}\0"
        levels[mark] = level(found[1])
        text = text[: found.start()] + mark + text[found.end() :]
    return level(text)


def _pairs(flag: str, text: str) -> list[tuple[str, float]]:
    return _comma_pairs(flag, _AFTER_A_WEIGHT.sub(r"\1,", text))


def _comma_pairs(flag: str, text: str) -> list[tuple[str, float]]:
    pairs = []
    for pair in filter(str.strip, text.split(",")):
        name, equals, number = (part.strip() for part in pair.rpartition("="))
        try:
            pairs.append((name, float(number if equals else "")))
        except ValueError:
            raise UsageError(f"{flag} holds {_as_typed(pair)!r}. Write NAME=NUMBER.") from None
    return pairs


def _as_typed(text: str) -> str:
    return _LEVEL_MARK.sub("(...)", text)
