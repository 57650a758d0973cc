"""Writing a one-device graph for every device and slice, as the analysis has planned."""

import functools
import itertools
from collections.abc import Iterator, Sequence

import tensorflow as tf

from samestep.graph.nodes import Function, Node, Value
from samestep.partition import forms, instances, markers, sharding
from samestep.partition.analysis import LIST_QUERIES, Analysis, Plan
from samestep.partition.facts import LOCAL, ONCE, REPLICATED, SHARDED, Layout
from samestep.partition.inner_batches import ROWS
from samestep.partition.placement import Slice
from samestep.partition.scope import Exchange, Place, Scope, device_of


def write(scope: Scope, function: Function) -> None:
    analysis = scope.job.analysis
    for node in function.nodes:
        plan = analysis.plans[node]
        if plan.branch is not None:
            _known_branch(scope, node, node.functions[plan.branch])
        elif node.functions:
            _control_flow(scope, node)
        elif plan.same_as is not None:
            _alias(scope, node.outputs[0], plan.same_as)
        elif node.op == ROWS:
            for value, tensor in zip(node.outputs, node.inputs[1:], strict=True):
                _alias(scope, value, tensor)
        elif mark := markers.kind(node):
            _marker(scope, node, plan, mark)
        elif plan.runs == SHARDED:
            _on_pieces(scope, node, plan)
        elif not plan.left_out:
            _operation(scope, node, plan)


def places(scope: Scope, layout: Layout) -> Sequence[Place]:
    if layout == ONCE:
        return [0]
    return scope.devices if layout in (REPLICATED, SHARDED) else scope.slices


def keep(scope: Scope, value: Value, place: Place, tensor: Value) -> None:
    """Record the tensor that stands for a value in its own layout."""
    layout = scope.job.analysis.facts[value].layout
    scope.forms[(value, device_of(place)) if layout.is_whole else (value, layout, place)] = tensor


def _operation(scope: Scope, node: Node, plan: Plan) -> None:
    results = []
    for place in places(scope, plan.runs):
        asks_a_slice = node.op in LIST_QUERIES and plan.needs[0] != plan.runs
        at = scope.first_slice(device_of(place)) if asks_a_slice else place
        operand = functools.partial(forms.take, scope, place=at)
        results.append(instances.write(scope, node, plan, place, operand))
    if (
        not plan.runs.is_whole
        and node.outputs
        and scope.job.analysis.facts[node.outputs[0]].layout == ONCE
    ):
        parts = [
            scope.on(one).op("ExpandDims", own, 0)
            for one, (own,) in zip(scope.slices, results, strict=True)
        ]
        stacked = forms.gather(scope, parts, 0, lambda _: 1)
        axis = scope.on(0).constant(0, node.inputs[1].dtype)
        scope.forms[node.outputs[0], 0] = (
            scope.on(0).copy(node, [stacked, axis], keep_dims=False).outputs[0]
        )
        return
    for place, outputs in zip(places(scope, plan.runs), results, strict=True):
        for value, tensor in zip(node.outputs, outputs, strict=True):
            keep(scope, value, place, tensor)


def _on_pieces(scope: Scope, node: Node, plan: Plan) -> None:
    facts, results = scope.job.analysis.facts, {}

    def operand(value: Value, need: Layout, device: int) -> Value:
        if node.op in sharding.REDUCTIONS and need != SHARDED:
            return scope.on(device).constant([0], value.dtype)  # A piece has one axis.
        tensor = forms.take(scope, value, need, device)
        is_scalar = need == SHARDED or value.dtype == tf.resource or facts[value].dims == ()
        return tensor if is_scalar else scope.on(device).op("Reshape", tensor, [])

    for device in scope.devices:
        own = functools.partial(operand, device=device)
        results[device] = instances.write(scope, node, plan, device, own)
    if node.op in sharding.REDUCTIONS:
        results = _combined(scope, node, [own for (own,) in results.values()])
    for device, outputs in results.items():
        for value, tensor in zip(node.outputs, outputs, strict=True):
            keep(scope, value, device, tensor)


def _combined(scope: Scope, node: Node, own: list[Value]) -> dict[int, list[Value]]:
    """The reduction of a whole tensor, from those of its pieces. All is a count of exceptions."""

    def negated(device: int, x: Value) -> Value:
        return scope.on(device).op("LogicalNot", x) if node.op == "All" else x

    addends = [scope.on(d).op("Reshape", negated(d, x), []) for d, x in enumerate(own)]
    exchange = Exchange((), [scope.first_slice(device) for device in scope.devices])
    shape = list(node.outputs[0].shape or ())
    return {
        device: [scope.on(device).op("Reshape", negated(device, total), shape)]
        for device, total in forms.sum_slices(scope, addends, exchange).items()
    }


def _alias(scope: Scope, value: Value, original: Value) -> None:
    fact = scope.job.analysis.facts[value]
    if fact.is_known:
        return
    for place in places(scope, fact.layout):
        keep(scope, value, place, forms.take(scope, original, fact.layout, place))


def _marker(scope: Scope, node: Node, plan: Plan, mark: str) -> None:
    value, need = node.outputs[0], plan.needs[0] or LOCAL
    own = {one: forms.take(scope, node.inputs[0], need, one) for one in scope.slices}
    if mark == "group":
        placement, shape = scope.job.placement, forms.static_shape(scope.job.analysis.facts[value])
        for group, members in itertools.groupby(scope.slices, lambda one: one.group):
            if placement.groups < placement.count:
                slices = list(members)
                exchange = Exchange(shape, slices, group if placement.groups > 1 else None)
                sums = forms.sum_slices(scope, [own[one] for one in slices], exchange)
                own |= {one: sums[one.device] for one in slices}
    for one, tensor in own.items():
        keep(scope, value, one, tensor)


def _known_branch(scope: Scope, node: Node, branch: Function) -> None:
    scope.sources.append(branch)
    for inner in branch.nodes:
        inner.after = (
            [*inner.after, *node.after]
            if inner.has_effect or inner.op == "ReadVariableOp"
            else inner.after
        )
    write(scope, branch)
    scope.copies[node] = [c for n in branch.nodes if n.has_effect for c in scope.copies.get(n, [])]
    for value, result in zip(node.outputs, branch.outputs, strict=True):
        _alias(scope, value, result)


def _control_flow(scope: Scope, node: Node) -> None:
    """Devices share a loop or a branch only if they exchange something in it."""
    analysis = scope.job.analysis
    if _communicates(scope, node):
        _write_control_flow(scope, node, scope.devices, scope.slices, None)
        return
    sliced = any(not analysis.facts[value].layout.is_whole for value in _values(node))
    for device in scope.devices:
        own = [one for one in scope.slices if one.device == device]
        if sliced and not node.has_effect:
            for one in reversed(own):  # The first slice gives what is the same for all.
                _write_control_flow(scope, node, [device], [one], one)
        else:
            _write_control_flow(scope, node, [device], own, device)


def _values(node: Node) -> Iterator[Value]:
    yield from node.outputs
    for function in node.functions:
        yield from (value for inner in function.walk() for value in inner.outputs)


def _communicates(scope: Scope, node: Node) -> bool:
    analysis: Analysis = scope.job.analysis
    facts, placement = analysis.facts, scope.job.placement
    own = {*_values(node), *(v for f in node.functions for v in f.inputs)}
    nodes = [inner for function in node.functions for inner in function.walk()]
    if any(facts[value].layout == ONCE for value in own) or any(
        analysis.plans[inner].runs == ONCE
        or (analysis.plans[inner].runs == SHARDED and inner.op in sharding.REDUCTIONS)
        or (markers.kind(inner) == "group" and placement.groups < placement.count)
        for inner in nodes
    ):
        return True
    taken = [pair for n in nodes for pair in zip(n.inputs, analysis.plans[n].needs, strict=False)]
    for inner in (one for one in (node, *nodes) if one.functions):
        layouts = [facts[value].layout for value in inner.outputs]
        for function in inner.functions:
            is_condition = inner.op == "While" and function is inner.functions[0]
            taken += zip(function.outputs, [REPLICATED] if is_condition else layouts, strict=True)
            own.update(function.inputs)
    return any(
        value in own
        and need is not None
        and not facts[value].layout.is_whole
        and need != facts[value].layout
        for value, need in taken
    )


def _write_control_flow(
    scope: Scope, node: Node, devices: Sequence[int], slices: Sequence[Slice], place: Place | None
) -> None:
    facts = scope.job.analysis.facts
    inners = [Scope(scope.job, [f], devices, slices, scope) for f in node.functions]
    ports = [
        (i, facts[value].layout, at)
        for i, value in enumerate(node.outputs)
        for at in places(inners[0], facts[value].layout)
    ]
    if node.op == "While":
        inputs = [forms.take(scope, node.inputs[i], layout, at) for i, layout, at in ports]
    else:
        inputs = [forms.whole(scope, node.inputs[0], devices[0])]
    for function, inner in zip(node.functions, inners, strict=True):
        for i, _, at in ports if node.op == "While" else ():
            keep(inner, function.inputs[i], at, inner.target.add_input(node.inputs[i].dtype))
        write(inner, function)
        if node.op == "While" and function is node.functions[0]:
            results = [forms.whole(inner, function.outputs[0], devices[0])]
        else:
            results = [
                forms.take(inner, function.outputs[i], layout, at) for i, layout, at in ports
            ]
        inner.target.outputs = results

    new = Node(node.op, node.name, inputs, dict(node.attrs), functions=[s.target for s in inners])
    new.after, new.source, new.tag = (
        instances.waits_for(scope, node, place),
        node.source,
        Exchange(),
    )
    if place is not None:
        new.device, new.tag = scope.on(place).device, scope.on(place).tag
    for i, _, at in ports:
        keep(scope, node.outputs[i], at, new.add_output(node.outputs[i].dtype))
    scope.target.nodes.append(new)
    scope.copies.setdefault(node, []).append((place, new))
