"""Saving `model.keras`, and proving that it loads as the same model."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from samestep.compat import keras_files, models, patching
from samestep.errors import InputError
from samestep.storage.files import atomically

_ADVICE = (
    "Give it a `get_config` that returns every argument of `__init__`, pass `**kwargs` on to "
    "`super().__init__`, and decorate it with `@keras.saving.register_keras_serializable()`."
)
_OF_KERAS = {"name", "built", "trainable", "stop_training", "stop_evaluating", "stop_predicting"}


def save(model: keras.Model, path: Path, example: Any = None, *, for_export: bool = False) -> None:
    """Write the model, unless what loads from the file differs from it.

    With `for_export`, it need only load as `samestep export` loads it, which mends more than Keras.
    """
    layers = models.layers_of(model)
    custom = {type(x).__name__: type(x) for x in layers if not _is_stock(x)}
    with atomically(path) as partial, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Keras's hints on custom layers; the check below decides.
        try:
            model.save(partial)
            if for_export:
                loaded = keras_files.reload(model, partial)
            else:
                loaded = keras.saving.load_model(partial, custom_objects=custom, compile=False)
            problem = _difference(model, loaded, example)
        except (TypeError, ValueError, NotImplementedError, AttributeError) as error:
            problem = str(error).strip().splitlines()[-1].strip()[:300]
        if problem:
            which = f" Custom classes: {', '.join(custom)}. For each:" if custom else ""
            advice = _ADVICE if custom else "Replace Lambda layers and bare functions with layers."
            raise InputError(
                f"{path} was not written, because it would not load as the same model: "
                f"{problem.rstrip('.')}.{which} {advice}"
            )


def _difference(model: keras.Model, loaded: keras.Model, example: Any) -> str | None:
    ours, theirs = models.layers_of(model), models.layers_of(loaded)
    for layer, other in zip(ours, theirs, strict=False):
        for name, value in vars(layer).items() if not _is_stock(layer) else ():
            simple = isinstance(value, bool | int | float | str) and not name.startswith("_")
            if simple and name not in _OF_KERAS and getattr(other, name, value) != value:
                kind = type(layer).__name__
                return f"{kind}.{name} is {value!r} but loads as {getattr(other, name)!r}"
    if example is not None:
        outputs = [_outputs(one, example) for one in (model, loaded)]
        for a, b in zip(*outputs, strict=True):
            if a.shape != b.shape or not _equal(a, b):
                return "its outputs change"
    # Keras adds LoRA's matrices into the kernels that it saves, so those show in the outputs alone.
    adapted = {
        id(weight)
        for pair in zip(ours, theirs, strict=False)
        if getattr(pair[0], "lora_enabled", False)
        for weight in (*pair[0].weights, *pair[1].weights)
    }
    before, after = ([w for w in one.weights if id(w) not in adapted] for one in (model, loaded))
    values = [(weight.numpy() for weight in weights) for weights in (before, after)]
    if len(before) != len(after) or not all(map(_equal, *values)):
        return "its weights change"
    return None


def _outputs(model: keras.Model, example: Any) -> list[np.ndarray]:
    """With every random draw made alike, for a model that samples even when it predicts."""
    fixed = models.keras_samplers({"draw_seed": lambda _stock, _seed: tf.constant([1, 2])})
    with patching.overriding(fixed):
        outputs = model(tf.nest.map_structure(tf.constant, example))
    return [np.asarray(output) for output in tf.nest.flatten(outputs)]


def _equal(a: np.ndarray, b: np.ndarray) -> bool:
    if np.array_equal(a, b):
        return True
    if a.shape != b.shape or a.dtype.kind in "OSUbiu":
        return False
    return bool(np.allclose(a.astype(float), b.astype(float), rtol=1e-5, atol=1e-6, equal_nan=True))


def _is_stock(layer: keras.Layer) -> bool:
    return type(layer).__module__.startswith(("keras.", "keras_hub."))
