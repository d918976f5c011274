"""The variables that `load_into` can assign, described like the tensors of a file."""

import collections
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from distdispatch.compat import layer_places, versions
from distdispatch.compat import layers as layers_compat
from distdispatch.weights import layer_names
from distdispatch.weights.formats.object_graph import escaped
from distdispatch.weights.loading import outline
from distdispatch.weights.tensors import Link, Place, Tensor, plain_name

Variable: TypeAlias = "tf.Variable | keras.Variable"
Loadable: TypeAlias = (
    "keras.Layer | tf.Module | tf.train.Checkpoint | Sequence[Variable] | Mapping[str, Variable]"
)
_VARIABLES = (tf.Variable, keras.Variable)


class Target:
    """Attributes: `variables` are the weights; `optimizer` is its state, under Keras's keys."""

    def __init__(self, target: Loadable) -> None:
        self.variables: dict[Tensor, Variable] = {}
        self.optimizer: dict[Tensor, Variable] = {}
        self.model_name: str | None = None
        self.model = target if isinstance(target, keras.Layer) else None
        self._layers: list[keras.Layer] = []
        self._taken: collections.Counter[str] = collections.Counter()
        versions.refuse_keras_2(target, "The target")
        if isinstance(target, keras.Layer):
            self._add_layer(target, ())
        elif isinstance(target, Mapping):
            for name, variable in target.items():
                self._add(plain_name(str(name)), variable)
        elif isinstance(target, (list, tuple)):
            self._add_list(target)
        elif isinstance(target, (tf.Module, tf.train.Checkpoint)):
            self._add_module(target)
        else:
            raise TypeError(
                "The target is a Keras model or layer, a tf.Module, a list of variables or a dict "
                f"of them; got {type(target).__name__}."
            )
        if not self.variables:
            raise ValueError(
                "The target has no variables. Build the model first: call it once on a batch."
            )

    @functools.cached_property
    def outline(self) -> outline.Part:
        if self.model is None:
            return outline.of_names(self.variables)
        tensors = {id(variable): tensor for tensor, variable in self.variables.items()}
        return outline.of_layer(self.model, tensors, held_as=())

    def finish(self, assigned: set[int]) -> None:
        """Lets layers such as Normalization take in the new values, which they keep copies of."""
        for layer in self._layers:
            if hasattr(layer, "finalize_state") and assigned & set(map(id, layer.weights)):
                layer.finalize_state()

    def _add(self, name: str, variable: Variable, **fields: Any) -> None:
        self._taken[name] += 1
        if self._taken[name] > 1:
            fields["aliases"] = (*fields.get("aliases", ()), name)
            name = f"{name} ({self._taken[name]})"
        self.variables[_described(name, variable, **fields)] = variable

    def _add_layer(self, model: keras.Layer, outer: tuple[Link, ...]) -> None:
        _require_built(model)
        self._layers += [layer for _, layer in layer_places.walk(model)]
        kinds = {layer.name: layer_names.snake_case(type(layer).__name__) for layer in self._layers}
        names, keys = layers_compat.saved_layout(model)
        if isinstance(model, keras.Model) and not outer:
            self.model_name = model.name
        else:
            outer = (*outer, Link(model.name, kinds[model.name]))
        places = list(layer_places.places(model))
        counts = collections.Counter(chain for _, chain, _ in places)
        stored = {
            chain: keys[id(v)].rpartition("vars/")[0].rstrip("/")
            for v, chain, _ in places
            if id(v) in keys
        }
        for variable, chain, position in places:
            links = (
                layer_names.stored_chain(stored[chain], names)
                if chain in stored
                else [Link(n) for n, _ in chain]
            )
            links = [link._replace(kind=kinds.get(link.label, link.kind)) for link in links]
            place = Place((*outer, *links), variable.name, position, counts[chain])
            also = (keys[id(variable)],) if id(variable) in keys else ()
            self._add("/".join(place.parts), variable, place=place, aliases=also)
        optimizer = getattr(model, "optimizer", None)
        if optimizer is not None and optimizer.built:
            for position, variable in enumerate(optimizer.variables):
                self.optimizer[_described(f"optimizer/vars/{position}", variable)] = variable

    def _add_list(self, variables: Sequence[Variable]) -> None:
        variables = list({id(variable): variable for variable in variables}.values())
        names = [plain_name(getattr(v, "path", None) or getattr(v, "name", "")) for v in variables]
        counts = collections.Counter(name.rpartition("/")[0] for name in names)
        seen: collections.Counter[str] = collections.Counter()
        for name, variable in zip(names, variables, strict=True):
            owner, place = name.rpartition("/")[0], None
            if isinstance(variable, keras.Variable):
                place = Place.from_name(name)._replace(position=seen[owner], among=counts[owner])
            seen[owner] += 1
            self._add(name, variable, place=place)

    def _add_module(self, module: tf.Module) -> None:
        for route, found in _attributes(module):
            if isinstance(found, keras.Layer):
                known = set(map(id, self.variables.values()))
                inner = {id(v): f"{route}/{r}" for r, v in _attributes(found, into_layers=True)}
                for tensor, variable in (
                    Target(found).variables.items() if found.weights or not found.built else ()
                ):
                    if id(variable) not in known:
                        own = inner.get(id(variable)) or inner.get(id(variable.value))
                        self._add(
                            f"{route}/{tensor.name}",
                            variable,
                            route=own,
                            aliases=(tensor.name, variable.path),
                        )
                self._layers += [layer for _, layer in layer_places.walk(found)]
            elif route != "save_counter":
                self._add(route, found, route=route, aliases=(plain_name(found.name),))


def _attributes(
    root: tf.Module, into_layers: bool = False
) -> Iterator[tuple[str, "Variable | keras.Layer"]]:
    """Yields variables and Keras layers under the routes that a checkpoint gives them."""
    waiting, seen = collections.deque([("", root)]), {id(root)}
    while waiting:
        route, owner = waiting.popleft()
        for edge, child in tf.train.TrackableView.children(owner).items():
            if id(child) in seen or isinstance(child, keras.optimizers.Optimizer):
                continue
            seen.add(id(child))
            path = f"{route}/{escaped(edge)}".lstrip("/")
            if isinstance(child, _VARIABLES) or (
                isinstance(child, keras.Layer) and not into_layers
            ):
                yield path, child
            else:
                waiting.append((path, child))


def _described(name: str, variable: Variable, **fields: Any) -> Tensor:
    if not isinstance(variable, _VARIABLES):
        raise TypeError(f"The target holds a {type(variable).__name__} where a variable belongs.")
    dtype = getattr(variable.dtype, "name", variable.dtype)
    return Tensor(name, tuple(variable.shape), dtype, **fields)


def _require_built(model: keras.Layer) -> None:
    if not model.built and not all(
        layer.built for _, layer in list(layer_places.walk(model))[1:] or [((), model)]
    ):
        raise ValueError(
            f"{model.name!r} is not built, so it has no variables to load into. Build the model "
            "first: call it once on a batch, or give it a keras.Input."
        )
