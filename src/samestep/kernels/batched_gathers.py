"""The gradient of picking one entry from each row, in a form that can be split by rows.

Under op determinism, sparse cross-entropy picks each label's logit in this way. TensorFlow's own
gradient scatters into the flattened batch, so every slice would send a tensor of all rows.
"""

from typing import Any

import tensorflow as tf

from samestep.compat import gathers
from samestep.compat.patching import Patch


def patches() -> list[Patch]:
    return [gathers.batched_gradient(_by_rows)]


def _by_rows(
    stock: Any, shape: tf.Tensor, values: tf.Tensor, indices: tf.Tensor, batch_dims: int, size: Any
) -> tf.Tensor:
    """`values` has the batch's axes, then one for the entries that were picked, then the rest."""
    if tf.executing_eagerly() or not batch_dims or indices.shape.rank != batch_dims:
        return stock(shape, values, indices, batch_dims, size)
    picked = tf.one_hot(indices, size, True, False)
    others = tf.ones([tf.rank(values) - batch_dims - 1], tf.int32)
    picked = tf.reshape(picked, tf.concat([tf.shape(picked), others], 0))
    return tf.where(picked, values, tf.zeros([], values.dtype))
