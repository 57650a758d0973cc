"""The private TensorFlow and Keras names that exporting and serving use."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.core.protobuf import config_pb2, saved_model_pb2
from tensorflow.python.util import deprecation

SavedModel = saved_model_pb2.SavedModel

CUDNN_SWITCHES = ("use_cudnn", "_could_use_gpu_kernel")
"""The attributes that let a GRU or an LSTM use cuDNN, in Keras 3 and in Keras 2."""

# Sessions and their loader are deprecated in Python, but a user can do nothing about it.
without_deprecation_notes = deprecation.silence


def session_callable(
    session: tf.compat.v1.Session,
    feeds: Sequence[str],
    fetches: Sequence[str],
    timeout_ms: int,
    thread_pool: int,
) -> Callable[..., list[Any]]:
    """A function from the fed arrays to the fetched ones.

    `Session.run` would check each array against its placeholder's shape. TensorFlow Serving does
    not, and its own examples depend on that. This also skips `run`'s Python overhead.
    """
    options = config_pb2.CallableOptions(feed=feeds, fetch=fetches)
    options.run_options.timeout_in_ms = timeout_ms
    options.run_options.inter_op_thread_pool = thread_pool
    return session._make_callable_from_options(options)


def is_layer(value: Any) -> bool:
    """Whether this is a layer or a model, of either Keras."""
    return hasattr(type(value), "_flatten_layers")


def layers_within(owner: Any) -> list[Any]:
    """A Keras layer and all the layers inside it. Anything else has none."""
    return owner._flatten_layers() if is_layer(owner) else []
