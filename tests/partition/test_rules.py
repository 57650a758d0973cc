"""Each entry of the table that says how to split an operation, against the whole operation.

Every axis of every operand takes its turn as the one that is split, unevenly over three slices.
"""

import numpy as np
import pytest
import rule_examples
import spreading
import tensorflow as tf

from samestep.compat import runtime
from samestep.graph.operations import TABLE
from samestep.partition.rewrite import Input
from samestep.partition.rules.signature import RULES

WITH_A_RULE = [op for op, entry in TABLE.items() if entry.axes is not None]


def test_every_rule_has_an_example_and_every_rule_function_an_entry():
    assert sorted(rule_examples.EXAMPLES) == sorted(WITH_A_RULE)
    named = {TABLE[op].axes for op in WITH_A_RULE}
    assert {axes for axes in named if "->" not in axes} == set(RULES)


def test_every_entry_is_an_operation_of_tensorflows():
    assert [op for op in TABLE if op[0] != "_" and not runtime.op_definition(op)] == []


@pytest.mark.parametrize("op", WITH_A_RULE)
def test_a_rule_gives_what_the_whole_operation_gives(op):
    function, arrays, splits = rule_examples.EXAMPLES[op]
    specs = [tf.TensorSpec(array.shape, tf.as_dtype(array.dtype)) for array in arrays]
    concrete = tf.function(function, autograph=False).get_concrete_function(*specs)
    given = [*map(tf.constant, arrays), *concrete.captured_inputs]
    engine, was_split = spreading.engine_of(concrete), False
    assert op in engine.operations or op == "Identity"
    runs = any(k.device_type in ("CPU", "DEFAULT") for k in runtime.kernels_of(op))
    expected = tf.nest.flatten(concrete(*given[: len(arrays)])) if runs else None
    turns = [(i, axis) for i, x in enumerate(arrays) for axis, n in enumerate(x.shape) if n > 3]
    for i, axis in turns[:1] if TABLE[op].axes == "elementwise" and op != "Mul" else turns:
        inputs = [Input(axis if j == i else None) for j in range(len(arrays))]
        inputs += map(spreading.spread.describe, concrete.captured_inputs)
        program = engine.program(tuple(inputs), rows := arrays[i].shape[axis])
        plan = program.plan
        own = [node for node in plan.function.walk() if node.op == op and node not in plan.unused]
        was_split |= any(plan.record.decisions[node].runs.by_slice for node in own)
        for actual, whole in zip(program(given, rows), expected, strict=True) if runs else ():
            assert (actual.shape, actual.dtype) == (whole.shape, whole.dtype), plan.text()
            if whole.dtype == tf.string:
                np.testing.assert_array_equal(actual, whole)
            else:
                most = 1e-5 if whole.dtype in (tf.float32, tf.complex64) else 1e-11
                np.testing.assert_allclose(actual, whole, most, most, err_msg=plan.text())
    assert was_split == splits
