"""Checking the Trainer's first call against one device, on a few rows of its first batch."""

import itertools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from samestep.graph.reading import Concrete
from samestep.partition.placement import Placement
from samestep.partition.rewrite import Input
from samestep.runtime import spread
from samestep.runtime.checking import first_call
from samestep.runtime.checking.first_call import FirstCall, Inputs, Verdict
from samestep.runtime.spread import Spread

Columns = Sequence[Sequence[tf.Tensor]]  # For each tensor of a batch, [steps, rows, ...] by slice.


def check(
    engine: Spread,
    concrete: Concrete,
    number: tf.Tensor,
    columns: Columns,
    rows: int,
    is_whole: bool,
) -> Verdict:
    """The program that is checked is the one that will train."""
    placement, captured = engine.placement, concrete.captured_inputs
    few = first_call.few_rows(rows, placement)
    firsts = [[part[:1, :few] for part in parts] for parts in columns]
    batch = [x[:, :few] for x in joined(firsts, placement, is_whole)]
    hows = Input(), *[Input(1, not is_whole)] * len(batch), *map(spread.describe, captured)

    def split(own: Spread, inputs: Inputs) -> list[tf.Tensor]:
        program = own.program(hows, few)
        bounds, slices = program.placement.bounds(few), program.placement.slices
        given: list[object] = [*inputs]
        for i, x in enumerate(() if is_whole else inputs[1 : 1 + len(batch)], 1):
            given[i] = [
                x[:, bounds[one.number] : bounds[one.number + one.length]] for one in slices
            ]
        return program(given, few)

    inputs = [number, *batch, *captured]
    own = first_call.unless_it_cannot(lambda: FirstCall(engine, concrete, inputs, split))
    return own if isinstance(own, Verdict) else own.compare(inputs)


def joined(columns: Columns, placement: Placement, is_whole: bool) -> list[tf.Tensor]:
    """The rows of all workers' slices, in their order."""
    workers = placement.mesh.workers
    if is_whole or workers.count == 1:
        return [tf.concat(list(parts), 1) for parts in columns]
    numbers = itertools.chain(*workers.gather([one.number for one in placement.slices]))
    order = np.argsort(list(numbers))

    def of_all(parts: Sequence[tf.Tensor]) -> tf.Tensor:
        texts = tf.io.serialize_tensor(list(map(tf.io.serialize_tensor, parts))).numpy()
        own = [
            x for text in workers.gather_bytes(texts) for x in tf.io.parse_tensor(text, tf.string)
        ]
        return tf.concat([tf.io.parse_tensor(own[i], parts[0].dtype) for i in order], 1)

    return list(map(of_all, columns))
