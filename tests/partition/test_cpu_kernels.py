"""Operations that a CPU works out by other kernels give what their own kernels give."""

import numpy as np
import pytest
import spreading
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

SIZES = {"a": 7, "b": 2, "c": 3, "d": 3, "e": 4}
LAYOUTS = st.fixed_dictionaries(
    {"devices": st.sampled_from([1, 3]), "parts": st.sampled_from([1, 2]), "static": st.booleans()}
)
QUICK = settings(max_examples=25, deadline=None, derandomize=True)


def normal(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape)


def kernels(function, arrays, **layout):
    program = spreading.assert_as_on_one_device(function, arrays, **layout)
    return {node.op for node in program.lowered.walk()}


def einsum_of_rows(equation):
    """The function takes its operands with the batch, axis a, first."""
    terms = equation.partition("->")[0].split(",")
    arrays = [normal(*(SIZES[axis] for axis in sorted(term))) + i for i, term in enumerate(terms)]

    def function(*operands):
        orders = ([int(i) for i in np.argsort(np.argsort([*term], stable=True))] for term in terms)
        return tf.einsum(equation, *map(tf.transpose, operands, orders))

    return function, arrays


@QUICK
@given(st.tuples(*map(st.permutations, ("abcd", "abde", "abce"))), st.booleans(), LAYOUTS)
def test_a_batch_of_products_in_any_order_of_axes(terms, swapped, layout):
    left, right, result = map("".join, terms)
    equation = f"{right},{left}->{result}" if swapped else f"{left},{right}->{result}"
    assert "Einsum" not in kernels(*einsum_of_rows(equation), **layout)


@pytest.mark.parametrize(
    "equation",
    ["acd,acd->acd", "acd,acd->a", "acd,abe->acd", "acd,abe->acb", "acc,ace->ace", "acd,ace->ce"],
)
def test_other_einsums_keep_their_kernel(equation):
    assert "Einsum" in kernels(*einsum_of_rows(equation))


def test_batches_of_unequal_sizes_are_still_refused():
    def function(x, y):
        return tf.einsum("abcd,abde->abce", x, y)

    for dtype in ("float32", "float64"):
        arrays = [normal(4, 1, 3, 3).astype(dtype), normal(4, 2, 3, 3).astype(dtype)]
        concrete, _, call = spreading.compiled(function, arrays, devices=1, free_axes=2)
        for run in (call, lambda: concrete(*map(tf.constant, arrays))):  # noqa: B023
            with pytest.raises(tf.errors.InvalidArgumentError):
                run()


@QUICK
@given(st.sampled_from([(7, 3, 3), (7, 2, 5, 3), (7, 1, 3)]), st.booleans(), LAYOUTS)
def test_the_gradient_of_a_matrix_over_sequences_is_one_product(shape, time_first, layout):
    weights = tf.Variable(normal(3, 7))

    def function(x):
        x = tf.transpose(x, [1, 0, *range(2, len(shape))]) if time_first else x
        with tf.GradientTape() as tape:
            loss = tf.sin(tf.matmul(x, weights))
        return tape.gradient(loss, weights)

    found = kernels(function, [normal(*shape)], **layout)
    # With time first, the slices' products may have to be added up before they are summed.
    assert "MatMul" in found or time_first


@pytest.mark.parametrize(
    "function",
    [
        lambda x: tf.reduce_sum(tf.matmul(x, x, adjoint_a=True), 1),
        lambda x: tf.reduce_sum(tf.matmul(x, x, adjoint_a=True), 0, keepdims=True),
        lambda x: tf.reduce_sum(tf.matmul(x, x), 0),
        lambda x: tf.reduce_sum(tf.matmul(x, x, adjoint_a=True, adjoint_b=True), 0),
        lambda x: tf.reduce_sum(tf.matmul(x[:1], x, adjoint_a=True), 0),
    ],
)
def test_other_sums_of_products_stay(function):
    assert "MatMul" not in kernels(function, [normal(4, 4, 4)], static=True)


PAIR = st.tuples(st.integers(1, 7), st.integers(1, 7))


@QUICK
@given(PAIR, PAIR, st.integers(1, 5), st.sampled_from(["SAME", "SAME", "VALID"]), LAYOUTS)
def test_a_transposed_convolution_to_a_picture(window, size, channels, padding, layout):
    kernel = normal(*window, channels, 3)
    size = np.add(size, window if padding == "VALID" else 0).tolist()
    shape = tf.nn.conv2d(normal(13, *size, channels), kernel, 2, padding).shape

    def function(x):
        return tf.nn.conv2d_transpose(x, kernel, [tf.shape(x)[0], *size, channels], 2, padding)

    found = kernels(function, [normal(*shape)], **layout)
    assert ("DepthToSpace" in found) == (channels < 5 and padding == "SAME")


def gradient_of(index):
    def function(x):
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = tf.sin(x[index])
        return tape.gradient(loss, x)

    return function


BOUND = st.none() | st.integers(-8, 8)
PART = st.builds(slice, BOUND, BOUND, st.sampled_from([None, None, 1, -1, 2]))


@QUICK
@given(st.lists(PART | st.sampled_from([slice(None), 1, None]), max_size=3), st.data(), LAYOUTS)
def test_the_gradient_of_any_slice(parts, data, layout):
    if not parts or data.draw(st.booleans()):
        parts.insert(data.draw(st.integers(0, len(parts))), ...)
    kernels(gradient_of(tuple(parts)), [normal(7, 5, 6)], **layout)


@pytest.mark.parametrize("index", [np.s_[:, 1:3], np.s_[..., -2:], np.s_[:, :-1, 2:99]])
def test_the_gradient_of_columns_is_padding(index):
    assert "StridedSliceGrad" not in kernels(gradient_of(index), [normal(7, 5, 6)])
