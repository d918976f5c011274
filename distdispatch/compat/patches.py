"""Temporary changes to Keras objects, and what happens when Keras no longer heeds one."""

import contextlib
from collections.abc import Iterable, Iterator

import keras


def require(holds: object, behaviour: str) -> None:
    """Raises unless Keras still has a `behaviour` that a patch relies on.

    A patch that Keras ignores raises nothing by itself, and would silently change every update.
    """
    if not holds:
        raise RuntimeError(
            f"Keras {keras.__version__} no longer {behaviour}, so distdispatch would train wrongly "
            "with it. Upgrade distdispatch, or go back with: pip install 'keras>=3.15,<3.17'"
        )


@contextlib.contextmanager
def replaced(changes: Iterable[tuple[object, str, object]]) -> Iterator[None]:
    """Sets attributes for a while, unseen by Keras's attribute tracking."""
    missing, before = object(), []
    try:
        for owner, name, value in changes:
            require(hasattr(owner, name), f"gives a {type(owner).__name__} the attribute {name}")
            before.append((vars(owner), name, vars(owner).get(name, missing)))
            vars(owner)[name] = value
        yield
    finally:
        for attributes, name, value in reversed(before):
            if value is missing:
                del attributes[name]
            else:
                attributes[name] = value
