"""The graph that the engine works on.

It differs from TensorFlow's in two ways that keep every pass simple. Calls of other functions are
inlined. And the body of a loop or a branch refers directly to the values around it, as a Python
closure does, so a loop's inputs are only the values that change from one iteration to the next.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow as tf

from samestep.graph import operations
from samestep.graph.operations import Operation

Shape = tuple[int | None, ...] | None

CALL = "StatefulPartitionedCall"  # The engine makes one only for a node that must run apart.
JOIN = "_Join"  # What waits for it waits for what it follows, on every device.
_GRADIENT_SCOPE = re.compile(r"(^|/)(gradient_tape|gradients(_\d+)?)/")


class Slice(NamedTuple):
    """A part of the batch. In the graph of all devices, it is the tag of the work on that part."""

    number: int  # In the order of the rows, over all workers.
    device: int  # Among this worker's devices.
    length: int = 1  # It stands for so many slices from `number` on, which one loop runs.


class Exchange(NamedTuple):
    """The tag of a node that waits for all slices."""

    shape: tuple[int, ...] | None = None  # If it is known.
    slices: Sequence[Slice] = ()  # That give its inputs. With none, each worker gives one.
    of_pieces: bool = False  # Whether each device gives one input, for its piece of a tensor.
    ready: int = 0  # The place in the plan of the node that makes its input.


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
    attrs: dict[str, tf.compat.v1.AttrValue] = field(default_factory=dict, repr=False)
    outputs: list[Value] = field(default_factory=list, repr=False)
    after: list["Node"] = field(default_factory=list, repr=False)  # Control dependencies.
    functions: list["Function"] = field(default_factory=list, repr=False)
    device: str = ""
    xla: bool = False  # Whether it was traced with `jit_compile=True`.
    source: tf.Operation | None = field(default=None, repr=False)  # It knows the user's line.
    tag: Slice | Exchange | float | None = None  # A collective's is the bytes that it sends.

    def add_output(self, dtype: tf.DType, shape: Shape = None) -> Value:
        self.outputs.append(Value(dtype, shape, self, len(self.outputs)))
        return self.outputs[-1]

    def adopt(self, value: Value) -> None:
        """Make a value that other nodes refer to this node's next output."""
        value.node, value.index = self, len(self.outputs)
        self.outputs.append(value)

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
    def operation(self) -> Operation:
        """Its entry in the table."""
        return operations.of(self.op)

    def leaves(self) -> Iterator["Node"]:
        """Itself, or if it is a loop or a branch, the operations in it."""
        if not self.functions:
            yield self
        for inner in self.functions:
            yield from (node for node in inner.walk() if not node.functions)

    @property
    def has_effect(self) -> bool:
        """Whether it must run even if nothing uses its outputs."""
        if self.functions:
            return any(node.has_effect for inner in self.functions for node in inner.nodes)
        return operations.of(self.op).effect in ("writes", "python")

    @property
    def is_stateful(self) -> bool:
        """Whether it matters when it runs, since it has an effect or may see one."""
        if self.functions:
            return any(node.is_stateful for inner in self.functions for node in inner.nodes)
        return operations.of(self.op).effect != "none"

    @property
    def is_of_a_gradient(self) -> bool:
        return names_a_gradient(self.name if self.source is None else self.source.name)

    @property
    def has_collective(self) -> bool:
        return any(node.operation.role == "collective" for node in self.leaves())

    def uses(self) -> list[Value]:
        """Its inputs, and the outer values that its functions refer to."""
        if not self.functions:
            return self.inputs
        return [*self.inputs, *free_values(self.functions)]

    def predecessors(self) -> list["Node"]:
        return [*(value.node for value in self.uses() if value.node), *self.after]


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

    def sort(self) -> None:
        """Put the nodes back into an order in which they can run."""
        left, ordered = set(self.nodes), []
        for root in self.nodes:
            stack = [(root, iter(root.predecessors()))] if root in left else []
            left.discard(root)
            while stack:
                if before := next((node for node in stack[-1][1] if node in left), None):
                    left.remove(before)
                    stack.append((before, iter(before.predecessors())))
                else:
                    ordered.append(stack.pop()[0])
        self.nodes = ordered

    def written(self) -> set[Value]:
        """The variables and other resources that it may change."""
        return {
            value
            for node in self.walk()
            if not node.functions and node.operation.effect != "reads"
            for value in node.inputs
            if value.dtype == tf.resource
        }


def names_a_gradient(name: str) -> bool:
    """Whether an operation's name lies in a scope of `tf.gradients` or of a GradientTape."""
    return bool(_GRADIENT_SCOPE.search(name))


def free_values(functions: list[Function]) -> list[Value]:
    """The values that the functions use but do not define."""
    free: dict[Value, None] = {}
    for function in functions:
        defined = {*function.inputs, *(v for node in function.nodes for v in node.outputs)}
        used = [*(value for node in function.nodes for value in node.uses()), *function.outputs]
        free.update((value, None) for value in used if value not in defined)
    return list(free)


def ancestors(nodes: Sequence[Node]) -> set[Node]:
    """These nodes, and all that they wait for."""
    found, pending = set(nodes), list(nodes)
    while pending:
        new = set(pending.pop().predecessors()) - found
        found |= new
        pending += new
    return found


class CannotSplit(Exception):
    """The graph has to run on one device. The message says why, as the end of a sentence."""

    def __init__(self, reason: str, node: Node | None = None) -> None:
        super().__init__(reason)
        self.operation = node and node.source
