"""What a node of the plan needs. Beside its inputs, that is the tensors whose sizes it uses."""

from collections.abc import Iterable, Iterator

import tensorflow as tf

from samestep.graph.nodes import Function, Node, Value
from samestep.partition.plan.decisions import Record
from samestep.partition.shapes.sizes import Size, symbols


def is_worked_out(record: Record, value: Value) -> bool:
    """Whether lowering makes it from sizes and constants, and not by its node."""
    fact = record.facts[value]
    return fact.is_known and value.dtype != tf.variant and not fact.layout.by_slice


def tensors(record: Record, node: Node) -> list[Value]:
    return [value for value in node.uses() if not is_worked_out(record, value)]


def measured(record: Record, node: Node) -> list[Value]:
    """The tensors of which it may need the shape."""
    inner = (one for function in node.functions for one in function.walk())
    found = (
        symbol.value
        for one in (node, *inner)
        for size in _sizes(record, one)
        for symbol in sorted(symbols(size))
    )
    return [value for value in dict.fromkeys(found) if value and value.node is not node]


def alive(record: Record, function: Function) -> list[Node]:
    """Not so a node whose result each slice computes for itself, nor what only that needs."""
    caller = Node("NoOp", "return", function.outputs)
    live = {caller, *(node for node in function.nodes if node.has_effect)}
    for node in reversed([*function.nodes, caller]):
        if node in live:
            values = *tensors(record, node), *measured(record, node)
            live.update(node.after, (value.node for value in values if value.node))
    return [node for node in function.nodes if node in live]


def _sizes(record: Record, node: Node) -> Iterator[Size]:
    for value in (*node.inputs, *(v for inner in node.functions for v in inner.outputs)):
        if is_worked_out(record, value):
            yield from record.facts[value].contents.flat  # type: ignore[union-attr]
    if (decision := record.decisions.get(node)) is None:
        return
    yield from (decision.size, decision.runs.rows)
    for check in decision.checks:
        yield from (size for size in check[:2] if not isinstance(size, tuple))
    if node.operation.role in ("filled", "move", "exchange") or node.operation.random:
        for value in node.outputs:
            own: Iterable[Size] = record.facts[value].dims or ()
            yield from own
