"""Writing one operation for one device or one slice."""

import functools
import math
from collections.abc import Sequence

import tensorflow as tf

from samestep.compat import runtime
from samestep.graph.building import Builder, attribute
from samestep.graph.nodes import Node, Slice, Value
from samestep.partition import sharding
from samestep.partition.lower import compiling, cpu_kernels
from samestep.partition.lower.scope import Length, Place, Scope, device_of
from samestep.partition.plan.decisions import Decision
from samestep.partition.shapes.contents import entries
from samestep.partition.shapes.facts import SHARDED
from samestep.partition.shapes.sizes import UNKNOWN


def inputs(scope: Scope, node: Node, place: Place) -> list[Value]:
    decision = scope.record.decisions[node]
    if decision.runs == SHARDED:
        return [_beside_a_piece(scope, node, i, place) for i in range(len(node.inputs))]
    if node.operation.role == "empty" and decision.runs.by_slice and node.inputs:
        # A slice's items may have any shape.
        shape, *rest = node.inputs
        return [scope.on(place).constant(-1, shape.dtype), *(scope.tensor(v, place) for v in rest)]
    return [_input(scope, node, decision, place, i) for i in range(len(node.inputs))]


def _beside_a_piece(scope: Scope, node: Node, i: int, place: Place) -> Value:
    value, need = node.inputs[i], scope.record.decisions[node].needs[i]
    if node.operation.role == "norm" and need != SHARDED:
        return scope.on(place).constant([0], value.dtype)  # A piece has one axis.
    tensor = scope.tensor(value, place)
    as_it_is = need == SHARDED or value.dtype == tf.resource or scope.facts[value].dims == ()
    as_it_is |= node.op in sharding.BY_ROWS
    return tensor if as_it_is else scope.on(place).op("Reshape", tensor, [])


def _input(scope: Scope, node: Node, decision: Decision, place: Place, i: int) -> Value:
    value, signature, device = node.inputs[i], decision.signature, device_of(place)
    labels = list(signature.shapes.get(i, ())) if signature and decision.label is not None else []
    if decision.label not in labels:
        return scope.tensor(value, place)
    # A shape, in which the split axis gets this slice's length.
    axis, length = labels.index(decision.label), _span(scope, decision, place)[1]
    known = entries(scope.facts[value]) or []
    if len(known) == len(labels) and UNKNOWN not in (*known[:axis], *known[axis + 1 :]):
        return scope.vector([*known[:axis], length, *known[axis + 1 :]], device, value.dtype)
    builder, others = scope.on(place), [int(j != axis) for j in range(len(labels))]
    kept = builder.op("Mul", scope.tensor(value, place), builder.constant(others, value.dtype))
    own = scope.vector([0 if other else length for other in others], device, value.dtype)
    return builder.op("AddV2", kept, own)


def _span(scope: Scope, decision: Decision, place: Place) -> tuple[Length, Length]:
    """Of this slice, along the axis that is split."""
    assert isinstance(place, Slice)
    return scope.span(decision.size, decision.runs, place, place.device)


def _output_sizes(scope: Scope, node: Node, decision: Decision, place: Place) -> list[Length]:
    fact = scope.facts[node.outputs[0]]
    sizes: list[Length] = list(fact.dims or ())
    if decision.label is not None:
        sizes[fact.layout.axis] = _span(scope, decision, place)[1]
    return sizes


def write(scope: Scope, node: Node, place: Place, given: list[Value]) -> list[Value]:
    """Return the outputs."""
    builder, decision, entry = scope.on(place), scope.record.decisions[node], node.operation
    signature, sliced = decision.signature, decision.label is not None
    if entry.role == "filled" and not given:
        shape = scope.vector(_output_sizes(scope, node, decision, place), device_of(place))
        return [builder.op("Fill", shape, _filling(builder, node))]
    if node.op == "TensorListElementShape" and scope.facts[node.inputs[0]].layout.by_slice:
        return [builder.op("Identity", builder.constant(-1, node.outputs[0].dtype))]
    if node.op == "EnsureShape" and decision.runs.kind in ("split", "local"):
        return [builder.op("Identity", given[0])]
    if sliced and entry.axes == "skipping_random":
        return [_random_rows(scope, node, decision, place, given)]
    if decision.runs == SHARDED and node.op in sharding.BY_ROWS:
        table = node.inputs[0] if node.op == "GatherV2" else node.outputs[0]
        mesh, sizes = scope.placement.mesh, scope.facts[table].static_shape or ()
        return [sharding.by_rows(builder, node, given, sizes, mesh, mesh.local[device_of(place)])]
    if entry.convolves and _has_one_row(scope, node, decision, place):
        return [_on_two_rows(scope, node, decision, place, given)]
    if node.op == "AddN" and len(given) > 2 and node.outputs[0].dtype.is_floating:
        return [_added_in_order(scope, builder, node, given)]
    is_plain = not (scope.placement.mesh.on_gpus or scope.lowering.xla(node))
    if is_plain and (result := cpu_kernels.write(builder, node, given, scope.facts)):
        return [result]

    attrs = dict(signature.attrs) if signature else {}
    if node.op == "AssignVariableOp" and decision.runs == SHARDED:
        attrs["validate_shape"] = False
    if node.op == "OptionalGetValue":
        attrs["output_shapes"] = [tf.TensorShape(None)] * len(node.outputs)
    outputs = _copy(scope, builder, node, given, **attrs).outputs
    if sliced and node.op == "Mean" and scope.facts[node.outputs[0]].layout.kind == "partial":
        # The mean of an empty slice is not a number.
        op = "Mul" if scope.record.exceeds_one(decision.runs.rows) else "MulNoNan"
        return [builder.op(op, outputs[0], _share(scope, decision, place, outputs[0].dtype))]
    return outputs


def _filling(builder: Builder, node: Node) -> Value:
    dtype = node.outputs[0].dtype
    return builder.constant("" if dtype == tf.string else int(node.op == "OnesLike"), dtype)


def _copy(
    scope: Scope, builder: Builder, node: Node, given: Sequence[Value], **attrs: object
) -> Node:
    new, mesh = builder.copy(node, given, **attrs), scope.placement.mesh
    is_own = isinstance(builder.tag, Slice) or mesh.size == 1
    if node.device or (mesh.on_gpus and scope.placement.virtual and _refuses_determinism(node)):
        new.device = mesh.host
    elif node.xla and _needs_xla(node, mesh.on_gpus):
        builder.run_apart(new)
        new.attrs["_XlaMustCompile"] = attribute(True)
    # XLA makes other floats of the same random bits, so it is not left to choose those.
    elif scope.lowering.xla(node) and not node.operation.random and is_own:
        new.attrs |= compiling.CLUSTERED
    return new


def _refuses_determinism(node: Node) -> bool:
    """On a GPU. Virtual devices turn op determinism on, and must not make a step fail by that."""
    is_frozen_norm = node.op == "FusedBatchNormGradV3" and not node.attr("is_training")
    return is_frozen_norm or node.operation.refuses_determinism


def _added_in_order(scope: Scope, builder: Builder, node: Node, terms: list[Value]) -> Value:
    """AddN starts with whichever term's memory it can reuse, so its rounding depends on timing."""
    return functools.reduce(lambda *pair: _copy(scope, builder, node, pair, N=2).outputs[0], terms)


def _needs_xla(node: Node, on_gpus: bool) -> bool:
    """Of a node that was traced for XLA: whether TensorFlow's own kernel would not do.

    It draws other random numbers. And a CPU has none for grouped or dilated convolutions.
    """
    if node.operation.random == "keyed" or not runtime.kernels_of(node.op):
        return True
    if on_gpus or not node.operation.convolves:
        return False
    # Each of the three takes or gives the images, the kernel and the features, in this order.
    images, filters = (v if v.dtype.is_floating else node.outputs[0] for v in node.inputs[:2])
    usual = images.shape and filters.shape and images.shape[-1] == filters.shape[-2]
    return not usual or set(node.attr("dilations")) != {1} or node.attr("data_format")[1] == "C"


def _share(scope: Scope, decision: Decision, place: Place, dtype: tf.DType) -> Value:
    """The slice's share of the rows."""
    assert isinstance(place, Slice)
    builder, rows = scope.on(place), decision.runs.rows
    own = scope.span(rows, decision.runs, place, place.device)[1]
    if isinstance(own, int) and isinstance(rows, int):
        return builder.constant(own / rows, dtype)
    wide = (builder.cast(scope.size(x, place.device), tf.float64) for x in (own, rows))
    return builder.cast(builder.op("RealDiv", *wide), dtype)


def _random_rows(
    scope: Scope, node: Node, decision: Decision, place: Place, given: list[Value]
) -> Value:
    """The numbers that one device would draw for these rows.

    Philox makes four 32-bit words of each counter, so the counter skips to the block in which the
    first row starts, and what comes before that row in the block is drawn and dropped.
    """
    builder, device, (shape, key, counter, *rest) = scope.on(place), device_of(place), given
    per_block = 2 if node.outputs[0].dtype.size == 8 else 4
    sizes = (scope.facts[node.outputs[0]].dims or ())[1:]
    first_row = builder.cast(scope.size(_span(scope, decision, place)[0], device), tf.int64)
    if len(known := [size for size in sizes if isinstance(size, int)]) == len(sizes):
        aligned = not math.prod(known) % per_block
        per_row = builder.constant(math.prod(known), tf.int64)
    else:
        row = builder.cast(builder.op("Slice", shape, [1], [-1]), tf.int64)
        aligned, per_row = False, builder.op("Prod", row, 0)
    first, block = builder.op("Mul", first_row, per_row), builder.constant(per_block, tf.int64)
    blocks = builder.op(
        "Pack", [builder.op("FloorDiv", first, block), builder.constant(0, tf.int64)]
    )
    words = builder.op("AddV2", builder.op("Bitcast", counter, type=tf.int64), blocks)
    counter = builder.op("Bitcast", words, type=tf.uint64)
    if aligned:
        return _copy(scope, builder, node, [shape, key, counter, *rest]).outputs[0]
    dropped = builder.op("Pack", [builder.cast(builder.op("FloorMod", first, block), shape.dtype)])
    count = builder.op("AddV2", builder.op("Prod", shape, 0, keep_dims=True), dropped)
    drawn = _copy(scope, builder, node, [count, key, counter, *rest]).outputs[0]
    kept = builder.op("Slice", drawn, dropped, builder.constant([-1], shape.dtype))
    return builder.op("Reshape", kept, shape)


def _has_one_row(scope: Scope, node: Node, decision: Decision, place: Place) -> bool:
    """For one row, oneDNN can pick a reference kernel that is hundreds of times slower."""
    if scope.placement.mesh.on_gpus or node.outputs[0].dtype == tf.float64:
        return False
    if decision.label is not None:
        assert isinstance(place, Slice)
        return 1 in scope.lengths(decision.size, decision.runs, place)
    sizes = scope.facts[node.inputs[node.operation.rows or 0]].dims
    return bool(decision.signature and sizes and sizes[0] == 1)


def _on_two_rows(
    scope: Scope, node: Node, decision: Decision, place: Place, given: list[Value]
) -> Value:
    """Add a row of zeros, and drop its result. In a loop, other slices may have two already."""
    builder, signature = scope.on(place), decision.signature
    assert signature
    labels = signature.outputs[0] or ()
    others, device = len(labels) - 1, device_of(place)
    rows = 1 if decision.label is None else _span(scope, decision, place)[1]
    more = builder.op("Sub", 2, rows) if isinstance(rows, Value) else 1
    paddings = builder.op("Reshape", scope.vector([0, more, *[0, 0] * others], device), [-1, 2])
    for i, value in enumerate(given):
        if i in signature.shapes:
            longer = scope.vector([more, *[0] * others], device, value.dtype)
            given[i] = builder.op("AddV2", value, longer)
        elif i < len(signature.inputs) and signature.inputs[i]:
            given[i] = builder.op("Pad", value, paddings)
    result = _copy(scope, builder, node, given).outputs[0]
    if labels[0] is None:  # The gradient of the kernel has no rows.
        return result
    return builder.op(
        "Slice", result, [0] * (others + 1), scope.vector([rows, *[-1] * others], device)
    )
