"""Marks in a one-device graph around code that each slice of the batch runs by itself.

On one device every mark is an identity. Batch norm uses them to work with the statistics of a
slice, or of a group of slices, which no one-device operation can express.
"""

from collections.abc import Callable

import tensorflow as tf

from samestep.graph.nodes import Node
from samestep.graph.reading import MARKER

Mark = Callable[[tf.Tensor], tf.Tensor]


def enter(rows: tf.Tensor, *, like: tf.Tensor) -> tf.Tensor:
    """This slice's rows of a tensor that has as many rows as `like`, and is split as that is."""

    def mark(x: tf.Tensor) -> tf.Tensor:
        own = tf.identity_n([x, tf.stop_gradient(like)], MARKER + "enter")[0]
        return tf.compat.v1.placeholder_with_default(own, [None, *x.shape[1:]])

    return _marked(mark, lambda gradient: leave(gradient, like=like))(rows)


def leave(own: tf.Tensor, *, like: tf.Tensor) -> tf.Tensor:
    """The slices' tensors as the rows of one, which has the shape of `like`."""

    def mark(x: tf.Tensor) -> tf.Tensor:
        rows = tf.identity_n([x, tf.stop_gradient(like)], MARKER + "leave")[0]
        return tf.ensure_shape(rows, like.shape)

    return _marked(mark, lambda gradient: enter(gradient, like=like))(own)


def share(weight: tf.Tensor) -> tf.Tensor:
    """A tensor that every slice uses whole, so that its gradient is the sum of theirs."""
    return _marked(tf.identity, total)(weight)


def total(own: tf.Tensor) -> tf.Tensor:
    """The sum over all slices. Its shape must be known."""
    return _marked(lambda x: tf.identity(x, MARKER + "total"), share)(own)


def group_sum(own: tf.Tensor) -> tf.Tensor:
    """The sum over the slices that share their batch statistics. Its shape must be known."""
    return _marked(lambda x: tf.identity(x, MARKER + "group"), group_sum)(own)


def kind(node: Node) -> str | None:
    """Which mark a node is: "enter", "leave", "total" or "group"."""
    _, found, rest = node.name.rpartition("/")[2].partition(MARKER)
    return rest.split("_")[0] if found and node.operation.role == "identity" else None


def normalizes(node: Node) -> bool:
    """Whether it belongs to a batch norm whose statistics can be taken for each slice."""
    return bool(kind(node) or (node.op == "FusedBatchNormV3" and node.attr("is_training")))


def _marked(forward: Mark, backward: Mark) -> Mark:
    def with_gradient(x: tf.Tensor) -> tuple[tf.Tensor, Mark]:
        def gradient(dy: tf.Tensor) -> tf.Tensor:
            return backward(tf.ensure_shape(tf.convert_to_tensor(dy), y.shape))

        y = forward(x)
        return y, gradient

    return tf.custom_gradient(with_gradient)
