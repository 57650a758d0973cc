"""The private place in TensorFlow through which every new variable passes."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from samestep.compat import versions
from samestep.compat.patching import Patch

with versions.private_names():
    from tensorflow.python.ops.resource_variable_ops import (
        BaseResourceVariable,
        ResourceVariable,
        _UnreadVariable,
    )


def new_variables(heard: Callable[[tf.Variable], None]) -> Patch:
    """Unlike a `variable_creator_scope`, it holds on every thread and in every graph."""

    def create(stock: Any, variable: Any, *args: Any, **kwargs: Any) -> None:
        stock(variable, *args, **kwargs)
        if not isinstance(variable, _UnreadVariable):  # What an assignment returns.
            heard(variable)

    return BaseResourceVariable, "__init__", create


def zeros(shape: Any, dtype: tf.DType) -> tf.Variable:
    """A variable that can be made in the middle of any trace."""
    with tf.init_scope():
        return ResourceVariable(tf.zeros(shape, dtype), trainable=False)
