"""A target's layers as a tree, with every name by which a file may know each of them."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping

import keras

from distdispatch.compat import layers as layers_compat
from distdispatch.weights import layer_names
from distdispatch.weights.tensors import Link, Tensor


@dataclasses.dataclass(eq=False)
class Part:
    """A layer that holds weights, itself or further down.

    Attributes:
        is_named: Whether someone chose its name.
        is_wrapper: Whether a file may leave it out of a path, as it does an unnamed Sequential.
        attributes: The Python attributes of its parent that hold it, such as "blocks/0".
        variables: Its own variables, each with its name and then the attributes that hold it.
        layer: None where the target is only variables with names.
    """

    name: str
    is_named: bool = True
    is_wrapper: bool = False
    attributes: tuple[str, ...] = ()
    variables: dict[Tensor, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    children: list["Part"] = dataclasses.field(default_factory=list)
    layer: keras.Layer | None = None

    def variable(self, *names: str) -> Tensor | None:
        """Returns the variable that has the first of `names` to be found."""
        found = (v for name in names for v, known in self.variables.items() if name in known)
        return next(found, None)

    def child(self, name: str) -> "Part | None":
        return next((child for child in self.children if child.name == name), None)

    def unwrapped(self) -> "Part":
        """Returns the cell of an RNN, the layer of a TimeDistributed, or else this part."""
        is_shell = len(self.children) == 1 and not self.variables
        return self.children[0].unwrapped() if is_shell else self

    def parts(self) -> Iterator["Part"]:
        """Yields this part and each one inside it."""
        yield self
        for child in self.children:
            yield from child.parts()

    def tensors(self) -> Iterator[Tensor]:
        return (variable for part in self.parts() for variable in part.variables)


def of_layer(layer: keras.Layer, tensors: Mapping[int, Tensor], held_as: Iterable[str]) -> Part:
    """`tensors` describes each variable, by its id."""
    held = _held_by(layer)
    kind = layer_names.snake_case(type(layer).__name__)
    is_named = layer_names.is_identity(Link(layer.name, kind), set())
    return Part(
        layer.name,
        is_named,
        is_wrapper=not is_named and isinstance(layer, keras.Model),
        attributes=tuple(held_as),
        variables={
            tensors[id(variable)]: (variable.name, *held.get(id(variable), ()))
            for variable in layers_compat.own_weights(layer)
        },
        children=[
            of_layer(inner, tensors, held.get(id(inner), ()))
            for inner in layers_compat.sublayers(layer)
            if inner.weights
        ],
        layer=layer,
    )


def of_names(tensors: Iterable[Tensor]) -> Part:
    root = Part("", is_named=False, is_wrapper=True)
    for tensor in tensors:
        *owners, last = tensor.name.split("/")
        part = root
        for name in owners:
            if (child := part.child(name)) is None:
                is_named = layer_names.is_identity(Link(name), set())
                part.children.append(child := Part(name, is_named, is_wrapper=not is_named))
            part = child
        part.variables[tensor] = (last,)
    return root


def _held_by(layer: keras.Layer) -> dict[int, list[str]]:
    """The attributes of a layer that hold each sublayer and variable, by the object's id."""
    held: dict[int, list[str]] = {}

    def visit(path: str, value: object) -> None:
        if isinstance(value, (keras.Layer, keras.Variable)):
            held.setdefault(id(value), []).append(path)
        elif isinstance(value, (list, tuple, dict)):
            for key, item in value.items() if isinstance(value, dict) else enumerate(value):
                visit(f"{path}/{key}", item)

    for attribute, value in layers_compat.attributes(layer).items():
        visit(attribute, value)
    return held
