"""Follows a result that a trade of rows has changed back to the first op that changed."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from samestep.check.evidence import Cause
from samestep.check.probe.measure.chains import DIVISIONS
from samestep.check.probe.measure.gradients import is_stock
from samestep.check.probe.trace.flow import Flow, upstream
from samestep.check.probe.trace.record import Node, Value, operation

Run = dict[Value, Any]  # the tensors of one replay

MARGIN = 30  # times what reordering the rows does, which is only one sample of the rounding
_FINER = 64  # a change may start this much smaller than it ends
_JOINS = ("Pack", "ConcatV2")


def is_numeric(value: Value) -> bool:
    dtype = value.dtype
    return value.tensor is not None and (dtype.is_floating or dtype.is_integer or dtype.is_bool)


def arrays(values: list[Value], run: Run) -> list[Any]:
    return [run.get(value, value.tensor).numpy().astype("float64") for value in values]


def distance(old: Any, new: Any, size: float = 0.0) -> float:
    if old.shape != new.shape:
        return 1.0
    with np.errstate(invalid="ignore"):
        size = size or max(float(np.linalg.norm(old)), float(np.linalg.norm(new)))
        return float(np.linalg.norm(new - old)) / (size or 1.0)


def change(old: list[Any], new: list[Any], summed: bool) -> float:
    """0 if the lanes hold the same numbers between them as before, or perhaps the same sum."""
    before, after = (np.sort(np.concatenate([a.ravel() for a in side])) for side in (old, new))
    found = distance(before, after)
    if summed and len({array.shape for array in old + new}) == 1:
        size = float(np.linalg.norm(np.abs(old).sum(0)))
        found = min(found, distance(np.sum(old, 0), np.sum(new, 0), size))
    return found


def twins(flow: Flow, values: set[Value]) -> dict[Node, list[Node]]:
    """For each op that every lane runs, that op in each of the lanes."""
    alike: dict[object, dict[int, list[Node]]] = {}
    for node in flow.nodes:
        origin = node.origin
        in_lane = origin.replica is not None or not flow.in_strategy
        if in_lane and values.intersection(node.outputs):
            key = node.kind, origin.line, origin.owner, "backward" in origin.tags
            alike.setdefault(key, {}).setdefault(node.lane, []).append(node)
    return {
        node: list(group)
        for lanes in alike.values()
        if len(lanes) == len(flow.batches) and len(set(map(len, lanes.values()))) == 1
        for group in zip(*lanes.values(), strict=True)
        for node in group
    }


@dataclass
class Runs:
    flow: Flow
    twins: dict[Node, list[Node]]
    before: Run
    traded: Run
    reordered: Run
    rounding: float

    def cause(self, results: list[Value]) -> Cause | None:
        """The earliest op from which changed values lead to the results, if it is not rounding."""
        batch = {value for each in self.flow.batches.values() for value in each.values}
        changed: dict[Node, Value] = {}
        pending, seen = results[:], batch.copy()
        while pending:
            value = pending.pop()
            if value in seen or value.node is None or not self.flow.lanes_behind(value):
                continue
            group = self._in_each_lane(value)
            seen.update(group)
            passes_on = value not in self.before or value.kind in _JOINS
            if passes_on or self._has_changed(group):
                pending += [source for v in group if v.node for source in v.node.sources]
                if not passes_on:
                    changed[group[0].node or value.node] = group[0]
        node = next((node for node in self.flow.nodes if node in changed), None)
        if node is None or "batch norm" in node.origin.tags or self._is_rounding(node):
            return None
        return self._describe(node, changed[node])

    def _in_each_lane(self, value: Value) -> list[Value]:
        assert value.node
        position = value.node.outputs.index(value)
        return [node.outputs[position] for node in self.twins.get(value.node, [value.node])]

    def _has_changed(self, group: list[Value]) -> bool:
        old, new, control = (arrays(group, r) for r in (self.before, self.traded, self.reordered))
        summed = bool(group[0].node and "backward" in group[0].node.origin.tags)
        summed |= not self.flow.has_rows(group[0])
        noise = MARGIN * change(old, control, summed)
        return change(old, new, summed) > noise + self.rounding / _FINER

    def _is_rounding(self, node: Node) -> bool:
        """Whether it only adds numbers that nearly cancel, or got the same inputs as before."""
        if "backward" in node.origin.tags and node.outputs[0].dtype.size == 2:
            return True  # a lane's sum in 16 bits can underflow, which `fp16-underflow` judges
        if node.kind in ("Add", "AddV2", "AddN", "Sub") and node.outputs[0].size == 1:
            return True
        sources = [value for value in node.sources if self.flow.lanes_behind(value)]
        if not all(value in self.before for value in sources):
            return False
        pairs = zip(arrays(sources, self.before), arrays(sources, self.traded), strict=True)
        others = [n for n in self.twins.get(node, []) if n is not node]
        return not others and all(distance(*pair) <= self.rounding / _FINER for pair in pairs)

    def _describe(self, node: Node, result: Value) -> Cause:
        flow, origin = self.flow, node.origin
        place = origin.place if origin.line == origin.launch else origin.line
        cause = Cause("other", node.kind, list(result.shape), place, is_stock(node))
        rows = flow.batches[node.lane].rows if node.lane in flow.batches else math.inf
        total = sum(batch.rows for batch in flow.batches.values())
        data = [value for value in node.sources if flow.lanes_behind(value)]
        fixed = [v for v in node.sources if v not in data and not v.weighted and v.size >= rows]
        gathered = any(
            flow.covers_all_lanes([v]) and len(v.shape) > 1 and v.shape[-1] % total == 0
            for v in data
        )

        def axes_of_rows(value: Value) -> int:
            return sum(size % rows == 0 for size in value.shape)

        if gathered and (fixed or node.kind == "MatrixDiagPartV3"):
            cause.kind = "positions"
            makers = [value.node for value in upstream(fixed) if value.node and value.size >= rows]
            if makers and makers[-1].origin.line != origin.line:
                cause.place, cause.seen_at = makers[-1].origin.line, place
        elif len(data) == 2 and all(map(axes_of_rows, data)) and axes_of_rows(result) > 1:
            if operation(node.kind).cost or result.size > max(value.size for value in data):
                cause.kind = "pairs"
        elif node.kind == "Mean" or (node.kind in DIVISIONS and len(data) == 1):
            cause.kind = "mean"
        if result.weighted and result.size == 1:
            counts = [_count(twin) for twin in self.twins.get(node, [])]
            cause.counts = [count for count in counts if count is not None]
        return cause


def _count(node: Node) -> float | None:
    """What a mean or a division divides by, if no weight has a part in that."""
    if node.kind in DIVISIONS and not node.inputs[1].weighted:
        return float(node.inputs[1].floats().item())
    return float(node.inputs[0].size) if node.kind == "Mean" else None
