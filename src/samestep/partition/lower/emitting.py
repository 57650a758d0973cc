"""Writing a plan's nodes for every device and slice."""

import itertools
from collections.abc import Sequence

import tensorflow as tf

from samestep.graph.building import attribute
from samestep.graph.nodes import JOIN, Exchange, Function, Node, Slice
from samestep.partition.lower import instances, moves
from samestep.partition.lower.scope import Place, Scope
from samestep.passes import inner_batches, markers


def write(scope: Scope, function: Function) -> None:
    for node in function.nodes:
        if node.functions:
            _control_flow(scope, node)
        elif node.operation.role in ("move", "exchange"):
            moves.write(scope, node)
        elif node.op in ("_Same", inner_batches.ROWS) or markers.kind(node):
            _passing_on(scope, node)
        elif node.op == "_Check":
            _check(scope, node)
        elif node.op != "_Known":
            for place in scope.places(scope.record.decisions[node].runs):
                _operation(scope, node, place)


def _operation(scope: Scope, node: Node, place: Place) -> None:
    start = len(scope.target.nodes)
    if node.op == JOIN:
        outputs = scope.on(place).node("NoOp").outputs
    else:
        inputs = instances.inputs(scope, node, place)
        start = len(scope.target.nodes)
        outputs = instances.write(scope, node, place, inputs)
    made = [new for new in scope.target.nodes[start:] if new.source is node.source and node.source]
    for new in made or scope.target.nodes[-1:]:
        new.after += _waits_for(scope, node, place)
        scope.copies.setdefault(node, []).append((place, new))
    for value, tensor in zip(node.outputs, outputs, strict=True):
        scope.keep(value, place, tensor)


def _waits_for(scope: Scope, node: Node, place: Place | None) -> list[Node]:
    """The copies of a node's control dependencies that matter to its copy in this place."""
    found, device = [], place.device if isinstance(place, Slice) else place
    for other in node.after:
        copies = scope.copies.get(other, [])
        own = [
            (at, new)
            for at, new in copies
            if at is not None and (at.device if isinstance(at, Slice) else at) == device
        ]
        if isinstance(place, Slice):
            own = [(at, new) for at, new in own if at == place or not isinstance(at, Slice)]
        found += [new for _, new in (copies if other.op == JOIN else own or copies)]
    return found


def _passing_on(scope: Scope, node: Node) -> None:
    placement = scope.placement
    for value, given in zip(node.outputs, node.inputs, strict=False):
        own = {at: scope.tensor(given, at) for at in scope.places(scope.facts[value].layout)}
        if markers.kind(node) == "group" and placement.groups < placement.count:
            for group, members in itertools.groupby(scope.slices, lambda one: one.group):
                slices, shape = list(members), scope.facts[value].static_shape
                exchange = Exchange(shape, slices, group if placement.groups > 1 else None)
                sums = moves.sum_slices(scope, [own[one] for one in slices], exchange)
                own |= {one: sums[one.device] for one in slices}
        for place, tensor in own.items():
            scope.keep(value, place, tensor)


def _check(scope: Scope, node: Node) -> None:
    decision = scope.record.decisions[node]
    ((size, wanted, also),) = decision.checks
    text = f"Incompatible shapes: in {decision.cause}, these sizes must be equal:"
    for device in scope.devices:
        builder, other = scope.on(device), scope.size(wanted, device)
        if isinstance(size, tuple):
            entry = builder.op("GatherV2", scope.tensor(node.inputs[0], device), size[1], 0)
            own = builder.cast(entry, tf.int32)
        else:
            own = scope.size(size, device)
        fits = builder.op("Equal", own, other)
        if also is not None:
            fits = builder.op("LogicalOr", fits, builder.op("Equal", own, also))
        new = builder.node("Assert", fits, [builder.constant(text, tf.string), own, other])
        new.source = node.source
        scope.copies.setdefault(node, []).append((device, new))


def _control_flow(scope: Scope, node: Node) -> None:
    if scope.record.decisions[node].shared:
        _write_control_flow(scope, node, scope.devices, scope.slices, None)
        return
    inner = (
        value for function in node.functions for one in function.walk() for value in one.outputs
    )
    sliced = any(scope.facts[value].layout.by_slice for value in (*node.outputs, *inner))
    for device in scope.devices:
        own = [one for one in scope.slices if one.device == device]
        if sliced and not node.has_effect:
            for one in reversed(own):  # The first slice gives what is the same for all.
                _write_control_flow(scope, node, [device], [one], one)
        else:
            _write_control_flow(scope, node, [device], own, device)


def _write_control_flow(
    scope: Scope, node: Node, devices: Sequence[int], slices: Sequence[Slice], place: Place | None
) -> None:
    inners = [Scope(scope.lowering, f, devices, slices, scope) for f in node.functions]
    ports = [
        (i, at)
        for i, value in enumerate(node.outputs)
        for at in inners[0].places(scope.facts[value].layout)
    ]
    is_loop = node.op == "While"
    inputs = [
        scope.tensor(node.inputs[i], at) for i, at in (ports if is_loop else [(0, devices[0])])
    ]
    for function, inner in zip(node.functions, inners, strict=True):
        for i, at in ports if is_loop else ():
            inner.keep(function.inputs[i], at, inner.target.add_input(node.inputs[i].dtype))
        write(inner, function)
        results = [(0, devices[0])] if is_loop and function is node.functions[0] else ports
        inner.target.outputs = [inner.tensor(function.outputs[i], at) for i, at in results]

    new = Node(node.op, node.name, inputs, dict(node.attrs), functions=[s.target for s in inners])
    new.after, new.source, new.tag = _waits_for(scope, node, place), node.source, Exchange()
    if place is None and is_loop and node.attr("parallel_iterations") == 1:
        new.attrs["parallel_iterations"] = attribute(2)  # Or TensorFlow keeps it on one device.
    if place is not None:
        new.device, new.tag = scope.on(place).device, scope.on(place).tag
    for i, at in ports:
        scope.keep(node.outputs[i], at, new.add_output(node.outputs[i].dtype))
    scope.target.nodes.append(new)
    scope.copies.setdefault(node, []).append((place, new))
