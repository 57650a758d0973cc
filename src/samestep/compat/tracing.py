"""The private parts of TensorFlow that matter while a step is traced."""

import contextlib
import inspect
import random
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from samestep.compat import versions
from samestep.compat.patching import Override, Patch

with versions.private_names():
    from tensorflow.python.eager import context, record
    from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function
    from tensorflow.python.eager.polymorphic_function.tf_method_target import TfMethodTarget
    from tensorflow.python.ops import gen_nn_ops, gen_random_ops, gradients_util
    from tensorflow.python.ops.control_flow_v2_func_graphs import WhileBodyFuncGraph
    from tensorflow.tsl.profiler.protobuf import xplane_pb2


def inlined_functions(*, autograph: bool) -> Patch:
    """Trace the user's own `@tf.function`s in place, so that each call draws its own numbers."""

    def call(original: Any, function: Function, *args: Any, **kwargs: Any) -> Any:
        body = function.python_function
        if function._jit_compile and body.__module__.startswith("keras."):
            return original(function, *args, **kwargs)  # Keras needs XLA for this operation.
        target = getattr(getattr(body, "__original_wrapped__", None), "__self__", None)
        if isinstance(target, TfMethodTarget):  # A method, in a wrapper that AutoGraph would skip.
            body, args = body.__original_wrapped__.__func__, (target.target, *args)
        return (converted(body) if autograph else body)(*args, **kwargs)

    return Function, "__call__", call


def converted(function: Callable[..., Any]) -> Callable[..., Any]:
    """Let AutoGraph turn the function's `if` and `for` on tensors into graph operations."""
    autograph = tf.__internal__.autograph
    status = type(autograph.control_status_ctx().status).ENABLED
    return autograph.tf_convert(function, type(autograph.control_status_ctx())(status))


def converted_as_its_caller(function: Callable[..., Any]) -> Callable[..., Any]:
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(function, autograph.control_status_ctx(), convert_by_default=False)


def stateful_samplers(overrides: dict[str, Override]) -> list[Patch]:
    """The generated functions behind `tf.random.uniform` and its kin."""
    return [(gen_random_ops, name, override) for name, override in overrides.items()]


def kernel_gradients(override: Override) -> list[Patch]:
    """The generated functions behind the gradient of a convolution's kernel."""

    def by_name(stock: Any, *args: Any, **kwargs: Any) -> Any:
        return override(stock, **inspect.signature(stock).bind(*args, **kwargs).arguments)

    names = "conv2d_backprop_filter", "conv3d_backprop_filter_v2"
    return [(gen_nn_ops, name, by_name) for name in names]


@contextlib.contextmanager
def global_seed(seed: int, *, rewind: bool) -> Iterator[None]:
    """Set TensorFlow's global seed for a while.

    It is put back because under a global seed, `tf.random` in a `Dataset.map` of the user's would
    repeat itself every epoch. To `rewind` eager draws as well, TensorFlow drops all that it has
    optimized and compiled, so that is only for making weights.
    """
    runtime = context.context()
    before = runtime._seed, getattr(runtime, "_rng", None)
    if rewind:
        tf.random.set_seed(seed)
    runtime._seed, runtime._rng = seed, random.Random(seed)
    try:
        yield
    finally:
        runtime._seed, runtime._rng = before


@contextlib.contextmanager
def calling_with(config: tf.compat.v1.ConfigProto) -> Iterator[None]:
    """Run `tf.function`s with these settings."""
    runtime = context.context()
    before = runtime.function_call_options
    runtime.function_call_options = context.FunctionCallOptions(config_proto=config)
    try:
        yield
    finally:
        runtime.function_call_options = before


def recording_tapes(tensor: tf.Tensor) -> int:
    """How many GradientTapes record a tensor: 0, 1, or 2 for more (or a persistent one)."""
    return int(gradients_util.PossibleTapeGradientTypes([tensor]))


def a_tape_is_recording() -> bool:
    return bool(record.could_possibly_record())


def loop_counters(outermost: tf.Graph) -> list[tf.Tensor]:
    """The iteration numbers of the `tf.while_loop`s that are being traced inside `outermost`."""
    counters, graph = [], tf.compat.v1.get_default_graph()
    while graph is not outermost and hasattr(graph, "outer_graph"):
        if isinstance(graph, WhileBodyFuncGraph):
            counters.append(graph.get_operations()[0].outputs[0])
        graph = graph.outer_graph
    return counters


def trace_events(trace: bytes) -> Iterator[tuple[str, float, float]]:
    """The name of each event in a profiler's file, and its start and end in seconds."""
    for plane in xplane_pb2.XSpace.FromString(trace).planes:
        for line in plane.lines:
            for event in line.events:
                start = line.timestamp_ns / 1e9 + event.offset_ps / 1e12
                name = plane.event_metadata[event.metadata_id].name
                yield name, start, start + event.duration_ps / 1e12
