"""Python functions that a step calls, which may assign variables without the graph's knowing."""

from collections.abc import Sequence

import tensorflow as tf

from samestep.graph import reading
from samestep.graph.building import Builder
from samestep.graph.nodes import JOIN, Function, Node, Value, ancestors


def rewrite(function: Function, refresh: reading.Concrete) -> None:
    """After each, call `refresh`, which brings the other devices' copies up to date."""

    def replace(node: Node, into: Function) -> Sequence[Value] | None:
        if not any(leaf.operation.effect == "python" for leaf in node.leaves()):
            return None
        # What uses a variable before the call must be done on every device, not just the first.
        earlier = ancestors([node])
        using = [
            other
            for other in into.nodes
            if other in earlier and any(value.dtype == tf.resource for value in other.uses())
        ]
        into.nodes.append(Node(JOIN, "before_python", [], after=using))
        node.after.append(into.nodes[-1])
        if node.functions:
            return None
        into.nodes.append(node)
        start, builder = len(into.nodes), Builder(into)
        reading.inline(refresh, [], into)
        (call,) = (new for new in into.nodes[start:] if new.has_effect)
        call.after.append(node)
        outputs = [builder.op("Identity", value, after=[call]) for value in node.outputs]
        for new, old in zip(outputs, node.outputs, strict=True):
            new.shape = old.shape
        return outputs

    reading.replace_nodes(function, replace)
