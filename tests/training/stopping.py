"""Stops one run again and again, each time in a new process, and prints what happened as JSON.

The processes are forks of this one, which has imported TensorFlow and has not started it.
"""

import hashlib
import json
import multiprocessing
import os
import random
import signal
import sys
import time

import keras
import tensorflow as tf

import distdispatch as dd
from distdispatch.training.trainer import Trainer
from tests.toys import arrays, built, heads, state_of

FORK = multiprocessing.get_context("fork")


def train(directory, engine, until_step, checkpoint_every, pipe):
    strategy = dd.mirrored_strategy(["CPU:0", "CPU:1"])
    models = built(strategy, heads, "adam", names="a", middle=lambda: [keras.layers.Dropout(0.2)])
    data = tf.data.Dataset.from_tensor_slices(arrays()).shuffle(11, seed=1).batch(4)
    trainer = Trainer(
        models, data, engine=engine, directory=directory, checkpoint_every=checkpoint_every
    )
    pipe.send(trainer.step)
    try:
        trainer.train(until_step, callbacks=[lambda report: pipe.send(report.step)])
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        state = b"".join(value.tobytes() for value in state_of(models))
        pipe.send([trainer.step, hashlib.sha256(state).hexdigest()])


def attempt(directory, engine, until_step, checkpoint_every, stop=None):
    """Returns the exit status, and all that the process sent."""
    ours, theirs = FORK.Pipe(duplex=False)
    process = FORK.Process(
        target=train, args=(directory, engine, until_step, checkpoint_every, theirs)
    )
    process.start()
    theirs.close()
    sent = [ours.recv(), ours.recv()]
    if stop:
        time.sleep(random.uniform(0, 0.03))
        os.kill(process.pid, stop)
    try:
        while True:
            sent.append(ours.recv())
    except EOFError:
        process.join()
    return {"signal": stop, "status": process.exitcode, "sent": sent}


def main(folder, engine, kills):
    random.seed(0)
    broken, unbroken = f"{folder}/broken", f"{folder}/unbroken"
    # Saving after every step makes most kills land inside a save.
    attempts = [attempt(broken, engine, 10**9, 1, signal.SIGKILL) for _ in range(int(kills))]
    attempts += [attempt(broken, engine, 10**9, 10**6, s) for s in (signal.SIGINT, signal.SIGTERM)]
    end = attempts[-1]["sent"][-1][0] + 5
    attempts += [attempt(directory, engine, end, 10**6) for directory in (broken, unbroken)]
    print(json.dumps(attempts))


if __name__ == "__main__":
    main(*sys.argv[1:])
