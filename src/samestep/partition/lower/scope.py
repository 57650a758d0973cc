"""One function of the lowered graph, and the tensors that stand for the plan's."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import tensorflow as tf

from samestep.graph.building import Builder
from samestep.graph.nodes import JOIN, Function, Node, Slice, Value
from samestep.partition.placement import Placement
from samestep.partition.plan import dependencies
from samestep.partition.plan.plan import Plan
from samestep.partition.shapes.facts import ONCE, Fact, Layout
from samestep.partition.shapes.sizes import Polynomial, Size, Symbol, divide

HOST = -1  # In place of a device's number: this worker's first CPU.
Place = int | Slice  # A device, or a slice on its device.
Length = Size | Value  # A size, or an int32 scalar that holds one.


@dataclass
class Lowering:
    """What all scopes of one plan share."""

    plan: Plan
    bounds: Value  # The vector of `plan.bounds`, which the caller passes.
    xla: Callable[[Node], bool]
    tensors: dict[Value, list[Value]] = field(default_factory=lambda: defaultdict(list))
    twins: list[tuple[Node, ...]] = field(default_factory=list)  # See `compiling`.

    @functools.cached_property
    def positions(self) -> dict[Node | None, int]:
        return {node: i for i, node in enumerate(self.plan.function.walk())}


def device_of(place: Place) -> int:
    return place.device if isinstance(place, Slice) else place


@dataclass
class Scope:
    """`source` is written into `target` for these devices and slices."""

    lowering: Lowering
    source: Function
    devices: Sequence[int]
    slices: Sequence[Slice]
    parent: "Scope | None" = None
    target: Function = field(default_factory=Function)
    tensors: dict[tuple[Value, Place], Value] = field(default_factory=dict)
    copies: dict[Node, list[tuple[Place | None, Node]]] = field(default_factory=dict)
    turn: Value | None = None  # If it is the body of a loop over slices, that loop's counter.
    # What such loops give: for each exchange, the sum or the rows of a run of slices; and shapes.
    parts: dict[tuple[Node, Slice], dict[Slice, Value]] = field(default_factory=dict)
    measured: dict[tuple[Value, int], Value] = field(default_factory=dict)
    _builders: dict[Place, Builder] = field(default_factory=dict)
    _sizes: dict[Hashable, Value] = field(default_factory=dict)
    _shapes: dict[tuple[Value | None, int], list[Value]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        plan = self.lowering.plan
        self.record, self.facts, self.placement = plan.record, plan.record.facts, plan.placement

    def on(self, place: Place) -> Builder:
        if place not in self._builders:
            device, mesh = device_of(place), self.placement.mesh
            name = mesh.host if device == HOST else mesh.devices[device]
            tag = place if isinstance(place, Slice) else None
            self._builders[place] = Builder(self.target, name, tag)
        return self._builders[place]

    def places(self, layout: Layout) -> Sequence[Place]:
        return [0] if layout == ONCE else self.slices if layout.by_slice else self.devices

    def first_slice(self, device: int) -> Slice:
        return next((one for one in self.slices if one.device == device), self.slices[0])

    def keep(self, value: Value, place: Place, tensor: Value) -> None:
        """Record the tensor that stands for a value in one place."""
        self.tensors[value, place if self.facts[value].layout.by_slice else device_of(place)] = (
            tensor
        )
        self.lowering.tensors[value].append(tensor)

    def tensor(self, value: Value, place: Place) -> Value:
        """Between the loops over slices, that of several slices is a list with an item for each."""
        fact, device = self.facts[value], device_of(place)
        if dependencies.is_worked_out(self.record, value):
            return self._from_contents(fact, value.dtype, device)
        if not fact.layout.by_slice:
            place = 0 if fact.layout == ONCE else device
        elif not isinstance(place, Slice):
            place = self.first_slice(device)
        tensor = self.find(value, place)
        assert tensor is not None
        return tensor

    def find(self, value: Value, place: Place) -> Value | None:
        found = self.tensors.get((value, place))
        return self.parent.find(value, place) if found is None and self.parent else found

    @property
    def present_turn(self) -> Value | None:
        """Inside a loop over slices, its counter."""
        return self.turn or (self.parent.present_turn if self.parent else None)

    @property
    def has_lists(self) -> bool:
        """Whether it lies between the loops over slices."""
        return self.placement.loops and self.present_turn is None

    def waits_for(self, node: Node, place: Place | None) -> list[Node]:
        """The copies of a node's control dependencies that matter to its copy in this place."""
        found, device = [], None if place is None else device_of(place)
        for other in node.after:
            copies = self.copies.get(other, [])
            own = [(at, new) for at, new in copies if at is not None and device_of(at) == device]
            if isinstance(place, Slice):
                own = [(at, new) for at, new in own if at == place or not isinstance(at, Slice)]
            is_everywhere = other.op == JOIN or (node.has_effect and self._checks_rows(other))
            found += [new for _, new in (copies if is_everywhere else own or copies)]
        return found

    def _checks_rows(self, node: Node) -> bool:
        """If so, it may fail on one device and pass on another."""
        checks = (leaf for leaf in node.leaves() if leaf.operation.stops)
        return any(self.record.decisions[leaf].runs.by_slice for leaf in checks)

    def home_of(self, value: Value | None) -> "Scope":
        """The enclosing scope in which a value is defined."""
        scope, home = self, value and self.record.home[value]
        while scope.parent is not None and home is not scope.source:
            scope = scope.parent
        return scope

    def size(self, size: Length, device: int, dtype: tf.DType = tf.int32) -> Value:
        """A size as a scalar. It is worked out in its own type, so that int64 does not wrap."""
        if isinstance(size, Value):
            return self.on(device).cast(size, dtype)
        if not isinstance(size, Polynomial):
            return self.on(device).constant(size, dtype)
        scope = self._innermost(size)
        if (size, device, dtype) not in scope._sizes:
            builder, terms = scope.on(device), []
            for product, factor in size.terms:
                factors = [builder.cast(scope._symbol(one, device), dtype) for one in product]
                if factor != 1 or not product:
                    factors.append(builder.cast(builder.constant(factor, _holding(factor)), dtype))
                terms.append(functools.reduce(functools.partial(builder.op, "Mul"), factors))
            total = functools.reduce(functools.partial(builder.op, "AddV2"), terms)
            scope._sizes[size, device, dtype] = total
        return scope._sizes[size, device, dtype]

    def vector(self, sizes: Sequence[Length], device: int, dtype: tf.DType = tf.int32) -> Value:
        if all(type(size) is int for size in sizes):
            return self.on(device).constant(list(sizes), dtype)
        key = tuple(sizes), device, dtype
        if key not in self._sizes:
            scalars = [self.size(size, device, dtype) for size in sizes]
            self._sizes[key] = self.on(device).op("Pack", scalars)
        return self._sizes[key]

    def span(self, total: Size, layout: Layout, one: Slice, device: int) -> tuple[Length, Length]:
        """Where a slice's part of an axis starts, and its length. With repeats, of them all."""
        rows, block, turn = layout.rows, divide(total, layout.rows), self.present_turn
        if turn is None and (isinstance(rows, int) or rows == self.record.batch):
            plan = self.lowering.plan
            bounds = self.placement.bounds(rows) if isinstance(rows, int) else plan.bounds
            start, end = bounds[one.number], bounds[one.number + one.length]
            return start * block, (end - start) * block
        scope, key = self._innermost(total + rows, or_a_turn=True), (total, rows, one, device)
        if (key, "start") not in scope._sizes:
            builder, size = scope.on(device), scope.size(rows, device)
            first = builder.op("AddV2", turn or 0, one.number)
            last = builder.op("AddV2", first, 1 if turn else one.length)
            begin, stop = (_first_row(builder, size, self.placement, n) for n in (first, last))
            for name, part in (("start", begin), ("length", builder.op("Sub", stop, begin))):
                scaled = part if block == 1 else builder.op("Mul", part, scope.size(block, device))
                scope._sizes[key, name] = scaled
        lengths = self.lengths(total, layout, one)
        length = lengths.pop() if len(lengths) == 1 else scope._sizes[key, "length"]
        return scope._sizes[key, "start"], length

    def lengths(self, total: Size, layout: Layout, one: Slice) -> set[Size]:
        """Those that the part can have here. It is empty if they are not known."""
        if not isinstance(layout.rows, int):
            return set()
        bounds = self.placement.bounds(layout.rows)[one.number :][: one.length + 1]
        pairs = itertools.pairwise(bounds) if self.present_turn else [(bounds[0], bounds[-1])]
        return {(end - start) * divide(total, layout.rows) for start, end in pairs}

    def _from_contents(self, fact: Fact, dtype: tf.DType, device: int) -> Value:
        builder, contents = self.on(device), fact.contents
        assert contents is not None
        if (constant := fact.integers()) is not None:
            return builder.constant(contents.astype(int) if not contents.size else constant, dtype)
        if contents.ndim == 0:
            return self.size(contents.item(), device, dtype)
        flat = self.vector(list(contents.flat), device, dtype)
        return flat if contents.ndim == 1 else builder.op("Reshape", flat, list(contents.shape))

    def _innermost(self, size: Size, *, or_a_turn: bool = False) -> "Scope":
        homes, scope = self.record.homes_of(size), self
        while scope.parent and scope.source not in homes and not (or_a_turn and scope.turn):
            scope = scope.parent
        return scope

    def _symbol(self, symbol: Symbol, device: int) -> Value:
        value, scope, bounds = symbol.value, self.home_of(symbol.value), self.lowering.plan.bounds
        if scope.turn and scope.parent and not (value and scope._has(value)):
            scope = scope.parent
        if (value, device) not in scope._shapes:
            sizes, count = self.lowering.bounds, len(bounds)
            if value is not None:
                sizes, count = scope._shape_of(value, device), len(self.facts[value].dims or ())
            scope._shapes[value, device] = scope.on(device).node("Unpack", sizes, num=count).outputs
        axis = bounds.index(Polynomial.of(symbol)) if value is None else symbol.axis
        return scope._shapes[value, device][axis]

    def _has(self, value: Value) -> bool:
        return any((value, at) in self.tensors for at in (*self.slices, *self.devices))

    def _shape_of(self, value: Value, device: int) -> Value:
        """That of the tensor or of a part of it, preferably on this device."""
        if (value, device) in self.measured:
            return self.measured[value, device]
        if (value, HOST) in self.tensors:
            return self.on(HOST).op("Shape", self.tensors[value, HOST])
        if not self.facts[value].layout.by_slice:
            at = next(d for d in (device, *self.devices) if (value, d) in self.tensors)
            return self.on(at).op("Shape", self.tensors[value, at])
        one = self.first_slice(device)
        builder, part = self.on(one.device), self.tensors[value, one]
        if self.has_lists and value not in self.record.given_by_device:
            part = builder.op("TensorListGetItem", part, 0, -1, element_dtype=value.dtype)
        return builder.op("Shape", part)


def _first_row(builder: Builder, rows: Value, placement: Placement, number: Value) -> Value:
    """As `Placement.bounds` has it."""

    def cut(total: Value, parts: int, which: Value) -> Value:
        each, longer = (builder.op(op, total, parts) for op in ("FloorDiv", "FloorMod"))
        return builder.op(
            "AddV2", builder.op("Mul", each, which), builder.op("Minimum", longer, which)
        )

    runs, each = placement.divisions
    if each == 1:
        return cut(rows, runs, number)
    run, within = (builder.op(op, number, each) for op in ("FloorDiv", "FloorMod"))
    start, end = cut(rows, runs, run), cut(rows, runs, builder.op("AddV2", run, 1))
    return builder.op("AddV2", start, cut(builder.op("Sub", end, start), each, within))


def _holding(number: int) -> tf.DType:
    return tf.int32 if abs(number) < 2**31 else tf.int64
