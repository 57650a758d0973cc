"""The whole rewrite: from a one-device graph and a placement to the graph of all devices."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from samestep.graph.nodes import Function, Node, Value
from samestep.graph.verifying import verify
from samestep.partition.collectives import exchanges
from samestep.partition.lower import compiling, emitting, loops
from samestep.partition.lower.scope import HOST, Lowering, Scope
from samestep.partition.placement import Placement
from samestep.partition.plan import gathering, order, stages
from samestep.partition.plan.analysis import Analysis
from samestep.partition.plan.decisions import Record
from samestep.partition.plan.moves import Mover
from samestep.partition.plan.plan import Plan
from samestep.partition.shapes.facts import ONCE, REPLICATED, Fact, Layout
from samestep.partition.shapes.sizes import UNKNOWN, Polynomial, Size, Symbol
from samestep.partition.sharding import Sharded


@dataclass(frozen=True)
class Input:
    """How the caller passes one input of the one-device graph."""

    batch_axis: int | None = None  # If it holds the batch.
    in_slices: bool = False  # As a tensor for each of `Placement.slices`, and not whole.
    variable: tf.TensorSpec | None = None  # If it is a variable: as a handle for each device.
    is_weights: bool = False  # If it is the value of a variable, which every device needs.
    of_an_optimizer: bool = False  # If it is such a variable.
    may_be_sharded: bool = True  # Not so a variable that the script has pinned to the CPU.
    pinned: bool = False  # If it is a variable on the CPU, beside GPUs. It then has one handle.
    contents: tuple[str | int | None, ...] | None = None  # Of a dense shape; "rows" is the batch's.
    extra_rows: int | None = None  # If its first axis is longer than the batch, by how much.


def plan(
    source: Function,
    inputs: Sequence[Input],
    placement: Placement,
    *,
    rows: int | None,
    sharded: Sharded,
) -> Plan:
    """With `rows` the plan is for that batch size; else for any that gives each slice a row.

    `source` becomes the plan's graph.
    """
    free = (Polynomial.of(Symbol()) for _ in range(placement.count))
    bounds: list[Size] = [0, *free] if rows is None else [*placement.bounds(rows)]
    pairs = list(zip(source.inputs, inputs, strict=True))
    facts = {value: _fact(value, given, bounds[-1], placement) for value, given in pairs}
    record = Record(placement.count, bounds[-1], facts)
    variables = {value for value, given in pairs if given.variable and not given.pinned}
    if placement.loops:
        _take_turns(source, record, [value for value, given in pairs if given.in_slices])
    Analysis(record, placement.groups, variables, sharded).fill_in(source)
    order.settle(record, source)
    # The analysis has said how the arguments are best split. They arrive whole.
    for value, given in pairs:
        if value not in variables and not given.in_slices:
            record.arguments.add(value)
            if placement.count > 1:
                facts[value] = dataclasses.replace(facts[value], layout=ONCE)
    Mover(record, bool(sharded.sums), placement.groups < placement.count).insert(source)
    # Virtual devices have unlike numbers of slices, and so cannot meet in each.
    if placement.shards == "weights" and not (placement.virtual and placement.loops):
        gathering.just_in_time(record, source, placement)
    verify(source, "after planning")
    schedules = stages.schedule(record, source) if placement.loops else stages.Schedules()
    return Plan(source, record, placement, bounds, schedules=schedules)


def _take_turns(source: Function, record: Record, inputs: list[Value]) -> None:
    turns = {value: Node("_Turn", "rows", [value]) for value in inputs}
    own = {value: node.add_output(value.dtype, value.shape) for value, node in turns.items()}
    for node in source.walk():
        node.inputs = [own.get(value, value) for value in node.inputs]
    for function in (source, *(inner for node in source.walk() for inner in node.functions)):
        function.outputs = [own.get(value, value) for value in function.outputs]
    source.nodes[:0] = turns.values()
    record.given_by_device.update(inputs)


def lower(
    plan: Plan, inputs: Sequence[Input], *, bucket_bytes: float, xla: Callable[[Node], bool]
) -> Function:
    """The first input of the result is the vector that `Placement.bounds` gives."""
    source, placement, target = plan.function, plan.placement, Function()
    lowering = Lowering(plan, target.add_input(tf.int32, (len(plan.bounds),)), xla)
    devices = range(len(placement.mesh.devices))
    scope = Scope(lowering, source, devices, placement.slices, target=target)
    for value, given in zip(source.inputs, inputs, strict=True):
        if value in plan.record.arguments:
            scope.tensors[value, HOST] = tensor = target.add_input(value.dtype, value.shape)
            scope.keep(value, 0, scope.on(0).op("Identity", tensor))
            continue
        shape = value.shape and tuple(
            None if i == given.batch_axis else n for i, n in enumerate(value.shape)
        )
        for place in placement.slices if given.in_slices else devices:
            scope.keep(value, place, target.add_input(value.dtype, shape))
    emitting.write(scope, source)
    target.outputs = [scope.tensor(value, 0) for value in source.outputs]
    compiling.prune_and_cut_out_updates(target, lowering.twins)
    loops.finish_each_turn_first(target)
    plan.unused = _unused(source, lowering, set(target.walk()))
    exchanges.lower(target, placement, bucket_bytes)
    if lowering.twins:
        compiling.cluster_the_rest(target, xla)
    return target


def _fact(value: Value, given: Input, batch: Size, placement: Placement) -> Fact:
    if given.variable is not None:
        shape = given.variable.shape
        return Fact(
            None if shape.rank is None else tuple(UNKNOWN if n is None else n for n in shape),
            ONCE if given.pinned and placement.count > 1 else REPLICATED,
        )
    if given.is_weights:
        return Fact(None, REPLICATED)
    whole = REPLICATED if placement.count == 1 or value.shape == () else ONCE
    if given.contents is not None:
        sizes = [n if isinstance(n, int) else batch if n else UNKNOWN for n in given.contents]
        return Fact(None, whole, np.array(sizes, object), from_batch=True)
    if value.shape is None or (given.batch_axis is None and given.extra_rows is None):
        return Fact(None, whole, from_batch=bool(value.shape))
    axis = given.batch_axis or 0
    sizes = [
        batch + (given.extra_rows or 0) if i == axis else UNKNOWN for i in range(len(value.shape))
    ]
    splits = placement.count > 1 and value.dtype != tf.string and given.batch_axis is not None
    return Fact(tuple(sizes), Layout("split", axis, batch) if splits else whole, from_batch=True)


def _unused(source: Function, lowering: Lowering, alive: set[Node]) -> set[Node]:
    unused = {
        node
        for node in source.walk()
        if node.outputs and not node.has_effect and not node.functions
        if not any(t.node in alive or not t.node for v in node.outputs for t in lowering.tensors[v])
    }
    used = {value for node in source.walk() if node not in unused for value in node.inputs}
    used.update(source.outputs, *(f.outputs for node in source.walk() for f in node.functions))
    return {node for node in unused if used.isdisjoint(node.outputs) or node.op != "_Known"}
