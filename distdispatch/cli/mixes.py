"""Weights and mixtures, as people type them."""

import re

from distdispatch import policies
from distdispatch.cli.errors import UsageError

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
    weights: dict[str, float] = {}
    for name, weight in _pairs("--weights", text):
        if name in weights:
            raise UsageError(f"--weights names {name!r} twice.")
        if "=" in name:
            raise UsageError(
                f"--weights has the name {name!r}, and a name cannot hold '='. Put a comma "
                "between entries."
            )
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

    def marked(found: re.Match[str]) -> str:
        mark = f"\0{len(levels)}\0"
        levels[mark] = level(found[1])
        return mark

    # Each pass reads one depth, and `mixture` refuses the first that is past its limit.
    while _INNERMOST_LEVEL.search(text):
        text = _INNERMOST_LEVEL.sub(marked, text)
    return level(text)


def _pairs(flag: str, text: str) -> list[tuple[str, float]]:
    pairs = []
    for pair in filter(str.strip, _AFTER_A_WEIGHT.sub(r"\1,", text).split(",")):
        name, equals, number = (part.strip() for part in pair.rpartition("="))
        try:
            pairs.append((name, float(number if equals else "")))
        except ValueError:
            raise UsageError(f"{flag} holds {_as_typed(pair)!r}. Write NAME=NUMBER.") from None
    return pairs


def _as_typed(text: str) -> str:
    return _LEVEL_MARK.sub("(...)", text)
