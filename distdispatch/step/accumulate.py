"""Adds up the contributions of a step's micro-batches and picks, on each device."""

import functools
from collections.abc import Sequence

import tensorflow as tf

from distdispatch.devices.batches import Specs
from distdispatch.devices.replicas import Replicas
from distdispatch.engines.replicated import Replicated
from distdispatch.engines.tracing import specs_of
from distdispatch.step.backward import Contribution
from distdispatch.step.parts import Gradient, Pack, SparseRows, specs_with_any_rows


def zeros(specs: Contribution, replicas: Replicas) -> list[Contribution]:
    """Returns what to add the first contribution to. They are scalars, which take no memory."""

    def zero(spec: Specs) -> Gradient:
        if isinstance(spec, SparseRows):
            return SparseRows(*(tf.zeros([0, *one.shape[1:]], one.dtype) for one in spec))
        return scalar(spec.dtype)

    found = []
    for slot in range(len(replicas.ids)):
        with replicas.on(slot):
            scalar = functools.cache(functools.partial(tf.zeros, []))
            found.append(Contribution(*(list(map(zero, some)) for some in specs)))
    return found


def open_specs(specs: Contribution) -> Contribution:
    """Returns specs that fit both `zeros` and a contribution, so that one trace serves both."""

    def opened(spec: Specs) -> Specs:
        return spec if isinstance(spec, SparseRows) else tf.TensorSpec(None, spec.dtype)

    return Contribution(*(list(map(opened, some)) for some in specs))


def add(
    new: Sequence[Contribution],
    old: Sequence[Contribution],
    packs: Sequence[Pack],
    replicas: Replicas,
) -> list[Contribution]:
    """Adds to the graph being traced the sum of two contributions, for each replica."""

    def add_one(new: Contribution, old: Contribution) -> Contribution:
        maxima = [pack.takes_maximum for pack in packs]
        gradients = list(map(_added, new.gradients, old.gradients, maxima))
        return Contribution(list(map(_added, new.sums, old.sums)), gradients)

    specs = Contribution(specs_of(new[0].sums), specs_with_any_rows(new[0].gradients))
    adding = Replicated.of(replicas, add_one, [specs, open_specs(specs)])
    return adding.on_all(list(zip(new, old, strict=True)))


def _added(new: Gradient, old: Gradient, takes_maximum: bool = False) -> Gradient:
    if isinstance(new, SparseRows):
        return SparseRows(*(tf.concat(pair, 0) for pair in zip(old, new, strict=True)))
    if new.dtype == tf.bool:
        total = new | old
    else:
        total = tf.maximum(new, old) if takes_maximum else new + old
    total.set_shape(new.shape)
    return total
