"""The private place in TensorFlow through which every new variable passes."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from samestep.compat import versions
from samestep.compat.patching import Patch

with versions.private_names():
    from tensorflow.python.eager import context
    from tensorflow.python.eager.polymorphic_function import polymorphic_function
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
    choose: Callable[[Any, Callable[[Any], tf.Variable]], None],
) -> list[Patch]:
    """`choose(first_value, create)` makes each eager variable that is not pinned to the CPU.

    A first value may also be a function that returns one.
    """

    def construct(
        stock: Any, variable: Any, initial_value: Any = None, *args: Any, **kwargs: Any
    ) -> None:
        def create(value: Any) -> tf.Variable:
            stock(variable, value, *args, **kwargs)
            return variable

        is_eager = tf.compat.v1.executing_eagerly_outside_functions()
        is_plain = initial_value is not None and not tf.is_symbolic_tensor(initial_value)
        is_free = "CPU" not in context.context().device_name and kwargs.get("name") != OURS
        if is_eager and is_plain and is_free:
            choose(initial_value, create)
        else:
            create(initial_value)

    def construct_in_a_trace(stock: Any, *args: Any, **kwargs: Any) -> None:
        """Under `tf.init_scope`, its first value is computed at once."""
        if tf.executing_eagerly() and tf.inside_function():
            construct(stock, *args, **kwargs)
        else:
            stock(*args, **kwargs)

    in_a_trace = polymorphic_function.UnliftedInitializerVariable
    return [
        (ResourceVariable, "__init__", construct),
        (in_a_trace, "__init__", construct_in_a_trace),
    ]


def zeros(shape: Any, dtype: tf.DType) -> tf.Variable:
    """A variable that can be made in the middle of any trace."""
    with tf.init_scope():
        return ResourceVariable(tf.zeros(shape, dtype), trainable=False)
