"""Export any Keras model for TensorFlow Serving."""

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from samestep.errors import InputError
from samestep.exporting import names
from samestep.exporting.deployment import Export
from samestep.exporting.endpoint import Endpoint
from samestep.exporting.publish import publish
from samestep.serve.codec import Arrays
from samestep.serve.servable import describe
from samestep.storage import remote

_HALF = (tf.float16, tf.bfloat16)
_MADE_UP_ROWS = 3
_MADE_UP_LENGTH = 32


def export(
    model: keras.Model,
    directory: str | os.PathLike[str],
    *,
    example: Any = None,
    input_signature: Any = None,
    preprocess: Callable[[Any], Any] | None = None,
    postprocess: Callable[[Any], Any] | None = None,
    name: str | None = None,
) -> Export:
    """Write `postprocess(model(preprocess(inputs)))` as the next numbered version in `directory`.

    The version appears only after it was loaded as a server loads it, and gave the model's own
    answers. Print the result for the commands that serve and call it.

    Args:
        example: A few rows as a client would send them: an array, or a tuple or dict of arrays,
            whose keys name the inputs. They are used for the check, the warm-up and the `curl`
            line. By default they are made up from the signature.
        input_signature: `tf.TensorSpec`s in the same structure. By default, the model's inputs,
            or the example's shapes with any number of rows.
        preprocess, postprocess: Functions of tensors, or Keras layers. A dict from `postprocess`
            names the outputs. Without one, several outputs have the names that you gave their
            layers. Name an output that holds bytes `..._bytes`.
        name: The model's name in URLs. By default, the directory's.
    """
    folder = remote.folder(directory)
    if not isinstance(model, keras.Layer):
        raise InputError(
            f"Expected a Keras model, not a {type(model).__name__}. Of a Trainer, pass .model."
        )
    declared = None if preprocess else _declared_inputs(model)
    structure = input_signature or _input_structure(declared, example)
    specs = _named_specs(structure)
    rows = _made_up(specs) if example is None else _example_rows(example, specs)
    heads = [] if postprocess else names.of_heads(model)

    def answer(inputs: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        values = tf.nest.pack_sequence_as(structure, [inputs[key] for key in specs])
        values = preprocess(values) if preprocess else values
        values = model(values, training=False)
        values = tf.nest.map_structure(_widen, values)
        values = postprocess(values) if postprocess else values
        tensors = [_widen(tf.convert_to_tensor(value)) for _, value in names.leaves(values)]
        return dict(zip(names.of_outputs(values, heads), tensors, strict=True))

    def reference(arrays: Arrays) -> Arrays:
        inputs = {key: tf.constant(array, specs[key].dtype) for key, array in arrays.items()}
        try:
            return {key: np.asarray(value) for key, value in answer(inputs).items()}
        except (ValueError, TypeError, tf.errors.OpError) as error:
            origin = "made-up rows. Pass real ones as `example`" if example is None else "`example`"
            raise InputError(f"The model fails on {origin}: {describe(error)}") from error

    owners = [model, *_layers_named_in(preprocess), *_layers_named_in(postprocess)]
    return publish(Endpoint(answer, specs, owners, rows, reference), folder, name)


def _declared_inputs(model: keras.Layer) -> Any:
    """The specs of a Functional or Sequential model's inputs, in the structure that it takes."""
    if not getattr(model, "built", False) or not getattr(model, "inputs", None):
        return None
    inputs = model.inputs[0] if isinstance(model, keras.Sequential) else model.input

    def spec(tensor: keras.KerasTensor) -> tf.TensorSpec:
        named = not tensor.name.startswith(("keras_tensor", "input_layer"))
        return tf.TensorSpec(
            [None, *tensor.shape[1:]], tensor.dtype, tensor.name if named else None
        )

    is_alone = isinstance(inputs, list | tuple) and len(inputs) == 1
    return tf.nest.map_structure(spec, _as_plain(inputs[0] if is_alone else inputs))


def _as_plain(structure: Any) -> Any:
    if isinstance(structure, Mapping):
        return {key: _as_plain(value) for key, value in structure.items()}
    return tuple(map(_as_plain, structure)) if isinstance(structure, list | tuple) else structure


def _input_structure(declared: Any, example: Any) -> Any:
    if declared is not None:
        return declared
    if example is None:
        raise InputError(
            "The inputs of a subclassed model, or of `preprocess`, cannot be known. Pass a few "
            "rows as `example`, or an `input_signature`."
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


def _named_specs(structure: Any) -> dict[str, tf.TensorSpec]:
    """The specs by the names that clients use, in `tf.nest`'s order."""
    return {
        name: tf.TensorSpec(spec.shape, tf.float32 if spec.dtype in _HALF else spec.dtype)
        for name, spec in zip(names.of_inputs(structure), tf.nest.flatten(structure), strict=True)
    }


def _example_rows(example: Any, specs: Mapping[str, tf.TensorSpec]) -> Arrays:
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


def _made_up(specs: Mapping[str, tf.TensorSpec]) -> Arrays:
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


def _widen(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, tf.float32) if tensor.dtype in _HALF else tensor


def _layers_named_in(function: Callable[[Any], Any] | None) -> list[Any]:
    """The function if it is a layer, and the layers that its code refers to by name."""
    found = [function, getattr(function, "__self__", None)]
    if inspect.isfunction(function):
        closure = inspect.getclosurevars(function)
        found += [*closure.nonlocals.values(), *closure.globals.values()]
    return [value for value in found if isinstance(value, keras.Layer)]
