"""Getting a tensor in the layout that an operation needs: slicing, gathering and summing."""

from typing import Any

import tensorflow as tf

from samestep.compat import runtime
from samestep.graph.nodes import Node, Value
from samestep.partition import instances, sharding
from samestep.partition.analysis import EMPTY_CONTAINERS
from samestep.partition.facts import PARTIAL, SHARDED, CannotSplit, Fact, Layout
from samestep.partition.placement import Slice
from samestep.partition.scope import (
    ALL_GATHER,
    HOST,
    REDUCE_SCATTER,
    Exchange,
    Place,
    Scope,
    device_of,
)

_DEEPEST = 100  # Operations that are done again on a slice's rows, one behind the other.


def take(scope: Scope, value: Value, layout: Layout, place: Place, depth: int = 0) -> Value:
    if layout.is_whole:
        return whole(scope, value, device_of(place))
    home = scope.home_of(scope.job.analysis.home[value])
    if layout == SHARDED:
        return _piece(home, value, device_of(place))
    assert isinstance(place, Slice)
    if (value, layout, place) not in home.forms:
        home.forms[value, layout, place] = _part(home, value, layout, place, depth)
    return home.forms[value, layout, place]


def whole(scope: Scope, value: Value, device: int) -> Value:
    analysis = scope.job.analysis
    fact, home = analysis.facts[value], scope.home_of(analysis.home[value])
    if fact.is_known and value.dtype != tf.variant:
        return _from_contents(scope, fact, value.dtype, device)
    if (value, device) not in home.forms:
        home.forms[value, device] = _whole(home, value, fact, device)
    return home.forms[value, device]


def sum_slices(scope: Scope, addends: list[Value], exchange: Exchange) -> dict[int, Value]:
    """The sum on each device that has one of the slices."""
    node = Node("_Sum", "sum", addends, tag=exchange)
    scope.target.nodes.append(node)
    devices = sorted({one.device for one in exchange.slices}) or [0]
    return {device: node.add_output(addends[0].dtype) for device in devices}


def static_shape(fact: Fact) -> tuple[int, ...] | None:
    known = fact.dims is not None and all(type(size) is int for size in fact.dims)
    return fact.dims if known else None


def gather(scope: Scope, parts: list[Value], axis: int, lengths: Any, device: int = 0) -> Value:
    """Join this worker's parts and the others'. `lengths(number)` is that of a slice's part."""
    placement, builder = scope.job.placement, scope.on(device)
    if placement.mesh.workers.count > 1:  # The others' rows are zeros here, and workers add up.
        own = dict(zip((one.number for one in scope.slices), parts, strict=True))
        shape = builder.op("Shape", parts[0])
        front, back = (
            builder.op("Slice", shape, [0], [axis]),
            builder.op("Slice", shape, [axis + 1], [-1]),
        )

        def zeros(number: int) -> Value:
            sizes = builder.op(
                "ConcatV2", [front, scope.vector([lengths(number)], device), back], 0
            )
            return builder.op("Fill", sizes, builder.constant(0, parts[0].dtype))

        parts = [own.get(number) or zeros(number) for number in range(placement.count)]
    joined = builder.op("ConcatV2", parts, axis)
    if placement.mesh.workers.count > 1:
        return sum_slices(scope, [joined], Exchange())[0]
    assert joined.node
    joined.node.tag = Exchange()
    return joined


def _from_contents(scope: Scope, fact: Fact, dtype: tf.DType, device: int) -> Value:
    builder, contents = scope.on(device), fact.contents
    if (constant := fact.integers()) is not None:
        return builder.constant(contents.astype(int) if not contents.size else constant, dtype)
    if contents.ndim == 0:
        return builder.cast(scope.size(contents.item(), device), dtype)
    flat = scope.vector(list(contents.flat), device, dtype)
    return flat if contents.ndim == 1 else builder.op("Reshape", flat, list(contents.shape))


def _whole(scope: Scope, value: Value, fact: Fact, device: int) -> Value:
    layout, plan = fact.layout, value.node and scope.job.analysis.plans.get(value.node)
    if plan and plan.same_as:
        return whole(scope, plan.same_as, device)
    for source in (0, HOST):
        if (value, source) in scope.forms:
            return scope.on(device).op("Identity", scope.forms[value, source])
    if layout.is_whole:  # A loop that runs for one slice has made it for that slice's device.
        return next(scope.forms[value, d] for d in scope.devices if (value, d) in scope.forms)
    if layout == SHARDED:
        pieces = [_piece(scope, value, one) for one in scope.devices]
        gathered = _between_pieces(scope, ALL_GATHER, pieces, fact)
        scope.forms.update(((value, one), tensor) for one, tensor in gathered.items())
        return gathered.get(device) or gathered[0]
    if value.dtype == tf.variant or layout.kind == "local":
        raise CannotSplit("a loop or a branch needs all rows of what it has kept", value.node)
    parts = [take(scope, value, layout, one) for one in scope.slices]
    if layout == PARTIAL:
        sums = sum_slices(scope, parts, Exchange(static_shape(fact), scope.slices))
        scope.forms.update(((value, device), total) for device, total in sums.items())
        return sums.get(device) or sums[0]
    size, first = (fact.dims or ())[layout.axis], min(device, 0)

    def lengths(number: int) -> Any:
        return scope.span(size, layout, number, first)[1]

    scope.forms[value, first] = gather(scope, parts, layout.axis, lengths, first)
    return whole(scope, value, device)


def _piece(scope: Scope, value: Value, device: int) -> Value:
    analysis, mesh = scope.job.analysis, scope.job.placement.mesh
    fact = analysis.facts[value]
    if (value, SHARDED, device) in scope.forms:
        return scope.forms[value, SHARDED, device]
    if fact.layout == PARTIAL and analysis.scattered and (value, device) not in scope.forms:
        addends = [take(scope, value, PARTIAL, one) for one in scope.slices]
        pieces = _between_pieces(scope, REDUCE_SCATTER, addends, fact)
    else:
        tensor, shape = whole(scope, value, device), static_shape(fact) or ()
        pieces = {device: sharding.cut(scope.on(device), tensor, shape, mesh, mesh.local[device])}
    scope.forms.update(((value, SHARDED, one), tensor) for one, tensor in pieces.items())
    return pieces[device]


def _between_pieces(scope: Scope, op: str, inputs: list[Value], fact: Fact) -> dict[int, Value]:
    node = Node(op, op[1:], inputs, tag=Exchange(static_shape(fact), scope.slices))
    scope.target.nodes.append(node)
    return {device: node.add_output(inputs[0].dtype) for device in scope.devices}


def _part(scope: Scope, value: Value, layout: Layout, place: Slice, depth: int) -> Value:
    analysis, builder, node = scope.job.analysis, scope.on(place), value.node
    fact, plan = analysis.facts[value], node and analysis.plans.get(node)
    if plan and plan.same_as:
        return take(scope, plan.same_as, layout, place, depth)
    if fact.empty and node and node.op in EMPTY_CONTAINERS:
        return instances.empty_container(scope, node, place, whole)
    if layout.kind == "local" and fact.layout.kind == "split":
        return take(scope, value, fact.layout, place)
    if fact.empty or layout.kind == "local":
        return whole(scope, value, place.device)
    if layout == PARTIAL:
        tensor = whole(scope, value, place.device)
        return builder.op("ZerosLike", tensor) if place.number else tensor
    if (
        node
        and fact.layout.is_whole
        and depth < _DEEPEST
        and _computed_again(scope, value, layout, place, depth)
    ):
        return scope.forms[value, layout, place]
    if value.dtype == tf.variant:
        raise CannotSplit("a loop or a branch has kept rows that are not split alike", node)

    # What only the first device has is cut there, so that no more than a slice is sent.
    source = place.device if fact.layout.kind in ("replicated", "partial") else 0
    source = HOST if (value, HOST) in scope.forms else source
    if fact.dims is None:
        raise CannotSplit("a tensor's rank is not known", node)
    sizes, axis, rank = fact.dims, layout.axis, len(fact.dims)
    start, length = scope.span(sizes[axis], layout, place.number, source)
    begin = scope.vector([start if i == axis else 0 for i in range(rank)], source)
    size = scope.vector([length if i == axis else -1 for i in range(rank)], source)
    part = scope.on(place if source == place.device else source).op(
        "Slice", whole(scope, value, source), begin, size
    )
    return part if source == place.device else builder.op("Identity", part)


def _computed_again(scope: Scope, value: Value, layout: Layout, place: Slice, depth: int) -> bool:
    """Compute a slice's part from its own part of the inputs, so that the whole is never made."""
    analysis, node = scope.job.analysis, value.node
    assert node
    signature = analysis.plans[node].signature
    if (
        signature is None
        or runtime.is_stateful(node.op)
        or not (labels := signature.outputs[value.index])
    ):
        return False
    if value.dtype != tf.variant and any(one.dtype == tf.variant for one in node.inputs):
        return False  # A TensorList that is whole cannot be cut.
    plan = analysis.split_plan(node, signature, labels[layout.axis], layout.rows)
    if plan is None:
        return False
    if analysis.plans[node].needs == [None]:
        plan.needs = [None]

    def operand(given: Value, need: Layout) -> Value:
        return take(scope, given, need, place, depth + 1)

    outputs = instances.write(scope, node, plan, place, operand)
    scope.forms[value, layout, place] = outputs[value.index]
    return True
