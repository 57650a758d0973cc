"""Batches that a function reads from an iterator by itself, whose size the caller cannot know.

What follows the read is written twice. One branch is for batches with a row for every slice, and
can be split. The other is for smaller ones.
"""

import dataclasses

import tensorflow as tf

from samestep.graph.building import Builder
from samestep.graph.nodes import Function, Node, Value, ancestors

ROWS = "_Rows"  # Returns the batch's tensors, which are known to have a row for every slice.
CHOICE = "samestep_enough_rows"  # The name of the branching node.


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
    if source is None or source.operation.role != "iterator":
        return []
    return [v for v in node.outputs if v.shape and v.shape[0] is None and v.dtype != tf.variant]


def _branch(function: Function, start: int, tensors: list[Value], slices: int) -> None:
    # An effect that does not wait for the batch also happens when the data has run out.
    later, follow = function.nodes[start:], {function.nodes[start - 1]}
    for node in later:
        if not follow.isdisjoint(node.predecessors()):
            follow.add(node)
    outside = ancestors([node for node in later if node.has_effect and node not in follow])
    small = Function(nodes=[node for node in later if node not in outside])
    function.nodes[start:] = [node for node in later if node in outside]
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
    marked = Node(ROWS, "rows", tensors)
    large.nodes.append(marked)
    values = {tensor: marked.add_output(tensor.dtype, tensor.shape) for tensor in tensors}
    _copy(small, large, values)

    choice = Node("If", CHOICE, [fits], after=waited_for, functions=[large, small])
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
