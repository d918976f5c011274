"""Batches from Python threads. Threads and NumPy only."""

from distdispatch.feeding.feeder import Feeder
from distdispatch.feeding.rows import slices

__all__ = ["Feeder", "slices"]
