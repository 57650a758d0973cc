"""Which axis of a function's arguments is the batch, and what happens if the engine fails."""

import numpy as np
import pytest
import tensorflow as tf

from samestep.errors import SamestepWarning
from samestep.graph import reading
from samestep.partition import rewrite
from samestep.partition.placement import Resources
from samestep.script.functions import Function
from samestep.script.session import Session, Telling


def prepared(loss_of, shape):
    weight = tf.Variable(np.eye(5))

    @tf.function(autograph=False)
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(loss_of(x, weight)))
        weight.assign_sub(tape.gradient(loss, weight))

    arguments = [tf.ones(shape, tf.float64)]
    concrete = step.get_concrete_function(*arguments)
    function = Function.of(Session(Resources(3), None, Telling()), concrete, arguments, None)
    return function.prepared(arguments, concrete.captured_inputs)


@pytest.mark.parametrize(
    ("loss_of", "shape", "axis"),
    [
        (lambda x, w: x @ w, (12, 6, 5), 0),
        (lambda x, w: x[0] @ w - x[1] @ w, (2, 12, 5), 1),
        (lambda x, w: x @ w, (2, 12, 5), 1),
        (lambda x, w: tf.add_n([one @ w for one in tf.unstack(x)]), (3, 12, 5), 1),
        (lambda x, w: w @ x, (5, 12), 1),
    ],
)
def test_the_batch_is_found(loss_of, shape, axis):
    program, rows, is_spread = prepared(loss_of, shape)
    assert (program.inputs[0].batch_axis, rows, is_spread) == (axis, 12, True)
    assert program.plan.estimate(rows).shares == pytest.approx([1 / 3] * 3)


def test_the_features_of_one_row_are_no_batch():
    with pytest.warns(SamestepWarning, match="no batch was found"):
        assert not prepared(lambda x, w: x[None] @ w, (5,)).is_spread


@pytest.mark.parametrize(
    ("module", "stage"), [(reading, "read"), (rewrite, "plan"), (rewrite, "lower")]
)
def test_whatever_fails_leaves_the_function_to_tensorflow(module, stage, monkeypatch):
    monkeypatch.setattr(module, stage, lambda *_, **__: {}[stage])
    with pytest.warns(SamestepWarning, match=f"failed to rewrite its graph.*{stage}"):
        assert prepared(lambda x, w: x @ w, (12, 5)).program is None
