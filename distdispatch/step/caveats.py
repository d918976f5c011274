"""Says where an entry on several devices cannot train as it would on one."""

from collections.abc import Iterator

import tensorflow as tf

from distdispatch.engines.replicated import Recording
from distdispatch.step.dry_run import Findings, is_seed_state
from distdispatch.step.gradients import Layout, ShardPass
from distdispatch.step.probe import probe
from distdispatch.step.tasks import WHOLE_LOSS
from distdispatch.text import listing


def caveats(recording: Recording[Layout], code: ShardPass, findings: Findings) -> Iterator[str]:
    """Yields each cause with its remedy."""
    task = code.task
    if task.runs_own_step():
        yield (
            "it has its own train_step, which sees one shard at a time while its gradients are "
            "summed over the devices. Use compile() or a dd.Objective, or divide its loss by the "
            "global batch size, as tf.nn.compute_average_loss does."
        )
    written = [variable for variable in findings.drifting if not is_seed_state(variable)]
    statistics = [variable for variable in written if "moving_" in variable.name]
    if statistics:
        yield (
            f"its BatchNormalization ({_names(statistics)}) takes statistics from each shard "
            "alone. Set synchronized=True and give it no mask, freeze it, or use "
            "LayerNormalization."
        )
    if others := [variable for variable in written if "moving_" not in variable.name]:
        yield (
            f"it writes its own variables ({_names(others)}) from each shard alone. All devices "
            "then take the mean change, or for whole numbers the first one's. Compute the value "
            "from dd.whole_batch(...)."
        )
    if task.runs_own_step():
        return
    mixing = probe(recording, code)
    if mixing.layer is not None and not statistics:
        place = f"in {mixing.layer!r}" if mixing.layer else "in its loss"
        yield (
            f"rows of the batch are mixed {place}, where each device sees its own shard alone. "
            "Take the other rows from dd.whole_batch(...)."
        )
    if code.joins is False and WHOLE_LOSS not in mixing.is_mean:
        yield (
            "its compute_loss reads more of the shard than its arguments, and so runs on each "
            "shard alone. If it is a mean over the rows, declare the model dd.per_row. Otherwise "
            "return what it needs among the model's outputs."
        )
    for name in (name for name, is_mean in mixing.is_mean.items() if not is_mean):
        yield (
            f"{name} is not a mean over the rows, and is computed on each shard alone. Make it a "
            "mean, or compute it from dd.whole_batch(...)."
        )


def _names(variables: list[tf.Variable]) -> str:
    return listing(variable.name.removesuffix(":0") for variable in variables)
