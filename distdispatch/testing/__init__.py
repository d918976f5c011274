"""The multi-device test harness. TensorFlow is loaded only by the calls that need it."""

from distdispatch.testing.assertions import (
    assert_frequencies,
    assert_replicas_equal,
    assert_same_on_any_devices,
)
from distdispatch.testing.workers import run_workers

__all__ = [
    "assert_frequencies",
    "assert_replicas_equal",
    "assert_same_on_any_devices",
    "run_workers",
]
