"""Under XLA, the update is one function, which is the same on every device."""

import keras
import numpy as np
import pytest
import spreading
import tensorflow as tf

from samestep.graph.nodes import CALL, Slice, ancestors
from samestep.runtime import copies

ROWS = np.random.default_rng(0).normal(size=(7, 4)).astype("float32")


def outline(function):
    places = {node: i for i, node in enumerate(function.walk())}
    return [
        (
            node.op,
            [(places.get(value.node), value.node in places and value.index) for value in uses],
        )
        for node in function.walk()
        for uses in [[*node.inputs, *function.outputs]]
    ]


def test_a_loops_counter_stays_out_of_the_update():
    weights, total = tf.Variable(tf.ones([4])), tf.Variable(0.0)

    @tf.function(jit_compile=True)
    def steps(x):
        for _ in tf.range(3):
            weights.assign_sub(0.1 * tf.reduce_mean(tf.tanh(x * weights), 0))
            total.assign_add(1.0)
        return total + 0

    program = spreading.assert_as_on_one_device(steps, [ROWS], [weights, total], tolerance=1e-5)
    updates = [node for node in program.lowered.walk() if node.name == "update"]
    assert len(updates) == 3
    assert tf.int32 not in {value.dtype for node in updates for value in node.outputs}


@pytest.mark.parametrize("is_scaled", [False, True])
def test_the_update_is_compiled_apart_and_alike(is_scaled):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(3, "tanh"), keras.layers.BatchNormalization()]
    model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(4)])
    optimizer = keras.optimizers.SGD(0.1, momentum=0.9, global_clipnorm=0.5)
    optimizer = keras.optimizers.LossScaleOptimizer(optimizer) if is_scaled else optimizer
    optimizer.build(model.trainable_weights)
    total = tf.Variable(0.0)

    @tf.function(jit_compile=True, autograph=False)
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x, training=True) - x) ** 2)
            scaled = optimizer.scale_loss(loss)
        optimizer.apply(tape.gradient(scaled, model.trainable_weights), model.trainable_weights)
        return total.assign_add(loss) / 2

    variables = [total, *(v.value for v in (*model.variables, *optimizer.variables))]
    program = spreading.assert_as_on_one_device(step, [ROWS], variables, calls=3, tolerance=1e-5)
    copies.common_digest(program.placement.mesh, variables, 3)  # It raises if any bit differs.

    nodes = program.lowered.nodes
    updates = [node for node in nodes if node.op == CALL]
    assert [node for node in nodes if node.has_effect] == updates
    assert sorted(node.device for node in updates) == list(program.placement.mesh.devices)
    first, *others = (outline(node.functions[0]) for node in updates)
    assert others == [first, first]

    # Nothing that XLA clusters by itself reaches an update, except through a sum.
    for node in nodes:
        node.after = []
        node.inputs = [] if node.has_collective else node.inputs
    assert any("_XlaCompile" in n.attrs and not isinstance(n.tag, Slice) for n in nodes)
    assert not any("_XlaCompile" in node.attrs for node in ancestors(updates))
