"""What a plan costs: the bytes that it moves, and each device's share of the arithmetic.

A size that only the running graph knows, such as that of picked rows, is taken to be the batch's.
A loop whose condition does not show its iterations has those of the loop before, as a gradient's
does. Of a branch, the dearest alternative counts.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

import tensorflow as tf

from samestep import callers
from samestep.graph.nodes import Function, Node, Value
from samestep.partition.placement import Placement
from samestep.partition.plan.decisions import Record
from samestep.partition.shapes.facts import ONCE, SHARDED, Layout
from samestep.partition.shapes.sizes import UNKNOWN, Polynomial, Size, Symbol

_KINDS = {
    "_Gather": "gather",
    "_Reduce": "gather",
    "_AllGather": "gather",
    "_Sum": "sum",
    "_ReduceScatter": "sum",
    "_SumPieces": "sum",
    "_Scatter": "scatter",
    "_Broadcast": "broadcast",
}


@dataclass(frozen=True)
class Move:
    """A tensor that passes between devices."""

    kind: str  # "gather", "sum", "scatter" or "broadcast".
    cause: str
    bytes: float  # Of the whole tensor, times the iterations of the loops around it.
    node: Node  # In the plan.
    with_caller: bool  # It is an argument on its way in, or a result on its way out.

    @property
    def line(self) -> str:
        return line_of(self.node)


@dataclass(frozen=True)
class Work:
    """An operation's arithmetic."""

    flops: float  # On one device, times the iterations of the loops around it.
    shares: tuple[float, ...]  # The part of that which each replica does. Each may do all of it.
    is_split: bool
    on_batch: bool  # Not so for work on weights or their gradients, such as Muon's.
    cause: str  # Why it is not split.
    node: Node

    @property
    def line(self) -> str:
        return line_of(self.node)


def line_of(node: Node) -> str:
    """The user's line that made a node, as "file:line". It is empty if there is none."""
    frames = callers.of_operation(node.source)
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else ""


@dataclass
class Estimate:
    replicas: int
    moves: list[Move] = field(default_factory=list)
    # The operations that have a cost in the table. If none of those is on the batch, all that are.
    work: list[Work] = field(default_factory=list)

    @classmethod
    def of(
        cls,
        function: Function,
        record: Record,
        placement: Placement,
        unused: Collection[Node],
        rows: int,
        shapes: Mapping[Value, Sequence[int | None]],
    ) -> "Estimate":
        for everything in (False, True):
            counter = Counting(record, placement, unused, rows, shapes, everything)
            estimate = counter.count(function, 1)
            if estimate.flops:
                break
        return estimate

    @property
    def flops(self) -> float:
        """Of the work on the batch."""
        return sum(one.flops for one in self.work if one.on_batch)

    @property
    def shares(self) -> list[float]:
        """Each replica's part of the work on the batch. What all repeat counts for each of them."""
        work, total = [one for one in self.work if one.on_batch], self.flops or 1
        return [sum(w.flops * w.shares[i] for w in work) / total for i in range(self.replicas)]

    @property
    def split(self) -> float:
        """The part of the work on the batch that is split."""
        return sum(w.flops for w in self.work if w.on_batch and w.is_split) / (self.flops or 1)

    @property
    def gathers(self) -> list[Move]:
        """Those of the batch's rows, which a step needs only if its rows mix."""
        return [move for move in self.moves if move.node.op == "_Gather" and not move.with_caller]


@dataclass
class Counting:
    record: Record
    placement: Placement
    unused: Collection[Node]
    rows: int
    shapes: Mapping[Value, Sequence[int | None]]
    everything: bool  # Whether an operation without a cost counts, by the size of its tensors.
    _last_count: int = 0

    def count(self, function: Function, times: float) -> Estimate:
        total = Estimate(self.placement.mesh.size)
        for node in function.nodes:
            if node in self.unused:
                continue
            if node.functions:
                repeats = self.iterations(node.functions[0]) if node.op == "While" else 1
                parts = [self.count(inner, times * repeats) for inner in node.functions]
                if node.op != "While":
                    parts = [max(parts, key=lambda part: (part.flops, len(part.moves)))]
                for part in parts:
                    total.moves += part.moves
                    total.work += part.work
            elif node.op in _KINDS:
                total.moves += self._move(node, times)
            elif node.operation.cost or (self.everything and self._computes(node)):
                total.work.append(self._work(node, times))
        return total

    def _computes(self, node: Node) -> bool:
        return node.operation.axes is not None and any(
            self.record.facts[value].from_batch and self.record.facts[value].dims
            for value in node.inputs
        )

    def _move(self, node: Node, times: float) -> list[Move]:
        decision, value = self.record.decisions[node], node.inputs[0]
        fact, own = self.record.facts[value], self.placement
        if node.op == "_Scatter" and fact.layout != ONCE:  # Each device cuts its own copy.
            return []
        if own.count == 1:
            return []
        size = 0 if value.dtype in (tf.variant, tf.resource) else math.prod(self.shape(value))
        with_caller = decision.to_host or value in self.record.arguments
        kind, cause = _KINDS[node.op], decision.cause
        return [Move(kind, cause, times * size * value.dtype.size, node, with_caller)]

    def _work(self, node: Node, times: float) -> Work:
        decision, cost = self.record.decisions[node], node.operation.cost
        inputs, outputs = (list(map(self.shape, own)) for own in (node.inputs, node.outputs))
        flops = cost(inputs, outputs) if cost else max(map(math.prod, (*inputs, *outputs)))
        on_batch = any(self.record.facts[value].from_batch for value in node.inputs)
        shares, runs = self._shares(decision.runs), decision.runs
        is_split = runs.kind in ("split", "local") and self.placement.count > 1
        return Work(flops * times, shares, is_split, on_batch, decision.cause, node)

    def _shares(self, runs: Layout) -> tuple[float, ...]:
        placement, mesh = self.placement, self.placement.mesh
        if runs == ONCE:  # On the first device of each worker.
            return tuple(float(i % len(mesh.devices) == 0) for i in range(mesh.size))
        if not runs.by_slice:
            return (1 / mesh.size if runs == SHARDED else 1.0,) * mesh.size
        exact = isinstance(runs.rows, int) or runs.rows == self.record.batch
        rows = self._number(runs.rows) if exact and runs.kind == "split" else placement.count
        if runs.kind == "partial":
            return tuple(float(len(placement.slices_of(i))) for i in range(mesh.size))
        return tuple(own / rows for own in placement.rows_of_each_replica(rows))

    def iterations(self, condition: Function) -> int:
        limits = [self.record.facts[n.inputs[1]] for n in condition.nodes if n.op == "Less"]
        known = [f.contents.item() for f in limits if f.contents is not None and f.dims == ()]
        counts = (self._number(limit) for limit in known if limit is not UNKNOWN)
        self._last_count = min((n for n in counts if n >= 0), default=self._last_count or self.rows)
        return self._last_count

    def shape(self, value: Value) -> list[int]:
        sizes = self.record.facts[value].dims
        return [self.rows] if sizes is None else [max(0, self._number(size)) for size in sizes]

    def _number(self, size: Size) -> int:
        if not isinstance(size, Polynomial):
            return size if isinstance(size, int) else self.rows
        return sum(c * math.prod(map(self._symbol, factors)) for factors, c in size.terms)

    def _symbol(self, symbol: Symbol) -> int:
        shape = self.shapes.get(symbol.value, ()) if symbol.value else ()
        return (shape[symbol.axis] if symbol.axis < len(shape) else None) or self.rows
