"""The private parts of tf.data and of TensorFlow's seeds that a repeatable script needs."""

import random
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from samestep.compat import versions
from samestep.compat.patching import Override, Patch

with versions.private_names():
    from tensorflow.python.data.ops.structured_function import StructuredFunctionWrapper
    from tensorflow.python.eager import context
    from tensorflow.python.framework import random_seed
    from tensorflow.python.ops import script_ops
    from tensorflow.python.ops.resource_variable_ops import ResourceVariable

_IGNORE_EXTERNAL_STATE = 1
_GENERATOR_STATE = b"epoch_num_random_samples"


def operation_seeds(override: Override) -> Patch:
    """`override(stock, op_seed)` gives each random operation and dataset its pair of seeds."""
    return random_seed, "get_seed", override


def eager_seed_source() -> random.Random | None:
    """Under a global seed, each eager random operation gets its seed from this."""
    return getattr(context.context(), "_rng", None)


def is_in_pipeline() -> bool:
    """Whether a function of a Dataset is being traced, or one inside it."""
    graph = tf.compat.v1.get_default_graph()
    while hasattr(graph, "outer_graph") and not tf.executing_eagerly():
        if "Dataset_" in graph.name:
            return True
        graph = graph.outer_graph
    return False


def stages(dataset: tf.data.Dataset) -> Iterator[tf.data.Dataset]:
    yield dataset
    for source in dataset._inputs():
        yield from stages(source)


def settings(stage: tf.data.Dataset) -> dict[str, Any]:
    """Its tensors, inputs and concrete functions, without what only decides its speed."""
    speed = ("_num_parallel_calls", "_name", "_graph_attr", "_options_attr", "_variant_tensor_attr")
    own = {name: value for name, value in vars(stage).items() if name not in speed}
    if type(stage).__name__ in ("_PrefetchDataset", "_OptionsDataset"):
        return {"input": own["_input_dataset"]}
    return {
        name: value.function if isinstance(value, StructuredFunctionWrapper) else value
        for name, value in own.items()
    }


def functions(stage: tf.data.Dataset) -> list[Any]:
    return [wrapper.function for wrapper in stage._functions()]


def is_cache(stage: tf.data.Dataset) -> bool:
    return "CacheDataset" in type(stage).__name__


def python_function(token: bytes) -> Any:
    """What a `py_function` or `numpy_function` operation calls."""
    function = script_ops._py_funcs._funcs.get(token.decode())
    return getattr(function, "_func", function)


def generator_of(value: Any) -> Callable[..., Any] | None:
    """The user's function, if `value` is what `Dataset.from_generator` keeps it in."""
    return value._generator if type(value).__name__ == "_GeneratorState" else None


def iterator_state(iterator: Any, dataset: tf.data.Dataset) -> bytes | None:
    """None, unless restoring it also sets every shuffle for the epochs that follow."""
    try:
        state = tf.raw_ops.SerializeIterator(
            resource_handle=iterator._iterator_resource,
            external_state_policy=_IGNORE_EXTERNAL_STATE,
        )
    except tf.errors.OpError:
        return None
    data: bytes = tf.io.serialize_tensor(state).numpy()
    generators = sum(map(is_random, stages(dataset)))
    return data if data.count(_GENERATOR_STATE) >= generators else None


def restore_iterator(iterator: Any, state: bytes) -> None:
    tf.raw_ops.DeserializeIterator(
        resource_handle=iterator._iterator_resource,
        serialized=tf.io.parse_tensor(state, tf.variant),
    )


def untracked_scalar() -> tf.Variable:
    """A variable that can be made in the middle of any trace."""
    with tf.init_scope():
        return ResourceVariable(0.0, trainable=False)


def is_random(stage: tf.data.Dataset) -> bool:
    """Whether each new iterator moves a generator on."""
    return type(stage).__name__ in ("_ShuffleDataset", "_RandomDataset")


def has_global_seed() -> bool:
    is_eager = tf.executing_eagerly()
    return (
        context.global_seed() if is_eager else tf.compat.v1.get_default_graph().seed
    ) is not None
