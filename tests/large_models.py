"""Small versions of the models for which memory runs out, each with its own kind of step."""

import contextlib

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

ROWS, WIDE = 50, 24
CROSS_ENTROPY = keras.losses.SparseCategoricalCrossentropy


@contextlib.contextmanager
def in_float64():
    before = keras.config.floatx(), keras.config.dtype_policy()
    keras.config.set_floatx("float64")
    keras.config.set_dtype_policy("float64")
    try:
        yield
    finally:
        keras.config.set_floatx(before[0])
        keras.config.set_dtype_policy(before[1])


def _supervised(model, x, y):
    def losses(x, y):
        return [CROSS_ENTROPY(from_logits=True)(y, model(x, training=True))]

    return [model], losses, [x, y]


def resnet(values):
    def normalized(x):
        return layers.BatchNormalization()(layers.Conv2D(4, 3, padding="same", use_bias=False)(x))

    x = ops.relu(normalized(images := keras.Input((4, 4, 2))))
    for _ in range(2):
        x = ops.relu(x + normalized(layers.Dropout(0.2)(ops.relu(normalized(x)))))
    model = keras.Model(images, layers.Dense(3)(layers.GlobalAveragePooling2D()(x)))
    return _supervised(model, values.normal(size=(ROWS, 4, 4, 2)), values.integers(0, 3, ROWS))


def dcgan(values):
    generator = keras.Sequential([keras.Input((5,)), layers.Dense(16, use_bias=False)])
    for layer in (layers.BatchNormalization(), layers.LeakyReLU(), layers.Reshape((2, 2, 4))):
        generator.add(layer)
    generator.add(layers.Conv2DTranspose(2, 3, 2, "same", activation="tanh"))
    critic = keras.Sequential([keras.Input((4, 4, 2)), layers.Conv2D(4, 3, 2, "same")])
    for layer in (layers.LeakyReLU(), layers.Dropout(0.3), layers.Flatten(), layers.Dense(1)):
        critic.add(layer)
    seeds = generator.seeds = keras.random.SeedGenerator(1)

    def losses(real):
        noise = keras.random.normal((tf.shape(real)[0], 5), seed=seeds)
        on_fake = critic(generator(noise, training=True), training=True)
        caught = ops.softplus(on_fake) + ops.softplus(-critic(real, training=True))
        return [ops.mean(ops.softplus(-on_fake)), ops.mean(caught)]

    return [generator, critic], losses, [values.normal(size=(ROWS, 4, 4, 2))]


def contrastive(values):
    model = keras.Sequential([keras.Input((6,)), layers.Dense(WIDE, "tanh"), layers.Dropout(0.2)])
    model.add(layers.Dense(4))

    def losses(left, right):
        left, right = (tf.math.l2_normalize(model(x, training=True), 1) for x in (left, right))
        logits = 5 * tf.matmul(left, right, transpose_b=True)
        return [CROSS_ENTROPY(from_logits=True)(tf.range(tf.shape(logits)[0]), logits)]

    return [model], losses, list(values.normal(size=(2, ROWS, 6)))


def _sentences(values):
    return values.integers(1, 12, (ROWS, 5)) * (np.arange(5) < values.integers(1, 6, (ROWS, 1)))


def transformer(values):
    x = layers.Embedding(12, 8, mask_zero=True)(tokens := keras.Input((5,), dtype="int64"))
    attended = layers.MultiHeadAttention(2, 4, dropout=0.1)(x, x, use_causal_mask=True)
    x = layers.LayerNormalization()(layers.Add()([x, attended]))
    model = keras.Model(tokens, layers.Dense(12)(layers.Dense(16, "gelu")(x)))
    return _supervised(model, _sentences(values), values.integers(0, 12, (ROWS, 5)))


def lstm(values):
    embedding = layers.Embedding(12, 6, mask_zero=True)
    model = keras.Sequential([keras.Input((5,), dtype="int64"), embedding, layers.LSTM(4)])
    model.add(layers.Dense(3))
    return _supervised(model, _sentences(values), values.integers(0, 3, ROWS))


STEPS = {one.__name__: one for one in (resnet, dcgan, contrastive, transformer, lstm)}


def traced(name):
    """A step that trains the model, its batch, and all the variables that it changes."""
    keras.utils.set_random_seed(0)
    models, losses, arrays = STEPS[name](np.random.default_rng(0))
    optimizers = [keras.optimizers.Adam(0.01, epsilon=1e-3) for _ in models]
    for optimizer, model in zip(optimizers, models, strict=True):
        optimizer.build(model.trainable_weights)

    def step(*batch):
        with tf.GradientTape(persistent=True) as tape:
            found = losses(*batch)
        gradients = list(map(tape.gradient, found, [one.trainable_weights for one in models]))
        for optimizer, own, model in zip(optimizers, gradients, models, strict=True):
            optimizer.apply(own, model.trainable_weights)
        return found

    return step, arrays, [v for one in (*models, *optimizers) for v in one.variables]
