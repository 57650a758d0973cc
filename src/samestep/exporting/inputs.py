"""What a Keras model takes: its inputs' specs and names, and rows to try it on."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.errors import InputError
from samestep.exporting import names
from samestep.serve.codec import Arrays

HALF = (tf.float16, tf.bfloat16)

_MADE_UP_ROWS = 3
_MADE_UP_LENGTH = 32


def declared(model: Any) -> Any:
    """The specs of a Functional or Sequential model's inputs, in the structure that it takes."""

    def spec(tensor: Any) -> tf.TensorSpec:
        named = tensor.name and not tensor.name.startswith(("keras_tensor", "input_layer"))
        return tf.TensorSpec(
            [None, *tensor.shape[1:]], tensor.dtype, tensor.name if named else None
        )

    tensors = _symbolic_inputs(model)
    return None if tensors is None else tf.nest.map_structure(spec, tensors)


def as_declared(model: Any, values: Any) -> Any:
    """The dense tensors of a request, with those that the model takes ragged or sparse made so."""

    def convert(symbolic: Any, value: tf.Tensor) -> Any:
        spec = getattr(symbolic, "type_spec", None)  # Keras 2 has this, and Keras 3 the switches.
        if isinstance(spec, tf.RaggedTensorSpec) or getattr(symbolic, "ragged", False):
            return tf.RaggedTensor.from_tensor(value, ragged_rank=getattr(spec, "ragged_rank", 1))
        if not (isinstance(spec, tf.SparseTensorSpec) or getattr(symbolic, "sparse", False)):
            return value
        if not value.dtype.is_floating:
            raise InputError(
                f"Input '{symbolic.name}' is a sparse tensor of {value.dtype.name}. Requests carry "
                "dense tensors, which cannot tell a missing entry from 0 or ''. In Python, give "
                "samestep.export a `preprocess` that builds the sparse tensor."
            )
        return tf.sparse.from_dense(value)

    tensors = _symbolic_inputs(model)
    symbolic, given = tf.nest.flatten(tensors), tf.nest.flatten(values)
    if tensors is None or len(symbolic) != len(given):
        return values
    return tf.nest.pack_sequence_as(values, list(map(convert, symbolic, given)))


def require_dense(structure: Any, what: str) -> None:
    kinds = (tf.RaggedTensor, tf.SparseTensor, tf.RaggedTensorSpec, tf.SparseTensorSpec)
    if any(isinstance(value, kinds) for value in tf.nest.flatten(structure)):
        raise InputError(
            f"{what} is ragged or sparse, and TensorFlow Serving's requests and replies carry only "
            "dense tensors. Pad it, and convert it in samestep.export's `preprocess` or "
            "`postprocess`: with tf.RaggedTensor.from_tensor(x, padding=0), or y.to_tensor()."
        )


def _symbolic_inputs(model: Any) -> Any:
    if not getattr(model, "built", False) or not getattr(model, "inputs", None):
        return None
    is_sequential = any(base.__name__ == "Sequential" for base in type(model).__mro__)
    inputs = model.inputs[0] if is_sequential and len(model.inputs) == 1 else model.input
    is_alone = isinstance(inputs, list | tuple) and len(inputs) == 1
    return _as_plain(inputs[0] if is_alone else inputs)


def _as_plain(structure: Any) -> Any:
    if isinstance(structure, Mapping):
        return {key: _as_plain(value) for key, value in structure.items()}
    return tuple(map(_as_plain, structure)) if isinstance(structure, list | tuple) else structure


def like(example: Any) -> Any:
    """Specs for any number of rows like the example's."""
    if example is None:
        raise InputError(
            "The inputs of a subclassed model, or of `preprocess`, cannot be known. Pass a few "
            "rows as `example` (on the command line, --example), or an `input_signature`."
        )

    def spec(value: Any) -> tf.TensorSpec:
        array = np.asarray(value)
        usual = {"f": "float32", "U": "string", "S": "string", "O": "string"}
        return tf.TensorSpec([None, *array.shape[1:]], usual.get(array.dtype.kind, array.dtype))

    def of_each(value: Any) -> Any:  # Not tf.nest, since a list here is an array's rows.
        if isinstance(value, Mapping):
            return {key: of_each(item) for key, item in value.items()}
        return tuple(map(of_each, value)) if isinstance(value, tuple) else spec(value)

    return of_each(example)


def named_specs(structure: Any) -> dict[str, tf.TensorSpec]:
    """The specs by the names that clients use, in `tf.nest`'s order."""
    return {
        name: tf.TensorSpec(spec.shape, tf.float32 if spec.dtype in HALF else spec.dtype)
        for name, spec in zip(names.of_inputs(structure), tf.nest.flatten(structure), strict=True)
    }


def example_rows(example: Any, specs: Mapping[str, tf.TensorSpec]) -> Arrays:
    """The example's array for each input."""
    if isinstance(example, Mapping):
        example = _flat_keys(example)
    else:
        values = example if len(specs) > 1 or isinstance(example, tuple) else [example]
        example = dict(zip(specs, values, strict=False))
    if example.keys() != specs.keys():
        raise InputError(f"`example` must have the inputs {list(specs)}, not {list(example)}.")
    rows = {}
    for name, spec in specs.items():
        if spec.dtype == tf.string:
            rows[name] = np.asarray(tf.constant(np.asarray(example[name], object), tf.string))
        else:
            rows[name] = np.asarray(example[name]).astype(spec.dtype.as_numpy_dtype)
        shape = rows[name].shape
        if not shape or not shape[0] or not spec.shape.is_compatible_with(shape):
            raise InputError(
                f"`example` has the shape {shape} for input '{name}', which takes rows in the "
                f"shape {spec.shape}."
            )
    return rows


def made_up(specs: Mapping[str, tf.TensorSpec]) -> Arrays:
    generator = np.random.default_rng(0)
    rows = {}
    for name, spec in specs.items():
        if not spec.shape.rank:
            raise InputError(
                f"Input '{name}' needs a shape that begins with the rows: [None, ...]."
            )
        shape = [spec.shape[0] or _MADE_UP_ROWS, *(n or _MADE_UP_LENGTH for n in spec.shape[1:])]
        if spec.dtype == tf.string:
            rows[name] = np.full(shape, b"an example", object)
        else:
            # Below 1 in any type, and so a valid index even where ids come as floats.
            rows[name] = (generator.integers(0, 8, shape) / 8).astype(spec.dtype.as_numpy_dtype)
            if spec.dtype.is_integer:
                rows[name] += generator.integers(0, 2, shape).astype(rows[name].dtype)
    return rows


def _flat_keys(arrays: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    """Nested dicts as one, with their keys joined by dots."""
    flat: dict[str, Any] = {}
    for key, value in arrays.items():
        name = f"{prefix}{key}"
        flat |= _flat_keys(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return flat
