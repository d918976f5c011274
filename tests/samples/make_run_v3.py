"""Writes the sample of run directory version 3: `python -m tests.samples.make_run_v3`.

Once a release has that version, the sample must stay as it is.
"""

import shutil
from pathlib import Path

import keras
import numpy as np

import distdispatch as dd
from tests.toys import arrays, dataset, heads, strategy_of

SAMPLE = Path(__file__).with_name("run-v3")
SAVED_STEP = 7


def program(directory, until):
    """Has three phases, and a checkpoint in the second has every optional part of the format."""
    with strategy_of(2).scope():
        weight = keras.Variable(0.5, trainable=False)
        options = {"loss": ["mse"], "loss_weights": [weight], "metrics": ["mae"]}
        models = heads("adam", middle=lambda: [keras.layers.Dropout(0.3)], **options)
        first, second = models["a"].optimizer, keras.optimizers.SGD(0.05, momentum=0.5)
    data = {"a": dataset().shuffle(3, seed=1), "b": (arrays(seed, 4) for seed in range(99))}
    trainer = dd.Trainer(
        models,
        data,
        policy=dd.policies.cycle(),
        validation=dd.Validation({"a": dataset()}, every=3),
        directory=directory,
        keep=1,
    )
    callbacks = [
        keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: weight.assign(1 + epoch / 4)),
    ]
    for end, optimizer in [(3, None), (9, second), (12, first)]:
        with strategy_of(2).scope():
            for model in models.values() if optimizer else ():
                model.compile(optimizer, **options)
        report = trainer.train(min(end, until), callbacks=callbacks)
        if until <= end:
            return report, models, np.array(weight)


if __name__ == "__main__":
    shutil.rmtree(SAMPLE, ignore_errors=True)
    program(SAMPLE, SAVED_STEP)
    shutil.rmtree(SAMPLE / "tensorboard", ignore_errors=True)
    (SAMPLE / ".lock").unlink(missing_ok=True)
