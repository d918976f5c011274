"""Random ops that give fixed values, so that runs on different devices can be compared."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence

import tensorflow as tf
from tensorflow.python.eager.polymorphic_function import function_context
from tensorflow.python.framework import op_def_library

from distdispatch.compat.patches import replaced

# What each kind of op gives, from its inputs. A high uniform draw makes dropout keep every unit.
_VALUES: dict[str, Callable[[Mapping[str, tf.Tensor]], object]] = {
    "RandomUniform": lambda inputs: 0.99,
    "RandomUniformInt": lambda inputs: inputs["minval"],
    "RandomNormal": lambda inputs: 0.5,
    "RandomStandardNormal": lambda inputs: 0.5,
    "TruncatedNormal": lambda inputs: 0.5,
    "Multinomial": lambda inputs: tf.argmax(inputs["logits"], 1)[:, None],
}
_SIGNS = ("Random", "Shuffle", "TruncatedNormal", "SampleDistorted", "CandidateSampler")


@contextlib.contextmanager
def fixed(strategies: Sequence[tf.distribute.Strategy]) -> Iterator[set[str]]:
    """Fixes the draws that are traced under these strategies. Gives a set of the other random ops.

    A `tf.function` keeps such traces apart, so that it draws as before afterwards.
    """
    make_op, make_context = op_def_library._apply_op_helper, function_context.make_function_context
    unfixed: set[str] = set()
    mark = object()

    def make_fixed_op(op_type: str, /, *args: object, **inputs: tf.Tensor) -> tuple[object, ...]:
        *facts, outputs = make_op(op_type, *args, **inputs)
        if tf.distribute.get_strategy() in strategies:
            kind = op_type.removeprefix("Stateless").removesuffix("V2")
            if kind in _VALUES:
                value = tf.cast(_VALUES[kind](inputs), outputs[0].dtype)
                outputs = [tf.zeros_like(outputs[0]) + value]
            elif any(sign in kind for sign in _SIGNS) and not kind.startswith("RandomGet"):
                unfixed.add(op_type)
        return *facts, outputs

    def make_marked_context(scope_type: object = None) -> object:
        key = make_context(scope_type)
        if tf.distribute.get_strategy() not in strategies:
            return key
        return key._replace(context=key.context._replace(variable_policy=mark))

    with replaced(
        [
            (op_def_library, "_apply_op_helper", make_fixed_op),
            (function_context, "make_function_context", make_marked_context),
        ]
    ):
        yield unfixed
