"""Batches that a function reads from an iterator by itself, whose size the caller cannot know.

What follows the read is written twice. One branch is for batches with a row for every slice, and
can be split. The other is for smaller ones.
"""

import dataclasses

import tensorflow as tf

from samestep.graph.building import Builder
from samestep.graph.nodes import Function, Node, Value

ROWS = "_Rows"  # Takes the slices' bounds and the batch's tensors, and returns the tensors.


def rewrite(function: Function, slices: int) -> None:
    for position, node in enumerate(function.nodes):
        if tensors := _batch_of(node):
            _branch(function, position + 1, tensors, slices)
            rewrite(function.nodes[-1].functions[0], slices)
            return
        for inner in node.functions:
            rewrite(inner, slices)


def _batch_of(node: Node) -> list[Value]:
    source = node.inputs[0].node if node.op == "OptionalGetValue" else node
    if source is None or not source.op.startswith("IteratorGetNext"):
        return []
    return [v for v in node.outputs if v.shape and v.shape[0] is None and v.dtype != tf.variant]


def _branch(function: Function, start: int, tensors: list[Value], slices: int) -> None:
    small = Function(nodes=function.nodes[start:])
    del function.nodes[start:]
    own, builder = set(small.nodes), Builder(function)
    small.outputs = [value for value in function.outputs if value.node in own]
    waited_for = [other for node in small.nodes for other in node.after if other not in own]
    for node in small.nodes:
        node.after = [other for other in node.after if other in own]

    rows, *others = (builder.op("GatherV2", builder.op("Shape", one), 0, 0) for one in tensors)
    fits = builder.op("GreaterEqual", rows, slices)
    for other in others:
        fits = builder.op("LogicalAnd", fits, builder.op("Equal", rows, other))

    large = Function()
    inside, numbers = Builder(large), list(range(slices + 1))
    even = inside.op("Mul", numbers, inside.op("FloorDiv", rows, slices))
    bounds = inside.op(
        "AddV2", even, inside.op("Minimum", numbers, inside.op("FloorMod", rows, slices))
    )
    bounds.shape = (slices + 1,)
    marked = Node(ROWS, "rows", [bounds, *tensors])
    large.nodes.append(marked)
    values = {tensor: marked.add_output(tensor.dtype, tensor.shape) for tensor in tensors}
    _copy(small, large, values)

    choice = Node("If", "enough_rows", [fits], after=waited_for, functions=[large, small], tag=ROWS)
    results = {value: choice.add_output(value.dtype, value.shape) for value in small.outputs}
    function.nodes.append(choice)
    function.outputs = [results.get(value, value) for value in function.outputs]


def _copy(source: Function, target: Function, values: dict[Value, Value]) -> Function:
    values.update((value, target.add_input(value.dtype, value.shape)) for value in source.inputs)
    nodes: dict[Node, Node] = {}
    for node in source.nodes:
        nodes[node] = dataclasses.replace(
            node,
            inputs=[values.get(value, value) for value in node.inputs],
            outputs=[],
            after=[nodes[other] for other in node.after],
            functions=[_copy(inner, Function(), values) for inner in node.functions],
        )
        values.update((old, nodes[node].add_output(old.dtype, old.shape)) for old in node.outputs)
    target.nodes += nodes.values()
    target.outputs = [values.get(value, value) for value in source.outputs]
    return target
