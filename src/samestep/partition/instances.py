"""Writing one operation for one device or one slice."""

import functools
import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from samestep.compat import runtime
from samestep.graph.building import Builder, attribute
from samestep.graph.nodes import Node, Value
from samestep.partition.analysis import Plan
from samestep.partition.contents import entries
from samestep.partition.facts import SHARDED, Layout
from samestep.partition.placement import Slice
from samestep.partition.scope import Place, Scope, device_of
from samestep.partition.shape_rules import SKIPPING_RANDOM
from samestep.partition.sizes import UNKNOWN, same

Operand = Callable[[Value, Layout], Value]

_ONEDNN_CONVOLUTIONS = ("Conv2D", "Conv3D", "DepthwiseConv2dNative")


def write(scope: Scope, node: Node, plan: Plan, place: Place, operand: Operand) -> list[Value]:
    """`operand` gives an input in a layout. Return the outputs."""
    builder, device = scope.on(place), device_of(place)
    start = len(scope.target.nodes)
    if plan.needs == [None] and node.op in ("ZerosLike", "OnesLike"):
        sizes = _output_sizes(scope, node, plan, place)
        filling = builder.constant(int(node.op == "OnesLike"), node.outputs[0].dtype)
        outputs = [builder.op("Fill", scope.vector(sizes, device), filling)]
    else:
        inputs = [_input(scope, node, plan, place, i, operand) for i in range(len(node.inputs))]
        start = len(scope.target.nodes)
        outputs = _operation(scope, node, plan, place, inputs)
    made = [new for new in scope.target.nodes[start:] if new.source is node.source]
    made = made or scope.target.nodes[-1:]
    for new in made:
        new.after += waits_for(scope, node, place)
    scope.copies.setdefault(node, []).extend((place, new) for new in made)
    return outputs


def waits_for(scope: Scope, node: Node, place: Place | None) -> list[Node]:
    """The copies of a node's control dependencies that matter to its copy in this place."""
    found = []
    for other in node.after:
        copies = scope.copies.get(other, [])
        own = [
            (at, new)
            for at, new in copies
            if at is not None and place is not None and device_of(at) == device_of(place)
        ]
        if isinstance(place, Slice):
            own = [(at, new) for at, new in own if at == place or not isinstance(at, Slice)]
        found += [new for _, new in own or copies]
    return found


def empty_container(scope: Scope, node: Node, place: Slice, whole: Callable[..., Value]) -> Value:
    """An empty TensorList for a slice. Its items may have any shape."""
    builder = scope.on(place)
    inputs = [whole(scope, value, place.device) for value in node.inputs[1:]]
    shape = [builder.constant(-1, value.dtype) for value in node.inputs[:1]]
    return builder.copy(node, [*shape, *inputs]).outputs[0]


def _input(scope: Scope, node: Node, plan: Plan, place: Place, i: int, operand: Operand) -> Value:
    value, signature, device = node.inputs[i], plan.signature, device_of(place)
    labels = list(signature.shapes.get(i, ())) if signature and plan.label is not None else []
    if plan.label not in labels:
        return operand(value, plan.needs[i] or plan.runs)
    # A shape, in which the split axis gets this slice's length.
    axis, length = labels.index(plan.label), _span(scope, node, plan, place)[1]
    known = entries(scope.job.analysis.facts[value]) or [UNKNOWN]
    if all(size is not UNKNOWN for j, size in enumerate(known) if j != axis) and len(known) == len(
        labels
    ):
        return scope.vector([*known[:axis], length, *known[axis + 1 :]], device, value.dtype)
    builder, others = scope.on(place), [int(j != axis) for j in range(len(labels))]
    kept = builder.op(
        "Mul", operand(value, Layout("replicated")), builder.constant(others, value.dtype)
    )
    own = scope.vector([0 if other else length for other in others], device, value.dtype)
    return builder.op("AddV2", kept, own)


def _span(scope: Scope, node: Node, plan: Plan, place: Place) -> tuple[Any, Any]:
    """Of this slice, along the axis with the plan's label."""
    assert plan.signature
    assert isinstance(place, Slice)
    tensors = [
        *zip(node.outputs, plan.signature.outputs, strict=False),
        *zip(node.inputs, plan.signature.inputs, strict=False),
    ]
    size = next(
        (scope.job.analysis.facts[value].dims or ())[list(labels).index(plan.label)]
        for value, labels in tensors
        if labels and plan.label in labels
    )
    return scope.span(size, plan.runs, place.number, place.device)


def _output_sizes(scope: Scope, node: Node, plan: Plan, place: Place) -> list[Any]:
    sizes = list(scope.job.analysis.facts[node.outputs[0]].dims or ())
    if plan.signature and plan.label is not None:
        axis = list(plan.signature.outputs[0] or ()).index(plan.label)
        sizes[axis] = _span(scope, node, plan, place)[1]
    return sizes


def _operation(
    scope: Scope, node: Node, plan: Plan, place: Place, inputs: list[Value]
) -> list[Value]:
    builder, signature, sliced = scope.on(place), plan.signature, plan.label is not None
    if node.op == "TensorListElementShape" and not (plan.needs[0] or plan.runs).is_whole:
        return [builder.op("Identity", builder.constant(-1, node.outputs[0].dtype))]
    if node.op == "EnsureShape" and isinstance(place, Slice):
        return [builder.op("Identity", inputs[0])]
    if sliced and node.op in SKIPPING_RANDOM.split():
        return [_random_rows(scope, node, plan, place, inputs)]
    if node.op.startswith(_ONEDNN_CONVOLUTIONS) and _has_one_row(scope, node, plan, place):
        return [_on_two_rows(scope, node, plan, place, inputs)]
    if node.op == "AddN" and len(inputs) > 2 and node.outputs[0].dtype.is_floating:
        return [_added_in_order(scope, builder, node, inputs)]

    attrs = dict(signature.attrs) if signature else {}
    if node.op == "AssignVariableOp" and plan.runs == SHARDED:
        attrs["validate_shape"] = False
    if node.op == "OptionalGetValue":
        attrs["output_shapes"] = [tf.TensorShape(None)] * len(node.outputs)
    new = _copy(scope, builder, node, inputs, **attrs)
    if (
        sliced
        and node.op == "Mean"
        and signature
        and plan.label not in (signature.outputs[0] or ())
    ):
        return [builder.op("Mul", new.outputs[0], _share(scope, plan, place, new.outputs[0].dtype))]
    return new.outputs


def _copy(scope: Scope, builder: Builder, node: Node, inputs: list[Value], **attrs: Any) -> Node:
    new = builder.copy(node, inputs, **attrs)
    is_own = isinstance(builder.tag, Slice) or scope.job.placement.mesh.size == 1
    if node.xla and _needs_xla(node, scope.job.placement.mesh.on_gpus):
        builder.run_apart(new)
        new.attrs["_XlaMustCompile"] = attribute(True)
    # XLA makes other floats of the same random bits, so it gets no random operation. Nor does it
    # get what all replicas compute: it could fuse that differently on each, and round them apart.
    elif scope.job.xla(node) and "Random" not in node.op and is_own:
        new.attrs |= {"_XlaCompile": attribute(True), "_XlaScope": attribute("samestep")}
    return new


def _added_in_order(scope: Scope, builder: Builder, node: Node, terms: list[Value]) -> Value:
    """AddN starts with whichever term's memory it can reuse, so its rounding depends on timing."""
    return functools.reduce(
        lambda *pair: _copy(scope, builder, node, [*pair], N=2).outputs[0], terms
    )


def _needs_xla(node: Node, on_gpus: bool) -> bool:
    """Keras asks for XLA where a CPU has no kernel, as for grouped or dilated convolutions."""
    if not runtime.kernels_of(node.op):
        return True
    if on_gpus or not node.op.startswith(_ONEDNN_CONVOLUTIONS):
        return False
    images, filters = (node.outputs[0], node.inputs[1]) if "Input" in node.op else node.inputs[:2]
    filters = node.outputs[0] if "Filter" in node.op else filters
    usual = images.shape and filters.shape and images.shape[-1] == filters.shape[-2]
    return not usual or set(node.attr("dilations")) != {1} or node.attr("data_format")[1] == "C"


def _share(scope: Scope, plan: Plan, place: Any, dtype: tf.DType) -> Value:
    """The slice's share of the rows."""
    builder, rows = scope.on(place), plan.runs.rows
    own = scope.span(rows, plan.runs, place.number, place.device)[1]
    if type(rows) is int:
        return builder.constant(own / rows, dtype)
    own, rows = (builder.cast(scope.size(x, place.device), tf.float64) for x in (own, rows))
    return builder.cast(builder.op("RealDiv", own, rows), dtype)


def _random_rows(scope: Scope, node: Node, plan: Plan, place: Place, inputs: list[Value]) -> Value:
    """The numbers that one device would draw for these rows.

    Philox makes four 32-bit words of each counter, so the counter skips to the block in which the
    first row starts, and what comes before that row in the block is drawn and dropped.
    """
    builder, device, (shape, key, counter, *rest) = scope.on(place), device_of(place), inputs
    per_block = 2 if node.outputs[0].dtype.size == 8 else 4
    sizes = _output_sizes(scope, node, plan, place)[1:]
    first_row = builder.cast(scope.size(_span(scope, node, plan, place)[0], device), tf.int64)
    if all(type(size) is int for size in sizes):
        aligned, per_row = (
            not math.prod(sizes) % per_block,
            builder.constant(math.prod(sizes), tf.int64),
        )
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
        return builder.copy(node, [shape, key, counter, *rest]).outputs[0]
    dropped = builder.op("Pack", [builder.cast(builder.op("FloorMod", first, block), shape.dtype)])
    count = builder.op("AddV2", builder.op("Prod", shape, 0, keep_dims=True), dropped)
    drawn = builder.copy(node, [count, key, counter, *rest]).outputs[0]
    kept = builder.op("Slice", drawn, dropped, builder.constant([-1], shape.dtype))
    return builder.op("Reshape", kept, shape)


def _has_one_row(scope: Scope, node: Node, plan: Plan, place: Place) -> bool:
    """For one row, oneDNN can pick a reference kernel that is hundreds of times slower."""
    if (
        scope.job.placement.mesh.on_gpus
        or node.outputs[0].dtype == tf.float64
        or not plan.signature
    ):
        return False
    if plan.label is not None:
        return same(_span(scope, node, plan, place)[1], 1)
    sizes = scope.job.analysis.facts[node.inputs[plan.signature.rows_input or 0]].dims
    return bool(sizes and same(sizes[0], 1))


def _on_two_rows(scope: Scope, node: Node, plan: Plan, place: Place, inputs: list[Value]) -> Value:
    """Add a row of zeros, and drop its result."""
    assert plan.signature
    builder, signature = scope.on(place), plan.signature
    others = len(signature.outputs[0] or ()) - 1
    for i, value in enumerate(inputs):
        if i in signature.shapes:
            inputs[i] = builder.op(
                "AddV2", value, builder.constant([1, *[0] * others], value.dtype)
            )
        elif signature.inputs[i]:
            inputs[i] = builder.op("Pad", value, [[0, 1], *[[0, 0]] * others])
    result = _copy(scope, builder, node, inputs).outputs[0]
    if "Filter" in node.op:
        return result
    return builder.op("Slice", result, [0] * (others + 1), [1, *[-1] * others])
