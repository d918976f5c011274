"""Traces an entry's prediction as a signature: named tensors in, and named tensors out."""

import re
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from distdispatch.compat import saved_models, versions
from distdispatch.compat.tensorflow import ConcreteFunction
from distdispatch.devices import batches
from distdispatch.devices.batches import Batch, Specs
from distdispatch.engines.tracing import specs_of, tracing_lock
from distdispatch.step.cut import draws
from distdispatch.step.objective import Objective
from distdispatch.step.tasks import Mode, ModelTask, ObjectiveTask, Task

# Keras numbers these in the order that a process makes them, so a client cannot rely on one.
_AUTOMATIC_NAME = re.compile(r"(input_layer|keras_tensor)(_\d+)?")
_PYTHON_OPS = {"PyFunc", "PyFuncStateless", "EagerPyFunc"}


def declared_inputs(target: keras.Model | Objective) -> Specs:
    """Returns the specs of the `keras.Input`s of a model or a `predict_fn`, or None."""
    model = target.predict_fn if isinstance(target, Objective) else target
    if isinstance(model, keras.Sequential):
        given = getattr(model, "inputs", None)
        return given and _specs_of_symbols(given[0] if len(given) == 1 else given)
    return _specs_of_symbols(model.input) if isinstance(model, keras.Function) else None


def trace(name: str, target: keras.Model | Objective, given: Specs | Batch) -> ConcreteFunction:
    """Returns an entry's signature.

    Args:
        name: The entry's name.
        target: Its model or Objective.
        given: Its inputs, as specs or as one batch. None means those that it declares.
    """
    task = _task_of(name, target)
    *preferred, last = _candidates(name, declared_inputs(target) if given is None else given)
    if not task.is_built and not task.variables:
        raise _not_built(name)
    known = len(task.variables)
    with tracing_lock, saved_models.tracing_to_save(task.layers):
        for specs in preferred:
            try:
                return _signature(task, specs)
            except (ValueError, TypeError):
                # It may need to know its length. Any other fault shows again below.
                if len(task.variables) > known:
                    raise
        return _signature(task, last)


def _task_of(name: str, target: object) -> Task:
    versions.refuse_keras_2(target, f"Entry {name!r}")
    if isinstance(target, keras.Model):
        return ModelTask(name, target)
    if not isinstance(target, Objective):
        raise TypeError(
            f"Entry {name!r} is a {type(target).__name__}, which cannot be exported. Give a Keras "
            "model, or a dd.Objective with a predict_fn."
        )
    if target.predict_fn is None:
        raise ValueError(
            f"Entry {name!r} is an Objective, which only has a loss. Give it a predict_fn, such as "
            "its model, or leave it out."
        )
    return ObjectiveTask(name, target)


def _specs_of_symbols(symbols: Batch) -> Specs:
    def spec_of(symbol: keras.KerasTensor) -> tf.TypeSpec:
        if symbol.ragged or symbol.sparse:
            kind = tf.RaggedTensorSpec if symbol.ragged else tf.SparseTensorSpec
            return kind(symbol.shape, symbol.dtype)
        name = None if _AUTOMATIC_NAME.fullmatch(symbol.name) else symbol.name
        return tf.TensorSpec(symbol.shape, symbol.dtype, name)

    return keras.tree.map_structure(spec_of, symbols)


def _candidates(name: str, given: Specs | Batch) -> list[Specs]:
    """Returns the specs to try, the most open first."""
    if given is None:
        raise ValueError(
            f"Entry {name!r} has no keras.Input, so what it takes is unknown. Give export "
            f"inputs={{{name!r}: batch}}, with one batch of its inputs or their tf.TensorSpecs."
        )
    are_specs = any(isinstance(leaf, tf.TypeSpec) for leaf in tf.nest.flatten(given))
    specs = given if are_specs else specs_of(batches.as_tensors(given, f"inputs[{name!r}]"))
    _require_dense(name, "takes", tf.nest.flatten(specs))
    fixed = _opened(specs, lambda spec, axis: False)
    if are_specs:
        return [fixed]
    sequences = (s for s in _leaves(specs) if s.shape.rank > (2 if s.dtype.is_floating else 1))
    lengths = {spec.shape[1] for spec in sequences}

    def is_length(spec: tf.TensorSpec, axis: int) -> bool:
        holds_features = spec.dtype.is_floating and axis == spec.shape.rank - 1 > 1
        return spec.shape[axis] in lengths and not holds_features

    return [_opened(specs, is_length), fixed] if lengths else [fixed]


def _opened(specs: Specs, is_open: Callable[[tf.TensorSpec, int], bool]) -> Specs:
    """Leaves the batch axis open, and those for which `is_open` holds."""

    def opened(spec: tf.TensorSpec | None) -> tf.TensorSpec | None:
        if spec is None or not spec.shape.rank:
            return spec
        sizes = [size if i and not is_open(spec, i) else None for i, size in enumerate(spec.shape)]
        return tf.TensorSpec(sizes, spec.dtype, spec.name)

    return tf.nest.map_structure(opened, specs)


def _signature(task: Task, specs: Specs) -> ConcreteFunction:
    leaves = _leaves(specs)

    def predict(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        supply = iter(tensors)
        batch = tf.nest.map_structure(lambda spec: None if spec is None else next(supply), specs)
        if isinstance(task, ModelTask) and isinstance(batch, list | tuple):
            batch = (batch,)  # Otherwise a second input would be taken for the targets.
        return _named_outputs(task.name, task.forward(batch, Mode.PREDICT).predictions)

    unnamed = [tf.TensorSpec(spec.shape, spec.dtype) for spec in leaves]
    known = len(task.variables)
    traced = tf.function(predict, autograph=False).get_concrete_function(*unnamed)
    if len(task.variables) > known:
        raise _not_built(task.name)
    if draws.op_types(traced.graph) & _PYTHON_OPS:
        raise ValueError(
            f"Entry {task.name!r} calls Python through tf.py_function or tf.numpy_function, which "
            "a SavedModel cannot hold. Use TensorFlow's or Keras's ops there."
        )
    # A predict_fn may ignore a part of its batch, such as the labels. No client should send that.
    is_model = isinstance(task, ModelTask)
    needed = [i for i in range(len(leaves)) if is_model or traced.inputs[i].consumers()]
    names = _input_names(specs, needed)

    def serve(**tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        arguments = [
            tensors[names[i]] if i in names else tf.zeros([n or 0 for n in s.shape], s.dtype)
            for i, s in enumerate(leaves)
        ]
        return dict(traced(*arguments))

    named = {
        name: tf.TensorSpec(leaves[i].shape, leaves[i].dtype, name) for i, name in names.items()
    }
    return tf.function(serve, autograph=False).get_concrete_function(**named)


def _input_names(specs: Specs, needed: Sequence[int]) -> dict[int, str]:
    """An input is named by its key, else by its own name, else by its place."""
    found = [(path, s) for path, s in keras.tree.flatten_with_path(specs) if s is not None]
    names: dict[int, str] = {}
    for place, index in enumerate(needed):
        path, spec = found[index]
        keys = "_".join(key for key in path if isinstance(key, str))
        name = keys or spec.name or ("inputs" if len(needed) == 1 else f"inputs_{place}")
        name = re.sub(r"\W", "_", name, flags=re.ASCII)  # It becomes a keyword and an op's name.
        name = name if name[0].isalpha() else f"inputs_{name}"
        names[index] = f"{name}_{place}" if name in names.values() else name
    return names


def _named_outputs(entry: str, outputs: Batch) -> dict[str, tf.Tensor]:
    """An output is named by its keys, else "output_0" and so on, as TensorFlow does."""
    named = {}
    found = [pair for pair in keras.tree.flatten_with_path(outputs) if pair[1] is not None]
    _require_dense(entry, "returns", [specs_of(output) for _, output in found])
    for place, (path, output) in enumerate(found):
        name = "_".join(map(str, path or [0]))
        name = name if path and isinstance(path[0], str) else f"output_{name}"
        named[f"{name}_{place}" if name in named else name] = tf.convert_to_tensor(output)
    return named


def _require_dense(entry: str, verb: str, specs: Sequence[object]) -> None:
    if any(isinstance(spec, tf.RaggedTensorSpec | tf.SparseTensorSpec) for spec in specs):
        raise TypeError(
            f"Entry {entry!r} {verb} a ragged or sparse tensor, and a signature has only dense "
            "ones. Export a model around it that converts them."
        )


def _not_built(entry: str) -> ValueError:
    return ValueError(f"Entry {entry!r} is not built, so its weights are random. Train it first.")


def _leaves(specs: Specs) -> list[tf.TensorSpec]:
    return [spec for spec in tf.nest.flatten(specs) if spec is not None]
