"""Export any model of Keras 3 or Keras 2 for TensorFlow Serving."""

import inspect
import os
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from samestep.compat.saved_model import is_layer
from samestep.errors import InputError
from samestep.exporting import inputs, names
from samestep.exporting.deployment import Export
from samestep.exporting.endpoint import Endpoint
from samestep.exporting.publish import publish
from samestep.serve.codec import Arrays
from samestep.serve.servable import describe
from samestep.storage import remote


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
    if not is_layer(model):
        raise InputError(
            f"Expected a Keras model, not a {type(model).__name__}. Of a Trainer, pass .model."
        )
    inputs.require_dense(example, "`example`")
    inputs.require_dense(input_signature, "`input_signature`")
    structure = input_signature or (None if preprocess else inputs.declared(model))
    structure = inputs.like(example) if structure is None else structure
    specs = inputs.named_specs(structure)
    rows = inputs.made_up(specs) if example is None else inputs.example_rows(example, specs)
    heads = [] if postprocess else names.of_heads(model)

    def answer(given: Mapping[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        values = tf.nest.pack_sequence_as(structure, [given[key] for key in specs])
        values = preprocess(values) if preprocess else inputs.as_declared(model, values)
        values = model(values, training=False)
        values = tf.nest.map_structure(_widen, values)
        values = postprocess(values) if postprocess else values
        inputs.require_dense(values, "One of the model's outputs")
        tensors = [_widen(tf.convert_to_tensor(value)) for _, value in names.leaves(values)]
        return dict(zip(names.of_outputs(values, heads), tensors, strict=True))

    def reference(arrays: Arrays) -> Arrays:
        given = {key: tf.constant(array, specs[key].dtype) for key, array in arrays.items()}
        try:
            return {key: np.asarray(value) for key, value in answer(given).items()}
        except InputError:
            raise
        except (ValueError, TypeError, tf.errors.OpError) as error:
            made_up = "made-up rows. Pass real ones as `example` (on the command line, --example)"
            origin = made_up if example is None else "`example`"
            raise InputError(f"The model fails on {origin}: {describe(error)}") from error

    owners = [model, *_layers_named_in(preprocess), *_layers_named_in(postprocess)]
    return publish(Endpoint(answer, specs, owners, rows, reference), folder, name)


def _widen(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, tf.float32) if tensor.dtype in inputs.HALF else tensor


def _layers_named_in(function: Callable[[Any], Any] | None) -> list[Any]:
    """The function if it is a layer, and the layers that its code refers to by name."""
    found = [function, getattr(function, "__self__", None)]
    if inspect.isfunction(function):
        closure = inspect.getclosurevars(function)
        found += [*closure.nonlocals.values(), *closure.globals.values()]
    return [value for value in found if is_layer(value)]
