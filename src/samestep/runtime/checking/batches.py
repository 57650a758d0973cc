"""Reading a function's batches from its iterators once, and giving them to several calls."""

import contextlib
import functools
from collections.abc import Mapping, Sequence

import tensorflow as tf

from samestep.graph.nodes import Node


class Batches:
    def __init__(self, inputs: Sequence[tf.Tensor], reads: Mapping[int, list[Node]]) -> None:
        self._read: dict[int, list[tuple[tf.Tensor, ...]]] = {}
        self._attributes = {i: _attributes(nodes[0]) for i, nodes in reads.items()}
        for i, nodes in reads.items():
            with contextlib.suppress(tf.errors.OutOfRangeError):
                for _ in nodes:
                    batch = tf.raw_ops.IteratorGetNext(iterator=inputs[i], **self._attributes[i])
                    self._read.setdefault(i, []).append(tuple(batch))

    def again(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """With new iterators, which hold the batches that were read."""
        return [self._iterator(i) if i in self._read else x for i, x in enumerate(inputs)]

    def _iterator(self, i: int) -> tf.Tensor:
        datasets = map(tf.data.Dataset.from_tensors, self._read[i])
        dataset = functools.reduce(tf.data.Dataset.concatenate, datasets)
        with tf.device("CPU:0"):
            iterator = tf.raw_ops.AnonymousIteratorV3(**self._attributes[i])
            variant = tf.data.experimental.to_variant(dataset)
            tf.raw_ops.MakeIterator(dataset=variant, iterator=iterator)
        return iterator


def _attributes(node: Node) -> dict[str, list[object]]:
    return {
        "output_types": list(map(tf.as_dtype, node.attrs["output_types"].list.type)),
        "output_shapes": list(map(tf.TensorShape, node.attrs["output_shapes"].list.shape)),
    }
