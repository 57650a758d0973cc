"""Writing out the plan's moves. Sums are left as nodes that `collectives/` puts together."""

import dataclasses
from collections.abc import Callable, Sequence

import tensorflow as tf

from samestep.graph.nodes import Exchange, Node, Slice, Value
from samestep.partition import sharding
from samestep.partition.collectives.exchanges import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER
from samestep.partition.lower.scope import HOST, Length, Place, Scope, device_of
from samestep.partition.shapes.facts import ONCE, Dims, Layout
from samestep.partition.shapes.sizes import Size, divide, same


def write(scope: Scope, node: Node) -> dict[Place, Value]:
    results = _MOVES[node.op](scope, node, node.inputs[0])
    for place, tensor in results.items():
        scope.keep(node.outputs[0], place, tensor)
    return results


def part(scope: Scope, node: Node, one: Slice) -> Value:
    """What one slice gives to an exchange.

    Half-precision addends are added in float32 and the sum is rounded once, as a kernel on one
    device does it. So a sum overflows on several devices just if it does on one.
    """
    tensor, fact = scope.tensor(node.inputs[0], one), scope.facts[node.inputs[0]]
    if node.op == "_Reduce":
        return scope.on(one).op("ExpandDims", tensor, 0)
    if node.op != "_Gather":
        return _widened(scope, one, tensor)
    layout, sizes = fact.layout, fact.dims or ()
    if layout.repeats == 1:
        return tensor
    length = scope.span(divide(sizes[layout.axis], layout.repeats), layout, one, one.device)[1]
    return _reshaped(scope, one, tensor, sizes, layout.axis, layout.repeats, length)


def axis_to_join(scope: Scope, node: Node) -> int | None:
    """Of the parts. None if they are added."""
    layout = scope.facts[node.inputs[0]].layout
    return {"_Reduce": 0, "_Gather": layout.axis + (layout.repeats > 1)}.get(node.op)


def rank_of_part(scope: Scope, gather: Node) -> int:
    fact = scope.facts[gather.inputs[0]]
    return len(fact.dims or ()) + (fact.layout.repeats > 1)


def _parts(scope: Scope, node: Node) -> dict[Slice, Value]:
    if scope.has_lists:
        return {k: v for one in scope.slices for k, v in scope.parts[node, one].items()}
    return {one: part(scope, node, one) for one in scope.slices}


def _widened(scope: Scope, place: Place, tensor: Value) -> Value:
    is_half = tensor.dtype in (tf.float16, tf.bfloat16)
    return scope.on(place).cast(tensor, tf.float32) if is_half else tensor


def _added(
    scope: Scope, addends: list[Value], exchange: Exchange, dtype: tf.DType, op: str = ALL_REDUCE
) -> dict[Place, Value]:
    """The sum on each device that has one of the slices."""
    scope.target.nodes.append(node := Node(op, op[1:], addends, tag=exchange))
    devices = sorted({one.device for one in exchange.slices}) or [0]
    return {d: scope.on(d).cast(node.add_output(addends[0].dtype), dtype) for d in devices}


def _sum(scope: Scope, node: Node, value: Value) -> dict[Place, Value]:
    ready = scope.lowering.positions.get(value.node, 0)
    parts, op = _parts(scope, node), REDUCE_SCATTER if node.op == REDUCE_SCATTER else ALL_REDUCE
    exchange = Exchange(scope.facts[value].static_shape, list(parts), ready=ready)
    return _added(scope, list(parts.values()), exchange, value.dtype, op)


def _sum_on_device(scope: Scope, node: Node, value: Value) -> dict[Place, Value]:
    parts = _parts(scope, node).items()
    return {one.device: scope.on(one.device).cast(total, value.dtype) for one, total in parts}


def _addend(scope: Scope, _node: Node, value: Value) -> dict[Place, Value]:
    def addend(one: Slice) -> Value:
        builder, whole, turn = scope.on(one), scope.tensor(value, one), scope.present_turn
        if one.number:
            return builder.op("ZerosLike", whole)
        if turn is None:
            return whole
        return builder.op(
            "SelectV2", builder.op("Equal", turn, 0), whole, builder.constant(0, whole.dtype)
        )

    return {one: addend(one) for one in scope.slices}


def _broadcast(scope: Scope, _node: Node, value: Value) -> dict[Place, Value]:
    tensor = scope.tensor(value, 0)
    return {d: scope.on(d).op("Identity", tensor) if d else tensor for d in scope.devices}


def _gather(scope: Scope, node: Node, value: Value) -> dict[Place, Value]:
    fact, device = scope.facts[value], HOST if scope.record.decisions[node].to_host else 0
    layout, sizes = fact.layout, fact.dims or ()
    run = divide(sizes[layout.axis], layout.repeats)
    joined = _join(scope, node, lambda others: scope.span(run, layout, others, device)[1], device)
    if layout.repeats == 1:
        return {0: joined}
    return {0: _reshaped(scope, device, joined, sizes, layout.axis, sizes[layout.axis])}


def _reshaped(
    scope: Scope, place: Place, tensor: Value, sizes: Dims, axis: int, *instead: Length
) -> Value:
    device = device_of(place)
    shape = scope.vector([*sizes[:axis], *instead, *sizes[axis + 1 :]], device)
    return scope.on(place).op("Reshape", tensor, shape)


def _join(scope: Scope, node: Node, length: Callable[[Slice], Length], device: int = 0) -> Value:
    """Join this worker's parts and the others'. `length` gives that of some slices' parts."""
    placement, builder = scope.placement, scope.on(device)
    parts, axis = list(_parts(scope, node).values()), axis_to_join(scope, node) or 0
    if placement.mesh.workers.count == 1:
        joined = (
            builder.node("ConcatV2", parts, axis) if parts[1:] else builder.node("Identity", *parts)
        )
        joined.tag = Exchange()
        return joined.outputs[0]
    # The others' rows are zeros here, and workers add up.
    shape = builder.op("Shape", parts[0])
    front = builder.op("Slice", shape, [0], [axis])
    back = builder.op("Slice", shape, [axis + 1], [-1])

    def zeros(start: int, end: int) -> Value:
        own = scope.vector([length(Slice(start, 0, end - start))], device)
        sizes = builder.op("ConcatV2", [front, own, back], 0)
        return builder.op("Fill", sizes, builder.constant(0, parts[0].dtype))

    first, last = scope.slices[0], scope.slices[-1]
    around = zeros(0, first.number), zeros(last.number + last.length, placement.count)
    padded = builder.op("ConcatV2", [around[0], *parts, around[1]], axis)
    if not padded.dtype.is_complex:
        return _added(scope, [padded], Exchange(), padded.dtype)[0]
    real = padded.dtype.real_dtype
    total = _added(scope, [builder.op("Bitcast", padded, type=real)], Exchange(), real)[0]
    return scope.on(0).op("Bitcast", total, type=padded.dtype)


def _reduce(scope: Scope, node: Node, _value: Value) -> dict[Place, Value]:
    begun = scope.record.decisions[node].reduction
    assert begun
    stacked = _join(scope, node, lambda others: others.length)
    axis = scope.on(0).constant(0, begun.inputs[1].dtype)
    return {0: scope.on(0).copy(begun, [stacked, axis], keep_dims=False).outputs[0]}


def _scatter(scope: Scope, node: Node, value: Value) -> dict[Place, Value]:
    decision, parts = scope.record.decisions[node], dict[Place, Value]()
    on_host = scope.find(value, HOST)
    for one in scope.slices:
        source = HOST if on_host else 0 if scope.facts[value].layout == ONCE else one.device
        place = one if source == one.device else source
        whole, sizes = on_host or scope.tensor(value, source), scope.facts[value].dims or ()
        own = _cut(scope, place, whole, sizes, decision.runs, decision.size, one)
        parts[one] = own if place is one else scope.on(one).op("Identity", own)
    return parts


def _turn(scope: Scope, _node: Node, value: Value) -> dict[Place, Value]:
    layout, sizes = scope.facts[value].layout, scope.facts[value].dims or ()

    def rows_of(one: Slice) -> Value:
        assert scope.parent
        start, length = scope.span(layout.rows, layout, one, one.device)
        first = scope.parent.span(layout.rows, layout, one, one.device)[0]
        offset = scope.on(one).op("Sub", *(scope.size(x, one.device) for x in (start, first)))
        return _slice(
            scope, one, scope.tensor(value, one), len(sizes), layout.axis, (offset, length)
        )

    return {one: rows_of(one) for one in scope.slices}


def _cut(
    scope: Scope, place: Place, whole: Value, sizes: Dims, layout: Layout, size: Size, one: Slice
) -> Value:
    """A slice's part of a tensor whose axis is expected to have this size."""
    builder, axis, device = scope.on(place), layout.axis, device_of(place)
    if not same(sizes[axis], size):
        # If it has not, all of it is taken. Either that is one row to broadcast, or a check fails.
        own, wanted = scope.size(sizes[axis], device), scope.size(size, device)
        fits = builder.op("Equal", own, wanted)
        if layout.repeats > 1:
            places = builder.op("Range", 0, wanted, 1)
            flat = dataclasses.replace(layout, axis=0)
            picked = _cut(scope, place, places, (size,), flat, size, one)
            return builder.op("GatherV2", whole, builder.op("SelectV2", fits, picked, 0), axis)
        first, count = (scope.size(x, device) for x in scope.span(size, layout, one, device))
        span = builder.op("SelectV2", fits, first, 0), builder.op("SelectV2", fits, count, own)
        return _slice(scope, place, whole, len(sizes), axis, span)
    run = divide(size, layout.repeats)
    if layout.repeats == 1:
        return _slice(scope, place, whole, len(sizes), axis, scope.span(run, layout, one, device))
    apart = _reshaped(scope, place, whole, sizes, axis, layout.repeats, run)
    rows = _slice(
        scope, place, apart, len(sizes) + 1, axis + 1, scope.span(run, layout, one, device)
    )
    return _reshaped(scope, place, rows, sizes, axis, scope.span(size, layout, one, device)[1])


def _slice(
    scope: Scope, place: Place, whole: Value, rank: int, axis: int, span: Sequence[Length]
) -> Value:
    device = device_of(place)
    begin = scope.vector([span[0] if i == axis else 0 for i in range(rank)], device)
    size = scope.vector([span[1] if i == axis else -1 for i in range(rank)], device)
    return scope.on(place).op("Slice", whole, begin, size)


def _piece(scope: Scope, _node: Node, value: Value) -> dict[Place, Value]:
    mesh, shape = scope.placement.mesh, scope.facts[value].static_shape or ()
    return {
        d: sharding.cut(scope.on(d), scope.tensor(value, d), shape, mesh, mesh.local[d])
        for d in scope.devices
    }


def _all_gather(scope: Scope, node: Node, value: Value) -> dict[Place, Value]:
    pieces = [
        scope.on(d).op("Identity", scope.tensor(value, d), after=scope.waits_for(node, d))
        for d in scope.devices
    ]
    exchange = Exchange(scope.facts[value].static_shape, scope.slices)
    scope.target.nodes.append(new := Node(ALL_GATHER, ALL_GATHER[1:], pieces, tag=exchange))
    return {device: new.add_output(value.dtype) for device in scope.devices}


def _sum_pieces(scope: Scope, node: Node, value: Value) -> dict[Place, Value]:
    """The result for a whole tensor, from those for its pieces. All is a count of exceptions."""

    def negated(place: Place, x: Value) -> Value:
        return scope.on(place).op("LogicalNot", x) if x.dtype == tf.bool else x

    def shaped(place: Place, x: Value, shape: Sequence[int | None]) -> Value:
        return scope.on(place).op("Reshape", x, list(shape)) if is_a_norm else x

    fact, begun = scope.facts[value], scope.record.decisions[node].reduction
    is_a_norm = bool(begun and begun.operation.role == "norm")
    own = {device: negated(device, scope.tensor(value, device)) for device in scope.devices}
    addends = [_widened(scope, device, shaped(device, x, [])) for device, x in own.items()]
    shape = () if is_a_norm else fact.static_shape
    exchange = Exchange(shape, [scope.first_slice(device) for device in scope.devices], True)
    return {
        place: shaped(place, negated(place, total), value.shape or ())
        for place, total in _added(scope, addends, exchange, value.dtype).items()
    }


_MOVES: dict[str, Callable[[Scope, Node, Value], dict[Place, Value]]] = {
    "_Gather": _gather,
    "_Scatter": _scatter,
    "_Broadcast": _broadcast,
    "_Turn": _turn,
    "_Sum": _sum,
    "_SumOnDevice": _sum_on_device,
    "_Addend": _addend,
    "_Reduce": _reduce,
    "_ReduceScatter": _sum,
    "_AllGather": _all_gather,
    "_Piece": _piece,
    "_SumPieces": _sum_pieces,
}
