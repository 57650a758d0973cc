"""Micro-batches and sharded weights give the whole batch's result on one device, in float64."""

import keras
import large_models
import numpy as np
import pytest
import spreading
import tensorflow as tf

from samestep.partition import sharding
from samestep.partition.plan.stages import Stage

slow = pytest.mark.slow
pytestmark = pytest.mark.filterwarnings("ignore:Layer 'lstm.* mask attached")  # It has used it.


@pytest.fixture(autouse=True)
def small_weights_in_float64(monkeypatch):
    monkeypatch.setattr(sharding, "LEAST_ENTRIES", 32)
    with large_models.in_float64():
        yield


def stages_of(program):
    steps = program.plan.schedules.steps[program.plan.function]
    return [step for step in steps if isinstance(step, Stage)]


LAYOUTS = [(3, 3, "weights"), (1, 16, "nothing"), (3, 16, "nothing"), (3, 1, "weights")]


@pytest.mark.parametrize(
    ("name", "devices", "parts", "sharded"),
    [
        pytest.param(name, *layout, marks=[] if (name, i) == ("contrastive", 0) else slow)
        for name in large_models.STEPS
        for i, layout in enumerate(LAYOUTS)
    ],
)
def test_the_result_is_that_of_one_device(name, devices, parts, sharded):
    step, arrays, variables = large_models.traced(name)
    options = {"devices": devices, "parts": parts, "shards": sharded}
    program = spreading.assert_as_on_one_device(
        step, arrays, variables, calls=2, tolerance=1e-9, **options
    )
    assert program.placement.count == devices * parts
    assert bool(program.sharded) == (sharded == "weights")


def test_the_graph_does_not_grow_with_the_slices():
    x, w = np.ones((128, 4)), tf.Variable(np.ones((4, 4)))

    def nodes(parts, virtual):
        step = lambda x: tf.reduce_sum(tf.tanh(x @ w), 0)  # noqa: E731
        program = spreading.compiled(step, [x], devices=1, parts=parts, virtual=virtual)[1]
        return sum(1 for _ in program.lowered.walk())

    for virtual in (False, True):
        assert nodes(64, virtual) <= nodes(2, virtual) + 2


def test_a_contrastive_loss_keeps_only_the_embeddings():
    step, arrays, _ = large_models.traced("contrastive")
    program = spreading.compiled(step, arrays, devices=1, parts=4)[1]
    kept = [value for stage in stages_of(program) for value in stage.keeps]
    assert kept
    assert all(large_models.WIDE not in (value.shape or ()) for value in kept)


def test_a_step_whose_rows_do_not_mix_is_one_loop():
    step, arrays, _ = large_models.traced("lstm")
    program = spreading.compiled(step, arrays, devices=1, parts=4)[1]
    costly = [
        stage
        for stage in stages_of(program)
        if any(leaf.operation.cost for node in stage.nodes for leaf in node.leaves())
    ]
    assert len(costly) == 1


@pytest.mark.parametrize("parts", [1, 2])
@pytest.mark.parametrize("optimizer", [keras.optimizers.SGD, keras.optimizers.Adam])
def test_a_large_table_is_never_gathered(optimizer, parts):
    values = np.random.default_rng(0)
    table, optimizer = keras.Variable(values.normal(size=(70_000, 8))), optimizer(0.1)
    optimizer.build([table])

    def step(ids):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.sin(tf.gather(table.value, ids)))
        optimizer.apply(tape.gradient(loss, [table]), [table])
        return loss

    ids = np.concatenate([values.integers(0, 70_000, (6, 3)), [[0, 69_999, 0]]])
    variables = [table, *optimizer.variables]
    program = spreading.assert_as_on_one_device(
        step, [ids], variables, calls=2, parts=parts, shards="weights"
    )
    assert {one.op for one in program.collectives} == {"CollectiveReduceV2"}
    assert all(one.bytes < 10_000 or one.bytes == np.inf for one in program.collectives)
    given = [tf.constant(ids + 1), *spreading.compiled(step, [ids])[0].captured_inputs]
    with pytest.raises(tf.errors.InvalidArgumentError, match="70000"):
        program(given, len(ids))
