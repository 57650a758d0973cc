"""Keras's own `train_step`, split by the engine, against TensorFlow's run of it on one device."""

import keras
import numpy as np
import pytest
import spreading
from keras import layers, ops

from samestep.trainer.job import building

RANDOM = np.random.default_rng(0)
VECTORS, SEQUENCES, IMAGES = (RANDOM.normal(size=(7, *s)) for s in [(6,), (5, 4), (6, 6, 2)])
TOKENS = RANDOM.integers(1, 9, (7, 5)) * (np.arange(5) < RANDOM.integers(1, 6, (7, 1)))


def chain(*parts):
    def apply(x):
        for make in parts:
            x = make()(x)
        return x

    return apply


def attention(x):
    x = layers.Embedding(9, 4, mask_zero=True)(x)
    x = x + layers.MultiHeadAttention(2, 3, dropout=0.2)(x, x, use_causal_mask=True)
    return layers.GlobalAveragePooling1D()(layers.LayerNormalization()(x))


def two_branches(x):
    a, b = ops.split(layers.Dense(6)(x), 2, axis=-1)
    joined = layers.Concatenate()([a * b, a[:, ::-1], ops.stack([a, b], 1)[:, 0]])
    return layers.Dot(1)([joined, ops.softmax(joined)]) + ops.cumsum(joined, 1)


# The input, the model's body, and whether any operation needs all rows at once.
MODELS = {
    "dense": (
        VECTORS,
        chain(
            lambda: layers.Dense(5, "gelu", activity_regularizer="l2"),
            layers.PReLU,
            lambda: layers.Dropout(0.3),
        ),
        False,
    ),
    "batch norm": (
        VECTORS,
        chain(
            lambda: layers.Dense(5), layers.BatchNormalization, lambda: layers.GaussianNoise(0.1)
        ),
        False,
    ),
    "branches": (VECTORS, two_branches, False),
    "convolutions": (
        IMAGES,
        chain(
            lambda: layers.Conv2D(4, 3, padding="same"),
            lambda: layers.GroupNormalization(2),
            layers.MaxPooling2D,
            lambda: layers.Conv2DTranspose(2, 2, 2),
            lambda: layers.SeparableConv2D(3, 3),
            lambda: layers.ZeroPadding2D(1),
            lambda: layers.SpatialDropout2D(0.2),
            layers.UpSampling2D,
            lambda: layers.Cropping2D(1),
            layers.GlobalMaxPooling2D,
        ),
        False,
    ),
    "conv1d": (
        SEQUENCES,
        chain(
            lambda: layers.Conv1D(3, 2, padding="causal"),
            lambda: layers.TimeDistributed(layers.Dense(2)),
            layers.GlobalAveragePooling1D,
        ),
        None,
    ),
    "attention": (TOKENS, attention, False),
    "masked lstm": (
        TOKENS,
        chain(
            lambda: layers.Embedding(9, 4, mask_zero=True),
            lambda: layers.Bidirectional(layers.LSTM(3, dropout=0.2)),
        ),
        False,
    ),
    "gru": (
        SEQUENCES,
        chain(lambda: layers.GRU(3, return_sequences=True), lambda: layers.SimpleRNN(2)),
        False,
    ),
}


CASES = [
    *((name, "batch unknown") for name in MODELS if name != "masked lstm"),
    ("batch norm", "all known"),
    *(
        pytest.param(*case, marks=pytest.mark.slow)
        for case in [
            ("masked lstm", "batch unknown"),
            *((name, "all known") for name in ("convolutions", "gru")),
            *((name, "batch and length unknown") for name in ("attention", "masked lstm")),
        ]
    ),
]


@pytest.mark.filterwarnings("ignore:Layer .* mask attached")
@pytest.mark.parametrize(("name", "shapes"), CASES)
def test_a_step_equals_the_one_device_step(name, shapes):
    x, body, mixes = MODELS[name]
    free_axes = 2 if "length" in shapes else 1
    with building.precision("float64"):
        inputs = keras.Input((None, *x.shape[2:]) if free_axes == 2 else x.shape[1:], dtype=x.dtype)
        model = keras.Model(inputs, layers.Dense(3)(body(inputs)))
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(keras.optimizers.Adam(0.1, epsilon=1e-3), loss, metrics=["accuracy"])
        y = np.arange(7) % 3
        model.train_on_batch(x, y)
        variables = [*model.variables, *model.optimizer.variables, *model.metrics_variables]
        program = spreading.assert_as_on_one_device(
            lambda x, y: model.train_step((x, y)),
            [x, y],
            variables,
            calls=2,
            static=shapes == "all known",
            free_axes=free_axes,
        )
    estimate = program.plan.estimate(7)
    assert estimate.split == 1
    assert mixes is None or bool(estimate.gathers) == mixes, estimate.gathers
