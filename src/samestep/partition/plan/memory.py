"""How much memory a plan needs on a device, if its operations run in the order of the graph.

The room that a kernel needs for its own work is not counted, nor what XLA saves by fusing.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import tensorflow as tf

from samestep.graph.nodes import Function, Node, Value
from samestep.partition.plan.estimates import Counting, line_of
from samestep.partition.plan.plan import Plan
from samestep.partition.plan.stages import Stage
from samestep.partition.shapes.facts import ONCE, PARTIAL, SHARDED
from samestep.partition.shapes.sizes import Polynomial, Size

_VIEWS = ("_Same", "_Turn", "_SumOnDevice", "Reshape", "ExpandDims", "Squeeze", "EnsureShape")
_HOLDERS = {"TensorListPushBack": slice(1, 2), "TensorListSetItem": slice(2, 3)}
_HOLDERS["OptionalFromValue"] = slice(None)


@dataclass(frozen=True)
class Tensor:
    bytes: float  # On one device.
    shape: list[int]  # Of the whole tensor.
    dtype: str
    line: str


@dataclass
class _Peak:
    bytes: float = 0
    held: dict[Value, float] = field(default_factory=dict)  # What is in memory at that moment.


class Memory:
    """For a call with `rows` rows, and inputs of these shapes. Variables are not counted."""

    def __init__(self, plan: Plan, rows: int, shapes: Sequence[Sequence[int | None]] = ()) -> None:
        self._plan, self._rows, self._facts = plan, rows, plan.record.facts
        self._given = dict(zip(plan.function.inputs, shapes, strict=False))
        self._shapes = Counting(plan.record, plan.placement, plan.unused, rows, self._given, False)
        self._entries: dict[Value, int] = {}
        for value in (*plan.function.inputs, *(v for n in plan.function.walk() for v in n.outputs)):
            if value in self._facts:
                self._entries[value] = self._count(value)
        others = len(plan.placement.mesh.devices) - 1
        self._peaks = [self._of(plan.function, first) for first in [True, False][: 1 + others]]
        self.on_each_device = [self._peaks[0].bytes, *[self._peaks[-1].bytes] * others]

    def largest(self, count: int) -> list[Tensor]:
        """Of those that the first device holds at its peak."""
        held = sorted(self._peaks[0].held.items(), key=lambda pair: -pair[1])[:count]
        return [
            Tensor(size, self._shapes.shape(v), v.dtype.name, line_of(v.node) if v.node else "")
            for v, size in held
        ]

    def _of(self, function: Function, first: bool) -> _Peak:
        plan = self._plan
        steps = plan.schedules.steps.get(function) or function.nodes
        return self._run(
            [step for step in steps if step not in plan.unused], function.outputs, first
        )

    def _run(self, steps: Sequence[Node | Stage], outputs: Sequence[Value], first: bool) -> _Peak:
        """A view of a tensor, and a container of some, keep those in memory."""
        owners: dict[Value, Value] = {}
        last_use: dict[Value, int] = {}
        for i, step in enumerate(steps):
            if isinstance(step, Node) and _is_a_view(step):
                owners |= dict.fromkeys(step.outputs, owners.get(step.inputs[0], step.inputs[0]))
            used = (*step.uses(), *step.outputs) if isinstance(step, Node) else self._uses(step)
            last_use |= {owners.get(value, value): i for value in used}
        last_use |= {owners.get(value, value): len(steps) for value in outputs}
        ends: dict[int, list[Value]] = defaultdict(list)
        for value, i in last_use.items():
            ends[i].append(value)

        peak, held, total = _Peak(), dict[Value, float](), 0.0
        for i, step in enumerate(steps):
            made, inner = self._made(step, first)
            dying = sum(held.get(value, 0) for value in ends[i])
            reused = min(dying, sum(made.values())) if _works_in_place(step) else 0
            total += sum(made.values())
            held |= made
            if total - reused + inner.bytes > peak.bytes:
                peak = _Peak(total - reused + inner.bytes, held | inner.held)
            total -= sum(held.pop(value, 0) for value in ends[i])
        return peak

    def _made(self, step: Node | Stage, first: bool) -> tuple[dict[Value, float], _Peak]:
        """What a step leaves in memory, and what it needs beside that while it runs."""
        if isinstance(step, Stage):
            return self._of_a_stage(step, first)
        if step.op == "ReadVariableOp" or _is_a_view(step):
            return {}, _Peak()
        public = None if step.operation.cost else step.operation.private_from
        made = {value: self._bytes(value, first) for value in step.outputs[:public]}
        if not step.functions:
            return made, _Peak()
        inner = max((self._of(one, first) for one in step.functions), key=lambda own: own.bytes)
        lists = [value for value in step.outputs if value.dtype == tf.variant]
        # What a gradient's loop puts into its lists takes the room of the items that it uses up.
        if lists and not (step.op == "While" and step.is_of_a_gradient):
            times = self._shapes.iterations(step.functions[0]) if step.op == "While" else 1
            holders = (n for n in step.leaves() if n.op in _HOLDERS and n not in self._plan.unused)
            items = {value for node in holders for value in node.inputs[_HOLDERS[node.op]]}
            own = [value for value in items if self._facts[value].from_batch]
            made[lists[-1]] = times * sum(self._bytes(value, first) for value in own)
        return made, inner

    def _of_a_stage(self, stage: Stage, first: bool) -> tuple[dict[Value, float], _Peak]:
        placement, passing = self._plan.placement, self._plan.schedules.passing
        slices, at_once = len(placement.slices_of(0)), min(placement.side_by_side, placement.parts)
        kept = [v for v in stage.keeps if not (placement.mesh.on_gpus and v in passing)]
        made = {value: slices * self._bytes(value, first) for value in kept}
        for value in (node.inputs[0] for node in stage.exchanges):
            is_added = self._facts[value].layout.kind != "split"
            stack = math.log2(slices) if placement.virtual else 1
            made[value] = (at_once * stack if is_added else slices) * self._bytes(value, first)
        inner = self._run(stage.nodes, stage.keeps, first)
        return made, _Peak(at_once * inner.bytes, inner.held)

    @staticmethod
    def _uses(stage: Stage) -> list[Value]:
        made = {value for node in stage.nodes for value in node.outputs}
        used = (value for node in stage.nodes for value in node.uses() if value not in made)
        return [*used, *stage.keeps]

    def _bytes(self, value: Value, first: bool) -> float:
        if value.dtype in (tf.resource, tf.variant, tf.string) or value not in self._entries:
            return 0
        whole, layout = self._entries[value] * value.dtype.size, self._facts[value].layout
        placement = self._plan.placement
        if layout == ONCE:
            return whole * first
        if layout == SHARDED:
            return whole / placement.mesh.size
        if (
            layout.by_slice
            and layout != PARTIAL
            and (layout.kind == "split" or self._has_rows(value))
        ):
            return whole * max(
                1 / placement.count, math.ceil(self._rows / placement.count) / self._rows
            )
        return whole

    def _has_rows(self, value: Value) -> bool:
        return len(self._facts[value].dims or ()) > 2

    def _count(self, value: Value) -> int:
        """One whose size only the running graph knows is taken to be as large as an input."""
        dims = self._facts[value].dims
        if value.node is None or (dims is not None and all(map(self._is_known, dims))):
            return math.prod(self._shapes.shape(value))
        largest = max([self._rows, *(self._entries.get(one, 0) for one in value.node.inputs)])
        return largest if dims is None else min(largest, math.prod(self._shapes.shape(value)))

    def _is_known(self, size: Size) -> bool:
        if not isinstance(size, Polynomial):
            return isinstance(size, int)
        symbols = (symbol for factors, _ in size.terms for symbol in factors)
        return all(symbol.value is None or symbol.value in self._given for symbol in symbols)


def _is_a_view(node: Node) -> bool:
    return node.op in _VIEWS or node.operation.role == "identity"


def _works_in_place(step: Node | Stage) -> bool:
    """Whether it can write its result over an input that nothing else needs."""
    if isinstance(step, Stage):
        return True
    return step.operation.axes == "bias_add" or (
        step.operation.axes == "elementwise" and not step.inputs[1:]
    )
