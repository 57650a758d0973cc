"""Finds the parts of a step in its trace: the batch, the lanes, the loss and the gradients."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

import tensorflow as tf

from samestep.check.evidence import Place
from samestep.check.probe.trace.record import (
    ITERATOR_READS,
    SHUFFLES,
    Node,
    Note,
    Trace,
    Value,
    is_random,
    operation,
)
from samestep.check.probe.watch.variables import Var
from samestep.compat import probe_ops

# An op's inputs of these names carry no values. They say only what shape the result has.
_OF_SHAPES = re.compile(
    r"\w*(shape|sizes?|splits|dims?|axis|paddings)|perm|reduction_indices|dimension|multiples|crops"
    r"|begin|end|strides|start|limit|depth|(on|off)_value|index|num_segments|s[01]"
)
_WITHOUT_CARRIERS = ("shape", "filled", "empty", "query")  # roles in the table of operations
_FEEDS = ITERATOR_READS | {"Unstage", "QueueDequeueV2", "QueueDequeueManyV2", "QueueDequeueUpToV2"}
_SELECTIONS = {"StridedSlice", "Slice", "Split", "SplitV", "GatherV2"}
RESHAPES = {"Reshape", "Squeeze", "ExpandDims", "Cast", "EnsureShape", "CheckNumerics"}


@dataclass
class Entry:
    """An op at which data first meets a weight."""

    node: Node
    data: Value
    weight: Var


@dataclass
class Batch:
    """What one lane was given, as it arrived."""

    rows: int
    entry: Entry
    inputs: list[Value] = field(default_factory=list)
    labels: list[Value] = field(default_factory=list)

    @property
    def values(self) -> list[Value]:
        return self.inputs + self.labels


class Flow:
    def __init__(self, trace: Trace) -> None:
        self.trace, self.nodes = trace, trace.nodes
        self.gradients = [
            note for note in trace.notes if note.kind == "gradient" and any(note.details["of"])
        ]
        self.targets = [value for note in self.gradients for value in targets(note)]
        self.entries: list[Entry] = []
        self._order: dict[Value, int] = {}
        self._follow_data()
        self._assign_lanes()
        self.updates = [node for node in self.nodes if self._is_update(node)]
        self.training = bool(self.gradients or self.updates)
        ends = self.targets or [value for node in self.updates for value in node.sources[1:]]
        self.on_path = set(upstream(ends))
        self.forward = [
            node
            for node in self.nodes
            if "backward" not in node.origin.tags
            if not self.on_path or any(value in self.on_path for value in node.outputs)
        ]
        self.batches = self._find_batches()
        self._follow_lanes()

    def notes(self, kind: str) -> list[Note]:
        return [note for note in self.trace.notes if note.kind == kind]

    def lanes_behind(self, value: Value) -> set[int]:
        """The lanes whose batches a value depends on, also if it has met no weight."""
        batches = self.batches.items()
        return {lane for lane, batch in batches if not value.origins.isdisjoint(batch.values)}

    def covers_all_lanes(self, values: list[Value]) -> bool:
        return set().union(*map(self.lanes_behind, values)) == set(self.batches)

    def has_rows(self, value: Value) -> bool:
        """Whether its first axis is as long as the batch of the lane that computed it."""
        batch = self.batches.get(value.node.lane) if value.node else None
        return batch is not None and value.shape[:1] == (batch.rows,)

    def gathers_from(self, var: Var) -> bool:
        """Whether the step looks up rows of a variable, which makes its gradient sparse."""
        return any(n.kind == "ResourceGather" and n.inputs[0].variable is var for n in self.forward)

    def is_weight(self, var: Var) -> bool:
        return var.weight or var in self.trace.differentiated

    def _is_update(self, node: Node) -> bool:
        var = node.writes
        if var is None or not self.is_weight(var):
            return False
        if self.gradients:
            return var.fact.trainable or var in self.trace.differentiated
        learned = any(value.weighted and value.origins for value in node.sources[1:])
        return "update" in node.origin.tags or (var.fact.trainable and learned)

    def _follow_data(self) -> None:
        writes: dict[Var, list[Value]] = {}
        for node in self.nodes:
            for value in node.inputs:
                if value.node is None and value not in self._order:
                    self._start(value)
            blind = _draws(node) or operation(node.kind).role in _WITHOUT_CARRIERS
            blind |= node.kind == "VarIsInitializedOp"
            node.sources = [] if blind else _carriers(node)
            if (var := node.writes) is not None:
                node.outputs = node.outputs or [Value(None, node)]
                if var not in self.trace.differentiated:
                    writes.setdefault(var, []).append(node.outputs[0])
            elif node.kind == "ReadVariableOp" and node.inputs[0].variable in writes:
                node.links = writes[node.inputs[0].variable][:]
                node.sources = node.sources + node.links
            self._propagate(node)

    def _start(self, value: Value) -> None:
        self._order[value] = len(self._order)
        var = value.variable
        value.weighted = var is not None and self.is_weight(var)
        value.weights = frozenset([var] if var and value.weighted else ())
        value.aligned = bool(value.shape) or value.dtype == tf.variant
        value.origins = frozenset([value] if value.aligned else ())
        value.lanes = value.graded = 0

    def _propagate(self, node: Node) -> None:
        sources = node.sources
        weighted = any(value.weighted for value in sources)
        fed = [value for value in sources if value.origins]
        origins = fed[0].origins.union(*(v.origins for v in fed[1:])) if fed else frozenset()
        weights = frozenset().union(*(v.weights for v in sources)) if weighted else frozenset()
        raw = [value for value in fed if not value.weighted and value.shape]
        if weights and raw and node.writes is None and not node.origin.tags & _LATE:
            self.entries.append(Entry(node, raw[0], min(weights, key=lambda var: var.born)))
        for value in node.outputs:
            if not weighted and _begins_data(node, value):
                self._start(value)
                continue
            value.weighted, value.origins = weighted, origins
            value.weights = frozenset() if origins else weights
            value.aligned = (
                not weighted
                and node.kind != "Transpose"
                and any(v.aligned and v.shape[:1] == value.shape[:1] for v in fed)
            )

    def _assign_lanes(self) -> None:
        """Lanes are replicas, or else devices on which the same first layer runs."""
        replicas = {entry.node.origin.replica for entry in self.entries} - {None}
        self.in_strategy = bool(replicas)
        firsts: dict[tuple[str, int], Entry] = {}
        for entry in self.entries:
            firsts.setdefault(device_of(entry.node.device), entry)
        shape = self.entries[0].weight.fact.shape if self.entries else None
        towers = [device for device, entry in firsts.items() if entry.weight.fact.shape == shape]
        lanes = {device: lane for lane, device in enumerate(towers)}
        for node in self.nodes:
            if replicas:
                node.lane = node.origin.replica or 0
            elif len(lanes) > 1:
                node.lane = lanes.get(device_of(node.device), 0)

    def _find_batches(self) -> dict[int, Batch]:
        entries = [e for e in self.entries if not self.on_path or e.data in self.on_path]
        modelled = set(
            upstream(
                value
                for node in self.forward
                if any(v.weights and v.shape for v in node.sources) or _gathers(node)
                for value in node.sources
            )
        )
        seen = self._origins_by_lane()
        batches = {}
        for lane in sorted({entry.node.lane for entry in entries}):
            candidates = [
                (entry, origin)
                for entry in entries
                if entry.node.lane == lane
                for origin in sorted(entry.data.origins, key=lambda v: (-v.size, self._order[v]))
                if origin.shape
            ]
            if not candidates:
                continue
            entry, main = min(candidates, key=lambda pair: _doubt(pair[1]))
            batch = batches[lane] = Batch(main.shape[0], entry)
            for value in sorted(seen.get(lane, ()), key=self._order.__getitem__):
                if value.shape[:1] == (batch.rows,) and _doubt(value) <= min(_doubt(main), 1):
                    (batch.inputs if value in modelled else batch.labels).append(value)
        return batches

    def _origins_by_lane(self) -> dict[int, set[Value]]:
        """The data that each lane computes on, without what an all-reduce told it of the others."""
        seen: dict[int, set[Value]] = {}
        takers: dict[Value, set[int]] = {}
        for node in self.forward:
            for value in node.sources if node.origin.replica is not None else ():
                takers.setdefault(value, set()).add(node.lane)
            if node.outputs and node.outputs[0].weighted:
                raw = (o for v in node.sources if v.shape and not v.weighted for o in v.origins)
                seen.setdefault(node.lane, set()).update(raw)
        return {
            lane: {value for value in values if lane in takers.get(value, [lane])}
            for lane, values in seen.items()
        }

    def _follow_lanes(self) -> None:
        entered: dict[Node, int] = {entry.node: 1 << entry.node.lane for entry in self.entries}
        for node in self.nodes:
            lanes = entered.get(node, 0)
            for value in node.sources:
                lanes |= value.lanes
            for value in node.outputs:
                value.lanes = lanes
        for note in self.gradients:
            lanes = 0
            for target in targets(note):
                lanes |= target.lanes
            own = lanes or 1 if note.origin.replica is None else 1 << note.origin.replica
            for gradient in filter(None, results(note)):
                gradient.graded |= own
        for node in self.nodes:
            graded = 0
            for value in node.sources:
                graded |= value.graded
            for value in node.outputs:
                value.graded |= graded


_LATE = frozenset({"backward", "update", "optimizer"})


def device_of(name: str) -> tuple[str, int]:
    spec = tf.DeviceSpec.from_string(name)
    return spec.device_type or "CPU", spec.device_index or 0


def targets(note: Note) -> list[Value]:
    return [value for value in note.values[: note.details["targets"]] if value is not None]


def results(note: Note) -> list[Value | None]:
    """A gradient for each of `note.details["of"]`."""
    return note.values[note.details["targets"] :]


def upstream(
    values: Iterable[Value], through: Callable[[Node], bool] = lambda node: True
) -> Iterator[Value]:
    """The values and all that they were computed from, nearest first."""
    queue = list(dict.fromkeys(values))
    seen = set(queue)
    for value in queue:
        yield value
        if value.node is not None and through(value.node):
            fresh = [v for v in dict.fromkeys(value.node.sources) if v not in seen]
            seen.update(fresh)
            queue += fresh


def downstream(nodes: list[Node], start: Value) -> Iterator[Node]:
    """Those of the ops that use the value, directly or not, in the order in which they ran."""
    reached = {start}
    for node in nodes:
        if reached.intersection(node.sources):
            reached.update(node.outputs)
            yield node


def own_line(flow: Flow, value: Value) -> Place | None:
    """The line to edit to change a loss. Under `fit`, Keras makes the last ops of it."""
    call = flow.trace.stack[0] if flow.trace.role and flow.trace.stack else None
    if value.node is None or value.node.origin.line != call:
        return value.node.origin.place if value.node else None

    def by_keras(node: Node) -> bool:
        return node.origin.line == call and (
            node.origin.owner is None or "loss" in node.origin.tags
        )

    behind = [v.node for v in upstream([value], by_keras) if v.node and v.weighted]
    in_loss = [node.origin for node in behind if "loss" in node.origin.tags]
    origins = in_loss or [node.origin for node in behind]
    own = next((origin.line for origin in origins if origin.line != call), None)
    return own or next((origin.owner for origin in in_loss if origin.owner), call)


def unshaped(value: Value) -> Value:
    """The value before any reshapes and casts."""
    while value.node is not None and value.kind in RESHAPES:
        value = value.node.inputs[0]
    return value


def _carriers(node: Node) -> list[Value]:
    shapes = _shape_inputs(node.kind, len(node.inputs))
    return [value for i, value in enumerate(node.inputs) if i not in shapes]


@functools.cache
def _shape_inputs(kind: str, count: int) -> set[int]:
    """The first of an op's arguments may be a list, so the others are counted from the end."""
    arguments = getattr(probe_ops.op_definition(kind), "input_arg", [])
    first = count - len(arguments)
    return {first + i for i, one in enumerate(arguments) if _OF_SHAPES.fullmatch(one.name)}


def _draws(node: Node) -> bool:
    return is_random(node.kind) and node.kind not in {
        *SHUFFLES,
        "Multinomial",
        "StatelessMultinomial",
    }


def _gathers(node: Node) -> bool:
    return node.kind in ("ResourceGather", "ResourceGatherNd")


def _doubt(origin: Value) -> int:
    """Data that arrives with the call is surely the batch; a constant may be; noise is not."""
    return 2 if origin.node and _draws(origin.node) else int(origin.kind == "Const")


def _begins_data(node: Node, value: Value) -> bool:
    if node.kind in _FEEDS or _draws(node):
        return True
    if node.kind == "Const":
        return value.size >= 16
    if node.kind in ("PyFunc", "EagerPyFunc", "OptionalGetValue"):
        return all(not origin.shape for v in node.sources for origin in v.origins)
    if node.kind in _SELECTIONS:
        whole = node.sources[0]
        same_rank = len(whole.shape) == len(value.shape) > 0
        return whole.aligned and same_rank and value.shape[0] < whole.shape[0]
    return False
