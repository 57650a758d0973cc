"""Writing out the plan's moves. Sums are left as nodes that `collectives/` puts together."""

import dataclasses
from collections.abc import Callable, Sequence

import tensorflow as tf

from samestep.graph.nodes import Exchange, Node, Value
from samestep.partition import sharding
from samestep.partition.collectives.exchanges import ALL_GATHER, ALL_REDUCE, REDUCE_SCATTER
from samestep.partition.lower.scope import HOST, Length, Place, Scope, device_of
from samestep.partition.shapes.facts import ONCE, Dims, Layout
from samestep.partition.shapes.sizes import Size, divide, same


def write(scope: Scope, node: Node) -> None:
    for place, tensor in _MOVES[node.op](scope, node, node.inputs[0]).items():
        scope.keep(node.outputs[0], place, tensor)


def sum_slices(
    scope: Scope, addends: list[Value], exchange: Exchange, op: str = ALL_REDUCE
) -> dict[Place, Value]:
    """The sum on each device that has one of the slices.

    Half-precision addends are added in float32 and the sum is rounded once, as a kernel on one
    device does it. So a sum overflows on several devices just if it does on one.
    """
    dtype = addends[0].dtype
    if exchange.slices and dtype in (tf.float16, tf.bfloat16):
        pairs = zip(exchange.slices, addends, strict=True)
        addends = [scope.on(one).cast(addend, tf.float32) for one, addend in pairs]
    scope.target.nodes.append(node := Node(op, op[1:], addends, tag=exchange))
    devices = sorted({one.device for one in exchange.slices}) or [0]
    return {d: scope.on(d).cast(node.add_output(addends[0].dtype), dtype) for d in devices}


def _parts(scope: Scope, value: Value) -> list[Value]:
    return [scope.tensor(value, one) for one in scope.slices]


def _sum(scope: Scope, node: Node, value: Value) -> dict[Place, Value]:
    exchange = Exchange(scope.facts[value].static_shape, scope.slices)
    op = REDUCE_SCATTER if node.op == REDUCE_SCATTER else ALL_REDUCE
    return sum_slices(scope, _parts(scope, value), exchange, op)


def _addend(scope: Scope, _node: Node, value: Value) -> dict[Place, Value]:
    pairs = zip(scope.slices, _parts(scope, value), strict=True)
    return {one: scope.on(one).op("ZerosLike", x) if one.number else x for one, x in pairs}


def _broadcast(scope: Scope, _node: Node, value: Value) -> dict[Place, Value]:
    tensor = scope.tensor(value, 0)
    return {d: scope.on(d).op("Identity", tensor) if d else tensor for d in scope.devices}


def _gather(scope: Scope, node: Node, value: Value) -> dict[Place, Value]:
    fact, device = scope.facts[value], HOST if scope.record.decisions[node].to_host else 0
    layout, sizes, parts = fact.layout, fact.dims or (), _parts(scope, value)
    axis, run = layout.axis, divide(sizes[layout.axis], layout.repeats)

    def length(number: int, device: int = device) -> Length:
        return scope.span(run, layout, number, device)[1]

    if layout.repeats == 1:
        return {0: _join(scope, parts, axis, length, device)}
    apart = [
        _reshaped(scope, one, part, sizes, axis, layout.repeats, length(one.number, one.device))
        for one, part in zip(scope.slices, parts, strict=True)
    ]
    joined = _join(scope, apart, axis + 1, length, device)
    return {0: _reshaped(scope, device, joined, sizes, axis, sizes[axis])}


def _reshaped(
    scope: Scope, place: Place, tensor: Value, sizes: Dims, axis: int, *instead: Length
) -> Value:
    device = device_of(place)
    shape = scope.vector([*sizes[:axis], *instead, *sizes[axis + 1 :]], device)
    return scope.on(place).op("Reshape", tensor, shape)


def _join(
    scope: Scope, parts: list[Value], axis: int, length: Callable[[int], Length], device: int = 0
) -> Value:
    """Join this worker's parts and the others'. `length(number)` is that of a slice's part."""
    placement, builder = scope.placement, scope.on(device)
    if placement.mesh.workers.count == 1:
        joined = builder.node("ConcatV2", parts, axis)
        joined.tag = Exchange()
        return joined.outputs[0]
    # The others' rows are zeros here, and workers add up.
    own = dict(zip((one.number for one in scope.slices), parts, strict=True))
    shape = builder.op("Shape", parts[0])
    front = builder.op("Slice", shape, [0], [axis])
    back = builder.op("Slice", shape, [axis + 1], [-1])

    def zeros(number: int) -> Value:
        sizes = builder.op("ConcatV2", [front, scope.vector([length(number)], device), back], 0)
        return builder.op("Fill", sizes, builder.constant(0, parts[0].dtype))

    padded = builder.op("ConcatV2", [own.get(n) or zeros(n) for n in range(placement.count)], axis)
    if not padded.dtype.is_complex:
        return sum_slices(scope, [padded], Exchange())[0]
    real = padded.dtype.real_dtype
    total = sum_slices(scope, [builder.op("Bitcast", padded, type=real)], Exchange())[0]
    return scope.on(0).op("Bitcast", total, type=padded.dtype)


def _reduce(scope: Scope, node: Node, value: Value) -> dict[Place, Value]:
    begun = scope.record.decisions[node].reduction
    assert begun
    pairs = zip(scope.slices, _parts(scope, value), strict=True)
    stacked = _join(
        scope, [scope.on(one).op("ExpandDims", x, 0) for one, x in pairs], 0, lambda _: 1
    )
    axis = scope.on(0).constant(0, begun.inputs[1].dtype)
    return {0: scope.on(0).copy(begun, [stacked, axis], keep_dims=False).outputs[0]}


def _scatter(scope: Scope, node: Node, value: Value) -> dict[Place, Value]:
    decision, parts = scope.record.decisions[node], dict[Place, Value]()
    on_host = scope.home_of(value).tensors.get((value, HOST))
    for one in scope.slices:
        source = HOST if on_host else 0 if scope.facts[value].layout == ONCE else one.device
        place = one if source == one.device else source
        whole, sizes = on_host or scope.tensor(value, source), scope.facts[value].dims or ()
        part = _cut(scope, place, whole, sizes, decision.runs, decision.size, one.number)
        parts[one] = part if place is one else scope.on(one).op("Identity", part)
    return parts


def _cut(
    scope: Scope, place: Place, whole: Value, sizes: Dims, layout: Layout, size: Size, number: int
) -> Value:
    """A slice's part of a tensor whose axis is expected to have this size."""
    builder, axis = scope.on(place), layout.axis
    device = device_of(place)
    if not same(sizes[axis], size):
        # If it has not, all of it is taken. Either that is one row to broadcast, or a check fails.
        own, wanted = scope.size(sizes[axis], device), scope.size(size, device)
        fits = builder.op("Equal", own, wanted)
        if layout.repeats > 1:
            places = builder.op("Range", 0, wanted, 1)
            flat = dataclasses.replace(layout, axis=0)
            picked = _cut(scope, place, places, (size,), flat, size, number)
            return builder.op("GatherV2", whole, builder.op("SelectV2", fits, picked, 0), axis)
        first, count = (scope.size(x, device) for x in scope.span(size, layout, number, device))
        span = builder.op("SelectV2", fits, first, 0), builder.op("SelectV2", fits, count, own)
        return _slice(scope, place, whole, len(sizes), axis, span)
    run = divide(size, layout.repeats)
    if layout.repeats == 1:
        return _slice(
            scope, place, whole, len(sizes), axis, scope.span(run, layout, number, device)
        )
    apart = _reshaped(scope, place, whole, sizes, axis, layout.repeats, run)
    part = _slice(
        scope, place, apart, len(sizes) + 1, axis + 1, scope.span(run, layout, number, device)
    )
    return _reshaped(scope, place, part, sizes, axis, scope.span(size, layout, number, device)[1])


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


def _all_gather(scope: Scope, _node: Node, value: Value) -> dict[Place, Value]:
    pieces = [scope.tensor(value, device) for device in scope.devices]
    exchange = Exchange(scope.facts[value].static_shape, scope.slices)
    scope.target.nodes.append(node := Node(ALL_GATHER, ALL_GATHER[1:], pieces, tag=exchange))
    return {device: node.add_output(value.dtype) for device in scope.devices}


def _sum_pieces(scope: Scope, node: Node, value: Value) -> dict[Place, Value]:
    """The reduction of a whole tensor, from those of its pieces. All is a count of exceptions."""

    def negated(place: Place, x: Value) -> Value:
        return scope.on(place).op("LogicalNot", x) if x.dtype == tf.bool else x

    own = {device: negated(device, scope.tensor(value, device)) for device in scope.devices}
    addends = [scope.on(device).op("Reshape", x, []) for device, x in own.items()]
    exchange = Exchange((), [scope.first_slice(device) for device in scope.devices])
    return {
        place: scope.on(place).op("Reshape", negated(place, total), list(value.shape or ()))
        for place, total in sum_slices(scope, addends, exchange).items()
    }


_MOVES: dict[str, Callable[[Scope, Node, Value], dict[Place, Value]]] = {
    "_Gather": _gather,
    "_Scatter": _scatter,
    "_Broadcast": _broadcast,
    "_Sum": _sum,
    "_Addend": _addend,
    "_Reduce": _reduce,
    "_ReduceScatter": _sum,
    "_AllGather": _all_gather,
    "_Piece": _piece,
    "_SumPieces": _sum_pieces,
}
