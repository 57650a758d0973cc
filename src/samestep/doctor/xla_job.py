"""Compile and run a small function with XLA on every free device. It prints one line of JSON.

On a GPU this needs two files that TensorFlow does not look for until then: `ptxas`, to compile
anything, and `libdevice`, for functions such as exp and sin.
"""

import json

import numpy as np
import tensorflow as tf

from samestep.cluster import devices


def main() -> None:
    devices.prepare(None)
    compiled = tf.function(lambda x: tf.exp(tf.sin(x)), jit_compile=True, autograph=False)
    values = np.linspace(-2, 2, 64, dtype=np.float32)
    gpus = tf.config.list_logical_devices("GPU")
    for device in gpus or tf.config.list_logical_devices("CPU"):
        with tf.device(device.name):
            np.testing.assert_allclose(compiled(values), np.exp(np.sin(values)), rtol=1e-4)
    print(json.dumps(f"compiles and runs on {f'{len(gpus)} GPU(s)' if gpus else 'the CPU'}"))


if __name__ == "__main__":
    main()
