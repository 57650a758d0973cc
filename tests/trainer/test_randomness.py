"""Parity cannot see bad randomness: every row could get the same numbers on any device count."""

import threading

import jobs
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from scipy import stats


class Draws(keras.Model):
    def __init__(self, draw):
        super().__init__()
        self.draw = draw

    def call(self, x):
        return self.draw(tf.shape(x)[0])


def drawn(draw, *, devices=3, rows=16, batch=8, **changes):
    trainer = jobs.trainer(
        model=lambda: Draws(draw), global_batch_size=batch, devices=devices, **changes
    )
    return trainer.predict(np.zeros((rows, 1)))


def all_differ(values):
    return len(np.unique(values.reshape(len(values), -1), axis=0)) == len(values)


SAMPLERS = {
    "uniform": (lambda n: keras.random.uniform((n, 51), 2, 5), stats.uniform(2, 3)),
    "normal": (lambda n: keras.random.normal((n, 51), 1, 2), stats.norm(1, 2)),
    "truncated": (lambda n: keras.random.truncated_normal((n, 51)), stats.truncnorm(-2, 2)),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_continuous_draws_have_their_distribution(name):
    draw, distribution = SAMPLERS[name]
    values = drawn(draw, rows=200, batch=50)
    assert stats.kstest(values.ravel(), distribution.cdf).pvalue > 1e-3
    assert all_differ(values)  # Over rows and steps.
    assert abs(np.corrcoef(values[:-1].ravel(), values[1:].ravel())[0, 1]) < 0.04
    np.testing.assert_allclose(drawn(draw, rows=200, batch=50, devices=1), values, rtol=1e-12)


def test_discrete_draws_have_their_distribution():
    def draw(n):
        logits = tf.tile(tf.math.log([[0.2, 0.3, 0.5]]), (n, 1))
        ones = tf.ones((n, 50), tf.float64)
        return (
            keras.random.randint((n, 50), -1, 3),
            keras.random.categorical(logits, 50),
            keras.random.dropout(ones, 0.2),
        )

    results = drawn(draw, rows=200, batch=50)
    expected = ([-1, 0, 1, 2], [0.25] * 4), ([0, 1, 2], [0.2, 0.3, 0.5]), ([0, 1.25], [0.2, 0.8])
    for values, (support, shares) in zip(results, expected, strict=True):
        found, counts = np.unique(values, return_counts=True)
        assert found.tolist() == support
        assert stats.chisquare(counts, np.array(shares) * values.size).pvalue > 1e-3


def test_layers_differ_unless_they_are_given_one_seed():
    def model():
        x = keras.Input((64,))
        seeds = None, None, 5, 5
        return keras.Model(x, [Always(layers.Dropout(0.5, seed=seed))(x) for seed in seeds])

    class Always(layers.Wrapper):
        def call(self, x):
            return self.layer(x, training=True)

    a, b, c, d = jobs.trainer(model=model, devices=2).predict(np.ones((8, 64)))
    assert all_differ(np.stack([a, b, c]))
    np.testing.assert_array_equal(c, d)


def test_the_seed_changes_the_draws():
    draw = SAMPLERS["uniform"][0]
    assert all_differ(np.stack([drawn(draw, seed=0), drawn(draw, seed=1)]))


def test_each_turn_of_a_loop_draws_anew():
    def draw(n):
        turns = tf.map_fn(lambda _: keras.random.uniform((n, 4)), tf.range(3), tf.float64)
        return tf.transpose(turns, (1, 0, 2))

    values = drawn(draw)
    assert all_differ(values.reshape(-1, 4))
    np.testing.assert_array_equal(values, drawn(draw, devices=1))


@pytest.mark.parametrize(
    "draw",
    [
        lambda n: tf.transpose(keras.random.uniform((3, n, 2)), (1, 0, 2)),
        lambda n: tf.reshape(keras.random.uniform((n * 3, 2)), (n, 3, 2)),
        lambda n: keras.random.uniform(tf.shape(tf.zeros((n, 5)))),
    ],
    ids=["batch axis second", "batch times time", "shape as a tensor"],
)
def test_the_batch_axis_is_found(draw):
    values = drawn(draw)
    assert all_differ(values)
    np.testing.assert_array_equal(values, drawn(draw, devices=1))


def test_a_draw_without_a_batch_axis_is_shared_by_the_replicas_and_new_each_step():
    values = drawn(lambda n: tf.tile(keras.random.uniform((1, 4)), (n, 1)))
    assert (values[:8] == values[0]).all()
    assert (values[8] != values[0]).all()


@pytest.mark.parametrize(
    "draw",
    [
        lambda n: tf.random.normal((n, 3)) + tf.random.uniform((n, 3)),
        lambda n: tf.random.truncated_normal((n, 3)) + tf.random.gamma((n, 3), 2.0),
        lambda n: (
            tf.random.uniform((n, 9), 0, 99, tf.int64) + tf.random.poisson((n, 9), 3.0, tf.int64)
        ),
        lambda n: tf.random.categorical(tf.zeros((n, 9)), 9),
        lambda n: (
            tf.random.shuffle(tf.reshape(tf.range(n * 4), (n * 4, 1)))[: n * 4 : 4]
            + 99 * tf.random.uniform((n, 1), 0, 9999, tf.int32)
        ),
        lambda n: keras.random.gamma((n, 3), 1.0) + keras.random.beta((n, 3), 1.0, 2.0),
    ],
)
def test_every_other_sampler_draws_alike_on_any_number_of_devices(draw):
    values = drawn(draw)
    assert all_differ(values)
    np.testing.assert_array_equal(values, drawn(draw, devices=1))


def test_rows_that_are_read_while_a_step_is_traced_draw_from_an_unbroken_stream():
    drawn = []

    class Slow(layers.Layer):
        def call(self, x):
            reader = threading.Thread(target=lambda: drawn.append(np.random.random()))
            reader.start()
            reader.join()
            return x + np.random.random()  # Seeded by the Trainer.

    trainers = [jobs.trainer(model=jobs.mlp(Slow)) for _ in range(2)]
    np.random.seed(1)
    drawn.clear()
    for trainer in trainers:
        trainer.fit(jobs.rows(), verbose=False)
    assert drawn == np.random.RandomState(1).random(len(drawn)).tolist()
    np.testing.assert_array_equal(*(jobs.flat(trainer.model) for trainer in trainers))


def test_the_callers_generators_and_dtypes_are_left_alone():
    np.random.seed(1)
    expected = np.random.random()
    np.random.seed(1)
    jobs.trainer().fit(jobs.rows(), verbose=False)
    assert np.random.random() == expected
    assert (keras.config.floatx(), keras.config.dtype_policy().name) == ("float32", "float32")
