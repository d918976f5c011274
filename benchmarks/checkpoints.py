"""How long a checkpoint holds training up, in steps of a model of 23M parameters under AdamW."""

import statistics
import tempfile
import time
from pathlib import Path

import keras
import numpy as np

import distdispatch as dd
from benchmarks import measuring
from distdispatch.training.saving import checkpoints

_EVERY, _ROUNDS = 6, 5
_ROWS, _TOKENS, _VOCABULARY, _WIDTH = 16, 32, 30_522, 384


def transformer() -> keras.Model:
    """The shape of a six-layer MiniLM."""
    ids = keras.Input((_TOKENS,), dtype="int32")
    x = keras.layers.Embedding(_VOCABULARY, _WIDTH)(ids)
    for _ in range(6):
        attended = keras.layers.MultiHeadAttention(12, _WIDTH // 12)(x, x)
        x = keras.layers.LayerNormalization()(x + attended)
        hidden = keras.layers.Dense(4 * _WIDTH, "gelu")(x)
        x = keras.layers.LayerNormalization()(x + keras.layers.Dense(_WIDTH)(hidden))
    model = keras.Model(ids, keras.layers.Dense(1)(x[:, 0]))
    model.compile(keras.optimizers.AdamW(1e-6), "mse")
    return model


def main() -> None:
    with dd.mirrored_strategy(1).scope():
        model = transformer()
    rng = np.random.default_rng(0)
    data = [
        (rng.integers(_VOCABULARY, size=(_ROWS, _TOKENS), dtype="i"), rng.random((_ROWS, 1), "f"))
        for _ in range(64)
    ]
    ends: dict[int, float] = {}
    ways = {"in the background": checkpoints.BACKGROUND_BYTES, "while training waits": 2**62}
    in_turn = list(ways) * _ROUNDS
    period = 2 * _EVERY  # The steps after a checkpoint, then as many undisturbed ones.

    def note(report: dd.Report) -> None:
        ends[report.step] = time.perf_counter()
        checkpoints.BACKGROUND_BYTES = ways[in_turn[(report.step // period - 1) % len(in_turn)]]

    with tempfile.TemporaryDirectory() as folder:
        trainer = dd.Trainer(
            {"a": model}, data, directory=folder, steps_per_loop=1, checkpoint_every=period, keep=1
        )
        trainer.train(period * (len(in_turn) + 1), callbacks=[note], progress=False)
        size = sum(path.stat().st_size for path in Path(folder).glob("checkpoints/*"))
    lost: dict[str, list[float]] = {way: [] for way in ways}
    steps = []
    for turn, way in enumerate(in_turn, 1):
        saved, middle, end = (ends[turn * period + n * _EVERY] for n in range(3))
        steps.append((end - middle) / _EVERY)
        lost[way].append((middle - saved) - (end - middle))
    step = statistics.median(steps)
    print(measuring.machine())
    print(
        f"{model.count_params() / 1e6:.1f}M parameters, {size / 1e6:.0f} MB a checkpoint, ", end=""
    )
    print(f"{measuring.spread(steps, 1000)} ms a step\n")
    print("| Written | Time lost, ms | In steps |\n|---|---|---|")
    for way, seconds in lost.items():
        in_steps = measuring.spread(seconds, 1 / step, 1)
        print(f"| {way} | {measuring.spread(seconds, 1000)} | {in_steps} |")


if __name__ == "__main__":
    main()
