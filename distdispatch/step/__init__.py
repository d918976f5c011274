"""One training step: gradients, sum, combine, apply."""
