"""A way around a fault of oneDNN, which samestep turns on.

Without AVX-512, its gradient of a strided 1x1 kernel writes out of bounds if the input's channels
do not fill its blocks. The result is wrong, or the process dies. Such a convolution sees only every
few pixels, so those are picked first, and the stride is 1.
"""

from typing import Any

import tensorflow as tf

from samestep.compat import tracing
from samestep.compat.patching import Patch

_BLOCK = 8  # Channels.


def patches() -> list[Patch]:
    return tracing.kernel_gradients(_kernel_gradient)


def _kernel_gradient(
    stock: Any, input: tf.Tensor, filter_sizes: tf.Tensor, out_backprop: tf.Tensor, **options: Any
) -> tf.Tensor:
    strides = list(options["strides"])
    if set(strides) != {1} and tf.compat.as_str(options["padding"]) != "EXPLICIT":
        # In a graph, only shape inference knows the kernel's size.
        shape = filter_sizes if tf.executing_eagerly() else tf.fill(filter_sizes, 0.0).shape
        *window, channels, _ = (size and int(size) for size in shape)
        if set(window) == {1} and (channels or 1) % _BLOCK:
            input = input[tuple(slice(None, None, stride) for stride in strides)]
            options["strides"] = [1] * len(strides)
    return stock(input, filter_sizes, out_backprop, **options)
