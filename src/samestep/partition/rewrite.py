"""The whole rewrite: from a one-device graph and a placement to the graph of all devices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.graph.nodes import Function, Node, Value
from samestep.graph.pruning import prune
from samestep.partition import emitting, exchanges, forms
from samestep.partition.analysis import Analysis
from samestep.partition.facts import ONCE, REPLICATED, Fact, Layout
from samestep.partition.placement import Placement, Slice
from samestep.partition.scope import HOST, Job, Scope
from samestep.partition.sizes import UNKNOWN, Polynomial, Symbol

COSTLY = ("MatMul", "BatchMatMul", "Conv", "Depthwise", "Einsum", "CudnnRNN")


@dataclass(frozen=True)
class Input:
    """How the caller passes one input of the one-device graph."""

    batch_axis: int | None = None  # If it holds the batch.
    in_slices: bool = False  # As a tensor for each slice of this worker, and not whole.
    variable: tf.TensorSpec | None = None  # If it is a variable: as a handle for each device.
    may_be_sharded: bool = False  # If it is a variable of an optimizer that is to be sharded.
    contents: tuple[str | int | None, ...] | None = None  # Of a dense shape; "rows" is the batch's.
    extra_rows: int | None = None  # If its first axis is longer than the batch, by how much.


@dataclass
class Rewritten:
    """The first input of `function` is the vector that `Placement.bounds` gives."""

    function: Function
    is_split: bool  # Whether costly operations are split by rows, or there are none and others are.
    first_gather: Node | None  # The first operation that needed all rows at once.


def rewrite(
    source: Function,
    inputs: Sequence[Input],
    placement: Placement,
    *,
    rows: int | None,
    sharded: set[Value],
    bucket_bytes: float,
    xla: Callable[[Node], bool],
) -> Rewritten:
    """With `rows` the graph is for that batch size; else for any that gives each slice a row."""
    supplied = {Symbol(): i for i in range(1, placement.count + 1)} if rows is None else {}
    bounds: list[Any] = (
        [0, *map(Polynomial.of, supplied)] if rows is None else placement.bounds(rows)
    )
    pairs = list(zip(source.inputs, inputs, strict=True))
    facts = {value: _fact(value, given, bounds[-1], placement) for value, given in pairs}
    variables = {value for value, given in pairs if given.variable is not None}
    # With virtual devices, a gradient and its norm must be added up alike on any count.
    scattered = {facts[v].dims for v in sharded & variables if not placement.virtual}
    analysis = Analysis(
        placement.count, placement.groups, bounds[-1], variables, facts, sharded, scattered
    )
    analysis.run(source)

    target = Function()
    job = Job(
        analysis, placement, bounds, supplied, target.add_input(tf.int32, (len(bounds),)), xla
    )
    devices = range(len(placement.mesh.devices))
    scope = Scope(job, [source], devices, placement.slices, target=target)
    for value, given in pairs:
        if given.variable is not None or given.in_slices:
            for place in devices if given.variable is not None else placement.slices:
                shape = value.shape and tuple(
                    None if i == given.batch_axis else n for i, n in enumerate(value.shape)
                )
                emitting.keep(scope, value, place, target.add_input(value.dtype, shape))
        else:
            scope.forms[value, HOST] = target.add_input(value.dtype, value.shape)
    emitting.write(scope, source)
    # Rows come together on the host, where they are going anyway, and not on the first device.
    target.outputs = [
        forms.whole(scope, value, HOST if analysis.facts[value].layout.kind == "split" else 0)
        for value in source.outputs
    ]
    prune(target)
    costly = [node for node in target.walk() if node.op.startswith(COSTLY)]
    is_split = any(isinstance(node.tag, Slice) and node.source for node in costly or target.walk())
    exchanges.lower(target, placement, bucket_bytes)
    return Rewritten(target, is_split, _first_gather(source, analysis))


def _fact(value: Value, given: Input, batch: Any, placement: Placement) -> Fact:
    if given.variable is not None:
        shape = given.variable.shape
        return Fact(
            None if shape.rank is None else tuple(UNKNOWN if n is None else n for n in shape)
        )
    whole = REPLICATED if placement.count == 1 or value.shape == () else ONCE
    if given.contents is not None:
        sizes = [
            batch if size == "rows" else UNKNOWN if size is None else size
            for size in given.contents
        ]
        return Fact(None, whole, np.array(sizes, object), from_batch=True)
    if value.shape is None or (given.batch_axis is None and given.extra_rows is None):
        return Fact(None, whole, from_batch=bool(value.shape))
    axis = given.batch_axis or 0
    sizes = [
        batch + (given.extra_rows or 0) if i == axis else UNKNOWN for i in range(len(value.shape))
    ]
    splits = placement.count > 1 and value.dtype != tf.string and given.batch_axis is not None
    return Fact(tuple(sizes), Layout("split", axis, batch) if splits else whole, from_batch=True)


def _first_gather(source: Function, analysis: Analysis) -> Node | None:
    def gathers(node: Node) -> bool:
        plan = analysis.plans.get(node)
        split = (
            any(analysis.facts[v].layout.kind == "split" for v in node.inputs) if plan else False
        )
        return bool(plan and plan.runs == ONCE and split)

    return next(filter(gathers, source.walk()), None)
