"""Keeps entries and replicas from drawing the same random numbers."""

import contextlib
import zlib
from collections.abc import Iterable, Iterator

import keras
import tensorflow as tf

from distdispatch.compat import rewriting

# A Keras SeedGenerator of this name is left alone, so that replicas agree on its draws.
SAME_ON_EVERY_REPLICA = "same_on_every_replica"
REPLICA_STRIDE = 15_485_863
_RANDOM_OPS = (
    "Multinomial",
    "ParameterizedTruncatedNormal",
    "Random",
    "SampleDistorted",
    "TruncatedNormal",
)


def reseed_graph(*identity: object) -> None:
    """Gives the graph being traced a seed of its own, derived from `tf.random.set_seed`'s.

    Every graph numbers its random ops from 0, so two graphs would draw the same numbers.
    """
    if not tf.executing_eagerly():
        graph = tf.compat.v1.get_default_graph()
        if graph.seed is not None:
            graph.seed = zlib.crc32(repr((graph.seed, *identity)).encode())


def is_stateful_random(op: str) -> bool:
    is_sampler = op.endswith("CandidateSampler") and op != "AllCandidateSampler"
    return is_sampler or (op.startswith(_RANDOM_OPS) and rewriting.is_stateful(op))


def seed_states(variables: Iterable[keras.Variable]) -> list[keras.Variable]:
    """Returns the Keras seed states that each replica should use differently."""
    return [
        variable
        for variable in variables
        if variable.name == "seed_generator_state" and SAME_ON_EVERY_REPLICA not in variable.path
    ]


@contextlib.contextmanager
def offset_seeds(states: Iterable[tf.Variable], replica: int) -> Iterator[None]:
    """Shifts one replica's copies of seed states, and back: what is stored stays mirrored."""
    shifted = list(states) if replica else []
    for state in shifted:
        state.assign_add([replica * REPLICA_STRIDE, 0], read_value=False)
    try:
        yield
    finally:
        for state in shifted:
            state.assign_sub([replica * REPLICA_STRIDE, 0], read_value=False)
