"""Users' text: read from files, and shown in messages, on terminals and in JSON."""

import difflib
import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any


def decoded(content: bytes, errors: str = "strict") -> str:
    """Returns a UTF-8, UTF-16 or UTF-32 file's text, with "\\n" for every kind of line end.

    Byte order marks go wherever they are, since files that were joined have one at each seam.
    """
    text = content.decode(json.detect_encoding(content), errors)
    return text.replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")


def printable(name: object) -> str:
    """Returns `name` with control characters escaped, so that it cannot drive a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(name))


def inert_in_spreadsheets(text: str) -> str:
    """Returns a CSV cell that a spreadsheet shows as text, even if it looks like a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def listing(names: Iterable[object], limit: int = 8) -> str:
    """Returns the first names, quoted, and a count of the rest."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + rest


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest of `known`, or lists them when none is near."""
    candidates = list(known)
    nearest = _close_names(name, candidates)[:3]
    if nearest:
        return f"Did you mean {' or '.join(map(repr, nearest))}?"
    return f"Choose from {listing(candidates)}." if candidates else "There is none to choose from."


def nearest_path(path: Path) -> str:
    """Returns a sentence that offers the nearest name to the first missing part of `path`."""
    missing = next(part for part in (path, *path.parents) if os.path.exists(part.parent))
    try:
        nearest = _close_names(missing.name, os.listdir(missing.parent))[:1]
    except OSError:
        return ""
    if nearest in ([], [missing.name]):
        return ""
    return f"Did you mean {str(missing.with_name(nearest[0]) / path.relative_to(missing))!r}?"


def for_json(value: Any) -> Any:
    """Returns metrics with null for NaN and infinity, which JSON cannot hold."""
    if isinstance(value, Mapping):
        return {key: for_json(part) for key, part in value.items()}
    if hasattr(value, "__array__"):
        value = value.__array__().tolist()
    if isinstance(value, list):
        return list(map(for_json, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _close_names(name: str, known: Sequence[str]) -> list[str]:
    """Returns the nearest first. A shared extension, or the dashes of flags, make no name close."""

    def is_close(other: str) -> bool:
        ours, theirs = name.lstrip("-").split("."), other.lstrip("-").split(".")
        while min(len(ours), len(theirs)) > 1 and ours[-1] == theirs[-1]:
            del ours[-1], theirs[-1]
        one, two = ".".join(ours).casefold(), ".".join(theirs).casefold()
        if sorted(one) == sorted(two):  # Letters have changed places.
            return True
        is_start = one.startswith(two) or two.startswith(one)  # As "max" is of "maximum".
        return difflib.SequenceMatcher(None, one, two).ratio() >= (0.6 if is_start else 0.7)

    return list(filter(is_close, difflib.get_close_matches(name, known, n=len(known) or 1)))
