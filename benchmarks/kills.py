"""Kills runs at random moments, starts each again, and counts those that end bit-identical.

The program has moving averages, dropout, shuffled data, validation, a Keras callback and three
phases, of which the last takes up the first one's optimizer again. Each attempt is a fork of this
process, which has imported TensorFlow and has not started it.
"""

import argparse
import hashlib
import json
import multiprocessing
import os
import random
import signal
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import distdispatch as dd
from benchmarks import measuring
from distdispatch.training.trainer import Trainer  # Imported here, so that no fork has to.

_FORK = multiprocessing.get_context("fork")
_PHASE_ENDS = (10, 20, 30)


def program(directory: Path, heads: int, pipe: Connection) -> None:
    """Sends the time after each step, and at the end a digest of all that the run has made."""
    strategy = dd.mirrored_strategy(["CPU:0", "CPU:1"])
    keras.utils.set_random_seed(0)
    x = np.random.default_rng(0).normal(size=(24, 3)).astype("f")
    rows = tf.data.Dataset.from_tensor_slices((x, x.sum(1, keepdims=True)))
    with strategy.scope():
        inputs, trunk = keras.Input((3,)), keras.layers.Dense(4, "tanh")
        features = keras.layers.Dropout(0.2)(trunk(inputs))
        models = {
            f"h{n}": keras.Model(inputs, keras.layers.Dense(1)(features)) for n in range(heads)
        }
        averaging = keras.optimizers.Adam(0.05, use_ema=True, ema_momentum=0.8)
        plain = keras.optimizers.SGD(0.05, momentum=0.5)

    def compile_with(optimizer: keras.Optimizer) -> None:
        with strategy.scope():
            for model in models.values():
                model.compile(optimizer, "mse")

    trunk.trainable = False
    compile_with(averaging)
    trainer = Trainer(
        models,
        rows.shuffle(24, seed=1).batch(5),
        directory=directory,
        steps_per_loop=1,
        checkpoint_every=3,
        validation=dd.Validation({"h0": [(x[:8], x[:8, :1])]}, every=4),
    )
    slowing = keras.callbacks.ReduceLROnPlateau("val_loss", factor=0.7, patience=1)
    for end, optimizer in zip(_PHASE_ENDS, (None, plain, averaging), strict=True):
        if optimizer is not None:
            trunk.trainable = True
            compile_with(optimizer)
        report = trainer.train(end, callbacks=[slowing, lambda _: pipe.send(time.monotonic())])

    values = [
        v.numpy() for holder in (*models.values(), averaging, plain) for v in holder.variables
    ]
    trainer.restore_best()
    values += [weight.numpy() for model in models.values() for weight in model.weights]
    lines = map(json.loads, (directory / "metrics.jsonl").read_text().splitlines())
    logged = [(line["step"], line["metrics"], line.get("evaluation")) for line in lines]
    content = b"".join(value.tobytes() for value in values) + repr((report.best, logged)).encode()
    pipe.send(hashlib.sha256(content).hexdigest())


def attempt(
    directory: Path, heads: int, kill: tuple[int, float] | None = None
) -> list[float | str]:
    """Returns what the program sent. `kill` is a step, and the seconds to wait after it."""
    ours, theirs = _FORK.Pipe(duplex=False)
    process = _FORK.Process(target=program, args=(directory, heads, theirs))
    process.start()
    theirs.close()
    sent = []
    try:
        while True:
            sent.append(ours.recv())
            if kill and len(sent) == kill[0]:
                time.sleep(kill[1])
                process.kill()
    except EOFError:
        process.join()
    if process.exitcode not in (0, -signal.SIGKILL if kill else 0):
        raise RuntimeError(f"The run in {directory} failed with status {process.exitcode}.")
    return sent


def killed_and_resumed(directory: Path, heads: int, kill: tuple[int, float]) -> tuple[bool, object]:
    """Returns whether the kill came before the run's end, and the resumed run's digest."""
    was_killed = not isinstance(attempt(directory, heads, kill)[-1], str)
    return was_killed, attempt(directory, heads)[-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=50)
    parser.add_argument("--heads", type=int, default=2, help="Entries that share the trunk.")
    parser.add_argument("--at_once", type=int, default=os.cpu_count())
    flags, rng = parser.parse_args(), random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        *times, expected = attempt(Path(folder, "unbroken"), flags.heads)
        # A random step, then a random moment before the next: in a step, a save or a trace.
        gaps = np.diff(np.array(times, float))
        steps = [rng.randrange(1, len(times)) for _ in range(flags.runs)]
        kills = [(step, rng.uniform(0, gaps[step - 1])) for step in steps]
        with ProcessPoolExecutor(flags.at_once, _FORK) as pool:
            runs = [
                pool.submit(killed_and_resumed, Path(folder, str(number)), flags.heads, kill)
                for number, kill in enumerate(kills)
            ]
            results = [run.result() for run in runs]
    print(measuring.machine())
    print("\n| Runs | Killed before their end | Bit-identical to an unbroken run |\n|---|---|---|")
    killed = sum(was_killed for was_killed, _ in results)
    differing = [step for step, (_, end) in zip(steps, results, strict=True) if end != expected]
    print(f"| {flags.runs} | {killed} | {flags.runs - len(differing)} |")
    if differing:
        raise SystemExit(
            f"The runs that were killed after these steps differ: {sorted(differing)}."
        )


if __name__ == "__main__":
    main()
