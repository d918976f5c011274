"""Pick one entry per step and train it: objective, step, streams, checkpoints, reports."""

WHEN_EXHAUSTED = ("repeat", "drop", "stop")
