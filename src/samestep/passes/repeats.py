"""Picking rows twice with one mask, as for features and their labels, picks equally many.

Each `boolean_mask` has a `Where` of its own, whose sizes nothing else would show to be equal.
"""

import functools
from collections.abc import Hashable, Sequence

from samestep.graph import reading
from samestep.graph.nodes import Function, Node, Value

_DEPTH = 6  # Of the operations that two masks are compared by.


def rewrite(function: Function) -> None:
    seen: dict[Hashable, list[Value]] = {}

    @functools.cache
    def recipe(value: Value, depth: int) -> Hashable:
        node = value.node
        if not node or not depth or node.functions or node.is_stateful or node.after:
            return value
        attrs = sorted((name, attr.SerializeToString()) for name, attr in node.attrs.items())
        inputs = [recipe(one, depth - 1) for one in node.inputs]
        return node.op, node.xla, value.index, *attrs, *inputs

    def replace(node: Node, into: Function) -> Sequence[Value] | None:
        if node.op != "Where":
            return None
        first = seen.setdefault((into, recipe(node.outputs[0], _DEPTH)), node.outputs)
        return None if first is node.outputs else first

    if any(node.op == "Where" for node in function.walk()):
        reading.replace_nodes(function, replace)
