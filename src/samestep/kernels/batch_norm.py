"""Keras's BatchNormalization in a training step: quicker, and with statistics for each slice.

Keras's own code is right on a split batch too. It is replaced by TensorFlow's fused kernel where
that applies, and by marked code where slices or micro-batches keep their statistics apart.
"""

import functools
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from samestep.compat import models, tracing
from samestep.compat.patching import Patch
from samestep.passes import markers


def patches(*, apart: bool, tapes: int, eagerly: Callable[[], bool] = bool) -> list[Patch]:
    """Statistics are kept `apart`, or global. `tapes` is how many the step's gradient needs.

    Outside a traced function, the layer is replaced only when `eagerly` says so.
    """
    call = functools.partial(_call, apart, tapes, eagerly)
    return [(keras.layers.BatchNormalization, "call", call)]


def _call(
    apart: bool,
    tapes: int,
    eagerly: Callable[[], bool],
    stock: Any,
    layer: Any,
    inputs: Any,
    training: Any = None,
    mask: Any = None,
) -> Any:
    ours = (tf.inside_function() or eagerly()) and training is True and layer.trainable
    unusual = getattr(layer, "renorm", False) or models.has_own_moments(layer)
    if (
        not ours
        or unusual
        or tf.distribute.has_strategy()
        or not isinstance(inputs, tf.Tensor)
        or not inputs.shape.rank
    ):
        return stock(layer, inputs, training=training, mask=mask)
    last = layer.axis % inputs.shape.rank == inputs.shape.rank - 1
    fused = (
        last and mask is None and layer.variable_dtype == "float32" and inputs.dtype != tf.float64
    )
    if fused and not (apart and tracing.recording_tapes(inputs) > tapes):
        normalize = _fused
    elif apart and (mask is None or mask.shape.rank == inputs.shape.rank - 1):
        normalize = functools.partial(_in_each_group, mask=mask)
    else:
        return stock(layer, inputs, training=training, mask=mask)

    moving = layer.moving_mean, layer.moving_variance
    shape, dtype = moving[0].shape, moving[0].dtype
    gamma = tf.convert_to_tensor(layer.gamma) if layer.scale else tf.ones(shape, dtype)
    beta = tf.convert_to_tensor(layer.beta) if layer.center else tf.zeros(shape, dtype)
    outputs, *statistics = normalize(layer, inputs, gamma, beta)
    for variable, new in zip(moving, statistics, strict=True):
        old = tf.convert_to_tensor(variable)
        variable.assign(old * layer.momentum + tf.stop_gradient(new) * (1 - layer.momentum))
    return tf.cast(outputs, layer.compute_dtype)


def _fused(layer: Any, x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> tuple[Any, Any, Any]:
    shape, channels, none = keras.ops.shape(x), gamma.shape[0], tf.zeros([0])
    images = (
        x
        if x.dtype.is_floating and tf.config.get_visible_devices("GPU")
        else tf.cast(x, tf.float32)
    )
    if len(shape) != 4:
        images = tf.reshape(
            images, [shape[0], functools.reduce(lambda a, b: a * b, shape[1:-1], 1), 1, channels]
        )
    y, mean, unbiased, *_ = tf.raw_ops.FusedBatchNormV3(
        x=images, scale=gamma, offset=beta, mean=none, variance=none, epsilon=layer.epsilon
    )
    count = tf.cast(tf.size(x, tf.int64) // channels, tf.float32)
    return y if len(shape) == 4 else tf.reshape(y, shape), mean, unbiased * ((count - 1) / count)


def _in_each_group(layer: Any, x: Any, gamma: Any, beta: Any, *, mask: Any) -> tuple[Any, Any, Any]:
    """The outputs, and the mean of the groups' statistics, weighted by their rows."""
    x, rank = tf.cast(x, gamma.dtype), x.shape.rank
    axes = [axis for axis in range(rank) if axis != layer.axis % rank]
    shape = [1 if axis in axes else gamma.shape[0] for axis in range(rank)]
    own = markers.enter(x, like=x)
    kept = tf.ones_like(own)
    if mask is not None:
        kept *= markers.enter(tf.cast(mask, x.dtype), like=x)[..., None]

    def total(values: tf.Tensor) -> tf.Tensor:
        sums = tf.reduce_sum(tf.math.multiply_no_nan(values, kept), axes, keepdims=True)
        return tf.ensure_shape(sums, shape)

    own_count = total(kept)
    count, first = tf.unstack(markers.group_sum(tf.stack([own_count, total(own)])))
    count += 0 if mask is None else keras.config.epsilon()
    mean = first / count
    variance = markers.group_sum(total(tf.square(own - mean))) / count
    gamma, beta = (markers.share(tf.reshape(weight, shape)) for weight in (gamma, beta))
    y = (own - mean) * (gamma * tf.math.rsqrt(variance + layer.epsilon)) + beta
    weighted = markers.total(own_count * tf.stack([tf.ones_like(mean), mean, variance]))
    rows, *sums = tf.unstack(tf.reshape(weighted, [3, -1]))
    return markers.leave(y, like=x), *(tf.math.divide_no_nan(one, rows) for one in sums)
