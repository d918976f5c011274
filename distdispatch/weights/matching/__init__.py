"""Finds which tensors of two models are the same variable."""
