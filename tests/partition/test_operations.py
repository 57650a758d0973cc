"""Random programs of TensorFlow operations, and their gradients, split against one device."""

import numpy as np
import pytest
import spreading
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep.partition.shapes.sizes import UNKNOWN, Polynomial, Symbol, divide

WEIGHT = np.random.default_rng(0).normal(size=(4, 4)) / 2


def rows(x):
    return tf.shape(x)[0]


def scan(x, w):
    return tf.transpose(
        tf.scan(lambda s, row: tf.tanh(s @ w + row), tf.transpose(x, [1, 0, 2])), [1, 0, 2]
    )


def loop_until_small(x, w):
    return tf.while_loop(
        lambda y: tf.reduce_max(tf.abs(y)) > 0.5, lambda y: [0.5 * y], [x], maximum_iterations=4
    )[0]


# Each takes [rows, length, 4] and a weight, and gives [rows, length, 4]. These keep rows apart.
BY_ROW = {
    "tensordot": lambda x, w: tf.tensordot(x, w, 1),
    "flatten": lambda x, w: tf.reshape(tf.reshape(x, [-1, 4]) @ w, tf.shape(x)),
    "attention": lambda x, w: tf.nn.softmax(tf.einsum("bid,de,bje->bij", x, w, x)) @ x,
    "time first": lambda x, w: tf.transpose(tf.cumsum(tf.transpose(x, [1, 2, 0]), 1), [2, 0, 1]),
    "cut and pad": lambda x, w: tf.pad(x[..., 1:3], [[0, 0], [0, 0], [2, 0]]) + x[:, :1] * w[0],
    "split and stack": lambda x, w: tf.stack(
        tf.unstack(tf.concat(tf.split(x, 2, -1)[::-1], -1), axis=2), 2
    ),
    "tile": lambda x, w: (
        x * tf.tile(w[None, :1], [rows(x), 1, 1]) + tf.broadcast_to(w[1], tf.shape(x))
    ),
    "gather": lambda x, w: tf.gather(x, [3, 0, 0, 1], axis=2) + tf.gather(w, tf.argmax(x, -1)),
    "where": lambda x, w: tf.where(x > 0, x, w[2]) * tf.one_hot(tf.argmin(x, -1), 4, dtype=x.dtype),
    "moments": lambda x, w: (x - tf.reduce_mean(x, (0, 1))) / (1 + tf.math.reduce_std(x, 0)),
    "noise": lambda x, w: (
        x * tf.random.stateless_normal(tf.shape(x[..., :3]), [1, 2], dtype=x.dtype)[..., :1]
    ),
    "equal": lambda x, w: (
        x * tf.cast((tf.argmax(x, -1) != 0) == (x[..., 0] > 0), x.dtype)[..., None]
    ),
    "scan": scan,
    "branch": lambda x, w: tf.cond(tf.reduce_sum(w) > -9, lambda: tf.sin(x @ w), lambda: x),
}
MIXING = {
    "pairs": lambda x, w: (
        x * tf.reduce_logsumexp(x[:, 0] @ tf.transpose(x[:, 1]), 0)[:, None, None]
    ),
    "reversed": lambda x, w: x[::-1] + tf.roll(x, 1, 0) * tf.cumsum(x, 0),
    "scrambled": lambda x, w: tf.reshape(tf.transpose(x, [1, 0, 2]), tf.shape(x)),
    "regrouped": lambda x, w: tf.reshape(tf.nn.softmax(tf.reshape(x, [4, -1])), tf.shape(x)),
    "joined": lambda x, w: tf.add_n(tf.split(tf.concat([x, x * x], 0) @ w, 2)),
    "first row": lambda x, w: x * x[0] + tf.reduce_max(x, 0) + tf.reduce_prod(tf.cos(x), 0),
    "masked": lambda x, w: x + tf.reduce_sum(tf.boolean_mask(x, x[:, 0, 0] > 0) @ w, 0),
    "each row": lambda x, w: tf.map_fn(lambda row: row @ w, x),
    "branch on data": lambda x, w: tf.cond(tf.reduce_mean(x) > 0, lambda: x @ w, lambda: -x * x),
    "loop on data": loop_until_small,
    "broadcast unknown": lambda x, w: (
        x
        + tf.ensure_shape(tf.numpy_function(lambda: WEIGHT[:1, None], [], x.dtype), [None, None, 4])
    ),
}
OPERATIONS = BY_ROW | MIXING


def assert_splits_exactly(names, *, count=7, **options):
    weight = tf.Variable(WEIGHT)

    def step(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = x
            for name in names:
                y = tf.ensure_shape(OPERATIONS[name](y, tf.identity(weight)), x.shape)
                y = tf.tanh(y @ weight)
            loss = tf.reduce_mean(y * x)
        of_weight, of_rows = tape.gradient(loss, [weight, x])
        weight.assign_sub(of_weight)
        return loss, y, of_rows

    x = np.random.default_rng(count).normal(size=(count, 3, 4))
    return spreading.assert_as_on_one_device(step, [x], [weight], calls=2, **options)


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operation_and_its_gradient(name):
    estimate = assert_splits_exactly([name]).plan.estimate(7)
    assert estimate.split > 0.5
    if name in BY_ROW:
        assert not estimate.gathers


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(s, marks=pytest.mark.slow) for s in range(8, 80))]
)
def test_a_random_program(seed):
    random = np.random.default_rng(seed)
    options = [{}, {"parts": 2}, {"parts": 5, "virtual": True}][random.integers(3)]
    assert_splits_exactly(
        random.choice(list(OPERATIONS), 3).tolist(),
        count=int(random.choice([1, 2, 3, 4, 8, 12, 13])),  # Some are also the sizes of other axes.
        devices=int(random.integers(1, 5)),
        static=random.random() < 0.4,
        free_axes=int(random.integers(1, 3)),
        **options,
    )


def test_a_seeded_tf_random_draws_what_it_draws_in_tensorflow():
    def draw(x):
        shape = tf.shape(x)
        return [
            x + tf.random.normal(shape, dtype=x.dtype, seed=1),
            x + tf.cast(tf.random.uniform(shape, seed=2), x.dtype),
            x + tf.cast(tf.random.uniform(shape, 0, 99, tf.int32, seed=3), x.dtype),
            x + tf.random.truncated_normal(shape, dtype=x.dtype, seed=4),
        ]

    spreading.assert_as_on_one_device(draw, [np.zeros((7, 3))], calls=3, tolerance=0)


def test_a_sum_of_many_terms_goes_from_left_to_right():
    """TensorFlow's kernel starts with the last term here, as it can write the sum over that."""
    big = np.full((4, 3), 1e20)
    _, _, call = spreading.compiled(
        lambda a, b: [tf.add_n([a, b, tf.sign(a)]), a, b], [big, -big], devices=1
    )
    np.testing.assert_array_equal(call()[0], np.ones((4, 3)))


def test_a_side_effect_happens_once_and_sees_all_rows():
    seen = []

    def step(x):
        tf.numpy_function(lambda rows: seen.append(len(rows)), [x @ WEIGHT], [])
        return x @ WEIGHT

    spreading.compiled(step, [np.ones((7, 4))])[2]()
    assert seen == [7]


@pytest.mark.parametrize(
    "change",
    [
        lambda v: v.assign(2 * WEIGHT),
        lambda v: v[0].assign(WEIGHT[1]),
        lambda v: v.scatter_nd_add([[0, 0]], [1.0]),
        lambda v: tf.raw_ops.ResourceApplyGradientDescent(
            var=v.handle, alpha=np.float64(1), delta=WEIGHT
        ),
        lambda v: tf.function(lambda: v.assign_add(WEIGHT))(),
        lambda v: list(tf.data.Dataset.range(1).map(lambda _: v.assign_add(WEIGHT))),
    ],
)
def test_whatever_changes_a_variable_between_calls_reaches_every_device(change):
    weight, x = tf.Variable(WEIGHT), np.ones((7, 4))
    call = spreading.compiled(lambda x: x @ weight, [x])[2]
    call()
    change(weight)
    assert not np.array_equal(weight, WEIGHT)
    np.testing.assert_allclose(call()[0], x @ weight.numpy(), rtol=1e-12)


SYMBOLS = [Polynomial.of(Symbol()) for _ in range(3)]
SIZES = st.recursive(
    st.sampled_from(SYMBOLS) | st.integers(1, 6),
    lambda sizes: st.builds(lambda a, b, add: a + b if add else a * b, sizes, sizes, st.booleans()),
    max_leaves=5,
)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(SIZES, SIZES)
def test_dividing_sizes_undoes_multiplying_them(a, b):
    assert divide(a * b, b) == a
    assert b == 1 or divide(a * b + 1, b) is UNKNOWN


def test_counting_in_each_row_stays_split():
    def count(ids, weights):
        return tf.math.bincount(ids, weights, minlength=4, axis=-1)

    random = np.random.default_rng(0)
    arrays = [random.integers(6, size=(7, 5), dtype=np.int32), random.normal(size=(7, 5))]
    nodes = spreading.assert_as_on_one_device(count, arrays).lowered.nodes
    assert len({node.device for node in nodes if node.op == "DenseBincount"}) == 3
