"""What a Trainer does between two spans of steps, each on a cadence of its own."""
