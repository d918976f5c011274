"""The variables that `load_into` can assign, described like the tensors of a file."""

import collections
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TypeAlias

import keras
import numpy as np
import tensorflow as tf

from distdispatch.compat import layer_places, versions
from distdispatch.compat import layers as layers_compat
from distdispatch.devices import batches, scopes
from distdispatch.weights import layer_names
from distdispatch.weights.adapters import keras_lora
from distdispatch.weights.formats.object_graph import escaped
from distdispatch.weights.matching.match import Model
from distdispatch.weights.matching.tree import Layer
from distdispatch.weights.tensors import Link, Place, Tensor, plain_name

Variable: TypeAlias = "tf.Variable | keras.Variable"
Loadable: TypeAlias = (
    "keras.Layer | tf.Module | tf.train.Checkpoint | Sequence[Variable] | Mapping[str, Variable]"
)
_VARIABLES = (tf.Variable, keras.Variable)


class Target(Model):
    """What `load_into` assigns to.

    Attributes:
        variables: The weights.
        adapters: The LoRA adapter of each kernel that has one.
        lora_scales: Alpha over rank for those kernels, where their layers are known.
    """

    def __init__(self, target: Loadable) -> None:
        self.variables: dict[Tensor, Variable] = {}
        self._slots: dict[Tensor, Variable] = {}
        self._layers: list[keras.Layer] = []
        self._taken: collections.Counter[str] = collections.Counter()
        versions.refuse_keras_2(target, "The target")
        if isinstance(target, keras.Layer):
            self._add_layer(target)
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
        name = target.name if isinstance(target, keras.Model) else None
        super().__init__("the target", list(self.variables), self.variables, name)
        self.keras_model = target if isinstance(target, keras.Layer) else None
        self.by_id = {id(variable): tensor for tensor, variable in self.variables.items()}
        self.optimizer_state = {tensor.name: tensor for tensor in self._slots}
        self.adapters = keras_lora.find(self.variables)
        scales = layer_places.lora_scales(target) if self.keras_model is not None else {}
        self.lora_scales = {self.by_id[key]: scale for key, scale in scales.items()}

    def tree(self, links: Collection[Link]) -> Layer:
        root = super().tree(links)
        if isinstance(self.keras_model, keras.Model):
            root.is_named = layer_names.is_chosen(_link(self.keras_model), set())
            root.kind = _link(self.keras_model).kind
            self._attach(root, self.keras_model)
        elif self.keras_model is not None:
            self._attach(root.sublayers[0], self.keras_model)
        return root

    def assign(self, values: dict[Tensor, np.ndarray]) -> None:
        """Empties `values` as it goes, so that they are not held twice."""
        variables = self.variables | self._slots
        assigned = {id(variables[tensor]) for tensor in values}
        while values:
            tensor, value = values.popitem()
            stored = scopes.storage(variables[tensor])
            with batches.on_host():
                value = tf.convert_to_tensor(value, stored.dtype)
            done = stored.assign(value)
            if not tf.executing_eagerly():
                tf.compat.v1.get_default_session().run(done)
        # Layers such as Normalization keep copies of their weights.
        for layer in self._layers:
            if hasattr(layer, "finalize_state") and assigned & set(map(id, layer.weights)):
                layer.finalize_state()

    def _attach(self, node: Layer, layer: keras.Layer) -> None:
        """Adds what only the live layer knows: its attributes, and the layers that it shares."""
        held = layer_places.attribute_paths(layer)
        stored, node.sublayers, node.keras_layer = node.sublayers, [], layer
        for inner in layers_compat.sublayers(layer):
            if weights := {self.by_id[id(weight)] for weight in inner.weights}:
                found = (n for n in stored if n.name == inner.name and weights >= {*n.tensors()})
                child = next(found, None) or self._shared(inner, node)
                node.sublayers.append(child)
                node.attributes[child] = held.get(id(inner), [])
                self._attach(child, inner)
        node.sublayers += [child for child in stored if child.keras_layer is None]
        for tensor in node.variables:
            node.attributes[tensor] = held.get(id(self.variables[tensor]), [])

    def _shared(self, layer: keras.Layer, parent: Layer) -> Layer:
        link = _link(layer)
        node = Layer(link, parent, link.kind, layer_names.is_chosen(link, set()), is_shared=True)
        own = [self.by_id[id(weight)] for weight in layers_compat.own_weights(layer)]
        node.variables = {tensor: self.places[tensor] for tensor in own}
        return node

    def _add(
        self,
        name: str,
        variable: Variable,
        place: Place | None = None,
        route: str | None = None,
        aliases: tuple[str, ...] = (),
    ) -> None:
        self._taken[name] += 1
        if self._taken[name] > 1:
            name, aliases = f"{name} ({self._taken[name]})", (*aliases, name)
        tensor = _described(name, variable)
        tensor = dataclasses.replace(tensor, place=place, route=route, aliases=aliases)
        self.variables[tensor] = variable

    def _add_layer(self, model: keras.Layer) -> None:
        _require_built(model)
        self._layers += [layer for _, layer in layer_places.walk(model)]
        kinds = {layer.name: _link(layer).kind for layer in self._layers}
        # Keras reads an optimizer's variables here, which would go by way of GPU:0.
        with batches.on_host(), layers_compat.without_lora(self._layers):
            layout = _Layout(*layers_compat.saved_layout(model))
        outer = [] if isinstance(model, keras.Model) else [_link(model)]
        layers = collections.defaultdict(list)
        for variable, chain, _ in layer_places.places(model):
            layers[tuple(name for name, _ in chain)].append(variable)
        for names, variables in layers.items():
            chain_of_links, positions, among = layout.of_layer(names, variables)
            links = [
                link._replace(kind=kinds.get(link.label, link.kind)) for link in chain_of_links
            ]
            for variable, position in zip(variables, positions, strict=True):
                place = Place((*outer, *links), variable.name, position, among)
                place = place._replace(order=len(self.variables))
                keys = tuple(layout.keys[id(variable)])
                self._add("/".join(place.parts), variable, place=place, aliases=keys)
        optimizer = getattr(model, "optimizer", None)
        if optimizer is not None and optimizer.built:
            for position, variable in enumerate(optimizer.variables):
                self._slots[_described(f"optimizer/vars/{position}", variable)] = variable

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
                if found.built and not found.weights:
                    continue
                for tensor, variable in Target(found).variables.items():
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


class _Layout:
    """Where Keras 3 would store a model's variables. One that layers share has several keys."""

    def __init__(self, names: Mapping[str, str | None], ids: Mapping[str, int]) -> None:
        self._names = names
        self.keys: dict[int, list[str]] = collections.defaultdict(list)
        self._stored: dict[str, list[int]] = collections.defaultdict(list)
        for key, variable in ids.items():
            self.keys[variable].append(key)
            self._stored[_owner(key)].append(variable)

    def of_layer(
        self, names: Sequence[str], variables: Sequence[keras.Variable]
    ) -> tuple[Sequence[Link], list[int | None], int]:
        """Returns a layer's chain, its variables' positions, and how many it stores.

        A quantized layer stores them in an order of its own, and LoRA adapters are not stored.
        """
        owners = [_owner(key) for variable in variables for key in self.keys[id(variable)]]
        if not owners:
            return [Link(name) for name in names], list(range(len(variables))), len(variables)
        owner = next((o for o in owners if [self._names[o]] == list(names[-1:])), owners[0])
        stored = self._stored[owner]
        positions = [stored.index(id(v)) if id(v) in stored else None for v in variables]
        return layer_names.stored_chain(owner, self._names), positions, len(stored)


def _link(layer: keras.Layer) -> Link:
    return Link(layer.name, layer_names.snake_case(type(layer).__name__))


def _owner(key: str) -> str:
    return key.rpartition("vars/")[0].rstrip("/")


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


def _described(name: str, variable: Variable) -> Tensor:
    if not isinstance(variable, _VARIABLES):
        raise TypeError(f"The target holds a {type(variable).__name__} where a variable belongs.")
    dtype = getattr(variable.dtype, "name", variable.dtype)
    return Tensor(name, tuple(variable.shape), dtype)


def _require_built(model: keras.Layer) -> None:
    inner = [layer for chain, layer in layer_places.walk(model) if chain]
    if not (model.built or (inner and all(layer.built for layer in inner))):
        raise ValueError(
            f"{model.name!r} is not built, so it has no variables to load into. Build the model "
            "first: call it once on a batch, or give it a keras.Input."
        )
