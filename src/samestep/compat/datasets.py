"""What a `tf.data.Dataset` tells of its pipeline only through private names."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from samestep.compat import pipelines, runtime, versions

with versions.private_names():
    from tensorflow.python.eager import context

    _ANONYMOUS = context.anonymous_name()

_BATCHING = ("_BatchDataset", "_ParallelBatchDataset", "_PaddedBatchDataset")
_FLATTENING = ("_UnbatchDataset", "_FlatMapDataset", "_InterleaveDataset", "_ParallelInterleave")


def last_batching(dataset: tf.data.Dataset) -> tf.data.Dataset | None:
    """The result of the pipeline's last `.batch(...)`, unless something has undone it since."""
    while not type(dataset).__name__.startswith(_BATCHING):
        if type(dataset).__name__.startswith(_FLATTENING) or len(dataset._inputs()) != 1:
            return None
        (dataset,) = dataset._inputs()
    return dataset


def never_ends(dataset: tf.data.Dataset) -> bool:
    """TensorFlow's `cardinality` does not see a `.repeat()` beside a `filter` or a generator."""
    rows = int(dataset.cardinality())
    if rows != tf.data.UNKNOWN_CARDINALITY or type(dataset).__name__.startswith("_Take"):
        return bool(rows == tf.data.INFINITE_CARDINALITY)
    if type(dataset).__name__ == "_RepeatDataset" and int(dataset._count) < 0:
        return True
    return bool(dataset._inputs()) and all(map(never_ends, dataset._inputs()))


def ends_in_prefetch(dataset: tf.data.Dataset) -> bool:
    while type(dataset).__name__ == "_OptionsDataset":
        (dataset,) = dataset._inputs()
    return type(dataset).__name__ == "_PrefetchDataset"


def caches_in_a_file(dataset: tf.data.Dataset) -> bool:
    stages = _stages(dataset)
    return any(type(one).__name__ == "CacheDataset" and one._filename.numpy() for one in stages)


def captured(dataset: tf.data.Dataset) -> list[tf.Tensor]:
    """What the pipeline's functions use from outside, such as the handles of variables."""
    functions = (one for stage in _stages(dataset) for one in pipelines.functions(stage))
    return [tensor for function in functions for tensor in function.captured_inputs]


def _stages(dataset: tf.data.Dataset) -> list[tf.data.Dataset]:
    stages = [dataset]
    for stage in stages:  # A pipeline can be deeper than Python's stack.
        stages += stage._inputs()
    return stages


def next_or_none(iterator: tf.data.Iterator) -> Any:
    """For a tuple of tensors, `next` spends most of its time on making the tuple."""
    spec = iterator.element_spec
    is_plain = type(spec) is tuple and all(type(one) is tf.TensorSpec for one in spec)
    if not is_plain or context.is_async():
        return next(iterator, None)
    try:
        flat = tf.raw_ops.IteratorGetNext(
            iterator=iterator._iterator_resource,
            output_types=iterator._flat_output_types,
            output_shapes=iterator._flat_output_shapes,
        )
    except tf.errors.OutOfRangeError:
        return None
    return tuple(flat)


def hold(iterator: tf.data.Iterator) -> Callable[[], None]:
    """Keep an iterator's threads and buffers until the result is called.

    TensorFlow then frees them in an operation, and so lets other Python threads run meanwhile.
    """
    resource = iterator._iterator_resource
    with tf.device(resource.device):
        box = tf.raw_ops.VarHandleOp(dtype=tf.variant, shape=[], shared_name=_ANONYMOUS)
        runtime.assign_unheard(box, tf.raw_ops.OptionalFromValue(components=[resource]))
        return functools.partial(runtime.assign_unheard, box, tf.raw_ops.OptionalNone())
