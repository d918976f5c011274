"""One pick a step beside four, summed or with gradient surgery, on the same batches of `digits`."""

import collections
import os

import keras

import distdispatch as dd
from benchmarks.measuring import machine, spread
from distdispatch.recipes import digits

SEEDS = range(5)
BATCHES = (400, 2000)
WAYS = {
    "one pick": (1, "sum"),
    "four, sum": (4, "sum"),
    "four, PCGrad": (4, "pcgrad"),
    "four, UPGrad": (4, "upgrad"),
}


def run(picks: int, combine: str, seed: int) -> dict[str, float]:
    keras.utils.set_random_seed(seed)
    job = digits.job()
    trainer = dd.Trainer(job.registry, job.data, seed=seed, picks_per_step=picks, combine=combine)
    figures = {}
    for batches in BATCHES:
        trainer.train(batches // picks, progress=False)
        scores = trainer.evaluate(job.eval_data)
        figures[f"digit at {batches:,}, %"] = 100 * scores["digit"]["accuracy"]
    figures["parity, %"] = 100 * scores["parity"]["accuracy"]
    figures["denoise MAE x 100"] = 100 * scores["denoise"]["mae"]
    return figures


def main() -> None:
    print(f"{machine()}. Median (least to most) of {len(SEEDS)} seeds, by batches trained on.\n")
    for place, (name, (picks, combine)) in enumerate(WAYS.items()):
        found = collections.defaultdict(list)
        for seed in SEEDS:
            for figure, value in run(picks, combine, seed).items():
                found[figure].append(value)
        if not place:
            print(f"| Picks | {' | '.join(found)} |\n{'|---' * (len(found) + 1)}|")
        cells = " | ".join(spread(values, digits=1) for values in found.values())
        print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
    os._exit(0)  # Freeing hundreds of graphs is slow.
