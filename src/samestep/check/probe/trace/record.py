"""A record of primitive ops with their values: the one form that all three APIs are reduced to."""

import functools
import math
import time
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from samestep.check.probe import places
from samestep.check.probe.places import Origin
from samestep.check.probe.watch import variables
from samestep.check.probe.watch.variables import Var
from samestep.check.probe.world import batches
from samestep.compat import probe_ops
from samestep.graph import operations

_KEPT_ELEMENTS = 2**29  # past this, a trace keeps only the shapes of large tensors
# A check runs about ten steps' worth of work, so slower ones would add over half a minute.
_SLOW_SECONDS = 3.0
_SMALL = 2**16
_NOTES = "samestep_notes"
_ORIGIN = "samestep_origin"
_UNLISTED = operations.Operation()

ASSIGNMENTS = {"AssignVariableOp", "AssignAddVariableOp", "AssignSubVariableOp"}
FUSED_BATCH_NORMS = {"FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"}
SHUFFLES = {"RandomShuffle", "StatelessShuffle"}
ITERATOR_READS = {
    "MultiDeviceIteratorGetNextFromShard",
    *(kind for kind, known in operations.TABLE.items() if known.role == "iterator"),
}


class Value:
    """A tensor in a trace. The attributes after `variable` are filled in by `flow`."""

    __slots__ = (
        *("tensor", "shape", "dtype", "node", "variable"),
        *("weighted", "weights", "origins", "aligned", "lanes", "graded"),
    )

    def __init__(self, tensor: Any, node: "Node | None" = None) -> None:
        self.tensor = tensor
        self.shape: tuple[int, ...] = () if tensor is None else probe_ops.shape_of(tensor) or ()
        self.dtype = tf.resource if tensor is None else tensor.dtype
        self.node = node
        self.variable: Var | None = None
        self.weighted = False  # depends on a weight
        self.weights: frozenset[Var] = frozenset()  # which, as long as it depends on no data
        self.origins: frozenset[Value] = frozenset()  # the data that it depends on
        self.aligned = False  # its first axis is still its origin's rows
        self.lanes = 0  # bit mask of the lanes whose batches it depends on
        self.graded = 0  # bit mask of the lanes whose gradients it depends on

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def kind(self) -> str:
        return self.node.kind if self.node else ""

    def numpy(self) -> Any:
        if self.tensor is None:
            raise MemoryError("the step's tensors are too large to keep; use a smaller batch")
        return self.tensor.numpy()

    def floats(self) -> Any:
        return self.numpy().astype("float64")


class Node:
    __slots__ = (
        *("kind", "attrs", "inputs", "outputs", "origin", "device"),
        *("sources", "links", "lane"),
    )

    def __init__(
        self, kind: str, attrs: tuple[Any, ...], inputs: list[Value], origin: Origin, device: str
    ) -> None:
        self.kind, self.attrs, self.inputs = kind, attrs, inputs
        self.origin, self.device = origin, device
        self.outputs: list[Value] = []
        self.sources: list[Value] = []  # the inputs whose values matter, not only their shapes
        self.links: list[Value] = []  # for a read: the earlier writes to its variable
        self.lane = 0

    def attr(self, name: str) -> Any:
        return dict(zip(self.attrs[::2], self.attrs[1::2], strict=True)).get(name)

    @property
    def writes(self) -> Var | None:
        """The variable that this op changes, or the first of them."""
        return self.inputs[0].variable if is_write(self.kind) else None


@dataclass
class Note:
    """What a library call knew about some tensors, which the ops alone do not show."""

    kind: str
    values: list[Any]  # tensors until the note is in a trace; None where there is none
    origin: Origin
    details: dict[str, Any] = field(default_factory=dict)


class Trace:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.notes: list[Note] = []
        self.returned: list[Value] = []  # by the function or the session
        self.written: set[Var] = set()
        self.differentiated: set[Var] = set()
        self.first_read: Var | None = None
        self.taped = False
        self.stack: list[Any] = []
        self.role = ""
        self.time = 0
        self.keep: list[Any] = []  # objects that its tensors need alive
        self._known: dict[int, Value] = {}
        self.elements = 0
        self._costly_seconds = self._last_op = 0.0

    def value(self, tensor: Any) -> Value:
        """The Value for an eager tensor; a new leaf if no op of this trace made it."""
        key = probe_ops.tensor_id(tensor)
        value = self._known.get(key)
        # A handle is used, to assign the initial value, before it is known as a variable's.
        if value is None or (value.variable is None and variables.by_handle(tensor)):
            value = self._known[key] = Value(tensor)
            value.variable = variables.by_handle(tensor)
        return value

    def knows(self, tensor: Any) -> bool:
        return probe_ops.tensor_id(tensor) in self._known

    def alias(self, tensor: Any, value: Value) -> None:
        self._known[probe_ops.tensor_id(tensor)] = value

    def add(self, node: Node, tensors: list[Any]) -> list[Value]:
        for tensor in tensors:
            value = Value(tensor, node)
            size = value.size
            self.elements += size
            if self.elements > _KEPT_ELEMENTS and size > _SMALL:
                value.tensor = None
            node.outputs.append(value)
        self.nodes.append(node)
        self._time(node)
        if node.inputs and (var := node.inputs[0].variable) is not None:
            if is_write(node.kind):
                # A fused optimizer op writes its slots too.
                self.written.update(v.variable for v in node.inputs if v.variable is not None)
            elif var.weight:
                self.first_read = self.first_read or var
                self.taped |= node.origin.taped
        return node.outputs

    def _time(self, node: Node) -> None:
        """Adds up the CPU time of the ops whose cost grows with the batch."""
        before, self._last_op = self._last_op, time.process_time()
        if before and self.first_read and operation(node.kind).cost and node.outputs:
            self._costly_seconds += self._last_op - before
            if self._costly_seconds > _SLOW_SECONDS or self.elements > _KEPT_ELEMENTS:
                batches.too_slow(node.outputs[0].shape[0] if node.outputs[0].shape else 0)

    def note(self, note: Note) -> None:
        self.notes.append(note)
        if note.kind == "gradient":
            self.differentiated.update(var for group in note.details["of"] for var in group)

    @property
    def updated(self) -> bool:
        return any(var.weight and var.fact.trainable for var in self.written) or bool(
            self.written & self.differentiated
        )

    def release(self) -> None:
        """Let values that outlive the trace, such as a loop's running total, become leaves."""
        for node in self.nodes:
            for value in node.outputs:
                value.node = None


def is_write(kind: str) -> bool:
    return kind.startswith(("Assign", "ResourceApply", "ResourceSparseApply", "ResourceScatter"))


def operation(kind: str) -> operations.Operation:
    """What samestep's table says of an op. A trace also has kinds that TensorFlow does not."""
    return operations.TABLE.get(kind, _UNLISTED)


@functools.cache
def is_random(kind: str) -> bool:
    """Whether its one result is a random draw, and not a key or an algorithm to draw with."""
    # Keras orders arrays with a stateless shuffle, whose seed would be taken for a frozen one.
    if not operation(kind).random or kind in ("StatelessRandomGetAlg", "StatelessShuffle"):
        return False
    return len(probe_ops.op_definition(kind).output_arg) == 1


def origin_of(op: Any) -> Origin:
    return getattr(op, _ORIGIN, None) or Origin()


def annotate(op: Any) -> None:
    setattr(op, _ORIGIN, places.origin())


def notes_of(graph: Any) -> list[Note]:
    if not hasattr(graph, _NOTES):
        setattr(graph, _NOTES, [])
    return getattr(graph, _NOTES)
