"""Running a device's slices one after the other, with the result of the whole batch.

The slices' work is cut into stages, wherever something needs all of them, as batch norm's sums do.
A stage is a loop over the slices. What it needs of an earlier stage is either kept for all slices,
or computed again:

- The forward pass hands its tensors on from stage to stage, and so does the backward pass.
- What the forward pass hands on at every third stage is kept until the backward pass.
- From those checkpoints, or from the batch, the backward pass computes its activations again.

So a step without batch norm is one loop, and a contrastive loss keeps only its embeddings.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import tensorflow as tf

from samestep.graph.nodes import JOIN, Function, Node, Value
from samestep.partition.plan import dependencies
from samestep.partition.plan.decisions import Record
from samestep.partition.shapes.facts import REPLICATED

_STAGES_FOR_A_CHECKPOINT = 3  # More would save memory, and cost time.
_FEW_ENTRIES = 8


@dataclass(eq=False)
class Stage:
    nodes: list[Node] = field(default_factory=list)  # They run for each slice.
    exchanges: list[Node] = field(default_factory=list)  # The loop adds up or joins their inputs.
    reads: list[Value] = field(default_factory=list)  # Each is a list with an item for each slice.
    keeps: list[Value] = field(default_factory=list)
    frees: list[Value] = field(default_factory=list)  # Of the reads, those that it is the last of.
    results: list[Value] = field(default_factory=list)  # Whole tensors, the same for each slice.
    measured: list[Value] = field(default_factory=list)  # Those whose shapes are needed later.


@dataclass
class Schedules:
    """For each function that is not inside a stage: its stages, and the nodes between them."""

    steps: dict[Function, list[Node | Stage]] = field(default_factory=dict)
    passing: set[Value] = field(default_factory=set)  # Kept only for later stages of one function.


def schedule(record: Record, function: Function, into: Schedules | None = None) -> Schedules:
    into = into or Schedules()
    into.steps[function] = steps = _Scheduler(record, function, into.passing).steps()
    for step in steps:
        for inner in step.functions if isinstance(step, Node) else ():
            schedule(record, inner, into)
    return into


def has_slices(record: Record, node: Node) -> bool:
    """Whether a loop or a branch works on any slice's own tensor."""
    inner = (value for function in node.functions for n in function.walk() for value in n.outputs)
    return any(record.facts[v].layout.by_slice for v in (*node.uses(), *node.outputs, *inner))


class _Scheduler:
    def __init__(self, record: Record, function: Function, passing: set[Value]) -> None:
        self._record, self._passing = record, passing
        nodes = dependencies.alive(record, function)
        self._own = set(nodes)
        self._tensors = {node: dependencies.tensors(record, node) for node in nodes}
        self._measured = {node: dependencies.measured(record, node) for node in nodes}
        self._inner: set[Node] = set()  # The nodes that run for each slice.
        self._before: dict[Node, list[Node]] = {}
        self._early: dict[Node, int] = {}  # The first stage in which, or after which, it can run.
        for node in nodes:
            self._add(node)
        # These stand for the function's end, which needs its outputs and its effects.
        ends = [Node("NoOp", "return", [value]) for value in function.outputs]
        ends += (Node("NoOp", "return", [], after=[node]) for node in nodes if node.has_effect)
        for end in ends:
            self._tensors[end] = dependencies.tensors(record, end)
            self._measured[end] = dependencies.measured(record, end)
            self._add(end)
        self._nodes = [*nodes, *ends]

    def steps(self) -> list[Node | Stage]:
        levels = self._levels()
        first = self._first_needed(levels, lambda _: True)
        stages = [Stage() for _ in range(max(levels.values(), default=-1) + 1)]
        between: dict[int, list[Node]] = defaultdict(list)
        for node in self._nodes:
            if node in self._inner:
                stages[first[node]].nodes.append(node)
            elif node in self._own:
                between[levels[node]].append(node)
                if self._joins_slices(node):
                    stages[levels[node]].exchanges.append(node)
        self._supply(stages, first, levels)
        steps: list[Node | Stage] = [*between[-1]]
        for number, stage in enumerate(stages):
            steps += [stage] * bool(stage.nodes or stage.exchanges)
            steps += between[number]
        return steps

    # Which nodes run for each slice.

    def _add(self, node: Node) -> None:
        values = *self._tensors[node], *self._measured[node]
        before = [value.node for value in values if value.node in self._own and value.node]
        is_a_gather = node in self._record.in_each_slice  # Its order only saves memory.
        before += (one for one in node.after if not (is_a_gather and one in self._inner))
        self._before[node] = list(dict.fromkeys(before))
        if node in self._own and (self._is_a_slices(node) or self._goes_along(node)):
            self._inner.add(node)
        self._early[node] = self._earliest(node, self._early)

    def _is_a_slices(self, node: Node) -> bool:
        record, decision = self._record, self._record.decisions[node]
        if node.functions:
            return not (decision.shared or node.has_effect) and has_slices(record, node)
        if node in record.in_each_slice or node.operation.role == "exchange":
            return node in record.in_each_slice
        values = *self._tensors[node], *node.outputs
        return decision.runs.by_slice or any(record.facts[v].layout.by_slice for v in values)

    def _goes_along(self, node: Node) -> bool:
        """Arithmetic on a slice's shapes is repeated for each slice, or it would end the stage."""
        record, before = self._record, self._before[node]
        if node.functions or node.is_stateful or node.operation.role in ("move", "exchange"):
            return False
        if node.op == JOIN or record.decisions[node].runs != REPLICATED:
            return False
        shapes = [record.facts[value].static_shape for value in node.outputs]
        is_small = all(
            own is not None and len(own) < 2 and sum(own) <= _FEW_ENTRIES for own in shapes
        )
        others = [one for one in before if one not in self._inner]
        is_small |= all(value.dtype == tf.variant for value in node.outputs)  # A loop's counts.
        return is_small and len(others) < len(before) and all(self._early[x] < 0 for x in others)

    def _joins_slices(self, node: Node) -> bool:
        if node in self._inner or node.operation.role != "exchange":
            return False
        return node.op == "_SumOnDevice" or self._record.facts[node.inputs[0]].layout.by_slice

    # In which stage each runs.

    def _gap(self, earlier: Node, node: Node) -> int:
        return int(earlier not in self._inner and (node in self._inner or self._joins_slices(node)))

    def _earliest(self, node: Node, levels: Mapping[Node, int]) -> int:
        least = 0 if node in self._inner or self._joins_slices(node) else -1
        return max([least, *(levels[one] + self._gap(one, node) for one in self._before[node])])

    def _levels(self) -> dict[Node, int]:
        """What has a choice of stages takes the one that computes its inputs in any case."""
        late = dict.fromkeys(self._nodes, max(self._early.values(), default=-1))
        for node in reversed(self._nodes):
            for one in self._before[node]:
                late[one] = min(late[one], late[node] - self._gap(one, node))
        sure = self._first_needed(self._early, lambda node: self._early[node] == late[node])
        levels, best = dict[Node, int](), dict[Node, int]()
        for node in self._nodes:
            near = max((best[one] for one in self._before[node] if one in self._inner), default=-1)
            levels[node] = self._earliest(node, levels)
            if node in self._inner:
                best[node] = sure.get(node, near)
            else:
                levels[node] = max(levels[node], min(near, late[node]))
        return levels

    def _first_needed(
        self, levels: Mapping[Node, int], counts: Callable[[Node], bool]
    ) -> dict[Node, int]:
        """For the slices' nodes, the first stage after which a node that counts needs them."""
        first: dict[Node, int] = {}
        for node in reversed(self._nodes):
            own = first.get(node) if node in self._inner else levels[node] if counts(node) else None
            for one in self._before[node] if own is not None else ():
                if one in self._inner and own is not None:
                    first[one] = min(first.get(one, own), own)
        return first

    # What each stage gets from those before it.

    def _supply(self, stages: list[Stage], first: dict[Node, int], levels: dict[Node, int]) -> None:
        backward, deadlines = self._backward(), self._deadlines(levels)
        forward = self._forward(backward)
        costly = [
            number
            for number, stage in enumerate(stages)
            if any(
                leaf.operation.cost for n in stage.nodes if n not in backward for leaf in n.leaves()
            )
        ]
        marks = costly[_STAGES_FOR_A_CHECKPOINT - 1 :: _STAGES_FOR_A_CHECKPOINT]
        position = {node: i for i, node in enumerate(self._nodes)}
        checkpoints, last_read = set[Value](), dict[Value, Stage]()
        for number, stage in enumerate(stages):
            users = [*stage.nodes, *stage.exchanges]
            ahead = [node for node in stage.nodes if node in forward]
            handed = {
                v for n in (*ahead, *stage.exchanges) for v in self._origins(self._tensors[n])
            }
            nodes, pending = set(stage.nodes), [v for node in users for v in self._tensors[node]]
            while pending:
                value = pending.pop()
                maker = value.node if value.node in self._inner else None
                if maker in nodes or value in stage.reads:
                    continue
                if maker is None:
                    stage.reads += [value] * self._is_a_list(value)
                    continue
                is_repeated = maker in self._record.in_each_slice
                if not is_repeated and not self._record.facts[value].layout.by_slice:
                    continue
                is_kept = value in checkpoints or value in handed or maker in backward
                if deadlines.get(maker, number) < number or (is_kept and not self._is_free(maker)):
                    stage.reads.append(value)
                    last_read[value] = stage
                    if any(first[maker] <= mark < number for mark in marks):
                        checkpoints.add(value)
                else:
                    nodes.add(maker)
                    pending += self._tensors[maker]
            stage.nodes = sorted(nodes, key=position.__getitem__)
        self._export(stages, first, last_read)

    def _export(
        self, stages: list[Stage], first: dict[Node, int], last_read: dict[Value, Stage]
    ) -> None:
        facts = self._record.facts
        outside = [n for n in self._nodes if n not in self._inner and not self._joins_slices(n)]
        leaving = {
            v: None for node in outside for v in self._tensors[node] if v.node in self._inner
        }
        for value in last_read | leaving:
            if value.node and facts[value].layout.by_slice:
                stages[first[value.node]].keeps.append(value)
                if value not in leaving and value.dtype != tf.variant:
                    last_read[value].frees.append(value)
                    self._passing.add(value)
        for value in dict.fromkeys(v for own in self._tensors.values() for v in own):
            is_ours = value.node in self._inner and value.node not in self._record.in_each_slice
            if is_ours and value.node and not facts[value].layout.by_slice:
                stages[first[value.node]].results.append(value)
        for value in dict.fromkeys(v for own in self._measured.values() for v in own):
            if value.node in self._inner and value.node:
                stages[first[value.node]].measured.append(value)

    def _is_a_list(self, value: Value) -> bool:
        """Of a tensor that no stage of this function makes."""
        return (
            self._record.facts[value].layout.by_slice and value not in self._record.given_by_device
        )

    def _is_free(self, node: Node) -> bool:
        """Whether it takes no work to do again, since it only passes on or cuts out a tensor."""
        passes_on = node.op in ("_Same", "_Turn", "_Scatter") or node.operation.role == "identity"
        return passes_on or node in self._record.in_each_slice

    def _origins(self, values: list[Value]) -> list[Value]:
        found = []
        for value in values:
            is_free = value.node in self._inner and value.node and self._is_free(value.node)
            found += self._origins(self._tensors[value.node]) if is_free and value.node else [value]
        return found

    def _backward(self) -> set[Node]:
        found: set[Node] = set()
        for node in self._nodes:
            makers = (value.node for value in self._tensors[node])
            if node.is_of_a_gradient or not found.isdisjoint(makers):
                found.add(node)
        return found

    def _forward(self, backward: set[Node]) -> set[Node]:
        """The others, without the small ones that only the backward pass needs."""
        found: set[Node] = set()
        for node in reversed(self._nodes):
            matters = node not in self._inner or any(leaf.operation.cost for leaf in node.leaves())
            if node not in backward and (matters or node in found):
                found.update([node, *self._before[node]])
        return found - backward

    def _deadlines(self, levels: Mapping[Node, int]) -> dict[Node, int]:
        """The last stage in which a node that reads a variable can be repeated."""
        found: dict[Node, int] = {}
        for node in reversed(self._nodes):
            own = found.get(node) if node in self._inner else levels[node]
            if own is not None and node in self._own and node not in self._record.in_each_slice:
                for one in node.after:
                    found[one] = min(found.get(one, own), own)
        return {node: stage for node, stage in found.items() if node.is_stateful}
