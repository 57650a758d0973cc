"""Sums across devices, by TensorFlow's collective op: NCCL on GPUs, its own ring on CPUs."""

import itertools
from collections.abc import Callable

import tensorflow as tf

# tf.distribute numbers its own groups from 1, in steps of 1000 for each strategy.
_group_keys = itertools.count(1 << 24)


class Group:
    """Devices that sum together. Every member must trace the same sums in the same order.

    NCCL also needs them to begin in one order, which a `tf.function` sees to within its body.
    """

    def __init__(self, size: int, *, nccl: bool = False, spans_hosts: bool = False) -> None:
        self.size = size
        self._key = next(_group_keys)
        self._instances = itertools.count(1)
        self._hint = "nccl" if nccl else "ring"
        self._gathers = spans_hosts and not nccl

    def new_sum(self) -> Callable[[tf.Tensor], tf.Tensor]:
        """Make one meeting point. It is complete when each member has run it on its device."""
        if self.size == 1:
            return lambda value: value
        instance = next(self._instances)
        return lambda value: tf.raw_ops.CollectiveReduceV2(
            input=value,
            group_size=self.size,
            group_key=self._key,
            instance_key=instance,
            ordering_token=[],
            merge_op="Add",
            final_op="Id",
            communication_hint=self._hint,
        )

    def new_small_sum(self) -> Callable[[tf.Tensor], tf.Tensor]:
        """For a few values, where only delay counts: a ring gathers in half the hops of a sum."""
        if not self._gathers:
            return self.new_sum()
        instance = next(self._instances)

        def summed(value: tf.Tensor) -> tf.Tensor:
            gathered = tf.raw_ops.CollectiveGatherV2(
                input=tf.expand_dims(value, 0),
                group_size=self.size,
                group_key=self._key,
                instance_key=instance,
                ordering_token=[],
                communication_hint=self._hint,
            )
            return tf.ensure_shape(tf.reduce_sum(gathered, 0), value.shape)

        return summed

    def sum(self, value: tf.Tensor) -> tf.Tensor:
        """Sum, differentiably, inside a function that is traced once and run on every member."""

        @tf.custom_gradient
        def summed(value: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            return self.new_sum()(value), self.sum

        return value if self.size == 1 else summed(value)
