"""Sharded weights (ZeRO stage 3): each is gathered just before its use, and dropped after it.

The order is what saves the memory. Left to itself, TensorFlow would gather all weights at once,
keep them for the backward pass, and sum the gradients only when the optimizer asks for them.
"""

import dataclasses
from collections import defaultdict

from samestep.graph.nodes import Function, Node, Value
from samestep.partition.placement import Placement
from samestep.partition.plan import dependencies
from samestep.partition.plan.decisions import Decision, Record
from samestep.partition.shapes.facts import REPLICATED, SHARDED


def just_in_time(record: Record, function: Function, placement: Placement) -> None:
    """With micro-batches, each gathers the weights anew, and hands in its own gradients."""
    for node in function.nodes:
        for inner in node.functions:
            just_in_time(record, inner, placement)
    _Gatherer(record, function, placement).rewrite()


class _Gatherer:
    def __init__(self, record: Record, function: Function, placement: Placement) -> None:
        self._record, self._function, self._in_loops = record, function, placement.loops
        # A GPU gathers one layer ahead, beside its work. A CPU would gain nothing by that.
        self._behind = slice(-2, -1) if placement.mesh.on_gpus else slice(-1, None)
        self._of_weights: set[Value] = set()  # The gathered ones, and what is made of them alone.
        self._copies: dict[tuple[Value, bool], Value] = {}  # For the forward or backward pass.
        self._users: list[Node] = []
        self._sums: list[Node] = []

    def rewrite(self) -> None:
        record, function = self._record, self._function
        nodes, alive = function.nodes, set(dependencies.alive(record, function))
        sums: dict[Node | None, list[Node]] = defaultdict(list)
        for node in nodes:
            if node.op == "_ReduceScatter" and node in alive and node.inputs[0].node in alive:
                sums[node.inputs[0].node].append(node)
        moved, function.nodes = {node for own in sums.values() for node in own}, []
        for node in (node for node in nodes if node not in moved):
            uses_weights = not node.functions and not self._of_weights.isdisjoint(node.inputs)
            if node.op == "_AllGather" or (uses_weights and self._only_reshapes_weights(node)):
                self._of_weights.update(node.outputs)
            elif uses_weights and node in alive and record.decisions[node].runs.by_slice:
                node.inputs = [self._copy(value, node.is_of_a_gradient) for value in node.inputs]
                self._users += [node] * bool(node.operation.cost)
            function.nodes.append(node)
            for one in sums[node]:
                self._sum(one)

    def _only_reshapes_weights(self, node: Node) -> bool:
        is_plain = not node.is_stateful and node.operation.role not in ("move", "exchange")
        is_whole = self._record.decisions[node].runs == REPLICATED
        return (
            is_plain and is_whole and not any(self._record.facts[v].from_batch for v in node.inputs)
        )

    def _copy(self, value: Value, backward: bool) -> Value:
        record, old = self._record, value.node
        if old is None or value not in self._of_weights:
            return value
        if (value, backward) not in self._copies:
            inputs = [self._copy(one, backward) for one in old.inputs]
            new = dataclasses.replace(old, inputs=inputs, outputs=[], after=list(old.after))
            if old.op == "_AllGather":
                new.after += [*self._users[self._behind], *self._sums[self._behind]]
            record.decisions[new] = record.decisions[old]
            for output in old.outputs:
                self._copies[output, backward] = self._like(output, new)
            self._add(new)
        return self._copies[value, backward]

    def _sum(self, node: Node) -> None:
        self._sums.append(node)
        self._add(node)
        if self._in_loops:
            total = node.outputs.pop()
            over_slices = Node(
                "_SumOnDevice", node.name, [self._like(total, node)], source=node.source
            )
            over_slices.adopt(total)
            self._record.decisions[over_slices] = Decision(SHARDED, [SHARDED])
            self._function.nodes.append(over_slices)

    def _like(self, value: Value, node: Node) -> Value:
        new = node.add_output(value.dtype, value.shape)
        self._record.facts[new], self._record.home[new] = self._record.facts[value], self._function
        return new

    def _add(self, node: Node) -> None:
        self._function.nodes.append(node)
        if self._in_loops:
            self._record.in_each_slice.add(node)
