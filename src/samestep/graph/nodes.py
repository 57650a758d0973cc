"""The graph that the engine works on.

It differs from TensorFlow's in two ways that keep every pass simple. Calls of other functions are
inlined. And the body of a loop or a branch refers directly to the values around it, as a Python
closure does, so a loop's inputs are only the values that change from one iteration to the next.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from samestep.compat import runtime

Shape = tuple[int | None, ...] | None

CALL = "StatefulPartitionedCall"  # The engine makes one only for a node that must run apart.
# TensorFlow calls these stateful, but leaving one out changes nothing.
_HARMLESS = runtime.VARIABLE_READS | {
    "LookupTableFindV2",
    "LookupTableSizeV2",
    "CudnnRNNV3",
    "CudnnRNNBackpropV3",
}


@dataclass(eq=False, slots=True)
class Value:
    """A tensor: an output of a node, or else an input of a function."""

    dtype: tf.DType
    shape: Shape = None
    node: "Node | None" = field(default=None, repr=False)
    index: int = 0


@dataclass(eq=False, slots=True)
class Node:
    """An operation. "While" has the functions (condition, body); "If" and "Case" have branches."""

    op: str
    name: str
    inputs: list[Value] = field(repr=False)
    attrs: dict[str, Any] = field(default_factory=dict, repr=False)  # AttrValue messages.
    outputs: list[Value] = field(default_factory=list, repr=False)
    after: list["Node"] = field(default_factory=list, repr=False)  # Control dependencies.
    functions: list["Function"] = field(default_factory=list, repr=False)
    device: str = ""
    xla: bool = False  # Whether it was traced with `jit_compile=True`.
    source: Any = field(default=None, repr=False)  # The tf.Operation, which knows the user's line.
    tag: Any = None  # What the pass that made the node tells later passes.

    def add_output(self, dtype: tf.DType, shape: Shape = None) -> Value:
        self.outputs.append(Value(dtype, shape, self, len(self.outputs)))
        return self.outputs[-1]

    def attr(self, name: str, default: Any = None) -> Any:
        """An attribute that is a number, a truth value, a string or a list of integers."""
        if name not in self.attrs:
            return default
        message = self.attrs[name]
        kind = message.WhichOneof("value")
        if kind == "list":
            return list(message.list.i)
        return message.s.decode() if kind == "s" else getattr(message, kind)

    @property
    def has_effect(self) -> bool:
        """Whether it must run even if nothing uses its outputs."""
        if self.functions:
            return any(node.has_effect for inner in self.functions for node in inner.nodes)
        if self.op.startswith(("_", "Collective")) or self.op in _HARMLESS:
            return False
        return bool(runtime.op_definition(self.op).is_stateful)

    def uses(self) -> list[Value]:
        """Its inputs, and the outer values that its functions refer to."""
        if not self.functions:
            return self.inputs
        return [*self.inputs, *free_values(self.functions)]


@dataclass(eq=False)
class Function:
    """`nodes` are in an order in which they can run."""

    inputs: list[Value] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Value] = field(default_factory=list)

    def add_input(self, dtype: tf.DType, shape: Shape = None) -> Value:
        self.inputs.append(Value(dtype, shape))
        return self.inputs[-1]

    def walk(self) -> Iterator[Node]:
        """Every node, those in loops and branches included."""
        for node in self.nodes:
            yield node
            for inner in node.functions:
                yield from inner.walk()

    def written(self) -> set[Value]:
        """The variables and other resources that it may change."""
        return {
            value
            for node in self.walk()
            if not node.functions and node.op not in _HARMLESS
            for value in node.inputs
            if value.dtype == tf.resource
        }


def free_values(functions: list[Function]) -> list[Value]:
    """The values that the functions use but do not define."""
    free: dict[Value, None] = {}
    for function in functions:
        defined = {*function.inputs, *(v for node in function.nodes for v in node.outputs)}
        used = [*(value for node in function.nodes for value in node.uses()), *function.outputs]
        free.update((value, None) for value in used if value not in defined)
    return list(free)
