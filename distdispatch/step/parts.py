"""Groups the variables of a run by how they are updated, and their gradients likewise."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

import keras
import tensorflow as tf

from distdispatch.compat import optimizers as optimizers_compat
from distdispatch.devices.batches import Batch, Specs
from distdispatch.engines import packing
from distdispatch.engines.tracing import specs_of
from distdispatch.step import optimizers
from distdispatch.step.sharding import Owners
from distdispatch.step.tasks import Task, Variable, identities


class SparseRows(NamedTuple):
    """The gradient of a table of which a batch reads some rows. A row may be there twice."""

    values: tf.Tensor
    indices: tf.Tensor


Gradient: TypeAlias = tf.Tensor | SparseRows
# A list of gradients for each replica in this process. Once they have been summed, replicas that
# share their memory have one list between them.
Table: TypeAlias = list[list[Gradient]]


@dataclasses.dataclass(frozen=True, eq=False)
class Pack:
    """Variables whose gradients travel as one tensor, or one variable with `SparseRows`."""

    variables: list[Variable]
    index_type: tf.DType | None = None

    def unpack(self, gradient: tf.Tensor) -> list[tf.Tensor]:
        return packing.unpack(gradient, [tf.TensorShape(one.shape) for one in self.variables])

    @property
    def takes_maximum(self) -> bool:
        """A float8 scale's "gradient" is its next value, which is a maximum over the rows."""
        return optimizers_compat.takes_its_gradient(self.variables[0])


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """Variables that one optimizer updates, and that a step either all trains or all leaves still.

    The update is traced by part, so a trunk has one trace however many entries share it.

    Attributes:
        owner: The slot of the one device that has their optimizer state, if that is sharded.
    """

    optimizer: keras.Optimizer
    packs: list[Pack]
    owner: int | None = None

    @functools.cached_property
    def key(self) -> Hashable:
        packs = ((identities(pack.variables), pack.index_type) for pack in self.packs)
        return id(self.optimizer), *packs

    @functools.cached_property
    def variables(self) -> list[Variable]:
        return [variable for pack in self.packs for variable in pack.variables]

    @functools.cached_property
    def indices(self) -> list[int]:
        """The variables' places in the optimizer."""
        return [optimizers_compat.index_of(self.optimizer, one) for one in self.variables]


@dataclasses.dataclass(eq=False)
class Bucket:
    """One part's gradients, on their way through a step.

    Attributes:
        picks: The places in the step of the picks that train it.
        is_shared: Whether several entries train it, and their gradients are to be compared.
        tables: The picks' gradients so far: one table with their sum, or if shared one for each.
        squares: The squared norm of the gradient on each replica, once it has been reduced.
    """

    part: Part
    picks: list[int] = dataclasses.field(default_factory=list)
    is_shared: bool = False
    tables: list[Table] = dataclasses.field(default_factory=list)
    squares: list[tf.Tensor] = dataclasses.field(default_factory=list)

    def take(self) -> list[Table]:
        """Hands over the tables, so that their memory is free once they have been used."""
        tables, self.tables = self.tables, []
        return tables


class Parts:
    """Knows which entries train each variable, and so which variables form a part."""

    def __init__(self) -> None:
        self._trained_by: dict[int, frozenset[str]] = {}
        self._order: dict[int, int] = {}
        self._owners: Owners = {}
        self._idle: dict[str, set[int]] = {}
        self._routes: dict[Hashable, list[tuple[Part, list[int]]]] = {}

    def expect(self, tasks: Sequence[Task], owners: Owners) -> None:
        """Takes up the entries as they are now, and where their optimizers' state is."""
        names: dict[int, set[str]] = {}
        for task in tasks:
            for variable in task.trainable:
                names.setdefault(id(variable), set()).add(task.name)
        self._trained_by = {key: frozenset(some) for key, some in names.items()}
        self._order = {key: place for place, key in enumerate(names)}
        self._owners = owners
        for name in self._idle:
            self._set_aside(name)
        self._routes.clear()

    def forget(self, task: Task) -> None:
        """Drops what `pack` found out about an entry that has changed. `expect` must follow."""
        self._idle.pop(task.name, None)

    def pack(
        self, task: Task, gradients: Sequence[tuple[Variable, tf.Tensor]], is_lone: bool
    ) -> tuple[list[Pack], list[Gradient]]:
        """Packs the gradients that an entry's loss gives, which may not be all its variables'.

        Args:
            is_lone: Whether a step has one pick. Otherwise each gradient is dense and by itself,
                so that it can be added to any other entry's.
        """
        self._idle[task.name] = set(map(id, task.trainable)) - {id(v) for v, _ in gradients}
        self._set_aside(task.name)
        # Entries may list the same variables in other orders.
        ordered = sorted(gradients, key=lambda pair: self._order.get(id(pair[0]), 0))
        sparse = [(v, g) for v, g in ordered if is_lone and isinstance(g, tf.IndexedSlices)]
        dense = [(v, _dense(g, v)) for v, g in ordered if not any(v is s for s, _ in sparse)]
        owners = [self._group(task.optimizer, v) if is_lone else id(v) for v, _ in dense]
        groups = packing.groups([gradient for _, gradient in dense], owners)
        packs = [Pack([dense[index][0] for index in group]) for group in groups]
        packed = [packing.pack([dense[index][1] for index in group]) for group in groups]
        for variable, rows in sparse:
            rows.values.set_shape([None, *variable.shape[1:]])
            packs.append(Pack([variable], rows.indices.dtype))
            packed.append(SparseRows(rows.values, tf.reshape(rows.indices, [-1])))
        return packs, packed

    def routes(self, task: Task, packs: Sequence[Pack]) -> list[tuple[Part, list[int]]]:
        """Returns the parts that an entry's packs make up, each with the places of its packs."""
        if (key := tuple(packs)) not in self._routes:
            routes: dict[Hashable, tuple[Part, list[int]]] = {}
            for place, pack in enumerate(packs):
                first = pack.variables[0]
                optimizer = optimizers.updater_of(task.optimizer, first)
                empty = (
                    Part(optimizer, [], self._owners.get((id(optimizer), id(first)))),
                    list[int](),
                )
                part, places = routes.setdefault(self._group(task.optimizer, first), empty)
                part.packs.append(pack)
                places.append(place)
            self._routes[key] = list(routes.values())
        return self._routes[key]

    def _group(self, optimizer: keras.Optimizer, variable: Variable) -> Hashable:
        updater = id(optimizers.updater_of(optimizer, variable))
        return (
            updater,
            self._trained_by.get(id(variable)),
            self._owners.get((updater, id(variable))),
            optimizers_compat.takes_its_gradient(variable),
        )

    def _set_aside(self, name: str) -> None:
        for key in self._idle[name] & self._trained_by.keys():
            self._trained_by[key] -= {name}
            self._routes.clear()


def specs_with_any_rows(nest: Batch) -> Specs:
    """Returns the specs of a nest with gradients. Sparse ones have other rows at each step."""

    def spec(leaf: Gradient) -> Specs:
        if not isinstance(leaf, SparseRows):
            return specs_of(leaf)
        return SparseRows(*(tf.TensorSpec([None, *one.shape[1:]], one.dtype) for one in leaf))

    if isinstance(nest, list | tuple) and not isinstance(nest, SparseRows):
        return type(nest)(map(specs_with_any_rows, nest))
    return spec(nest)


def _dense(gradient: tf.Tensor, variable: Variable) -> tf.Tensor:
    gradient = tf.convert_to_tensor(gradient)
    gradient.set_shape(variable.shape)
    return gradient
