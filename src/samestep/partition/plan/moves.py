"""Making every change of layout a node, so that each node gets its inputs as it needs them.

    _Gather         split to once: the slices' rows are joined on the first device
    _Scatter        whole to split: each slice gets its rows
    _Broadcast      once to replicated
    _Sum            partial to replicated: the all-reduce
    _Addend         whole to partial: one slice gets the tensor, and the others zeros
    _Reduce         ends a reduction other than a sum, such as a maximum, on the first device
    _ReduceScatter  partial to sharded
    _AllGather      sharded to replicated
    _Piece          replicated to sharded
    _SumPieces      ends the norm of a sharded tensor, or a look-up in it
    _SumOnDevice    adds up what one device's slices give, such as its own batch statistics
    _Turn           from all the rows that a device was given, to those of its present slice

A move stands in the function that defines its input, so that a loop does not repeat it. Where a
slice can compute its part of a whole tensor, it does that in place of a `_Scatter`.
"""

import dataclasses
from dataclasses import dataclass, field

import tensorflow as tf

from samestep.graph.nodes import CannotSplit, Function, Node, Value
from samestep.partition.plan import splitting
from samestep.partition.plan.decisions import Check, Decision, Record
from samestep.partition.shapes.facts import LOCAL, ONCE, PARTIAL, REPLICATED, SHARDED, Layout
from samestep.partition.shapes.sizes import Size, same
from samestep.passes import markers

_DEEPEST = 100  # Operations that are done again on a slice's rows, one behind the other.


@dataclass
class Mover:
    record: Record
    scatters_sums: bool  # Whether a sum of which pieces are needed is reduce-scattered.
    groups_meet: bool  # Whether several slices of one device share their batch statistics.
    _moved: dict[tuple[Value, Layout, Size | None], Value] = field(default_factory=dict)
    _operands: dict[Node, list[Value]] = field(default_factory=dict)  # As they were traced.
    _aliases: dict[Value, Value] = field(default_factory=dict)
    _checks: dict[tuple[Function, Check], Node] = field(default_factory=dict)
    _open: list[Function] = field(default_factory=list)  # From the outermost to the present one.

    def __post_init__(self) -> None:
        self.facts, self.decisions = self.record.facts, self.record.decisions

    def insert(self, function: Function) -> None:
        self._body(function)
        caller = Node("NoOp", "return", [])
        self.decisions[caller] = Decision(ONCE, [], cause="the function returns it")
        for i, value in enumerate(function.outputs):
            value = self._aliases.get(value, value)
            if self.facts[value].layout.kind == "split" and (value, ONCE, None) not in self._moved:
                # Rows come together on the host, where they are going anyway.
                result = self._move("_Gather", value, ONCE, caller)
                assert result.node
                self.decisions[result.node].to_host, self._moved[value, ONCE, None] = True, result
            function.outputs[i] = self._take(value, ONCE, caller)

    def _body(self, function: Function) -> None:
        self._open.append(function)
        nodes, function.nodes = function.nodes, []
        for node in nodes:
            decision, self._operands[node] = self.decisions[node], node.inputs
            if node.functions:
                self._control_flow(node, decision)
            elif decision.left_out:
                node.op, node.inputs, node.after = "_Known", [], []
                function.nodes += [node] * bool(node.outputs)
            elif decision.same_as is not None:
                self._alias(node, decision.same_as)
            else:
                self._operation(node, decision, function)

    def _alias(self, node: Node, original: Value) -> None:
        value, original = node.outputs[0], self._aliases.get(original, original)
        if self.facts[value].dims == self.facts[original].dims:
            self._aliases[value] = original
            return
        node.op, node.after, node.outputs = "_Same", [], [value]
        node.inputs = [self._take(original, self.facts[value].layout, node)]
        self._open[-1].nodes.append(node)

    def _operation(self, node: Node, decision: Decision, into: Function, depth: int = 0) -> None:
        reshapes = node.op == "Reshape" or (decision.signature and decision.signature.repeats != 1)
        size = None if reshapes or same(decision.size, 0) else decision.size
        node.inputs = [
            self._take(value, need, node, size, depth)
            for value, need in zip(node.inputs, decision.needs, strict=False)
            if need is not None
        ]
        node.after = [*node.after, *(self._check(one, node, into) for one in decision.checks)]
        if markers.kind(node):
            del node.outputs[1:]
        if self.groups_meet and markers.kind(node) == "group":
            node.inputs = [self._move("_SumOnDevice", node.inputs[0], REPLICATED, node)]
        into.nodes.append(node)
        if decision.runs == SHARDED and (node.operation.role == "norm" or node.op == "GatherV2"):
            self._end_reduction("_SumPieces", node, SHARDED, into)
        elif decision.runs.by_slice and node.outputs and self.facts[node.outputs[0]].layout == ONCE:
            self._end_reduction("_Reduce", node, LOCAL, into)

    def _end_reduction(self, op: str, node: Node, layout: Layout, into: Function) -> None:
        result = node.outputs.pop()
        own = node.add_output(result.dtype, result.shape)
        self.facts[own] = dataclasses.replace(self.facts[result], layout=layout)
        self.record.home[own] = into
        into.nodes.append(move := Node(op, node.name, [own], source=node.source))
        move.adopt(result)
        cause = f"{node.op} goes over all {'rows' if layout == LOCAL else 'pieces'}"
        self.decisions[move] = Decision(self.facts[result].layout, [], cause=cause, reduction=node)

    def _check(self, check: Check, user: Node, into: Function) -> Node:
        if (into, check) not in self._checks:
            shapes = [check.size[0]] if isinstance(check.size, tuple) else []
            inputs = [self._take(shape, REPLICATED, user) for shape in shapes]
            into.nodes.append(node := Node("_Check", user.name, inputs, source=user.source))
            self.decisions[node] = Decision(REPLICATED, [], checks=[check], cause=user.op)
            self._checks[into, check] = node
        return self._checks[into, check]

    def _control_flow(self, node: Node, decision: Decision) -> None:
        layouts = [self.facts[value].layout for value in node.outputs]
        node.inputs = [
            self._take(value, need, node)
            for value, need in zip(node.inputs, decision.needs, strict=True)
            if need is not None
        ]
        for inner in node.functions:
            self._body(inner)
            needs = [REPLICATED] if node.op == "While" and inner is node.functions[0] else layouts
            pairs = zip(inner.outputs, needs, strict=True)
            inner.outputs = [self._take(value, need, node) for value, need in pairs]
            self._open.pop()
        decision.shared = ONCE in layouts or any(
            self._meets(one) for inner in node.functions for one in inner.nodes
        )
        self._open[-1].nodes.append(node)

    def _meets(self, node: Node) -> bool:
        """Whether a device needs the others for it."""
        decision = self.decisions[node]
        return (
            decision.shared
            or decision.runs == ONCE
            or node.operation.role == "exchange"
            or any(self.facts[value].layout == ONCE for value in node.inputs)
        )

    def _take(
        self, value: Value, need: Layout, user: Node, size: Size | None = None, depth: int = 0
    ) -> Value:
        """A value that stands for this one, in a layout that meets the need.

        `size` is that of the split axis in the operation, which the tensor's may not be.
        """
        value = self._aliases.get(value, value)
        fact = self.facts[value]
        if fact.layout == need or (fact.layout, need) == (REPLICATED, ONCE):
            return value
        if need == LOCAL and fact.layout.kind == "split":
            return value
        is_cut = need.kind == "split" and value.dtype != tf.variant and fact.dims is not None
        if not is_cut or size is None or same((fact.dims or ())[need.axis], size):
            size = None
        if (value, need, size) not in self._moved:
            self._moved[value, need, size] = self._changed(value, need, user, size, depth)
        return self._moved[value, need, size]

    def _changed(
        self, value: Value, need: Layout, user: Node, size: Size | None, depth: int
    ) -> Value:
        fact = self.facts[value]
        if fact.empty and need.by_slice and value.node and value.node.operation.role == "empty":
            needs = [REPLICATED] * len(value.node.inputs)
            return self._computed_again(value, need, Decision(need, needs), depth)
        if need == LOCAL or (fact.empty and need.by_slice):
            return self._take(value, REPLICATED, user)
        if need.is_whole:
            return self._whole(value, need, user)
        if need == SHARDED:
            summed = (value, REPLICATED, None) in self._moved
            if fact.layout == PARTIAL and self.scatters_sums and not summed:
                return self._move("_ReduceScatter", value, need, user)
            return self._move("_Piece", self._take(value, REPLICATED, user), need, user)
        if need == PARTIAL:
            return self._move("_Addend", self._take(value, REPLICATED, user), need, user)
        if value.node in self._operands and size is None and depth < _DEEPEST:
            assert value.node
            if decision := splitting.again(self.record, value, self._operands[value.node], need):
                return self._computed_again(value, need, decision, depth)
        if value.dtype == tf.variant or fact.dims is None:
            raise CannotSplit("a loop or a branch has kept rows that are not split alike", user)
        # What only the first device has is cut there, so that no more than a slice is sent.
        return self._move("_Scatter", self._take(value, ONCE, user), need, user, size)

    def _whole(self, value: Value, need: Layout, user: Node) -> Value:
        layout = self.facts[value].layout
        if layout == LOCAL or (value.dtype == tf.variant and not layout.is_whole):
            raise CannotSplit("a loop or a branch needs all rows of what it has kept", value.node)
        if layout in (PARTIAL, SHARDED):
            if need == ONCE:
                return self._take(value, REPLICATED, user)
            return self._move("_Sum" if layout == PARTIAL else "_AllGather", value, need, user)
        if need == ONCE:
            return self._move("_Gather", value, need, user)
        return self._move("_Broadcast", self._take(value, ONCE, user), need, user)

    def _computed_again(self, value: Value, need: Layout, decision: Decision, depth: int) -> Value:
        old, into = value.node, self._home(value, need.rows)
        assert old
        after = old.after if into is self.record.home[value] else []
        node = Node(old.op, old.name, self._operands[old], old.attrs, after=after, xla=old.xla)
        node.source, self.decisions[node] = old.source, decision
        for output in old.outputs:
            new = node.add_output(output.dtype, output.shape)
            layout = splitting.layout_of(output, decision)
            self.facts[new] = dataclasses.replace(self.facts[output], layout=layout, contents=None)
            self.record.home[new] = into
        self._operation(node, decision, into, depth + 1)
        return node.outputs[value.index]

    def _move(
        self, op: str, value: Value, layout: Layout, user: Node, size: Size | None = None
    ) -> Value:
        into = self._home(value, layout.rows, size or 0)
        into.nodes.append(node := Node(op, user.name, [value], source=user.source))
        result = node.add_output(value.dtype, value.shape)
        fact = self.facts[value]
        self.facts[result] = dataclasses.replace(fact, layout=layout, contents=None)
        self.record.home[result] = into
        if size is None and layout.kind == "split":
            size = (fact.dims or ())[layout.axis]
        cause = _cause(op, user, self.decisions[user])
        self.decisions[node] = Decision(layout, [fact.layout], size=size or 0, cause=cause)
        return result

    def _home(self, value: Value, *sizes: Size) -> Function:
        """The outermost function in which the value and these sizes are all defined."""
        homes = {self.record.home[value]}.union(*map(self.record.homes_of, sizes))
        return next(function for function in reversed(self._open) if function in homes)


def _cause(op: str, user: Node, decision: Decision) -> str:
    if op == "_Gather":
        return decision.cause or f"{user.op} needs all rows of this, or splits it in another way"
    return {
        "_Scatter": "{} runs on each slice's rows",
        "_Broadcast": "{} needs it on every device",
        "_Sum": "{} needs the sum over the batch",
        "_Addend": "{} adds it to a sum over the batch",
        "_ReduceScatter": "{} needs each device's piece of the sum over the batch",
        "_AllGather": "{} needs all pieces",
        "_SumOnDevice": "a device's slices share their batch statistics",
        "_Piece": "{} runs on each device's piece",
    }[op].format("the caller" if user.name == "return" else user.op)
