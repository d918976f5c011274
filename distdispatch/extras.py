"""Names the extra to install when an optional package is missing."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def importing_from(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise ImportError(
            f"This needs {error.name}. Install the extra: distdispatch[{extra}]."
        ) from None
