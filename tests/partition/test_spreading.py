"""The forms that people write: each is right, and no device does much over its share."""

import numpy as np
import pytest
import spreading
import tensorflow as tf

RANDOM = np.random.default_rng(0)
ROWS, F = 12, tf.float64


def n(x):
    return tf.shape(x)[0]


def picked(x, w):
    keep = x[..., 0] > 0
    return tf.boolean_mask(x @ w, keep) @ w - tf.boolean_mask(x, keep)


def experts(x, w):
    tokens = tf.reshape(x, [-1, 4])
    which = tf.cast(tokens[:, 0] > 0, tf.int32)
    parts = [tf.tanh(part @ w) @ w for part in tf.dynamic_partition(tokens, which, 2)]
    return tf.dynamic_stitch(tf.dynamic_partition(tf.range(n(tokens)), which, 2), parts) @ w


def ragged(x, w):
    rows = tf.RaggedTensor.from_tensor(x, lengths=1 + tf.range(n(x)) % 4)
    return tf.reduce_mean(tf.ragged.map_flat_values(lambda v: tf.tanh(v @ w), rows), 1) @ w


def crops(x, w):
    images = tf.cast(x[:, :, None] * (x @ w)[:, None], tf.float32)
    which = tf.cast(tf.where(x[..., 0] > 0)[:, 0], tf.int32)
    boxes = tf.tile([[0.1, 0.2, 0.9, 0.7]], [n(which), 1])
    return tf.cast(tf.image.crop_and_resize(images, boxes, which, [3, 3]), F) @ w


def nested_branches(x, w):
    def inner():
        loop = tf.while_loop(lambda i, _: i < 2, lambda i, h: (i + 1, tf.tanh(h @ w)), (0, x))[1]
        return tf.cond(w[0, 0] > -9, lambda: tf.boolean_mask(loop, x[:, 0, 0] > 0) @ w, lambda: x)

    return tf.cond(tf.reduce_mean(x) > -9, inner, lambda: x @ w)


def growing(x, w):
    def body(t, state, items):
        state = tf.tanh(state @ w + x[:, t])
        return t + 1, state, items.write(t, state)

    start = 0, x[:, 0], tf.TensorArray(F, 0, dynamic_size=True)
    return tf.while_loop(lambda t, *_: t < 4, body, start)[2].stack()


def from_the_host(x, w):
    changed = tf.numpy_function(lambda rows: np.concatenate([rows, -rows[:3]]), [x], F)
    return tf.tanh(tf.ensure_shape(changed, [None, 4, 4]) @ w) @ w


def dilated(x, w):
    images, kernel = x[:, :, None] * (x @ w)[:, None], tf.reshape(tf.tile(w, [4, 1]), [2, 2, 4, 4])
    y = tf.nn.atrous_conv2d(images, kernel, 2, "SAME")
    return tf.nn.depthwise_conv2d(y, kernel, [1] * 4, "SAME", dilations=[2, 2])


def sparse_product(x, w):
    matrix = tf.sparse.from_dense(tf.nn.relu(x[:, 0]))
    return tf.tanh(tf.sparse.sparse_dense_matmul(matrix, w)) @ w


def spectrum(x, w):
    frames = tf.abs(tf.signal.stft(tf.reshape(x @ w, [-1, 16]), 8, 4))
    return tf.signal.irfft2d(tf.signal.rfft2d(frames[..., :4] @ w))


def solves(x, w):
    positive = tf.matmul(x @ w, x @ w, transpose_b=True) + tf.eye(4, dtype=F)
    lower = tf.linalg.triangular_solve(tf.linalg.cholesky(positive), x)
    return tf.linalg.solve(positive, lower) * tf.linalg.slogdet(positive)[1][:, None, None]


def scatters(x, w):
    places = tf.stack([tf.range(n(x)), tf.argmax(x[..., 0], 1, tf.int32)], 1)
    chosen = tf.gather_nd(x @ w, places) @ w
    return (
        tf.tensor_scatter_nd_update(x, places, chosen) + tf.scatter_nd(places, chosen, tf.shape(x))
    ) @ w


def segments(x, w):
    messages, ids = tf.reshape(x @ w, [-1, 4]), tf.range(4 * n(x)) // 2
    summed = tf.math.unsorted_segment_sum(messages, ids, 2 * n(x)) @ w
    return summed + tf.math.segment_mean(messages, ids) @ w + tf.math.segment_max(messages, ids)


FORMS = {
    "boolean_mask": picked,
    "where and gather_nd": lambda x, w: tf.gather_nd(x @ w, tf.where(x[..., 0] > 0)) @ w,
    "one picked row": lambda x, w: tf.boolean_mask(x @ w, tf.range(n(x)) == 5) @ w,
    "dynamic_partition": experts,
    "ragged values": ragged,
    "crop_and_resize": crops,
    "branches and loops": nested_branches,
    "halves": lambda x, w: x[: n(x) // 2] @ w - tf.tanh(x[n(x) // 2 :] @ w),
    "numpy_function": from_the_host,
    "dilated": dilated,
    "sparse product": sparse_product,
    "growing TensorArray": growing,
    "FFT": spectrum,
    "solves": solves,
    "scatters": scatters,
    "segments": segments,
}
WITHOUT_GATHERS = "dilated", "growing TensorArray", "solves"


@pytest.mark.parametrize("static", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", FORMS)
def test_a_form_is_right_and_spread(name, static):
    weight = tf.Variable(RANDOM.normal(size=(4, 4)) / 2)

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(FORMS[name](x, tf.identity(weight))))
        weight.assign_sub(0.1 * tape.gradient(loss, weight))
        return loss

    tolerance = 1e-6 if name == "crop_and_resize" else 1e-11  # It computes in float32.
    arrays = [RANDOM.normal(size=(ROWS, 4, 4))]
    program = spreading.assert_as_on_one_device(
        step, arrays, [weight], static=static, tolerance=tolerance
    )
    estimate = program.plan.estimate(ROWS)
    assert max(estimate.shares) <= 1.3 / 3, [w for w in estimate.work if not w.is_split]
    assert name not in WITHOUT_GATHERS or not estimate.gathers


def test_the_plan_names_each_move_with_its_cause_line_and_bytes():
    weight = tf.Variable(np.ones((4, 2)))

    def step(x):
        mixed = tf.cumsum(x @ weight, 0)
        return tf.reduce_sum(tf.matmul(mixed, weight, transpose_b=True), 0)

    program = spreading.compiled(step, [np.ones((7, 4))])[1]
    estimate, first = program.plan.estimate(7), step.__code__.co_firstlineno
    moves = [(m.kind, m.cause, m.line, m.bytes, m.with_caller) for m in estimate.moves]
    assert moves == [
        ("scatter", "MatMul runs on each slice's rows", f"{__file__}:{first + 1}", 7 * 4 * 8, True),
        ("gather", "Cumsum needs all rows at once", f"{__file__}:{first + 1}", 7 * 2 * 8, False),
        (
            "scatter",
            "MatMul runs on each slice's rows",
            f"{__file__}:{first + 2}",
            7 * 2 * 8,
            False,
        ),
        ("sum", "the caller needs the sum over the batch", "", 4 * 8, False),
    ]
    assert estimate.flops == 2 * (2 * 7 * 4 * 2)
    assert estimate.shares == pytest.approx([3 / 7, 2 / 7, 2 / 7])
    assert program.collectives == [("CollectiveReduceV2", 4 * 8)]


def test_the_gradient_of_a_loop_counts_as_many_iterations_as_the_loop():
    weight = tf.Variable(np.ones((4, 4)))

    def step(x):
        with tf.GradientTape() as tape:
            end = tf.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, h @ weight), (0, x))[1]
        return tape.gradient(end, weight)

    estimate = spreading.compiled(step, [np.ones((50, 4))])[1].plan.estimate(50)
    assert [work.flops for work in estimate.work] == [3 * (2 * 50 * 4 * 4)] * 3


def test_the_plan_shows_work_that_is_left_on_one_device():
    weight = tf.Variable(np.ones((4, 1000)))

    def step(x):
        return x @ weight[:, :1], tf.matmul(weight, tf.cumsum(x), True, True)

    estimate = spreading.compiled(step, [np.ones((7, 4))])[1].plan.estimate(7)
    assert estimate.split < 0.01 and estimate.shares[0] > 0.99
