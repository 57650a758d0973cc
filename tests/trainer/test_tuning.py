"""The fast kernels and the ways of summing give what the plain ones give."""

import jobs
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, optimizers

from samestep.runtime import tuning
from samestep.trainer.job import building
from samestep.trainer.step.randomness import Randomness


def assert_trains_as_keras_does(data, **changes):
    job, trainer = jobs.arguments(**changes), jobs.trainer(**changes)
    start = jobs.flat(trainer.model)
    with building.precision("float64"):
        plain = job["model"]()
        plain.set_weights(trainer.model.get_weights())
        plain.compile(job["optimizer"](), jobs.logits_loss(), run_eagerly=True)
        plain.fit(*data, batch_size=8, shuffle=False, verbose=0)
    trainer.fit(data, shuffle=False, verbose=False)
    assert jobs.drift(start, jobs.flat(plain), jobs.flat(trainer.model)) <= 1e-9
    return trainer


def without_decay_of_biases():
    optimizer = optimizers.AdamW(0.01, weight_decay=0.1, beta_1=0.8, global_clipnorm=0.1)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    return optimizer


class Halved(optimizers.SGD):
    def update_step(self, gradient, variable, learning_rate):
        super().update_step(gradient / 2, variable, learning_rate)


@pytest.mark.parametrize(
    ("optimizer", "fused"),
    [
        (lambda: optimizers.SGD(0.1, weight_decay=0.3), True),
        (lambda: optimizers.SGD(0.1, momentum=0.7, clipvalue=0.02), True),
        (without_decay_of_biases, True),
        (lambda: optimizers.Adam(0.01, amsgrad=True), False),
        (lambda: optimizers.Adam(0.01, use_ema=True), True),
        (lambda: Halved(0.1), False),
    ],
)
def test_fused_updates_equal_those_of_keras(optimizer, fused):
    trainer = assert_trains_as_keras_does(
        jobs.rows(24), optimizer=optimizer, devices=2, loss_scale=8.0
    )
    assert any(node.op.startswith("ResourceApply") for node in jobs.nodes(trainer)) == fused


def test_a_skipped_step_leaves_fused_weights_and_moments_alone():
    x, y = jobs.rows(24)
    broken = np.where(np.arange(24)[:, None] == 9, np.nan, x)
    job = {"optimizer": without_decay_of_biases, "devices": 2}
    kept = np.r_[:8, 16:24]
    start, expected, _ = jobs.trained((x[kept], y[kept]), {"shuffle": False}, **job)
    _, actual, _ = jobs.trained((broken, y), {"shuffle": False}, **job)
    assert jobs.drift(start, expected, actual) == 0


def normalizer(**options):
    return lambda: keras.Sequential(
        [
            keras.Input((4, 4, 3)),
            layers.BatchNormalization(momentum=0.5),
            layers.Activation("tanh"),
            layers.Conv2D(4, 3, use_bias=False, kernel_initializer=fixed),
            layers.BatchNormalization(momentum=0.5, **options),
            layers.Flatten(),
            layers.Dense(jobs.CLASSES, kernel_initializer=fixed),
        ]
    )


def fixed(shape, dtype):
    return np.random.default_rng(0).normal(0, 0.3, shape).astype("float32").astype(dtype)


@pytest.mark.parametrize(
    ("devices", "options", "parts"),
    [
        (1, {}, {}),
        (3, {}, {}),
        (3, {"scale": False, "center": False}, {"micro_batches": 2}),
        (2, {}, {"virtual_devices": 3}),
    ],
)
def test_fused_batch_norm_equals_the_plain_one_in_float64(devices, options, parts):
    data = jobs.rows(17, (4, 4, 3))  # The last batch has one row, so two replicas have none.
    data, model = (data[0] * 2 + 3, data[1]), normalizer(**options)
    start, expected, _ = jobs.trained(data, model=model, **parts)
    _, actual, _ = jobs.trained(data, model=model, devices=devices, precision="float32", **parts)
    assert jobs.drift(start, expected, actual) <= 1e-5


def two_tables():
    ids = keras.Input((5,), dtype="int32")
    shared, other = layers.Embedding(60, 4), layers.Embedding(70, 3)
    both = layers.Concatenate()([shared(ids) * shared(59 - ids), other(ids)])
    return keras.Model(ids, layers.Dense(jobs.CLASSES)(layers.Flatten()(both)))


@pytest.mark.parametrize(
    "options", [{"micro_batches": 2}, pytest.param({"jit_compile": True}, marks=pytest.mark.slow)]
)
def test_only_the_used_rows_of_an_embedding_are_sent(options, monkeypatch):
    data = np.random.default_rng(0).integers(0, 60, (17, 5), np.int32), jobs.rows(17)[1]
    job = {"model": two_tables, "optimizer": lambda: optimizers.Adam(0.01, clipnorm=0.01)}
    start, expected, _ = jobs.trained(data, **job)
    monkeypatch.setitem(tuning._SPARSE_BYTES, False, 200)
    trainer = jobs.trainer(devices=3, **job, **options)
    trainer.fit(data, verbose=False)
    assert jobs.drift(start, expected, jobs.flat(trainer.model)) <= 1e-9
    # A collective's tag is its bytes, which are infinite if they depend on the batch.
    assert sum(node.tag == np.inf for node in jobs.collectives(trainer)) == 2


@pytest.mark.parametrize("rate", [1e-7, 0.1, 0.5, 0.9999])
def test_a_dropout_mask_is_the_same_for_a_number_and_a_tensor(rate):
    def mask(rate):
        draws = Randomness(0, tf.constant(0, tf.int64))
        return draws.dropout(None, tf.ones(1 << 18), rate, seed=1).numpy() > 0

    np.testing.assert_array_equal(mask(rate), mask(tf.constant(rate)))
    assert mask(rate).mean() == pytest.approx(1 - rate, abs=0.005)


def test_batch_moments_inside_a_loop():
    class Centring(layers.Layer):
        def call(self, x):
            def advance(state, row):
                return tf.tanh(state + row - keras.ops.moments(state + row, [0])[0])

            return tf.scan(advance, tf.transpose(x, [1, 0, 2]))[-1]

    def model():
        body = layers.Dense(3), Centring(), layers.Dense(jobs.CLASSES)
        return keras.Sequential([keras.Input((4, 2)), *body])

    jobs.assert_same_step(jobs.rows(9, (4, 2)), devices=[3], model=model)
