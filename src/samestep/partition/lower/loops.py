"""Writing a stage: a loop in which a device runs its slices one after the other."""

import functools
from collections.abc import Callable, Sequence

import tensorflow as tf

from samestep.graph.building import Builder, attribute
from samestep.graph.nodes import Exchange, Function, Node, Slice, Value
from samestep.partition.lower import moves
from samestep.partition.lower.scope import HOST, Place, Scope
from samestep.partition.placement import Placement, halves
from samestep.partition.plan.stages import Stage

Write = Callable[[Scope, Sequence[Node]], None]
_NEXT_TURN = "samestep_next_turn"  # The name of a loop's counter.


def write(scope: Scope, stage: Stage, write_nodes: Write, after: Sequence[Node]) -> list[Node]:
    """Return the loops. Devices share one if they exchange sharded weights in it."""
    meets = any(node.operation.role == "exchange" for node in stage.nodes)
    loops = []
    for slices in [scope.slices] if meets else [[one] for one in scope.slices]:
        devices = sorted({one.device for one in slices})
        body = Scope(scope.lowering, scope.source, devices, slices, scope)
        loop = _Loop(scope.on(slices[0]), body.target, slices[0].length)
        body.turn = loop.turn
        _read(scope, body, loop, stage)
        write_nodes(body, stage.nodes)
        for one in slices:
            _hand_on(scope, body, loop, stage, one)
        node = loop.finish(body.on(slices[0]))
        own = {scope.on(device).device for device in devices}
        node.after = [one for one in after if one.device in (*own, "") or one.op != "While"]
        if meets:
            node.device, node.tag = "", Exchange()
        loops.append(node)
    return loops


class _Loop:
    """A While that is being written. Its results can be used at once, and come when it is done."""

    def __init__(self, outer: Builder, body: Function, turns: int | Value) -> None:
        self._outer, self._body, self._condition = outer, body, Function()
        self.node = Node("While", "slices", [], functions=[self._condition, body])
        # With 1, TensorFlow would keep it on one device. The counter holds the next turn back.
        self.node.attrs = {"parallel_iterations": attribute(2)}
        self.node.device, self.node.tag = outer.device, outer.tag
        self._then: list[Callable[[], object]] = []
        self.turn = self.carry(outer.constant(0), lambda turn: turn)[0]
        test = Builder(self._condition, outer.device).op("Less", self._condition.inputs[0], turns)
        self._condition.outputs = [test]

    def carry(self, start: Value, change: Callable[[Value], Value]) -> tuple[Value, Value]:
        """Add a loop variable. Return its value in the body, and that after the loop."""
        self.node.inputs.append(start)
        self._condition.add_input(start.dtype)
        inside = self._body.add_input(start.dtype)
        self._body.outputs.append(change(inside))
        return inside, self.node.add_output(start.dtype)

    def then(self, action: Callable[[], object]) -> None:
        """For what writes nodes that use the loop's results."""
        self._then.append(action)

    def finish(self, inner: Builder) -> Node:
        counter = inner.node("AddV2", self.turn, 1)
        counter.name, self._body.outputs[0] = _NEXT_TURN, counter.outputs[0]
        self._outer.function.nodes.append(self.node)
        for action in self._then:
            action()
        return self.node


def finish_each_turn_first(function: Function) -> None:
    """After pruning: a slice starts only when the one before has ended, and freed its memory."""
    for loop in function.walk():
        body = loop.functions[1] if loop.op == "While" else None
        counter = body and body.outputs and body.outputs[0].node
        if body and counter and counter.name == _NEXT_TURN:
            ends = [value.node for value in body.outputs[1:] if value.node]
            ends += (node for node in body.nodes if node.has_effect)
            counter.after = list(dict.fromkeys(ends))
            body.sort()


def _holder(scope: Scope, value: Value, one: Slice) -> Place:
    """Where the list of a tensor is. One for a later stage waits in the host's memory."""
    is_passing = value in scope.lowering.plan.schedules.passing
    stays = value.dtype == tf.variant or (value.dtype.is_floating and not is_passing)
    return HOST if scope.placement.mesh.on_gpus and not stays else one


def _read(scope: Scope, body: Scope, loop: _Loop, stage: Stage) -> None:
    for one in body.slices:
        for value in stage.reads:
            on = body.on(_holder(scope, value, one))

            def item_of(items: Value, on: Builder = on, value: Value = value) -> Value:
                return on.op("TensorListGetItem", items, loop.turn, -1, element_dtype=value.dtype)

            if value in stage.frees:
                items, _ = loop.carry(scope.tensor(value, one), lambda items: items)
                item = item_of(items)
                assert item.node
                nothing = on.constant("" if value.dtype == tf.string else 0, value.dtype)
                emptied = on.op("TensorListSetItem", items, loop.turn, nothing, after=[item.node])
                body.target.outputs[-1] = emptied
            else:
                item = item_of(scope.tensor(value, one))
            body.keep(value, one, item if on.tag else body.on(one).op("Identity", item))


def _hand_on(scope: Scope, body: Scope, loop: _Loop, stage: Stage, one: Slice) -> None:
    for value in stage.keeps:
        holder = _holder(scope, value, one)
        items = _collect(scope.on(holder), body.on(holder), loop, body.tensor(value, one), one)
        scope.keep(value, one, items)
    if one == scope.first_slice(one.device):
        for value in stage.results:
            scope.keep(value, one.device, _last(scope.on(one), loop, body.tensor(value, one)))
        for value in stage.measured:
            shape = body.on(one).op("Shape", body.tensor(value, one))
            scope.measured[value, one.device] = _last(scope.on(one), loop, shape)
    trees: dict[Node, Value] = {}
    for node in stage.exchanges:
        part = moves.part(body, node, one)
        if (axis := moves.axis_to_join(scope, node)) is not None:
            _join(scope, body, loop, node, one, part, axis)
        elif scope.placement.virtual and node.op != "_SumOnDevice":
            trees[node] = part
        else:
            zero = scope.on(one).constant(0, part.dtype)
            total = loop.carry(zero, functools.partial(body.on(one).op, "AddV2", part))[1]
            scope.parts[node, one] = {one: total}
    if trees:
        _add_in_a_tree(scope, body, loop, trees, one)


def _collect(outer: Builder, inner: Builder, loop: _Loop, item: Value, one: Slice) -> Value:
    empty = outer.op("TensorListReserve", -1, one.length, element_dtype=item.dtype)
    return loop.carry(empty, lambda items: inner.op("TensorListSetItem", items, loop.turn, item))[1]


def _last(outer: Builder, loop: _Loop, tensor: Value) -> Value:
    if tensor.dtype == tf.variant:
        return loop.carry(outer.op("OptionalNone"), lambda _: tensor)[1]
    start = outer.constant("" if tensor.dtype == tf.string else 0, tensor.dtype)
    return loop.carry(start, lambda _: tensor)[1]


def _join(
    scope: Scope, body: Scope, loop: _Loop, node: Node, one: Slice, part: Value, axis: int
) -> None:
    """A list can only be joined along the first axis."""
    holder = one if part.dtype.is_floating or not scope.placement.mesh.on_gpus else HOST
    order = list(range(moves.rank_of_part(scope, node))) if axis else []
    if axis:
        order[0], order[axis] = axis, 0
        part = body.on(one).op("Transpose", part, order)
    items = _collect(scope.on(holder), body.on(holder), loop, part, one)

    def join() -> None:
        on, lengths = scope.on(holder), scope.on(holder).constant([], tf.int64)
        joined = on.op("TensorListConcatV2", items, -1, lengths, element_dtype=part.dtype)
        scope.parts[node, one] = {one: on.op("Transpose", joined, order) if axis else joined}

    loop.then(join)


def _add_in_a_tree(
    scope: Scope, body: Scope, loop: _Loop, parts: dict[Node, Value], one: Slice
) -> None:
    """As virtual devices add. Sums that wait for their other half lie on a stack."""
    outer, on, own = scope.on(one), body.on(one), range(one.number, one.number + one.length)
    table = body.on(HOST).constant(_additions(scope.placement, own))
    adding = _Loop(on, Function(), body.on(HOST).op("GatherV2", table, loop.turn, 0))
    innermost, stacks = Builder(adding.node.functions[1], on.device, one), {}
    for node, part in parts.items():
        # A GPU's lists cannot hold int32, which it keeps in the host's memory.
        wide = on.cast(part, tf.int64) if part.dtype == tf.int32 else part
        empty = outer.op("EmptyTensorList", -1, -1, element_dtype=wide.dtype)
        stack, stacks[node] = loop.carry(empty, lambda stack: stack)
        inside, rest = adding.carry(stack, lambda stack: stack)
        shorter, top = innermost.node(
            "TensorListPopBack", inside, -1, element_dtype=wide.dtype
        ).outputs
        innermost.function.outputs[-1] = shorter
        total = adding.carry(wide, functools.partial(innermost.op, "AddV2", top))[1]

        def push(
            place: int = len(body.target.outputs) - 1, given: Sequence[Value] = (rest, total)
        ) -> None:
            body.target.outputs[place] = on.op("TensorListPushBack", *given)

        adding.then(push)
    adding.finish(innermost)

    def take_off() -> None:
        for node, stack in stacks.items():
            dtype, sums = parts[node].dtype, {}
            held = tf.int64 if dtype == tf.int32 else dtype
            for place, span in enumerate(scope.placement.subtrees(own)):
                item = outer.op("TensorListGetItem", stack, place, -1, element_dtype=held)
                sums[Slice(span.start, one.device, len(span))] = outer.cast(item, dtype)
            scope.parts[node, one] = sums

    loop.then(take_off)


def _additions(placement: Placement, own: range) -> list[int]:
    """For each slice, how many sums it completes."""
    counts, pending = dict.fromkeys(own, 0), list(placement.subtrees(own))
    while pending:
        if len(span := pending.pop()) > 1:
            counts[span[-1]] += 1
            pending += halves(span)
    return list(counts.values())
