"""Writes tests/samples/keras2: files that Keras 2 saved, and what its subclassed model computes.

From the project's folder, with tf-keras on the path:
TF_USE_LEGACY_KERAS=1 python -m tests.weights.peers.keras2_samples
"""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import tf_keras as keras

from tests.weights import zoo

FOLDER = Path("tests/samples/keras2")


def write(model, folder, traces):
    model.save_weights(folder / "m.h5")
    model.save(folder / "m.keras")
    model.save_weights(str(folder / "checkpoint" / "m"))
    model.save(folder / "saved_model", save_traces=traces)
    (folder / "saved_model" / "saved_model.pb").write_bytes(b"")  # Large, and never read.
    for name in ("keras_metadata.pb", "fingerprint.pb"):
        (folder / "saved_model" / name).unlink()


def main():
    labels = list(zoo.makers(keras))
    zoo.zoo(keras, labels[::2])  # So that automatic numbers start anywhere.
    tagger = zoo.subclassed(keras)
    x = np.linspace(-1, 1, 12, dtype="f").reshape(3, 2, 2)
    tagger.compile("adam", "mse", metrics=["mae"])
    tagger.train_on_batch(x, x[:, 0])
    models = {
        "even": zoo.zoo(keras, labels, lambda index: index % 2 == 0),
        "odd": zoo.zoo(keras, labels, lambda index: index % 2 == 1),
        "subclassed": tagger,
        "traced": zoo.zoo(keras, zoo.TRACED),
    }
    with tempfile.TemporaryDirectory() as scratch:
        for name, model in models.items():
            Path(scratch, name).mkdir()
            write(zoo.numbered(model), Path(scratch, name), name in ("subclassed", "traced"))
        facts = {"labels": labels, "x": x.tolist(), "y": tagger(x).numpy().tolist()}
        Path(scratch, "facts.json").write_text(json.dumps(facts))
        shutil.make_archive(str(FOLDER / "files"), "zip", scratch)


if __name__ == "__main__":
    main()
