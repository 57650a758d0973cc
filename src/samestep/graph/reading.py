"""From a traced `tf.function` to the engine's graph."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from samestep.compat import runtime
from samestep.graph.nodes import Function, Node, Shape, Value

MARKER = "samestep_marker_"  # Begins the name of an identity operation that must be kept.

_IDENTITIES = {
    "Identity",
    "IdentityN",
    "PlaceholderWithDefault",
    "PreventGradient",
    "Snapshot",
    "StopGradient",
}


def read(concrete: Any) -> Function:
    """Its inputs are the function's flattened arguments, and then the tensors that it captured."""
    function = Function()
    for tensor in concrete.graph.inputs:
        function.add_input(tensor.dtype, _shape(tensor))
    xla = runtime.must_compile(concrete)
    function.outputs = _inline(concrete.graph, function.inputs, function, xla)
    return function


def inline(concrete: Any, inputs: Sequence[Value], into: Function) -> list[Value]:
    """Append the nodes of a traced function that captures nothing, and return its outputs."""
    return _inline(concrete.graph, inputs, into, xla=False)


def replace_nodes(
    function: Function, replace: Callable[[Node, Function], Sequence[Value] | None]
) -> None:
    """Change the graph in place. `replace` appends new nodes and returns the node's new outputs.

    It returns None to keep a node.
    """
    values: dict[Value, Value] = {}
    replaced: dict[Node, list[Node]] = {}

    def visit(function: Function) -> None:
        nodes, function.nodes = function.nodes, []
        for node in nodes:
            node.inputs = [values.get(value, value) for value in node.inputs]
            node.after = [new for old in node.after for new in replaced.get(old, [old])]
            for inner in node.functions:
                visit(inner)
            start = len(function.nodes)
            outputs = replace(node, function)
            if outputs is None:
                function.nodes.append(node)
                continue
            for new in function.nodes[start:]:
                new.source, new.xla = node.source, node.xla
                if runtime.is_stateful(new.op):
                    new.after += node.after
            replaced[node] = [new for new in function.nodes[start:] if new.has_effect]
            values.update(zip(node.outputs, outputs, strict=True))
        function.outputs = [values.get(value, value) for value in function.outputs]

    visit(function)


def _inline(graph: Any, inputs: Sequence[Value], into: Function, xla: bool) -> list[Value]:
    values = {tensor.name: value for tensor, value in zip(graph.inputs, inputs, strict=True)}
    made: dict[str, list[Node]] = {}  # What a control dependency on each operation means.
    first = len(into.nodes)
    own: set[Node | None] = set(into.nodes)

    for op in _in_order(graph):
        if op.type == "Placeholder" and op.outputs[0].name in values:
            continue
        given = [values[tensor.name] for tensor in op.inputs]
        after = [node for control in op.control_inputs for node in made.get(control.name, [])]
        if not (runtime.is_call(op) or runtime.is_stateful(op.type)):
            # Gradients wait for pure operations only to save memory. That would tie slices.
            after = [n for n in after if n.after or n.functions or runtime.is_stateful(n.op)]
        if op.type in _IDENTITIES and MARKER not in op.name.rpartition("/")[2]:
            outputs = [_identity(op, value, after, into, own) for value in given]
            made[op.name] = [v.node for v in outputs if v.node and (after or v.node in own)]
        elif op.type in ("PartitionedCall", "StatefulPartitionedCall") or runtime.is_call(op):
            outputs, made[op.name] = _call(op, given, after, into, xla)
        else:
            node = Node(op.type, op.name, given, after=after, xla=xla, source=op)
            if op.type in ("While", "StatelessWhile"):
                outputs = _loop(op, node)
            else:
                _plain_or_branching(op, node)
                outputs = node.outputs
            into.nodes.append(node)
            made[op.name] = [node]
        own.update(into.nodes[first:])
        first = len(into.nodes)
        values.update(zip((tensor.name for tensor in op.outputs), outputs, strict=True))
    return [values[tensor.name] for tensor in graph.outputs]


def _in_order(graph: Any) -> list[Any]:
    """Taking a loop's gradient gives the loop inputs that were made after it."""
    ordered: dict[Any, None] = {}

    def add(op: Any) -> None:
        if op not in ordered:
            for earlier in (*(tensor.op for tensor in op.inputs), *op.control_inputs):
                add(earlier)
            ordered[op] = None

    for op in graph.get_operations():
        add(op)
    return list(ordered)


def _identity(
    op: Any, value: Value, after: list[Node], into: Function, own: set[Node | None]
) -> Value:
    if after and value.dtype != tf.resource:
        attrs = {"T": tf.compat.v1.AttrValue(type=value.dtype.as_datatype_enum)}
        into.nodes.append(Node("Identity", op.name, [value], attrs, after=after, source=op))
        return into.nodes[-1].add_output(value.dtype, value.shape)
    if value.node in own and len(op.outputs) == 1:  # Keep what `set_shape` has added.
        merged = tf.TensorShape(value.shape).merge_with(op.outputs[0].shape)
        value.shape = None if merged.rank is None else tuple(merged)
    return value


def _call(
    op: Any, given: list[Value], after: list[Node], into: Function, xla: bool
) -> tuple[list[Value], list[Node]]:
    name = op.type if runtime.is_call(op) else op.get_attr("f").name
    called, start = runtime.library_function(op.graph, name), len(into.nodes)
    outputs = _inline(called.graph, given, into, xla or runtime.must_compile(called))
    stateful = [n for n in into.nodes[start:] if n.functions or runtime.is_stateful(n.op)]
    for node in stateful:
        node.after += after
    into.nodes.append(Node("NoOp", op.name, [], after=stateful or after))
    return outputs, into.nodes[-1:]


def _plain_or_branching(op: Any, node: Node) -> None:
    for tensor in op.outputs:
        node.add_output(tensor.dtype, _shape(tensor))
    if op.type in ("If", "StatelessIf"):
        node.op, branches = "If", [op.get_attr("then_branch"), op.get_attr("else_branch")]
    elif op.type in ("Case", "StatelessCase"):
        node.op, branches = "Case", op.get_attr("branches")
    else:
        node.attrs = {k: v for k, v in op.node_def.attr.items() if not k.startswith("_")}
        return
    for branch in branches:
        graph, inner = runtime.library_function(op.graph, branch.name).graph, Function()
        inner.outputs = _inline(graph, node.inputs[1:], inner, node.xla)
        node.functions.append(inner)
    del node.inputs[1:]


def _loop(op: Any, node: Node) -> list[Value]:
    """Fill in the node, and return what stands for each output of TensorFlow's operation."""
    graphs = [
        runtime.library_function(op.graph, op.get_attr(f).name).graph for f in ("cond", "body")
    ]
    body, given = graphs[1], node.inputs
    changing = [
        i
        for i, (before, after) in enumerate(zip(body.inputs, body.outputs, strict=True))
        if _through_identities(after) is not before and before.dtype != tf.resource
    ]
    for graph in graphs:
        inner, inputs = Function(), list(given)
        for i in changing:
            inputs[i] = inner.add_input(given[i].dtype, _shape(body.inputs[i]))
        outputs = _inline(graph, inputs, inner, node.xla)
        inner.outputs = [outputs[i] for i in changing] if graph is body else outputs
        node.functions.append(inner)
    node.op, node.inputs, outputs = "While", [given[i] for i in changing], list(given)
    node.attrs = {"parallel_iterations": op.node_def.attr["parallel_iterations"]}
    for i in changing:
        outputs[i] = node.add_output(given[i].dtype, _shape(op.outputs[i]))
    return outputs


def _through_identities(tensor: Any) -> Any:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def _shape(tensor: Any) -> Shape:
    shape = tensor.shape
    return None if shape.rank is None else tuple(shape)
