"""Checking that a graph is well formed, so that a faulty pass fails at once and by name."""

from samestep.compat import runtime
from samestep.graph.nodes import Function, Node, Value


class MalformedGraph(Exception):
    """A fault of samestep's. The user's own function runs in place of such a graph."""


def verify(function: Function, stage: str) -> None:
    """`stage` ends the sentence of the error, as in "after reading"."""
    if fault := _fault(function, set()):
        raise MalformedGraph(f"{fault}, {stage}")


def _fault(function: Function, visible: set[Value]) -> str | None:
    own, earlier = list(function.inputs), set[Node]()
    visible.update(own)
    for node in function.nodes:
        if fault := _fault_of_node(node, visible, earlier):
            return f"{node.op} {node.name!r} {fault}"
        for inner in node.functions:
            if fault := _fault(inner, visible):
                return fault
        own += node.outputs
        visible.update(node.outputs)
        earlier.add(node)
    if not visible.issuperset(function.outputs):
        return "a function returns a tensor that it cannot see"
    visible.difference_update(own)
    return None


def _fault_of_node(node: Node, visible: set[Value], earlier: set[Node]) -> str | None:
    if node in earlier:
        return "stands twice"
    if not visible.issuperset(node.inputs):
        return "uses a tensor that is made later, or in another loop or branch"
    if not earlier.issuperset(node.after):
        return "waits for a node that comes later, or in another loop or branch"
    if any(value.node is not node or value.index != i for i, value in enumerate(node.outputs)):
        return "has an output that names another node or position"
    if node.functions:
        alike = [node.outputs, *(inner.outputs for inner in node.functions)]
        if node.op == "While":
            alike[1:2] = node.inputs, *(inner.inputs for inner in node.functions)
        types = {tuple(value.dtype for value in values) for values in alike}
        return "disagrees with its functions on types" if len(types) > 1 else None
    definition = runtime.op_definition(node.op)
    for argument, value in zip(
        definition.input_arg if definition else (), node.inputs, strict=False
    ):
        if argument.number_attr or argument.type_list_attr:
            break
        wanted = node.attrs.get(argument.type_attr)
        if wanted is not None and wanted.type != value.dtype.as_datatype_enum:
            return f"gets {value.dtype.name} for its input {argument.name!r}"
    return None
