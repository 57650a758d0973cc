"""Train a small model on one device and on all, and print the comparison as a line of JSON."""

import json

import keras
import numpy as np
import tensorflow as tf

from samestep.trainer.verify import verify

_MEGABYTES = 512


def build_model() -> keras.Model:
    """A convolution for cuDNN, and the two layers that usually differ between devices."""
    return keras.Sequential(
        [
            keras.Input((8, 8, 3)),
            keras.layers.Conv2D(8, 3, use_bias=False),
            keras.layers.BatchNormalization(),
            keras.layers.ReLU(),
            keras.layers.Flatten(),
            keras.layers.Dropout(0.25),
            keras.layers.Dense(4),
        ]
    )


def split_a_single_gpu() -> None:
    """In two, since one device against itself would prove nothing."""
    gpus = tf.config.list_physical_devices("GPU")
    if len(gpus) == 1:
        halves = [tf.config.LogicalDeviceConfiguration(memory_limit=_MEGABYTES)] * 2
        tf.config.set_logical_device_configuration(gpus[0], halves)


def main() -> None:
    split_a_single_gpu()
    gpus = tf.config.list_physical_devices("GPU")
    generator = np.random.default_rng(0)
    rows = 2 * 32 + 7  # The last batch is uneven.
    result = verify(
        (generator.normal(size=(rows, 8, 8, 3)), generator.integers(4, size=rows)),
        model=build_model,
        optimizer=lambda: keras.optimizers.SGD(0.1),
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        global_batch_size=32,
    )
    where = {0: "logical CPU devices", 1: "two logical devices of one GPU"}.get(len(gpus), "GPUs")
    summary = f"on {where}, {result}"
    print(json.dumps({"ok": result.ok, "drift": result.drift, "summary": summary}))


if __name__ == "__main__":
    main()
