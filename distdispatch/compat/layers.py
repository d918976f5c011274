"""How Keras nests layers and stores their weights."""

import collections
import contextlib
from collections.abc import Iterable, Iterator, Mapping

import keras

_TRACKING = (
    "_layers",
    "_trainable_variables",
    "_non_trainable_variables",
    "_functional",
    "_operations",
    "_nodes",
    "_self_",
)


def sublayers(layer: keras.Layer) -> list[keras.Layer]:
    """The layers directly inside a layer. Only models list theirs in public."""
    return list(layer._flatten_layers(include_self=False, recursive=False))


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    """A layer's weights without those of its sublayers, in the order that Keras stores them."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def attributes(layer: keras.Layer) -> dict[str, object]:
    """What a layer's own code set on it, without the lists in which Keras tracks those things."""
    return {name: value for name, value in vars(layer).items() if not name.startswith(_TRACKING)}


@contextlib.contextmanager
def without_lora(layers: Iterable[keras.Layer]) -> Iterator[None]:
    """Makes layers hand over their kernel variables when saved, and not sums with adapters."""
    adapted = [layer for layer in layers if getattr(layer, "lora_enabled", False)]
    try:
        for layer in adapted:
            layer.lora_enabled = False
        yield
    finally:
        for layer in adapted:
            layer.lora_enabled = True


def saved_layout(model: keras.Layer) -> tuple[dict[str, str | None], dict[str, int]]:
    """Returns what `save_weights` would store: layers' names and variables' ids, by key."""
    from keras.src.saving import saving_lib

    names: dict[str, str | None] = {}
    groups: dict[str, dict[str, object]] = {}

    class Store(saving_lib.H5IOStore):
        def __init__(self) -> None:
            """Opens no file."""

        def __bool__(self) -> bool:
            return True

        def make(self, path: str, metadata: Mapping[str, str] | None = None) -> dict[str, object]:
            key = path.replace("\\", "/")
            names[key] = (metadata or {}).get("name")
            return groups.setdefault(key, {})

    saving_lib._save_state(model, Store(), None, "", set())
    return names, {
        f"{key}/vars/{position}".lstrip("/"): id(variable)
        for key, group in groups.items()
        for position, variable in group.items()
    }


def held_by_key(holder: object) -> Iterator[tuple[str, object]]:
    """What `load_weights` looks at inside a layer or a container, each with its part of a key."""
    from keras.src.saving import saving_lib
    from keras.src.utils.naming import to_snake_case

    if isinstance(holder, keras.Layer):
        yield from saving_lib._walk_saveable(holder)
    elif isinstance(holder, (list, tuple, dict)):
        seen: collections.Counter[str] = collections.Counter()
        for item in holder.values() if isinstance(holder, dict) else holder:
            is_container = isinstance(item, (list, tuple, dict))
            kind = "container" if is_container else to_snake_case(type(item).__name__)
            yield f"{kind}_{seen[kind]}" if seen[kind] else kind, item
            seen[kind] += 1
