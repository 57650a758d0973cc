"""Stand-ins for the ops that may rightly give another result on another number of devices."""

from typing import Any

import numpy as np
import tensorflow as tf

from samestep.check.probe.trace.flow import Flow, upstream
from samestep.check.probe.trace.record import FUSED_BATCH_NORMS, SHUFFLES, Node, is_random

_KINKS = {"ReluGrad", "Relu6Grad", "LeakyReluGrad", "MaxPoolGrad"}


def noise(node: Node, inputs: list[Any], rows: int = -1, period: int = 1) -> list[Any] | None:
    """The same numbers in every lane: `period` rows repeated if it has `rows`, else a constant."""
    if node.kind in SHUFFLES:
        return inputs[:1]
    if not is_random(node.kind):
        return None
    result = node.outputs[0]
    numbers = np.array(0.75)
    if result.shape[:1] == (rows,):
        generator = np.random.Generator(np.random.PCG64(0))
        numbers = generator.uniform(0.5, 1, (period, *result.shape[1:]))
    return [tf.cast(np.resize(numbers, result.shape), result.dtype)]


def clipping(node: Node, inputs: list[Any]) -> list[Any] | None:
    """Lets gradients through unclipped. `clip-before-reduce` judges where they are clipped."""
    if not node.outputs or node.origin.tags & {"backward", "update"}:
        return None
    result = node.outputs[0]
    if result.graded and node.kind == "Sqrt" and result.size == 1:
        return [tf.fill(result.shape, tf.cast(1e-4, result.dtype))]
    if result.graded and node.kind in ("Minimum", "Maximum", "ClipByValue") and result.size > 1:
        return [max(inputs, key=lambda tensor: tensor.shape.num_elements())]
    return None


def kink(node: Node, inputs: list[Any]) -> list[Any] | None:
    """Replaces a gradient that jumps with one that does not.

    A rounding error can switch one ReLU of n, which moves the gradient by 1/sqrt(n) of its length.
    That would hide small faults, and look like one.
    """
    if node.kind not in _KINKS or node.attr("padding") in ("EXPLICIT", b"EXPLICIT"):
        return None
    if node.kind == "MaxPoolGrad":
        window = {name: node.attr(name) for name in ("ksize", "strides", "padding")}
        shape = tf.shape(inputs[0])
        return [tf.raw_ops.AvgPoolGrad(orig_input_shape=shape, grad=inputs[2], **window)]
    gradient, features = (tf.cast(tensor, tf.float32) for tensor in inputs)
    typical = tf.reduce_mean(tf.abs(features))
    slope = tf.tanh(tf.math.divide_no_nan(tf.abs(features), typical))
    return [tf.cast(gradient * slope, inputs[0].dtype)]


def batch_norms(flow: Flow) -> set[Node]:
    """The ops that take batch norm's statistics: in Keras's layer, fused, or `tf.nn.moments`."""
    forward = [node for node in flow.nodes if "backward" not in node.origin.tags]
    found = {n for n in forward if n.kind in ("Mean", "Sum") and "batch norm" in n.origin.tags}
    found |= {n for n in forward if n.kind in FUSED_BATCH_NORMS and n.attr("is_training")}
    given = (value for n in forward if "normalise" in n.origin.tags for value in n.sources)
    for value in upstream(given, lambda node: "moments" in node.origin.tags):
        node = value.node
        # Layer norm calls the same two functions, but not over the rows.
        in_moments = node is not None and node.kind == "Mean" and "moments" in node.origin.tags
        if node and in_moments and 0 in node.inputs[1].numpy():
            found.add(node)
    return found


def batch_statistics(node: Node, inputs: list[Any], first: Node) -> list[Any]:
    """Batch norm with the statistics that `first`, the same op in the first lane, once found."""
    if node.kind not in FUSED_BATCH_NORMS:
        return [first.outputs[0].tensor]
    seen = tf.cast(first.inputs[0].tensor, tf.float32)
    mean, variance = tf.nn.moments(seen, list(range(seen.shape.rank - 1)))
    values, scale, offset = (tf.cast(tensor, tf.float32) for tensor in inputs[:3])
    result = tf.nn.batch_normalization(values, mean, variance, offset, scale, node.attr("epsilon"))
    return [tf.cast(result, inputs[0].dtype)]
