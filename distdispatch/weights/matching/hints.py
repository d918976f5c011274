"""Writes the `rename` that an error suggests, so that it works when it is pasted."""

from collections.abc import Mapping

from distdispatch.weights.matching.match import Model
from distdispatch.weights.tensors import plain_name


def rename_option(renames: Mapping[str, str], model: Model) -> str:
    """`renames` starts from the names that the source has after its present rename and prefix."""
    assert model.selection is not None
    source = model.selection.source
    prefix = source.prefix
    keeps_prefix = all(new.startswith(prefix) for new in renames.values())
    renames = {
        old.removeprefix(prefix): new.removeprefix(prefix) if keeps_prefix else new
        for old, new in renames.items()
    }
    also = "" if keeps_prefix else ", with no prefix"
    if callable(source.rename):
        return f"a rename function that also turns these names into those: {renames}{also}"
    present = dict(source.rename or {})
    added = {_before(old, present): new for old, new in renames.items()}
    return f"rename={present | added}{also}"


def _before(name: str, renames: Mapping[str, str]) -> str:
    """Undoes the rename that gave a name its leading parts, since renames do not chain."""
    news = {plain_name(new).strip("/"): old.strip("/") for old, new in renames.items()}
    for new in sorted(filter(None, news), key=len, reverse=True):
        if f"{name}/".startswith(f"{new}/"):
            return news[new] + name[len(new) :]
    return f"{news['']}/{name}" if "" in news else name
