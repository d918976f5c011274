import pytest
import tensorflow as tf

from distdispatch.engines.tracing import blame_entry

CANCELLED = "RecvAsync is cancelled."


@pytest.mark.parametrize(
    ("message", "lacks_cause"),
    [
        (f"Graph execution error:\n{CANCELLED}", True),
        (f"2 root error(s) found.\n(0) INVALID_ARGUMENT: bad\n(1) CANCELLED: {CANCELLED}", False),
    ],
)
def test_an_error_that_hides_its_cause_says_where_to_find_it(message, lacks_cause):
    error = tf.errors.CancelledError(None, None, message)
    blame_entry(error, "pos", jit_compile=False)
    assert error.__notes__[0] == "Raised in entry 'pos'."
    assert any("TF_CPP_MIN_LOG_LEVEL=1" in note for note in error.__notes__) == lacks_cause
