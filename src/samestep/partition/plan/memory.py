"""How much memory a plan needs on a device, if its operations run in the order of the graph."""

import math
from collections.abc import Sequence

import tensorflow as tf

from samestep.graph.nodes import Function, Value
from samestep.partition.plan.estimates import Counting
from samestep.partition.plan.plan import Plan
from samestep.partition.shapes.facts import ONCE, SHARDED
from samestep.partition.shapes.sizes import Polynomial, Size


def activations(plan: Plan, rows: int, shapes: Sequence[Sequence[int | None]] = ()) -> list[float]:
    """The most bytes that its tensors hold at once, on each of this worker's devices.

    Variables are not counted, nor is the room that kernels need for their work.
    """
    sizes, devices = _Sizes(plan, rows, shapes), range(len(plan.placement.mesh.devices))
    return [_peak(plan, plan.function, sizes, device) for device in devices]


class _Sizes:
    def __init__(self, plan: Plan, rows: int, shapes: Sequence[Sequence[int | None]]) -> None:
        self._plan, self._rows = plan, rows
        self._given = dict(zip(plan.function.inputs, shapes, strict=False))
        self._shapes = Counting(plan.record, plan.placement, plan.unused, rows, self._given, False)
        self._entries: dict[Value, int] = {}
        for value in (*plan.function.inputs, *(v for n in plan.function.walk() for v in n.outputs)):
            if value in plan.record.facts:
                self._entries[value] = self._count(value)

    def bytes_on(self, value: Value, device: int) -> float:
        if value.dtype in (tf.resource, tf.variant, tf.string) or value not in self._entries:
            return 0
        whole, layout = (
            self._entries[value] * value.dtype.size,
            self._plan.record.facts[value].layout,
        )
        if layout == ONCE:
            return whole * (device == 0)
        if layout.kind == "split":
            return whole / self._plan.placement.count
        return whole / self._plan.placement.mesh.size if layout == SHARDED else whole

    def _count(self, value: Value) -> int:
        """One whose size only the running graph knows is taken to be no larger than an input."""
        entries, dims = math.prod(self._shapes.shape(value)), self._plan.record.facts[value].dims
        if value.node is None or (dims is not None and all(map(self._is_known, dims))):
            return entries
        inputs = (self._entries.get(one, 0) for one in value.node.inputs)
        return min(entries, max(self._rows, *inputs, 0))

    def _is_known(self, size: Size) -> bool:
        if not isinstance(size, Polynomial):
            return isinstance(size, int)
        symbols = (symbol for factors, _ in size.terms for symbol in factors)
        return all(symbol.value is None or symbol.value in self._given for symbol in symbols)


def _peak(plan: Plan, function: Function, sizes: _Sizes, device: int) -> float:
    nodes = [node for node in function.nodes if node not in plan.unused]
    last_use = {value: node for node in nodes for value in (*node.outputs, *node.uses())}
    alive: dict[Value, float] = {}
    total = peak = 0.0
    for node in nodes:
        if node.op != "ReadVariableOp":
            alive |= {value: sizes.bytes_on(value, device) for value in node.outputs}
            total += sum(alive[value] for value in node.outputs)
        inner = max((_peak(plan, one, sizes, device) for one in node.functions), default=0)
        peak = max(peak, total + inner)
        total -= sum(alive.pop(v, 0) for v in (*node.uses(), *node.outputs) if last_use[v] is node)
    return peak
