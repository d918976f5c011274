"""The ways to make one tensor of several."""
