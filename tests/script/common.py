"""The data and models of the scripts in `scripts/`. 23 rows make uneven batches."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.backend.set_floatx("float64")
keras.mixed_precision.set_global_policy("float64")

_random = np.random.default_rng(0)
X, Y = _random.normal(size=(23, 6)), _random.integers(0, 3, 23)
WEIGHTS, IMAGES = _random.uniform(0, 2, 23), _random.normal(size=(23, 4, 4, 2))
SENTENCES = [_random.integers(1, 10, 2 + i * 7 % (3 + i // 6)).tolist() for i in range(23)]
LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def network(outputs, *middle):
    return keras.Sequential(
        [keras.Input((6,)), layers.Dense(5, "tanh"), *middle, layers.Dense(outputs)]
    )


def classifier(*middle):
    return network(3, *middle)


def batches(size, x=X):
    return tf.data.Dataset.from_tensor_slices((x, Y)).batch(size)


def descend(optimizer, tape, loss, model):
    weights = model.trainable_weights
    optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
