"""TensorFlow's fused batch norm on a batch that is split, with one all-reduce in each direction.

Slices exchange (count, sum, sum of squares) in float64. Each takes its squares about its own mean
first, so a large mean costs no precision.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from samestep.compat import runtime
from samestep.graph import reading
from samestep.graph.nodes import Function, Node, Value
from samestep.passes import markers


def rewrite(function: Function, *, slices: int, groups: int, on_gpus: bool) -> None:
    """The slices of each of the `groups` share their statistics."""
    scope = "all" if groups == 1 else "slice" if groups == slices else "group"

    def replace(node: Node, into: Function) -> Sequence[Value] | None:
        forward = node.op == "FusedBatchNormV3"
        if not (forward or node.op == "FusedBatchNormGradV3") or not node.attr("is_training"):
            return None
        x, gamma = node.inputs[0:2] if forward else node.inputs[1:3]
        if not x.shape or len(x.shape) != 4 or not gamma.shape or gamma.shape[0] is None:
            return None
        if x.shape[0] == 1 and node.attr("data_format") == "NCHW":
            return None  # tf_keras's LayerNormalization, whose channels are the batch's rows.
        settings = (
            node.attr("epsilon"),
            node.attr("data_format"),
            node.attr("exponential_avg_factor", 1.0),
        )
        # Out of training, the gradient's kernel takes neither of these.
        plain = settings[1] == "NCHW" or runtime.is_deterministic()
        layer = _Layer(x.dtype, gamma.shape[0], scope, *settings, on_gpus, plain)
        outputs = reading.inline(_traced(layer, forward), node.inputs, into)
        for new, old in zip(outputs[:3], node.outputs, strict=False):
            new.shape = old.shape
        return outputs

    reading.replace_nodes(function, replace)


@dataclass(frozen=True)
class _Layer:
    dtype: tf.DType
    channels: int
    scope: str  # Over which statistics are taken: "all" slices, a "group" of them, or a "slice".
    epsilon: float
    data_format: str
    update_rate: float  # Keras 2 lets the kernel update the moving statistics.
    on_gpus: bool
    plain_gradient: bool

    def forward(
        self, x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, *moving: tf.Tensor
    ) -> list[tf.Tensor]:
        own, none = markers.enter(x, like=x), tf.zeros([0])
        count = tf.cast(tf.size(own, tf.int64) // self.channels, tf.float32)
        if self.scope != "slice" and self._prefers_plain_operations:
            mean = tf.raw_ops.BiasAddGrad(out_backprop=own) / count
            squares = tf.square(own - _along_a_row(mean, own))
            variance = tf.raw_ops.BiasAddGrad(out_backprop=squares) / count
        else:
            y, mean, unbiased, *kept = self._kernel(own, gamma, beta, none, none, is_training=True)
            variance = unbiased * (tf.maximum(count - 1, 1) / count)
        if self.scope != "slice":
            wide = [tf.cast(value, tf.float64) for value in (count, mean, variance)]
            sums = tf.stack([tf.ones_like(wide[1]), wide[1], wide[2] + wide[1] ** 2])
            sums = tf.math.multiply_no_nan(sums, wide[0])  # A slice of picked rows may be empty.
            total, first, second = tf.unstack(self._sum(sums))
            wide = [total, first / total, tf.maximum(second / total - (first / total) ** 2, 0)]
            total, mean, variance = (tf.cast(value, tf.float32) for value in wide)
            y, kept = self._affine(own, gamma, beta, mean, variance), [mean, variance, total]
        if self.scope != "all":  # The moving statistics follow the mean of the groups'.
            sums = markers.total(
                tf.ensure_shape(
                    tf.math.multiply_no_nan(tf.stack([mean, variance]), count), [2, self.channels]
                )
            )
            total = tf.cast(tf.size(x, tf.int64) // self.channels, tf.float32)
            mean, variance = tf.unstack(sums / total)
        statistics = [
            mean,
            variance * (total / tf.maximum(total - 1, 1)),
        ]  # As the kernel gives it.
        if self.update_rate != 1:
            statistics = [
                old + (new - old) * self.update_rate
                for old, new in zip(moving, statistics, strict=True)
            ]
        return [markers.leave(y, like=x), *statistics, *kept]

    def backward(
        self, dy: tf.Tensor, x: tf.Tensor, gamma: tf.Tensor, *kept: tf.Tensor
    ) -> list[tf.Tensor]:
        """dx = gamma / sigma * (dy - mean(dy) - xhat * mean(dy * xhat)), with the group's means."""
        own, alone = markers.enter(x, like=x), self.scope == "slice"
        dy = markers.enter(dy, like=x)
        if self.plain_gradient and not alone:
            dx, of_gamma, of_beta = self._at_fixed_statistics(dy, own, gamma, *kept[:2])
        else:  # Out of training, the kernel gives dx as it would be if the statistics were fixed.
            dx, of_gamma, of_beta, *_ = tf.raw_ops.FusedBatchNormGradV3(
                y_backprop=dy,
                x=own,
                scale=gamma,
                reserve_space_1=kept[0],
                reserve_space_2=kept[1],
                reserve_space_3=kept[2] if alone else tf.zeros([0]),
                epsilon=self.epsilon,
                data_format=self.data_format,
                is_training=alone,
            )
        gradients = tf.ensure_shape(tf.stack([of_gamma, of_beta]), [2, self.channels])
        if not alone:
            mean, variance, count = kept
            sums = self._sum(gradients)
            scale = gamma * tf.math.rsqrt(variance + self.epsilon) / -count
            slope, shift = tf.unstack(sums * scale, 2)
            dx += self._affine(own, slope, shift, mean, variance)
        sums = sums if self.scope == "all" else markers.total(gradients)
        return [markers.leave(dx, like=x), *tf.unstack(sums), tf.zeros([0]), tf.zeros([0])]

    def _at_fixed_statistics(
        self, dy: tf.Tensor, x: tf.Tensor, gamma: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """The gradients of x, gamma and beta."""
        shape, axes = ([-1, 1, 1], [0, 2, 3]) if self.data_format == "NCHW" else ([-1], [0, 1, 2])
        dy, x = tf.cast(dy, tf.float32), tf.cast(x, tf.float32)
        scale = tf.math.rsqrt(variance + self.epsilon)
        of_gamma = tf.reduce_sum(dy * (x - tf.reshape(mean, shape)), axes) * scale
        dx = tf.cast(dy * tf.reshape(gamma * scale, shape), self.dtype)
        return dx, of_gamma, tf.reduce_sum(dy, axes)

    def _sum(self, own: tf.Tensor) -> tf.Tensor:
        own = tf.ensure_shape(own, [own.shape[0], self.channels])
        return markers.total(own) if self.scope == "all" else markers.group_sum(own)

    @property
    def _prefers_plain_operations(self) -> bool:
        """On a CPU, the fused kernel's forward pass takes as long as five plain passes."""
        return not self.on_gpus and self.data_format == "NHWC" and self.dtype == tf.float32

    def _affine(
        self, x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, mean: tf.Tensor, variance: tf.Tensor
    ) -> tf.Tensor:
        if not self._prefers_plain_operations:
            return self._kernel(x, gamma, beta, mean, variance, is_training=False).y
        scale = gamma * tf.math.rsqrt(variance + self.epsilon)
        return x * _along_a_row(scale, x) + _along_a_row(beta - mean * scale, x)

    def _kernel(self, x: tf.Tensor, *per_channel: tf.Tensor, is_training: bool) -> Any:
        named = dict(zip(("scale", "offset", "mean", "variance"), per_channel, strict=True))
        return tf.raw_ops.FusedBatchNormV3(
            x=x,
            **named,
            epsilon=self.epsilon,
            data_format=self.data_format,
            is_training=is_training,
        )


def _along_a_row(per_channel: tf.Tensor, images: tf.Tensor) -> tf.Tensor:
    """Repeated for each pixel of an image's row. Broadcasting a short axis is slow on a CPU."""
    return tf.tile(tf.reshape(per_channel, [1, -1]), [tf.shape(images)[2], 1])


@functools.lru_cache(maxsize=256)
def _traced(layer: _Layer, forward: bool) -> reading.Concrete:
    """Layers with one number of channels share a trace."""
    images, vector = tf.TensorSpec([None] * 4, layer.dtype), tf.TensorSpec([layer.channels])
    method: Callable[..., Any] = layer.forward if forward else layer.backward
    anything = [tf.TensorSpec(None)]
    specs = (
        [images, vector, vector, *anything * 2]
        if forward
        else [images, images, vector, *anything * 3]
    )
    return tf.function(lambda *args: method(*args), autograph=False).get_concrete_function(*specs)
