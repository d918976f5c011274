"""Five public tasks from a job file with only paths and columns: together, and each alone."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

from benchmarks.measuring import machine
from distdispatch.encoders.pretrained import ENCODER

TASKS: dict[str, dict[str, object]] = {
    "intent": {
        **{"kind": "classification", "text": "text", "label": "category"},
        **{"train": "banking77/train.csv", "test": "banking77/test.csv"},
    },
    "disease": {
        **{"kind": "tagging", "text": 1, "label": 4, "train": "ncbi-disease/train.txt"},
        **{"validation": "ncbi-disease/dev.txt", "test": "ncbi-disease/test.txt"},
    },
    "similarity": {
        **{"kind": "regression", "text": [2, 3], "label": 1},
        **{"train": "sts-images/train.tsv", "test": "sts-images/dev.tsv"},
    },
    "intents": {
        **{"kind": "multilabel", "text": "text", "label": "intents"},
        **{"train": "nlupp/train.json", "test": "nlupp/dev.json"},
    },
    "captions": {
        **{"kind": "embedding", "text": ["anchor", "positive"]},
        **{"train": "caption-pairs/train.jsonl", "test": "caption-pairs/dev.jsonl"},
    },
}


def write_job(folder: Path, data_dir: Path, names: Iterable[str], settings: str = "") -> Path:
    lines = [f'encoder = "{ENCODER}"', settings]
    for name in names:
        lines.append(f"[tasks.{name}]")
        for key, value in TASKS[name].items():
            is_path = key in ("train", "validation", "test")
            lines.append(
                f"{key} = {json.dumps(str(data_dir.absolute() / str(value)) if is_path else value)}"
            )
    (path := folder / "job.toml").write_text("\n".join(lines), "utf-8")
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, required=True, help="see docs/performance.md")
    parser.add_argument("--runs", nargs="+", choices=["all", *TASKS], default=["all", *TASKS])
    options, flags = parser.parse_known_args()  # The others are for `distdispatch run`.
    print(f"{machine()}\n\n| Run | Minutes | Steps | Task | Test figures |\n|---|---|---|---|---|")
    for run in options.runs:
        with tempfile.TemporaryDirectory() as folder:
            job = write_job(Path(folder), options.data_dir, TASKS if run == "all" else [run])
            command = [sys.executable, "-m", "distdispatch", "run", str(job), "--json", *flags]
            began = time.perf_counter()
            result = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        minutes = (time.perf_counter() - began) / 60
        for name, metrics in result["eval"].items():
            figures = ", ".join(f"{key} {value:.3f}" for key, value in metrics.items())
            steps = result["counts"][name]
            print(f"| {run} | {minutes:.1f} | {steps:,} | {name} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
