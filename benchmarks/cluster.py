"""A step on 1, 2 and 3 local workers, beside an undispatched step on the same cluster."""

import argparse
import functools
from typing import Any

import keras

import distdispatch as dd
from benchmarks import contenders
from benchmarks.measuring import in_turns, machine, ratio, spread
from benchmarks.workloads import WORKLOADS

STEPS = {"small": 100, "large": 30}


def on_each_worker(strategy: Any) -> dict[str, dict[str, list[float]]]:
    times = {}
    for name, steps in STEPS.items():
        workload = WORKLOADS[name]
        with strategy.scope():
            one, four = workload.models(keras, 1), workload.models(keras, 4)
        ways = {
            "alone": contenders.alone(strategy, workload, one),
            "default": contenders.ours("default", strategy, workload, four),
        }
        times[name] = in_turns({n: functools.partial(w, steps) for n, w in ways.items()}, 7)
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 3])
    counts = parser.parse_args().workers
    print(f"{machine()}\n\n| Model | Workers | alone, µs | default, µs | Ratio |")
    print("|---" * 5 + "|")
    for workers in counts:
        for name, times in dd.testing.run_workers(on_each_worker, workers)[0].items():
            cells = " | ".join(spread(found, 1e6 / STEPS[name]) for found in times.values())
            print(
                f"| {name} | {workers} | {cells} | {ratio(times['default'], times['alone']):.2f} |"
            )


if __name__ == "__main__":
    main()
