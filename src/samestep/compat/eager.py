"""The private parts of TensorFlow that recording eager operations needs."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from samestep.compat import pending, runtime, versions
from samestep.compat.patching import Patch
from samestep.compat.pending import Pending

with versions.private_names():
    from tensorflow.python import pywrap_tfe
    from tensorflow.python.eager import context, core, record
    from tensorflow.python.framework import constant_op, func_graph, op_def_library
    from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable, variable_accessed

    # Raised in place of a quick call, it makes TensorFlow convert the inputs and call `execute`.
    TakeTheSlowWay = core._FallbackException
    unseen_by_tapes = record.stop_recording

_FLOATS = {x.as_datatype_enum for x in (tf.float16, tf.bfloat16, tf.float32, tf.float64)}

__all__ = ["BaseResourceVariable", "TakeTheSlowWay", "unseen_by_tapes", "variable_accessed"]


def identity_of(tensor: tf.Tensor) -> int:
    """Unlike `id`, it is never used again."""
    return tensor._id


def is_variable(handle: tf.Tensor) -> bool:
    data = getattr(handle, "_handle_data", None)
    return bool(data and len(data.shape_and_type) == 1)


def holds_floats(handle: tf.Tensor) -> bool:
    return is_variable(handle) and handle._handle_data.shape_and_type[0].dtype in _FLOATS


def execute(device: str, op: str, inputs: Sequence[tf.Tensor], attrs: Any, count: int) -> list[Any]:
    """Run an operation that no tape is to see."""
    try:
        return runtime.execute(context.context()._handle, device, op, inputs, attrs, count) or []
    except core._NotOkStatusException as error:
        raise core._status_to_exception(error) from None


def add_operation(op: str, inputs: Sequence[tf.Tensor], attrs: Sequence[Any]) -> list[tf.Tensor]:
    """To the graph that is being built. `attrs` are an eager call's: a name, its value, and on."""
    types, messages = {attr.name: attr.type for attr in runtime.op_definition(op).attr}, {}
    for name, value in zip(attrs[::2], attrs[1::2], strict=True):
        if types[name] == "shape":
            value = tf.TensorShape(value)
        if value is not None:
            messages[name] = op_def_library.value_to_attr_value(value, types[name], name)
    graph = tf.compat.v1.get_default_graph()
    return graph._create_op_internal(op, list(inputs), attrs=messages).outputs


def scratch_graph() -> tf.Graph:
    return func_graph.FuncGraph("scratch")


def constants_of_pending_tensors() -> Patch:
    """`tf.constant([a, b])` reads the list in C, which would not know their type."""

    def convert(stock: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        inner = value
        while type(inner) in (list, tuple) and inner:
            if Pending in map(type, inner):
                value = tf.nest.pack_sequence_as(value, pending.computed(tf.nest.flatten(value)))
                break
            inner = inner[0]
        return stock(value, *args, **kwargs)

    return constant_op, "convert_to_eager_tensor", convert


def lengths_of_pending_tensors() -> Patch:
    """The gradient of `tf.concat` reads its inputs' lengths in C."""

    def lengths(stock: Any, tensors: Sequence[tf.Tensor], axis: int) -> tf.Tensor:
        if Pending not in map(type, tensors):
            return stock(tensors, axis)
        return tf.constant([x.shape[axis] for x in tensors], tf.int32)

    return pywrap_tfe, "TFE_Py_TensorShapeSlice", lengths
