"""The bandit beside uniform and proportional sampling, on `digits` with a pure-noise task added."""

import collections

import keras
import numpy as np

import distdispatch as dd
from benchmarks.measuring import machine, spread
from distdispatch.recipes import digits, handwriting

SEEDS = range(5)
STEPS = (300, 2000)
POLICIES = {
    "uniform": dd.policies.weighted(temperature=float("inf")),
    "proportional": dd.policies.weighted(),
    "bandit, progress": dd.policies.bandit(),
    "bandit, loss": dd.policies.bandit(reward="loss"),
}


def run(policy: dd.policies.Policy, seed: int) -> dict[str, float]:
    keras.utils.set_random_seed(seed)
    job = digits.job()
    assert isinstance(job.registry, dd.Registry) and isinstance(job.data, dict)
    digit = job.registry["digit"]
    head = keras.layers.Dense(10, "softmax")(digit.get_layer("trunk_out").output)
    noise = keras.Model(digit.input, head)
    noise.compile(digit.optimizer, "sparse_categorical_crossentropy")
    job.registry.add("noise", noise)
    # Each label is drawn anew, so that there is nothing to memorise.
    (pixels, _), _ = handwriting.load()
    rng = np.random.default_rng(seed)
    rows = (rng.integers(0, len(pixels), 64) for _ in range(STEPS[-1] + 1))
    batches = ((pixels[chosen], rng.integers(0, 10, 64)) for chosen in rows)
    trainer = dd.Trainer(job.registry, {**job.data, "noise": batches}, policy=policy, seed=seed)
    figures = {}
    for step in STEPS:
        trainer.train(step, progress=False)
        scores = trainer.evaluate(job.eval_data)
        figures[f"digit at {step:,}, %"] = 100 * scores["digit"]["accuracy"]
    figures["parity, %"] = 100 * scores["parity"]["accuracy"]
    figures["denoise MAE x 100"] = 100 * scores["denoise"]["mae"]
    figures["steps on noise, %"] = 100 * trainer.counts["noise"] / trainer.step
    return figures


def main() -> None:
    print(f"{machine()}. Median (least to most) of {len(SEEDS)} seeds.\n")
    for place, (name, policy) in enumerate(POLICIES.items()):
        found = collections.defaultdict(list)
        for seed in SEEDS:
            for figure, value in run(policy, seed).items():
                found[figure].append(value)
        if not place:
            print(f"| Policy | {' | '.join(found)} |\n{'|---' * (len(found) + 1)}|")
        print(f"| {name} | {' | '.join(spread(values, digits=1) for values in found.values())} |")


if __name__ == "__main__":
    main()
