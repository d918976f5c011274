"""The Trainer: its outer loop, hooks, checkpoints and reports."""
