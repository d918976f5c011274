"""Refuses installations whose Keras is not Keras 3 on TensorFlow."""

import os


def require_keras_3() -> None:
    """Raises unless `keras` and `tf.keras` are both Keras 3 on the TensorFlow backend."""
    if os.environ.get("TF_USE_LEGACY_KERAS") in ("1", "true", "True"):
        raise RuntimeError(
            "TF_USE_LEGACY_KERAS makes tf.keras Keras 2, and distdispatch needs Keras 3. "
            "Unset TF_USE_LEGACY_KERAS."
        )
    remedy = "Set KERAS_BACKEND=tensorflow before Python starts."
    backend = os.environ.get("KERAS_BACKEND") or "tensorflow"
    if backend == "tensorflow":
        try:
            import keras
        except ModuleNotFoundError as error:
            if error.name not in ("jax", "torch", "openvino"):
                raise
            backend = error.name  # Chosen in keras.json, and not installed.
        else:
            backend = keras.backend.backend()
    if backend != "tensorflow":
        raise RuntimeError(
            f"Keras is set to the {backend!r} backend, and distdispatch needs TensorFlow. {remedy}"
        )


def refuse_keras_2(value: object, subject: str) -> None:
    """Raises if `value` is an object of the `tf_keras` package. `subject` starts the message."""
    if any(kind.__module__.partition(".")[0] == "tf_keras" for kind in type(value).__mro__):
        raise TypeError(
            f"{subject} comes from tf_keras (Keras 2), and distdispatch needs Keras 3. Build it "
            "with `import keras`; dd.load_into reads the weights that Keras 2 saved."
        )
