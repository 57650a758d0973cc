"""In place of `job`, on a Keras that is too old for the Trainer: one step, as `run` checks it."""

import json
import os
import warnings

import numpy as np
import tensorflow as tf

from samestep.errors import SamestepWarning
from samestep.script import enabling


def main() -> None:
    os.environ.pop("SAMESTEP_VERIFY", None)
    warnings.simplefilter("ignore", SamestepWarning)
    enabling.enable(None if tf.config.list_physical_devices("GPU") else 2, quiet=True)
    values = np.random.default_rng(0)
    kernel = tf.Variable(values.normal(size=(3, 3, 3, 8)), dtype=tf.float32)

    @tf.function(autograph=False)
    def step(images: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.tanh(tf.nn.conv2d(images, kernel, 1, "SAME")) ** 2)
        kernel.assign_sub(tape.gradient(loss, kernel))

    step(tf.constant(values.normal(size=(39, 8, 8, 3)), tf.float32))
    summary = enabling.status().splitlines()[-1]
    is_same = "1 of 1 function checked against one device." in summary
    print(json.dumps({"ok": is_same, "summary": summary}))


if __name__ == "__main__":
    main()
