"""TensorFlow's runtime below `tf.function`: operation definitions, functions and handles."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from samestep.compat import pending, versions

with versions.private_names():
    from tensorflow.python import pywrap_tfe
    from tensorflow.python.client import device_lib
    from tensorflow.python.eager import context, core, executor
    from tensorflow.python.framework import config, function_def_to_graph, kernels, op_def_registry
    from tensorflow.python.ops.resource_variable_ops import BaseResourceVariable

    _execute, _execute_quickly = pywrap_tfe.TFE_Py_Execute, pywrap_tfe.TFE_Py_FastPathExecute

# Both are called with the next in line, and then with TensorFlow's own arguments.
Interceptor = tuple[Callable[..., Any], Callable[..., Any]]
_interceptors: list[Interceptor] = []

op_definition = functools.cache(op_def_registry.get)


def is_reference(tensor: tf.Tensor) -> bool:
    """Whether it is a variable of the kind that TensorFlow 1 had by default."""
    return bool(tensor.dtype._is_ref_dtype)


@functools.cache
def kernels_of(op: str) -> list[Any]:
    """The KernelDef of each kernel that is registered for the operation, on any kind of device."""
    return list(kernels.get_registered_kernels_for_op(op).kernel)


def makes_a_dataset(op: str) -> bool:
    """Whether it hands its inputs to a tf.data pipeline, which may use them at any later time."""
    definition = op_definition(op)
    if definition is None or [one.type for one in definition.output_arg] != [tf.variant]:
        return False
    return any(one.name == "output_shapes" for one in definition.attr)


def is_call(operation: tf.Operation) -> bool:
    """Whether the operation's type is the name of a function, as in old SavedModels."""
    return op_def_registry.get(operation.type) is None


def library_function(graph: tf.Graph, name: str) -> tuple[tf.Graph, bool]:
    """The body of a function that an operation of `graph` names, and whether it is for XLA."""
    while (function := graph._get_function(name)) is None:
        graph = graph.outer_graph
    body, definition = getattr(function, "graph", None), function.cached_definition
    # A `Defun` of TensorFlow 1, as in `tf.nn.ctc_loss`, keeps only its definition. And taking a
    # loop's gradient may have given the graph more inputs since.
    if body is None or len(body.inputs) != len(definition.signature.input_arg):
        with graph.as_default():
            body = function_def_to_graph.function_def_to_graph(definition)
    return body, must_compile(function)


def must_compile(function: Any) -> bool:
    """Whether a concrete function, or one in a graph's library, has `jit_compile=True`."""
    attrs = getattr(function, "_inference_function", function).cached_definition.attr
    return "_XlaMustCompile" in attrs and attrs["_XlaMustCompile"].b


def add_function(definition: Any) -> None:
    context.ensure_initialized()
    context.context().add_function_def(definition)


def remove_functions(names: Sequence[str]) -> None:
    for name in reversed(names):
        if context.context().has_function(name):
            context.context().remove_function(name)


def call_function(
    name: str, inputs: Sequence[tf.Tensor], outputs: int, settings: bytes
) -> list[tf.Tensor]:
    """Call a function that `add_function` added. `watch_resources` does not hear of it."""
    attrs = "executor_type", "", "config_proto", settings
    inputs = pending.computed(inputs)
    try:
        return _execute(context.context()._handle, "", name, inputs, attrs, outputs) or []
    except core._NotOkStatusException as error:
        raise core._status_to_exception(error) from None


class Queue:
    """Runs calls in order, on a thread of TensorFlow's. After an error, it drops the rest."""

    def __init__(self) -> None:
        self._executor = executor.new_executor(True)

    def taking_calls(self) -> contextlib.AbstractContextManager[None]:
        """In this block, a call returns at once."""
        return context.executor_scope(self._executor)

    def wait(self) -> None:
        try:
            self._executor.wait()
        finally:
            self._executor.clear_error()


def assign_unheard(handle: tf.Tensor, value: tf.Tensor) -> None:
    """For a value that the variable is known to have. `watch_resources` does not hear of it."""
    attrs = "dtype", value.dtype.as_datatype_enum
    try:
        _execute(context.context()._handle, "", "AssignVariableOp", [handle, value], attrs, 0)
    except core._NotOkStatusException as error:
        raise core._status_to_exception(error) from None


def gpu_memory_limits() -> list[int]:
    """How many bytes TensorFlow may take on each of this process's GPUs."""
    found = device_lib.list_local_devices(session_config())
    return [device.memory_limit for device in found if device.device_type == "GPU"]


def is_deterministic() -> bool:
    """Whether `enable_op_determinism` has been called."""
    return bool(config.is_op_determinism_enabled())


def session_config() -> Any:
    """A copy of the ConfigProto with which functions run."""
    copy = tf.compat.v1.ConfigProto()
    copy.CopyFrom(context.context().config)
    return copy


def variable_spec(handle: tf.Tensor) -> tf.TensorSpec | None:
    """The shape and type of the variable that a resource handle stands for, if it is a variable."""
    data = getattr(handle, "_handle_data", None)
    if handle.dtype != tf.resource or not data or len(data.shape_and_type) != 1:
        return None
    return tf.TensorSpec(tf.TensorShape(data.shape_and_type[0].shape), data.shape_and_type[0].dtype)


def intercept(quick: Callable[..., Any], slow: Callable[..., Any], *, first: bool = False) -> None:
    """Every eager operation, on any thread, goes through one of these two functions from now on.

    `quick` gets the arguments as Python gave them, and `slow` gets tensors. The `first` pair stays
    ahead of all others.
    """
    _interceptors.insert(len(_interceptors) if first else 0, (quick, slow))
    chain = _execute_quickly, _execute
    for pair in _interceptors:
        chain = functools.partial(pair[0], chain[0]), functools.partial(pair[1], chain[1])
    pywrap_tfe.TFE_Py_FastPathExecute, pywrap_tfe.TFE_Py_Execute = chain


def execute(*arguments: Any) -> Any:
    return pywrap_tfe.TFE_Py_Execute(*arguments)


def watch_resources(
    heard: Callable[[str, tf.Tensor], None], *, unless: Callable[[str], bool] | None = None
) -> None:
    """From now on, call `heard(op, handle)` before an eager operation or function gets a resource.

    With no `unless` to exempt some, that includes one which is given a variable for a tensor.
    """

    @functools.cache
    def matters(op: str) -> bool:
        definition = op_def_registry.get(op)
        if unless is None or definition is None:
            return True
        takes = any(a.type == tf.resource or a.type_list_attr for a in definition.input_arg)
        return takes and not unless(op)

    def look(op: str, inputs: Sequence[Any]) -> None:
        for given in inputs:
            if isinstance(given, list | tuple):
                look(op, given)
            elif isinstance(given, tf.Tensor):
                if given.dtype is tf.resource:
                    heard(op, given)
            elif unless is None and isinstance(given, BaseResourceVariable):
                heard(op, given._handle)

    def quick(stock: Any, runtime: Any, op: str, *rest: Any) -> Any:
        if matters(op):
            look(op, rest)
        return stock(runtime, op, *rest)

    def slow(
        stock: Any, runtime: Any, device: str, op: bytes | str, inputs: Any, *rest: Any
    ) -> Any:
        if matters(name := tf.compat.as_str(op)):
            look(name, inputs)
        return stock(runtime, device, op, inputs, *rest)

    intercept(quick, slow)
