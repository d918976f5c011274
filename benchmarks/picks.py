"""Steps of four picks: beside a hand-written joint step, with surgery, and with 64 entries."""

import argparse
import dataclasses
import functools
import os
from collections.abc import Callable

import keras
import tensorflow as tf

import distdispatch as dd
from benchmarks.measuring import in_turns, machine, ratio, seconds, spread
from benchmarks.workloads import WORKLOADS, Workload

Advance = Callable[[int], object]
PICKS = 4
# Training on eight batches for long would learn them, and leave slow denormal numbers.
RATE = 1e-7


def ours(
    strategy: tf.distribute.Strategy, workload: Workload, tasks: int, combine: str = "sum"
) -> Callable[[], Advance]:
    """Builds the models, and returns what makes their Trainer."""
    with strategy.scope():
        models, optimizer = workload.models(keras, tasks), keras.optimizers.Adam(RATE)
        for model in models:
            model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    entries = {str(task): model for task, model in enumerate(models)}
    data = {str(task): workload.dataset(task) for task in range(tasks)}

    def start() -> Advance:
        policy = dd.policies.cycle(shuffle=True)
        trainer = dd.Trainer(entries, data, policy=policy, picks_per_step=PICKS, combine=combine)
        return lambda steps: trainer.train(trainer.step + steps, progress=False)

    return start


def joint(strategy: tf.distribute.Strategy, workload: Workload) -> Advance:
    """One tape over the four tasks' losses, in a graph loop over distributed datasets."""
    with strategy.scope():
        models, optimizer = workload.models(keras, PICKS), keras.optimizers.Adam(RATE)
        variables = list({id(v): v for m in models for v in m.trainable_variables}.values())
        optimizer.build(variables)
    datasets = tf.data.Dataset.zip(tuple(map(workload.dataset, range(PICKS))))
    iterator = iter(strategy.experimental_distribute_dataset(datasets))

    def step(batches: tuple[tuple[tf.Tensor, tf.Tensor], ...]) -> None:
        with tf.GradientTape() as tape:
            losses = [
                tf.nn.sparse_softmax_cross_entropy_with_logits(y, model(x, training=True))
                for model, (x, y) in zip(models, batches, strict=True)
            ]
            loss = tf.reduce_sum(losses) / workload.batch
        optimizer.apply(tape.gradient(loss, variables), variables)

    @tf.function
    def loop(steps: tf.Tensor) -> tf.Tensor:
        for _ in tf.range(steps):
            strategy.run(step, args=(next(iterator),))
        return tf.identity(optimizer.iterations)

    return lambda steps: loop(tf.constant(steps)).numpy()


def step_times(contenders: dict[str, Advance], steps: int, rounds: int) -> dict[str, list[float]]:
    turns = {name: functools.partial(advance, steps) for name, advance in contenders.items()}
    return {name: [t / steps for t in times] for name, times in in_turns(turns, rounds).items()}


def large(strategy: tf.distribute.Strategy, rounds: int) -> None:
    _four_tasks(strategy, WORKLOADS["large"], steps=10, rounds=rounds)


def heavy(strategy: tf.distribute.Strategy, rounds: int) -> None:
    """The same weights with eight times the rows, to tell a step's fixed cost from the rest."""
    workload = dataclasses.replace(WORKLOADS["large"], batch=8 * WORKLOADS["large"].batch)
    _four_tasks(strategy, workload, steps=3, rounds=rounds)


def _four_tasks(
    strategy: tf.distribute.Strategy, workload: Workload, *, steps: int, rounds: int
) -> None:
    contenders = {"hand-written": joint(strategy, workload)}
    for combine in ("sum", "pcgrad", "upgrad"):
        contenders[combine] = ours(strategy, workload, PICKS, combine)()
    times = step_times(contenders, steps, rounds)
    print(f"\n| Four large tasks, batch {workload.batch} | Step, ms | Ratio | Target |")
    print("|---|---|---|---|")
    print(f"| hand-written | {spread(times['hand-written'], 1e3, 1)} | | |")
    targets = [("sum", "hand-written", 1.1), ("pcgrad", "sum", 1.5), ("upgrad", "sum", 1.5)]
    for name, other, most in targets:
        against = f"{ratio(times[name], times[other]):.2f} of {other}"
        print(f"| {name} | {spread(times[name], 1e3, 1)} | {against} | {most} |", flush=True)


def many(strategy: tf.distribute.Strategy, rounds: int) -> None:
    workload = WORKLOADS["small"]
    ours(strategy, workload, PICKS)()(1)  # The first trace in a process costs more.
    contenders: dict[str, Advance] = {}
    first, everyone = {}, {}

    def begin(name: str, start: Callable[[], Advance]) -> None:
        contenders[name] = start()
        contenders[name](1)

    for tasks in (PICKS, 64):
        name = str(tasks)
        first[name] = seconds(functools.partial(begin, name, ours(strategy, workload, tasks)))
        rest = functools.partial(contenders[name], tasks // PICKS - 1)
        everyone[name] = first[name] + seconds(rest)
    times = step_times(contenders, 100, rounds)
    print("\n| Small entries | First step, s | Until all have stepped, s | Step, ms |")
    print("|---|---|---|---|")
    for name, steps in times.items():
        print(f"| {name} | {first[name]:.1f} | {everyone[name]:.1f} | {spread(steps, 1e3, 2)} |")
    ratios = (
        first["64"] / first["4"],
        everyone["64"] / everyone["4"],
        ratio(times["64"], times["4"]),
    )
    print(f"| Ratio | {' | '.join(f'{value:.2f}' for value in ratios)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=7, help="turns for each contender")
    parser.add_argument("--only", choices=["large", "heavy", "many"])
    options = parser.parse_args()
    strategy = dd.mirrored_strategy(options.devices)
    print(f"{machine()}. Median (least to most).")
    for part in (large, heavy, many):
        if options.only in (None, part.__name__):
            part(strategy, options.rounds)


if __name__ == "__main__":
    main()
    os._exit(0)  # Freeing hundreds of graphs takes longer than the benchmark.
