"""Where TensorFlow writes the gradient of `tf.gather` with `batch_dims`."""

from samestep.compat import versions
from samestep.compat.patching import Override, Patch

with versions.private_names():
    from tensorflow.python.ops import array_grad


def batched_gradient(override: Override) -> Patch:
    return array_grad, "_BatchGatherGrad", override
