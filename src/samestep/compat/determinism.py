"""Op determinism on GPUs, for a program that did not ask for it."""

import functools
from typing import Any

import tensorflow as tf

from samestep.compat import patching, versions

with versions.private_names():
    from tensorflow.python.eager import context
    from tensorflow.python.ops import gen_image_ops, gen_math_ops, gen_sparse_ops

_REFUSED_BY_GPUS = (
    (gen_image_ops, "adjust_contrastv2"),
    (gen_math_ops, "bincount"),
    (gen_math_ops, "dense_bincount"),
    (gen_sparse_ops, "sparse_tensor_dense_mat_mul"),
)


def has_seed() -> bool:
    """Whether `tf.random.set_seed` has been called."""
    return context.global_seed() is not None


@functools.cache
def use_the_cpu_where_gpus_refuse() -> None:
    """For calls outside a spread step, such as the one that builds a model."""

    def on_the_cpu(stock: Any, *args: Any, **kwargs: Any) -> Any:
        with tf.device("CPU:0"):
            return stock(*args, **kwargs)

    patching.install((module, name, on_the_cpu) for module, name in _REFUSED_BY_GPUS)
