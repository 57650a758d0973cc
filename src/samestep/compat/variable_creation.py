"""The private place in TensorFlow through which every new variable passes."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from samestep.compat import versions
from samestep.compat.patching import Patch

with versions.private_names():
    from tensorflow.python.eager import context
    from tensorflow.python.ops.resource_variable_ops import (
        BaseResourceVariable,
        ResourceVariable,
        _UnreadVariable,
    )

OURS = "samestep_copy"  # The name of a variable that stays on the device where it is made.


def new_variables(heard: Callable[[tf.Variable], None]) -> Patch:
    """Unlike a `variable_creator_scope`, it holds on every thread and in every graph."""

    def create(stock: Any, variable: Any, *args: Any, **kwargs: Any) -> None:
        stock(variable, *args, **kwargs)
        if not isinstance(variable, _UnreadVariable):  # What an assignment returns.
            heard(variable)

    return BaseResourceVariable, "__init__", create


def placing_variables(
    choose: Callable[[Callable[[], Any], Callable[[Any], tf.Variable]], None],
) -> Patch:
    """`choose(make_value, create)` makes each eager variable that is not pinned to the CPU.

    `create` takes the first value, or a function that returns it.
    """

    def construct(
        stock: Any, variable: Any, initial_value: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        def create(value: Any) -> tf.Variable:
            stock(variable, value, *args, **kwargs)
            return variable

        is_free = tf.executing_eagerly() and "CPU" not in context.context().device_name
        if initial_value is None or not is_free or kwargs.get("name") == OURS:
            create(initial_value)
        else:
            choose(initial_value if callable(initial_value) else lambda: initial_value, create)

    return ResourceVariable, "__init__", construct


def zeros(shape: Any, dtype: tf.DType) -> tf.Variable:
    """A variable that can be made in the middle of any trace."""
    with tf.init_scope():
        return ResourceVariable(tf.zeros(shape, dtype), trainable=False)
