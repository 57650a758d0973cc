"""How much memory a plan needs on a device, if its operations run in the order of the graph."""

import math
from collections.abc import Collection, Sequence

import tensorflow as tf

from samestep.graph.nodes import Function, Value
from samestep.partition.plan.estimates import Counting
from samestep.partition.plan.plan import Plan
from samestep.partition.shapes.facts import ONCE, SHARDED


def activations(plan: Plan, rows: int, shapes: Sequence[Sequence[int | None]] = ()) -> list[float]:
    """The most bytes that its tensors hold at once, on each of this worker's devices.

    Variables are not counted, nor is the room that kernels need for their work.
    """
    given = dict(zip(plan.function.inputs, shapes, strict=False))
    sizes = Counting(plan.record, plan.placement, plan.unused, rows, given, False)
    devices = range(len(plan.placement.mesh.devices))
    return [_peak(plan, plan.function, sizes, device) for device in devices]


def _peak(plan: Plan, function: Function, sizes: Counting, device: int) -> float:
    nodes = [node for node in function.nodes if node not in plan.unused]
    last_use = {value: node for node in nodes for value in node.uses()}
    alive: dict[Value, float] = {}
    total = peak = 0.0
    for node in nodes:
        is_view = node.operation.role in ("identity", "access") or node.op == "Reshape"
        for value in () if is_view else node.outputs:
            alive[value] = _bytes(plan, value, sizes, device)
            total += alive[value]
        inner = max((_peak(plan, one, sizes, device) for one in node.functions), default=0)
        peak = max(peak, total + inner)
        total -= sum(alive.pop(v, 0) for v in _ending(node.uses(), node.outputs, last_use, node))
    return peak


def _ending(
    used: Collection[Value], made: Collection[Value], last_use: dict[Value, object], node: object
) -> set[Value]:
    return {v for v in used if last_use[v] is node} | {v for v in made if v not in last_use}


def _bytes(plan: Plan, value: Value, sizes: Counting, device: int) -> float:
    if value.dtype in (tf.resource, tf.variant, tf.string) or value not in plan.record.facts:
        return 0
    whole, layout = (
        math.prod(sizes.shape(value)) * value.dtype.size,
        plan.record.facts[value].layout,
    )
    if layout == ONCE:
        return whole * (device == 0)
    if layout.kind == "split":
        return whole / plan.placement.count
    return whole / plan.placement.mesh.size if layout == SHARDED else whole
