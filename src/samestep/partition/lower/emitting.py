"""Writing a plan's nodes for every device and slice."""

from collections.abc import Sequence

import tensorflow as tf

from samestep.graph.building import attribute
from samestep.graph.nodes import JOIN, Exchange, Function, Node, Slice
from samestep.partition.lower import compiling, instances, loops, moves
from samestep.partition.lower.scope import Place, Scope
from samestep.partition.plan import stages
from samestep.partition.shapes.facts import REPLICATED
from samestep.passes import inner_batches, markers


def write(scope: Scope, function: Function) -> None:
    if not scope.has_lists:
        _write_nodes(scope, function.nodes)
        return
    latest: list[Node] = []  # The loops of the last stage.
    looped: dict[Node, None] = {}
    for step in scope.lowering.plan.schedules.steps[function]:
        if isinstance(step, Node):
            _write_nodes(scope, [step])
            continue
        after = (new for node in step.nodes for new in scope.waits_for(node, None))
        latest = loops.write(scope, step, _write_nodes, list(dict.fromkeys([*latest, *after])))
        # A later stage may repeat a node, so what waits for one waits for all loops so far.
        looped |= dict.fromkeys(step.nodes)
        scope.copies |= {node: [(None, loop) for loop in latest] for node in looped}


def _write_nodes(scope: Scope, nodes: Sequence[Node]) -> None:
    for node in nodes:
        if node.functions:
            _control_flow(scope, node)
        elif node.operation.role in ("move", "exchange"):
            _move(scope, node)
        elif node.op in ("_Same", inner_batches.ROWS) or markers.kind(node):
            _passing_on(scope, node)
        elif node.op == "_Check":
            _check(scope, node)
        elif node.op != "_Known":
            for place in scope.places(scope.record.decisions[node].runs):
                _operation(scope, node, place)
        if scope.placement.mesh.size > 1:
            _note_twins(scope, node)


def _note_twins(scope: Scope, node: Node) -> None:
    def suits(leaf: Node) -> bool:
        if leaf.op in ("_Known", "_Same"):
            return True
        is_shared = scope.record.decisions[leaf].runs == REPLICATED and not leaf.device
        return is_shared and scope.lowering.xla(leaf) and compiling.is_simple(leaf)

    if node in scope.copies and node.op != "While" and all(map(suits, node.leaves())):
        own = [[new for at, new in scope.copies[node] if at == d] for d in scope.devices]
        scope.lowering.twins += zip(*own, strict=True)


def _move(scope: Scope, node: Node) -> None:
    results = moves.write(scope, node)
    if node.op == "_ReduceScatter":  # A gather of sharded weights may wait for it.
        scope.copies[node] = [(at, scope.on(at).node("Identity", x)) for at, x in results.items()]
    # Rounding a sum to half precision is the first step of the update.
    casts = tuple(x.node for x in results.values() if x.node and x.node.op == "Cast")
    maker = node.inputs[0].node
    if node.op == "_Sum" and casts and maker and scope.lowering.xla(maker):
        scope.lowering.twins += [casts] * (scope.placement.mesh.size > 1)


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
        new.after += scope.waits_for(node, place)
        scope.copies.setdefault(node, []).append((place, new))
    for value, tensor in zip(node.outputs, outputs, strict=True):
        scope.keep(value, place, tensor)


def _passing_on(scope: Scope, node: Node) -> None:
    for value, given in zip(node.outputs, node.inputs, strict=False):
        for place in scope.places(scope.facts[value].layout):
            scope.keep(value, place, scope.tensor(given, place))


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
    is_a_slices = stages.has_slices(scope.record, node) and not (node.has_effect or scope.has_lists)
    for device in scope.devices:
        own = [one for one in scope.slices if one.device == device]
        _write_control_flow(scope, node, [device], own, own[0] if is_a_slices else device)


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
        for (i, at), start in zip(ports if is_loop else (), inputs, strict=False):
            inner.keep(function.inputs[i], at, inner.target.add_input(start.dtype))
        write(inner, function)
        results = [(0, devices[0])] if is_loop and function is node.functions[0] else ports
        inner.target.outputs = [inner.tensor(function.outputs[i], at) for i, at in results]

    new = Node(node.op, node.name, inputs, dict(node.attrs), functions=[s.target for s in inners])
    new.after, new.source, new.tag = scope.waits_for(node, place), node.source, Exchange()
    if place is None and is_loop and node.attr("parallel_iterations") == 1:
        new.attrs["parallel_iterations"] = attribute(2)  # Or TensorFlow keeps it on one device.
    if place is not None:
        new.device, new.tag = scope.on(place).device, scope.on(place).tag
    for (i, at), result in zip(ports, inners[-1].target.outputs, strict=True):
        scope.keep(node.outputs[i], at, new.add_output(result.dtype))
    scope.target.nodes.append(new)
    scope.copies.setdefault(node, []).append((place, new))
