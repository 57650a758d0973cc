"""A graph as text, with a line for each node."""

from collections.abc import Callable, Collection

import tensorflow as tf

from samestep.graph.nodes import Function, Node, Value


def type_of(value: Value) -> str:
    if value.shape is None or value.dtype in (tf.resource, tf.variant):
        return str(value.dtype.name)
    return f"{value.dtype.name}[{', '.join('?' if n is None else str(n) for n in value.shape)}]"


def text(
    function: Function,
    describe: Callable[[Value], str] = type_of,
    comment: Callable[[Node], str] = lambda _: "",
    hidden: Collection[Node] = (),
) -> str:
    """Tensors are %0, %1 and so on. A node that others wait for has a label, such as @0."""
    names: dict[Value, str] = {}
    waited_for = {other for node in function.walk() for other in node.after}
    labels = {node: f"@{i}" for i, node in enumerate(n for n in function.walk() if n in waited_for)}

    def named(values: list[Value]) -> str:
        return ", ".join(names.setdefault(value, f"%{len(names)}") for value in values)

    def defined(values: list[Value]) -> str:
        return ", ".join(f"{named([value])}: {describe(value)}" for value in values)

    def lines(function: Function, title: str) -> list[str]:
        head, body = f"{title}({defined(function.inputs)}):", []
        for node in (one for one in function.nodes if one not in hidden):
            line = f"{defined(node.outputs)} = " * bool(node.outputs)
            line += f"{node.op}({named(node.inputs)})"
            line += f" {labels[node]}" if node in labels else ""
            if node.after:
                line += f" after {', '.join(dict.fromkeys(labels[n] for n in node.after))}"
            body.append(f"{line}  # {said}" if (said := comment(node)) else line)
            titles = {"While": ["condition", "body"], "If": ["then", "else"]}.get(node.op)
            for i, inner in enumerate(node.functions):
                body += (f"  {one}" for one in lines(inner, titles[i] if titles else f"case {i}"))
        body.append(f"return {named(function.outputs)}".rstrip())
        return [head, *(f"  {line}" for line in body)]

    return "\n".join(lines(function, "function"))
