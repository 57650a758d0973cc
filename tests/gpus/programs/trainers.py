"""The Trainer's options. Each case gives the counts of one epoch, after one that has compiled."""

import functools

import cases
import jobs
import keras
import numpy as np
import stand_in
import tensorflow as tf
from keras import layers

import samestep

ROWS, STEPS = 64, 2
LABELS = np.zeros(ROWS * STEPS, "int32")
PICTURES = np.ones((ROWS * STEPS, 8, 8, 3), "float32"), LABELS
VECTORS = np.ones((ROWS * STEPS, 6), "float32"), LABELS
TOKENS = np.ones((ROWS * STEPS, 5), "int32"), LABELS


def convolutional():
    body = [layers.Conv2D(8, 3), layers.BatchNormalization(), layers.ReLU(), layers.MaxPooling2D()]
    head = [layers.Flatten(), layers.Dropout(0.25), layers.Dense(jobs.CLASSES)]
    return keras.Sequential([keras.Input((8, 8, 3)), *body, *head])


def recurrent():
    body = [layers.Embedding(10, 4), layers.LSTM(8), layers.Dense(jobs.CLASSES)]
    return keras.Sequential([keras.Input((5,), dtype="int32"), *body])


def upsampling():
    """A GPU has no deterministic kernel for its gradient."""
    body = [layers.Dense(2), layers.UpSampling2D(), layers.Flatten(), layers.Dense(jobs.CLASSES)]
    return keras.Sequential([keras.Input((8, 8, 3)), *body])


def train(data=PICTURES, *, deterministic=False, **changes):
    if deterministic:
        keras.utils.set_random_seed(0)
        tf.config.experimental.enable_op_determinism()
    usual = {"model": convolutional, "optimizer": keras.optimizers.Adam, "precision": "float32"}
    trainer = jobs.trainer(global_batch_size=ROWS, metrics=["accuracy"], **usual | changes)
    data = data() if callable(data) else data
    trainer.fit(data, verbose=False)
    with stand_in.counting() as counts:
        trainer.fit(data, epochs=2, verbose=False)
    return counts | {"weights": trainer.model.count_params()}


def infer():
    trainer = jobs.trainer(model=convolutional, precision="float32", global_batch_size=ROWS)
    with stand_in.counting() as counts:
        trainer.evaluate(PICTURES)
        assert trainer.predict(PICTURES[0][:67]).shape == (67, jobs.CLASSES)
    return counts


def resume():
    for epochs in (1, 2):  # The last batch has fewer rows than there are devices.
        trainer = jobs.trainer(model=jobs.wide, shard_optimizer=True, directory="resumed")
        with stand_in.counting() as counts:
            trainer.fit(jobs.rows(18), epochs=epochs, verbose=False)
    return counts


def verify():
    with stand_in.counting() as counts:
        samestep.verify(jobs.rows(), **jobs.arguments())
    return counts


def shuffled():
    return tf.data.Dataset.from_tensor_slices(VECTORS).shuffle(ROWS)


def case(*args, **changes):
    return functools.partial(train, *args, **changes)


CASES = {
    "float32": case(),  # First, since the runtime starts with the GPUs that it is first asked for.
    "float32 on 1": case(devices=1),
    "float64 on 1": case(precision="float64", devices=1),
    "mixed_float16": case(precision="mixed_float16"),
    "mixed_bfloat16 on 2": case(precision="mixed_bfloat16", devices=2),
    "XLA on 1": case(jit_compile=True, devices=1),
    "XLA and mixed_float16 on 2": case(jit_compile=True, precision="mixed_float16", devices=2),
    "XLA and sharding": case(VECTORS, model=jobs.wide, shard_optimizer=True, jit_compile=True),
    "micro-batches on 2": case(micro_batches=2, devices=2),
    "LSTM on 2": case(TOKENS, model=recurrent, devices=2),
    "evaluate and predict": infer,
    "resume": resume,
    "verify": verify,
    # From here on, op determinism is on for the whole process.
    "virtual devices, unseeded": case(shuffled, model=jobs.mlp(), virtual_devices=4),
    "virtual devices on 2": case(virtual_devices=3, devices=2),
    "virtual devices, upsampling on 2": case(model=upsampling, virtual_devices=2, devices=2),
    "determinism": case(deterministic=True),
    "determinism and XLA on 1": case(jit_compile=True, devices=1),
}

if __name__ == "__main__":
    cases.run(CASES)
