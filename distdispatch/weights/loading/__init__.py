"""Assigns the tensors of weights files to a model."""
