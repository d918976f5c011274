"""Users' names in messages and on terminals."""

import difflib
from collections.abc import Iterable


def printable(name: object) -> str:
    """Returns `name` with control characters escaped, so that it cannot drive a terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in str(name))


def listing(names: Iterable[object], limit: int = 8) -> str:
    """Returns the first names, quoted, and a count of the rest."""
    quoted = [repr(name) for name in names]
    rest = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return ", ".join(quoted[:limit]) + rest


def suggestion(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest of `known`, or lists them when none is near."""
    candidates = list(known)
    nearest = difflib.get_close_matches(name, candidates, n=3)
    if nearest:
        return f"Did you mean {' or '.join(map(repr, nearest))}?"
    return f"Choose from {listing(candidates)}." if candidates else "There is none to choose from."


def add_note(error: BaseException, note: str) -> None:
    """Adds a line to an error's traceback, and leaves its type and message as they are."""
    vars(error).setdefault("__notes__", []).append(note)
