"""Removing the nodes, loop variables and branch results that nothing needs."""

from collections.abc import Iterable

from samestep.graph.nodes import Function, Node, Value


def prune(function: Function, also: Iterable[Node | Value] = ()) -> None:
    _keep(function, needed(function, also))


def needed(function: Function, also: Iterable[Node | Value] = ()) -> set[Node | Value]:
    """What leads to an output or to one of `also`, or has an effect."""
    # A loop variable is alive as a whole: its start, its value in both functions, and its result.
    tied: dict[Value, list[Value]] = {}
    for node in function.walk():
        if node.op == "While":
            condition, body = node.functions
            for start, *places, result in zip(
                node.inputs, node.outputs, condition.inputs, body.inputs, body.outputs, strict=True
            ):
                tied.update((place, [start, *places, result]) for place in places)
        elif node.functions:
            tied.update((v, [f.outputs[v.index] for f in node.functions]) for v in node.outputs)

    live: set[Node | Value] = set()
    pending = [*also, *function.outputs, *(node for node in function.nodes if node.has_effect)]
    while pending:
        item = pending.pop()
        if item in live:
            continue
        live.add(item)
        if isinstance(item, Value):
            pending += tied.get(item, ())
            pending += [item.node] if item.node else ()
            continue
        pending += item.after
        pending += item.functions[0].outputs if item.op == "While" else item.inputs
        pending += (node for inner in item.functions for node in inner.nodes if node.has_effect)
    return live


def _keep(function: Function, live: set[Node | Value]) -> None:
    function.nodes = [node for node in function.nodes if node in live]
    for node in function.nodes:
        if not node.functions:
            continue
        kept = [value.index for value in node.outputs if value in live]
        lists = [node.outputs, *(inner.outputs for inner in node.functions)]
        if node.op == "While":
            lists[1:2] = node.inputs, *(inner.inputs for inner in node.functions)
        for values in lists:
            values[:] = [values[i] for i in kept]
        for index, value in enumerate(node.outputs):
            value.index = index
        for inner in node.functions:
            _keep(inner, live)
