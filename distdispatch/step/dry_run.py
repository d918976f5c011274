"""What an entry does to its state, read from its trace before that ever runs."""

import dataclasses
from collections.abc import Iterator

import keras
import tensorflow as tf

from distdispatch.compat import graphs
from distdispatch.compat import keras as keras_compat
from distdispatch.devices import randomness, scopes
from distdispatch.devices.batches import Batch, Specs
from distdispatch.engines.meetings import made_from
from distdispatch.engines.replicated import Recording
from distdispatch.step.gradients import Layout, ShardPass
from distdispatch.step.tasks import unique

FRACTION = tf.TensorSpec([], tf.float64)


@dataclasses.dataclass(frozen=True)
class Findings:
    """What a dry run found out about an entry.

    Attributes:
        seeds: The seed states that it draws from, which each replica must use differently.
        drifting: The mirrored variables into which each replica writes a value of its own.
        draws_unsaved: Whether it uses a random op whose state no checkpoint can hold.
        has_one_home: Whether all that it keeps has a copy on each replica, unlike a lookup table.
    """

    seeds: list[tf.Variable]
    drifting: list[tf.Variable]
    draws_unsaved: bool
    has_one_home: bool


def examine(recording: Recording[Layout], code: ShardPass) -> Findings:
    mirrored = {name: graphs.mirrored_variable(c) for name, c in recording.captures.items()}
    used = {id(variable) for variable in mirrored.values()}
    states = randomness.seed_states([*code.task.variables, code.seeds.state])
    seeds = [scopes.storage(state) for state in states if id(scopes.storage(state)) in used]
    is_split = code.replicas.count > 1
    handles = [name for name, c in recording.captures.items() if c.dtype == tf.resource]
    operations = recording.graph.get_operations()
    return Findings(
        seeds if is_split else [],
        unique(_drifting(recording, mirrored, seeds)) if is_split else [],
        draws_unsaved=any(randomness.is_stateful_random(op.type) for op in operations),
        has_one_home=not is_split or all(mirrored[name] is not None for name in handles),
    )


def is_seed_state(variable: tf.Variable) -> bool:
    return "seed_generator_state" in variable.name


def build_variables(code: ShardPass, specs: Specs) -> None:
    """Builds, in the strategy's scope, what Keras builds at a first call: layers and optimizers."""

    def forward(slot: int, shard: Batch, fraction: tf.Tensor) -> tuple[None, None]:
        if code.task.runs_own_step():
            code(slot, shard, fraction)
            return None, None
        # In these scopes Keras drops every write, and makes the variables' values at the end.
        with (
            keras.StatelessScope(initialize_variables=False),
            keras.SymbolicScope(),
            keras_compat.global_seeds_from(code.seeds),
        ):
            code.measure(shard, fraction)
        with graphs.at_top_level(code.replicas.strategy), keras.StatelessScope():
            return None, None

    with code.being_traced():
        Recording(code.replicas, forward, [specs, FRACTION])


def _drifting(
    recording: Recording[Layout], mirrored: dict[str, tf.Variable | None], seeds: list[tf.Variable]
) -> Iterator[tf.Variable]:
    """Follows whatever differs between replicas through the graph, up to where they meet."""
    graph, seed_ids = recording.graph, set(map(id, seeds))
    own = {tensor.name for tensor in graph.inputs if tensor.name not in recording.captures}
    own |= {name for name, variable in mirrored.items() if id(variable) in seed_ids}
    for op in graph.get_operations():
        is_random = randomness.is_stateful_random(op.type)
        if not (is_random or any(tensor.name in own for tensor in op.inputs)):
            continue
        for tensor in op.outputs:
            if is_random or any(source.name in own for source in made_from(tensor)):
                own.add(tensor.name)
        for handle in graphs.written_by(op):
            own.add(handle.name)
            variable = mirrored.get(handle.name)
            if variable is None or variable.synchronization == tf.VariableSynchronization.ON_READ:
                continue
            # A seed advances alike on all replicas, unless a branch or a loop decides how often.
            if not (is_seed_state(variable) and op.type.startswith("Assign")):
                yield variable
