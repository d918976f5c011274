"""A job file's rows a second, in training and predicting, beside transformers on PyTorch."""

import argparse
import functools
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import distdispatch as dd
from benchmarks import public_tasks
from benchmarks.measuring import in_turns, machine, ratio, spread
from distdispatch.encoders.pretrained import ENCODER

_TRAINED, _PREDICTED = 12, 6  # Batches in a turn.


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data_dir", type=Path, required=True, help="it has banking77/")
    parser.add_argument("--python", default=".venv-peft/bin/python", help="one with PyTorch")
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--jit_compile", action="store_true")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        # Training on a few batches would learn them, and leave slow denormal numbers.
        path = public_tasks.write_job(
            Path(folder), options.data_dir, ["intent"], "learning_rate=1e-8"
        )
        with dd.mirrored_strategy(options.devices).scope():
            job: Any = dd.job_from_file(path)
        trained = job.data["intent"].take(_TRAINED).cache()
        held_out = job.eval_data["intent"]
        predicted = held_out.shard(len(held_out) // _PREDICTED, 1).take(_PREDICTED).cache()
        arrays: dict[str, Any] = {"classes": len(job.record.labels["intent"])}
        for number, batch in enumerate(trained.as_numpy_iterator()):
            arrays |= {f"train{number}": batch["ids"], f"label{number}": batch["label"]}
        for number, batch in enumerate(predicted.as_numpy_iterator()):
            arrays[f"predict{number}"] = batch["ids"]
        np.savez(stored := Path(folder, "batches.npz"), **arrays)
        trainer = dd.Trainer(job.registry, trained, jit_compile=options.jit_compile)
        inputs = predicted.map(lambda batch: {"ids": batch["ids"]})
        command = [options.python, Path(__file__).with_name("pytorch_process.py"), ENCODER, stored]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, **pipes) as peer:
            ways: dict[str, Any] = {
                "train": lambda: trainer.train(trainer.step + _TRAINED, progress=False),
                "their train": functools.partial(_ask, peer, "train"),
                "predict": lambda: trainer.predict({"intent": inputs}),
                "their predict": functools.partial(_ask, peer, "predict"),
            }
            times = in_turns(ways, options.rounds)
            print(f"{machine()}, {_ask(peer, 'predict')}")
    print("| Rows a second | distdispatch | PyTorch | Times as fast |\n|---|---|---|---|")
    for work in ("train", "predict"):
        rows = sum(len(array) for name, array in arrays.items() if name.startswith(work))
        ours, theirs = ([rows / time for time in times[way]] for way in (work, f"their {work}"))
        print(f"| {work} | {spread(ours)} | {spread(theirs)} | {ratio(ours, theirs):.2f} |")


def _ask(peer: "subprocess.Popen[str]", work: str) -> str:
    assert peer.stdin and peer.stdout
    print(work, file=peer.stdin, flush=True)
    if not (answer := peer.stdout.readline()):
        raise RuntimeError(f"The PyTorch process ended with status {peer.wait()}.")
    return answer.strip()


if __name__ == "__main__":
    main()
