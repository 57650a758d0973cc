"""A batch as Keras takes it: x, or (x, y), or (x, y, sample_weight)."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from samestep.compat import models
from samestep.data.sources import Rows
from samestep.errors import InputError


def unpack(batch: Any) -> tuple[Any, Any, Any]:
    if not isinstance(batch, tuple | list):
        return batch, None, None
    if len(batch) > 3:
        raise InputError(f"A row has {len(batch)} parts. Pass (x, y) or (x, y, sample_weight).")
    x, y, weights = (*batch, None, None)[:3]
    return x, y, weights


def call_model(model: keras.Model, x: Any, training: bool) -> Any:
    return model(x, training=training) if models.takes_training(model) else model(x)


def cast_floats(rows: Rows, dtype: str) -> Rows:
    return tf.nest.map_structure(
        lambda array: array.astype(dtype, copy=False) if array.dtype.kind == "f" else array, rows
    )


def weigh_classes(rows: Rows, class_weight: Mapping[int, float]) -> Rows:
    """Turn class weights into sample weights. As in Keras, a class that is not named weighs 1."""
    x, y, weights = unpack(rows)
    if weights is not None or not isinstance(y, np.ndarray):
        raise InputError("`class_weight` needs (x, y) with one target and no sample weights.")
    labels = y if y.ndim == 1 else y[..., 0] if y.shape[-1] == 1 else y.argmax(axis=-1)
    weights = np.ones(labels.shape)
    for label, weight in class_weight.items():
        weights[np.round(labels) == int(label)] = weight
    return x, y, weights
