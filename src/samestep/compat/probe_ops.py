"""The private functions and attributes of TensorFlow that `samestep check` uses.

This module runs in the interpreter of the script that is checked, on TensorFlow 2.15 or later.
Every run of a script uses it, so the tests in tests/check cover it.
"""

import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import device_attributes_pb2
from tensorflow.python import pywrap_tfe
from tensorflow.python.autograph.core import config as autograph_config
from tensorflow.python.autograph.operators import control_flow
from tensorflow.python.data.ops import dataset_ops
from tensorflow.python.distribute import values
from tensorflow.python.eager import context, core, record
from tensorflow.python.framework import constant_op, op_callbacks, op_def_registry, ops
from tensorflow.python.ops import control_flow_v2_toggles, resource_variable_ops
from tensorflow.python.saved_model import save_context

EagerTensor = ops.EagerTensor
ResourceVariable = resource_variable_ops.ResourceVariable
DATASET_CLASSES = (dataset_ops.DatasetV2, dataset_ops.DatasetV1)
add_op_callback = op_callbacks.add_op_callback
eager_mode = context.eager_mode
exporting = save_context.in_save_context
op_definition = op_def_registry.get
taping = record.could_possibly_record


def execute(kind: str, inputs: list[Any], attrs: tuple[Any, ...], outputs: int) -> list[Any]:
    """Run one op, unseen by tapes and callbacks."""
    try:
        handle = context.context()._handle
        return pywrap_tfe.TFE_Py_Execute(handle, "", kind, inputs, attrs, outputs) or []
    except core._NotOkStatusException as error:
        raise core._status_to_exception(error) from None


def execute_on(device: str, kind: str, inputs: list[Any], attrs: tuple[Any, ...]) -> list[Any]:
    """Run a random op where it was placed: each device's kernel has a stream of its own."""
    index = tf.DeviceSpec.from_string(device).device_index or 0
    handle = context.context()._handle
    try:
        return pywrap_tfe.TFE_Py_Execute(handle, f"/device:CPU:{index}", kind, inputs, attrs, 1)
    except core._NotOkStatusException:
        return execute(kind, inputs, attrs, 1)


def constant(value: Any, dtype: Any = None) -> Any:
    """An eager tensor, also in graph mode."""
    context.ensure_initialized()
    return constant_op.convert_to_eager_tensor(value, context.context(), dtype)


def tensor_id(tensor: Any) -> int:
    return tensor._id


def shape_of(tensor: Any) -> tuple[int, ...]:
    return tensor._shape_tuple()


def eager_device() -> str:
    return context.context().device_name


def handle_of(variable: Any) -> Any:
    return variable._handle


def unwrap_autocast(variable: Any) -> Any:
    return getattr(variable, "__dict__", {}).get("_variable", variable)


def function_graph(graph: Any, name: str) -> Any:
    function = graph._get_function(name)
    return None if function is None else function.graph


def mapped_graph(dataset: Any) -> Any:
    """The graph of the function that a `map` applies."""
    function = getattr(getattr(dataset, "_dataset", dataset), "_map_func", None)
    return None if function is None else function.function.graph


def output_count(function: Any) -> int:
    return len(function.function_type.flat_outputs)


def loop_over_datasets_by_iterator() -> None:
    """Make AutoGraph turn `for x in dataset` into a loop, not one opaque ReduceDataset op."""

    def loop(dataset: Any, *rest: Any) -> None:
        control_flow.for_stmt(iter(dataset), *rest)

    control_flow.for_loop_registry._registry[dataset_ops.DatasetV2] = loop


def wrap_per_replica_values(around: Callable[[tuple[Any, ...]], tuple[Any, ...]]) -> None:
    """Pass what `PerReplica.values` returns through a function."""
    values.PerReplica.values = property(lambda self: around(self._values))


def device_attributes(name: str, kind: str) -> Any:
    return device_attributes_pb2.DeviceAttributes(name=name, device_type=kind)


def forget_eager_mode() -> None:
    """Undo what starting the eager context early did to `init_scope`."""
    context.context().context_switches.stack.clear()


def keep_structured_control_flow() -> None:
    control_flow_v2_toggles.enable_control_flow_v2()


def replica_of_this_thread() -> int | None:
    """MirroredStrategy runs each replica's Python code in a thread of its own."""
    thread: Any = threading.current_thread()
    return thread.replica_id if type(thread).__name__ == "_MirroredReplicaThread" else None


def hide_tf_keras_from_autograph() -> None:
    """TensorFlow 2.15 would convert it, and its functions would lose the names that tag ops."""
    autograph_config.CONVERSION_RULES += (autograph_config.DoNotConvert("tf_keras"),)


def original_lines(converted: Any) -> dict[int, tuple[str, int]]:
    """For each line of a function that AutoGraph generated, the file and line that it came from."""
    pairs = converted.ag_source_map.items()
    return {new.lineno: (old.loc.filename, old.loc.lineno) for new, old in pairs}


def original_stack(error: BaseException) -> list[tuple[str, int]]:
    """The files and lines, innermost first, of an error that was raised in converted code."""
    stack = getattr(getattr(error, "ag_error_metadata", None), "translated_stack", [])
    return [(entry.filename, entry.lineno) for entry in stack]
