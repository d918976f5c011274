"""Names each variable of a checkpoint by what it is.

Keras numbers layers in the order that a process makes them, so "dense_3" may be "dense_7" when the
model is built again. A key drops such numbers, and counts a layer among its like-named siblings.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

from distdispatch.run_format import Manifest, Record

_NUMBER = re.compile(r"_\d+(?=/|_|$)")
# An idle optimizer is one that an earlier phase used, and that a later one may take up again.
OPTIMIZER_ROLES = ("optimizer", "idle_optimizer")


def keys_of(records: Sequence[Record], models: Sequence[Manifest]) -> list[str]:
    """Returns a distinct key for each record, from a manifest's `variables` and `models`."""
    placed: dict[int, str] = {}
    for key, index in model_keys(records, models):
        placed.setdefault(index, key)
    keys = [placed.get(index) or _unplaced(record) for index, record in enumerate(records)]
    return list(_counted(keys))


def model_keys(records: Sequence[Record], models: Sequence[Manifest]) -> Iterator[tuple[str, int]]:
    """Yields (key, record's index) for every model's weights. A shared weight has several keys."""
    for root, model in zip(_counted([f"model/{m['entry']}" for m in models]), models, strict=True):
        paths: dict[tuple[str, ...], str] = {(): root}
        siblings: Counter[str] = Counter()
        keys = []
        for weight in model["weights"]:
            names = tuple(name for name, _ in weight["layers"])
            for depth, name in enumerate(names):
                if names[: depth + 1] not in paths:
                    path = f"{paths[names[:depth]]}/{_NUMBER.sub('', name)}"
                    paths[names[: depth + 1]] = _numbered(path, siblings)
            own_name = records[weight["variable"]]["name"].rpartition("/")[2]
            keys.append(f"{paths[names]}/{_NUMBER.sub('', own_name)}")
        yield from zip(_counted(keys), (w["variable"] for w in model["weights"]), strict=True)


def is_learning_rate(record: Record) -> bool:
    return record["role"] in OPTIMIZER_ROLES and record["name"].endswith("/learning_rate")


def kind_of(optimizer_class: type) -> str:
    """Names the update rule, which gives the slots their meaning. AdamW's is Adam's."""
    return next(c.__name__ for c in optimizer_class.__mro__ if "update_step" in vars(c))


def _unplaced(record: Record) -> str:
    name = _NUMBER.sub("", record["name"])
    if record["role"] not in ("model", "captured"):
        # The rest comes from the name scope that the variable happened to be made in.
        name = re.split("[/_]", name)[-1]
    return f"{record['role']}/{record['entry'] or ''}//{name}"


def _counted(keys: Sequence[str]) -> Iterator[str]:
    seen: Counter[str] = Counter()
    return (_numbered(key, seen) for key in keys)


def _numbered(key: str, seen: Counter[str]) -> str:
    seen[key] += 1
    return key if seen[key] == 1 else f"{key}#{seen[key]}"
