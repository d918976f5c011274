"""Errors that the command line reports in one line."""

import sysconfig
import traceback
from pathlib import Path

from distdispatch.text import nearest_path

_PACKAGE = Path(__file__).parents[1]
_EXPECTED = (
    ValueError,
    TypeError,
    OSError,
    RuntimeError,
    FloatingPointError,
    ImportError,
    MemoryError,
)


class UsageError(Exception):
    """The command line is wrong. The exit status is 2."""


def missing_path(kind: str, path: Path) -> UsageError:
    return UsageError(f"There is no {kind} {str(path)!r}. {nearest_path(path)}".strip())


def needs_traceback(error: BaseException) -> bool:
    """True unless this package raised `error` on purpose, with none of the user's code involved."""
    files = [Path(frame.filename) for frame in traceback.extract_tb(error.__traceback__)]
    installed = [_PACKAGE, *(Path(sysconfig.get_path(name)) for name in ("stdlib", "purelib"))]
    theirs = any(
        not any(file.is_relative_to(root) for root in installed) and "<frozen" not in str(file)
        for file in files
    )
    ours = isinstance(error, OSError) or files[-1].is_relative_to(_PACKAGE)
    return theirs or not (ours and isinstance(error, _EXPECTED))
