"""One contender in a process of its own, which trains when the benchmark gives it a turn."""

import functools
import json
import os
import sys

from benchmarks import contenders
from benchmarks.measuring import peak_megabytes, seconds
from benchmarks.workloads import WORKLOADS
from distdispatch import mirrored_strategy, plan


def main(name: str, model: str, task_count: str, devices: str) -> None:
    workload, tasks = WORKLOADS[model], int(task_count)
    strategy = mirrored_strategy(int(devices) if devices.isdecimal() else devices.split(","))
    if name == "garden":
        contenders.import_garden()
    keras = __import__("tf_keras" if name == "garden" else "keras")
    with strategy.scope():
        models = workload.models(keras, tasks)
    make = (
        functools.partial(contenders.ours, name)
        if name in contenders.OURS
        else getattr(contenders, name)
    )
    made = []
    first = seconds(lambda: made.append(make(strategy, workload, models))) + seconds(
        lambda: made[0](1)
    )
    advance, memory = made[0], {1: peak_megabytes()}
    if name in contenders.OURS:
        # Runs until every task has been picked, so that no turn includes tracing.
        picks, done = plan(dict.fromkeys(map(str, range(tasks)), 1), 50 * tasks), 1
        firsts = sorted(picks.index(str(task)) + 1 for task in range(tasks))
        for ran in (tasks // 4, tasks // 2, tasks):
            advance(max(firsts[ran - 1] - done, 0) if ran else 0)
            done, memory[ran] = max(done, firsts[ran - 1] if ran else 0), peak_megabytes()
    advance(20)
    print(json.dumps({"first": first, "memory_by_tasks": memory}), flush=True)
    for line in sys.stdin:
        steps = int(line)
        step = seconds(functools.partial(advance, steps)) / steps
        print(json.dumps({"step": step, "memory": peak_megabytes()}), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)  # Freeing hundreds of graphs takes minutes.
