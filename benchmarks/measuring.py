"""Timing in turns, and figures with their spread."""

import json
import os
import platform
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from importlib import metadata
from typing import Any


def seconds(function: Callable[[], Any]) -> float:
    began = time.perf_counter()
    function()
    return time.perf_counter() - began


def in_turns(contenders: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, list[float]]:
    """Times each contender once a round, after a round to warm up."""
    times = [{name: seconds(run) for name, run in contenders.items()} for _ in range(rounds + 1)]
    return {name: [turn[name] for turn in times[1:]] for name in contenders}


def figures_from(module: str, *arguments: str) -> dict[str, float]:
    """Runs a module in a new process, and returns the JSON of its last line."""
    result = subprocess.run(
        [sys.executable, "-m", module, *arguments],
        env={**os.environ, "TF_CPP_MIN_LOG_LEVEL": "3"},
        stdout=subprocess.PIPE,
        check=True,
    )
    return dict(json.loads(result.stdout.splitlines()[-1]))


def spread(values: Sequence[float], scale: float = 1.0, digits: int = 0) -> str:
    """The median, with the least and the most."""
    middle, least, most = (
        f"{f(values) * scale:,.{digits}f}" for f in (statistics.median, min, max)
    )
    return f"{middle} ({least} to {most})" if len(values) > 1 else middle


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return statistics.median(ours) / statistics.median(theirs)


def peak_megabytes() -> float:
    unit = 2**20 if platform.system() == "Darwin" else 2**10
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit


def machine() -> str:
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("tensorflow", "keras"))
    cores = f"{os.cpu_count()} {platform.machine()} cores"
    return f"{cores}, Python {platform.python_version()}, {versions}"
