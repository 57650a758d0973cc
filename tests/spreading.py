"""Running a function through the engine, beside TensorFlow's own run of it on one device."""

import numpy as np
import tensorflow as tf

from samestep.cluster import mesh
from samestep.graph.verifying import verify
from samestep.partition.placement import Placement
from samestep.partition.rewrite import Input
from samestep.runtime import spread, tuning


def engine_of(concrete, devices=3, **placement):
    where = Placement(mesh.connect(devices), **placement)
    return spread.Spread(concrete, where, tuning.choose(where, steps=1))


def compiled(function, arrays, *, devices=3, static=False, free_axes=1, **placement):
    """The program, and a function that calls it. Every array's first axis is the batch."""
    specs = [
        tf.TensorSpec(
            [n if static or i >= free_axes else None for i, n in enumerate(a.shape)], a.dtype
        )
        for a in arrays
    ]
    concrete = tf.function(function, autograph=False).get_concrete_function(*specs)
    engine = engine_of(concrete, devices, **placement)
    inputs = (*[Input(0)] * len(arrays), *map(spread.describe, concrete.captured_inputs))
    program = engine.program(inputs, len(arrays[0]))
    verify(program.lowered, "after lowering")
    given = [*map(tf.constant, arrays), *concrete.captured_inputs]
    return concrete, program, lambda: program(given, len(arrays[0]))


def assert_as_on_one_device(function, arrays, variables=(), *, calls=1, tolerance=1e-11, **options):
    """Compare the outputs and the variables, and return the program."""
    concrete, program, call = compiled(function, arrays, **options)
    start, results = [variable.numpy() for variable in variables], []
    for run in (
        lambda: tf.nest.flatten(concrete(*map(tf.constant, arrays)), expand_composites=True),
        call,
    ):
        for variable, value in zip(variables, start, strict=True):
            variable.assign(value)
        outputs = [output for _ in range(calls) for output in run() if output is not None]
        results.append([np.asarray(x) for x in (*outputs, *(v.numpy() for v in variables))])
    for expected, actual in zip(*results, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    return program
