"""Summing an embedding's gradient over the replicas, where each has a row of it for each token.

Gathering those rows would send more with every token, and leave each replica to add up repeated
tokens in an order that a GPU does not fix. So each replica adds up its own, and the sums are
all-reduced: the whole table if it is small, and else only the rows that the batch has used.
"""

import functools
from collections.abc import Collection, Sequence

import tensorflow as tf

from samestep.graph import reading
from samestep.graph.building import Builder
from samestep.graph.nodes import Function, Node, Value

_DENSE_UPDATES = {
    "ResourceScatterAdd": "AssignAddVariableOp",
    "ResourceScatterSub": "AssignSubVariableOp",
}


def rewrite(
    function: Function,
    shapes: dict[Value, tf.TensorShape],
    large_bytes: float,
    sharded: Collection[object],
) -> None:
    """`shapes` has each variable's shape, by its handle. Tables of `sharded` shapes are left."""

    def replace(node: Node, into: Function) -> Sequence[Value] | None:
        if node.op == "UnsortedSegmentSum":
            (values, ids, _), shape = node.inputs, node.outputs[0].shape
        elif node.op in _DENSE_UPDATES:
            (_, ids, values), shape = node.inputs, tuple(shapes.get(node.inputs[0]) or ())
        else:
            return None
        if not shape or None in shape or not values.shape or not values.dtype.is_floating:
            return None
        if shape in sharded:
            return None
        builder = Builder(into)
        if tf.TensorShape(shape).num_elements() * values.dtype.size < large_bytes:
            if node.op in _DENSE_UPDATES:
                dense = builder.op("UnsortedSegmentSum", values, ids, shape[0])
                dense.shape = tuple(shape)
                return builder.node(_DENSE_UPDATES[node.op], node.inputs[0], dense).outputs
            return None
        specs = (tf.TensorSpec(value.shape, value.dtype) for value in (values, ids))
        rows, sums = reading.inline(_used_rows(*specs, shape[0]), [values, ids], into)
        if node.op in _DENSE_UPDATES:
            return builder.node(node.op, node.inputs[0], rows, sums).outputs
        dense = builder.op("ScatterNd", builder.op("ExpandDims", rows, 1), sums, list(shape))
        dense.shape = tuple(shape)
        return [dense]

    reading.replace_nodes(function, replace)


@functools.lru_cache(maxsize=64)
def _used_rows(values_spec: tf.TensorSpec, ids_spec: tf.TensorSpec, size: int) -> reading.Concrete:
    """A function that gives the table's rows that were used, and the sum of `values` for each."""

    def used_rows(values: tf.Tensor, ids: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        used = tf.math.unsorted_segment_sum(tf.ones_like(ids, tf.float32), ids, size) > 0
        rows = tf.cast(tf.where(used)[:, 0], tf.int32)
        places = tf.cumsum(tf.cast(used, tf.int64), exclusive=True)
        segments = tf.where(
            ids < 0, tf.constant(-1, tf.int64), tf.gather(places, tf.maximum(ids, 0))
        )
        return rows, tf.math.unsorted_segment_sum(values, segments, tf.size(rows))

    return tf.function(used_rows, autograph=False).get_concrete_function(values_spec, ids_spec)
