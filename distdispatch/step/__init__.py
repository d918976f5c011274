"""The one step that trains, evaluates and predicts. Start reading at step.py."""
