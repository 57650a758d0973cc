"""TensorLists and Optionals, whose layout cannot be changed once they hold something.

If one would have to be gathered or cut, it is kept whole from the start, with all that it is made
from or turned into. Only the tensors that go in and come out are moved then.
"""

from collections import defaultdict
from collections.abc import Iterator

import tensorflow as tf

from samestep.graph.nodes import Function, Node, Value
from samestep.partition.plan import splitting
from samestep.partition.plan.decisions import Record
from samestep.partition.shapes.facts import LOCAL, Layout


def to_keep_whole(record: Record, function: Function) -> set[Value]:
    related: dict[Value, list[Value]] = defaultdict(list)
    pending = [v for v in function.outputs if _is_container(v) and record.facts[v].layout.by_slice]
    for node in _nodes(record, function):
        for family in _families(record, node):
            for value in filter(_is_container, family):
                related[value] += filter(_is_container, family)
        pending += (
            value
            for value, need in _demands(record, node)
            if _is_container(value) and not _can_be(record, value, need)
        )
    found: set[Value] = set()
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += related[value]
    return found


def _is_container(value: Value) -> bool:
    return bool(value.dtype == tf.variant)


def _taken(record: Record, node: Node) -> list[Function]:
    branch = record.decisions[node].branch
    return node.functions if branch is None else [node.functions[branch]]


def _nodes(record: Record, function: Function) -> Iterator[Node]:
    for node in function.nodes:
        yield node
        for inner in _taken(record, node):
            yield from _nodes(record, inner)


def _families(record: Record, node: Node) -> Iterator[tuple[Value, ...]]:
    if node.op == "While":
        condition, body = node.functions
        lists = node.inputs, node.outputs, condition.inputs, body.inputs, body.outputs
        yield from zip(*lists, strict=True)
    elif node.functions:
        yield from zip(node.outputs, *(f.outputs for f in _taken(record, node)), strict=True)
    else:
        yield (*node.inputs, *node.outputs)


def _demands(record: Record, node: Node) -> Iterator[tuple[Value, Layout | None]]:
    yield from zip(node.inputs, record.decisions[node].needs, strict=False)
    layouts = [record.facts[value].layout for value in node.outputs]
    for inner in node.functions[1:] if node.op == "While" else _taken(record, node):
        yield from zip(inner.outputs, layouts, strict=True)


def _can_be(record: Record, value: Value, need: Layout | None) -> bool:
    fact = record.facts[value]
    if need in (None, LOCAL, fact.layout) or fact.empty:
        return True
    assert need
    if need.is_whole or not fact.layout.is_whole:
        return need.is_whole and fact.layout.is_whole
    inputs = value.node.inputs if value.node else []
    decision = splitting.again(record, value, inputs, need)
    return decision is not None and all(
        _can_be(record, one, its)
        for one, its in zip(inputs, decision.needs, strict=True)
        if _is_container(one)
    )
