"""What the engine does only beside GPUs, made to happen on CPUs, where its numbers are real."""

import numpy as np
import pytest
import spreading
import tensorflow as tf

from samestep.compat import patching
from samestep.graph.nodes import ancestors
from samestep.kernels import batched_gathers
from samestep.runtime import copies, spread, tuning

RANDOM = np.random.default_rng(0)
IDS, X = RANDOM.integers(0, 500, (7, 2)), RANDOM.normal(size=(7, 4))


@pytest.mark.parametrize("look_up", [tf.gather, lambda table, ids: tf.gather(table.value(), ids)])
def test_a_pinned_table_has_no_copies_and_only_its_used_rows_are_sent(look_up, monkeypatch):
    table, kernel = tf.Variable(RANDOM.normal(size=(500, 4))), tf.Variable(np.eye(4))
    monkeypatch.setattr(spread, "_is_pinned", lambda handle: handle is table.handle)

    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.tanh(tf.reduce_sum(look_up(table, ids), 1) @ kernel))
        rows, dense = tape.gradient(loss, [table, kernel])
        table.scatter_sub(rows), kernel.assign_sub(dense)
        return loss, look_up(table, ids)

    program = spreading.assert_as_on_one_device(step, [IDS], [table, kernel], calls=2)
    assert not copies.of(table.handle).variables
    assert copies.of(kernel.handle).variables
    assert 0 < sum(one.bytes for one in program.collectives) < 500 * 4 * 8


@pytest.mark.parametrize("shape", [(7, 300), (7, 300, 2)])
def test_the_gradient_of_one_entry_of_each_row_stays_split(shape):
    weight = tf.Variable(RANDOM.normal(size=shape[-1]))
    arrays = [RANDOM.normal(size=shape), RANDOM.integers(0, 300, 7)]

    def gradient(x, labels):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.gather(tf.tanh(x * weight), labels, batch_dims=1) ** 2)
        return tape.gradient(loss, weight)

    with patching.overriding(batched_gathers.patches()):
        _, program, call = spreading.compiled(gradient, arrays)
    np.testing.assert_allclose(call()[0], gradient(*arrays), rtol=1e-11, atol=1e-13)
    assert sum(one.bytes for one in program.collectives) < 2 * 300 * 8


@pytest.mark.parametrize("on_gpus", [True, False])
def test_a_functions_twin_and_its_gradient_are_taken_only_for_gpus(on_gpus, monkeypatch):
    def marked(function, device):
        attributes = {"api_implements": f"layer_{on_gpus}", "api_preferred_device": device}
        return tf.function(function, experimental_attributes=attributes)

    def looped(x, weight):
        return tf.tanh(x @ weight)

    def fused(x, weight):  # Unlike the other, so that the result shows which one ran.
        return tf.sin(tf.exp(x @ weight))

    def with_twins(x, weight):
        twin = marked(fused, "GPU").get_concrete_function(x, weight)
        twin.add_to_graph(), twin.add_gradient_functions_to_graph()
        return marked(looped, "CPU")(x, weight)

    def step(layer, x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(layer(x, weight.value()) ** 2)
        return loss, tape.gradient(loss, weight)

    weight = tf.Variable(RANDOM.normal(size=(4, 3)))
    stock = spread.reading.read

    def read(concrete):
        with monkeypatch.context() as patch:
            patch.setattr(tf.config, "get_visible_devices", lambda _: ["GPU"] * on_gpus)
            return stock(concrete)

    monkeypatch.setattr(spread.reading, "read", read)
    call = spreading.compiled(lambda x: step(with_twins, x), [X])[2]
    for actual, expected in zip(call(), step(fused if on_gpus else looped, X), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-11)


def test_the_last_layers_gradients_are_sent_before_the_first_layers_are_ready(monkeypatch):
    weights = [tf.Variable(np.eye(4)) for _ in range(4)]

    def step(x):
        for weight in weights:
            x = tf.tanh(x @ weight)
        for weight, gradient in zip(weights, tf.gradients(x, weights), strict=True):
            weight.assign_sub(gradient)

    monkeypatch.setitem(tuning._BUCKET_BYTES, False, 1)
    lowered = spreading.compiled(step, [np.ones((7, 4))])[1].lowered
    sums = [node for node in lowered.nodes if node.op == "CollectiveReduceV2"]
    products = [sum(one.op == "MatMul" for one in ancestors([node])) for node in sums]
    assert min(products) == len(weights) + 1
