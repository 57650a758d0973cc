"""One function of the lowered graph, and the tensors that stand for the plan's."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import tensorflow as tf

from samestep.graph.building import Builder
from samestep.graph.nodes import Function, Node, Slice, Value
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
        fact, device = self.facts[value], device_of(place)
        if fact.is_known and value.dtype != tf.variant and not fact.layout.by_slice:
            return self._from_contents(fact, value.dtype, device)
        if not fact.layout.by_slice:
            place = 0 if fact.layout == ONCE else device
        elif not isinstance(place, Slice):
            place = self.first_slice(device)
        return self.home_of(value).tensors[value, place]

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

    def span(self, total: Size, layout: Layout, number: int, device: int) -> tuple[Length, Length]:
        """Where a slice's part of an axis starts, and its length. With repeats, of them all."""
        rows, block = layout.rows, divide(total, layout.rows)
        if isinstance(rows, int) or rows == self.record.batch:
            plan = self.lowering.plan
            bounds = self.placement.bounds(rows) if isinstance(rows, int) else plan.bounds
            return bounds[number] * block, (bounds[number + 1] - bounds[number]) * block
        scope, key = self._innermost(total + rows), (total, rows, number, device)
        if (key, "start") not in scope._sizes:
            builder, size = scope.on(device), scope.size(rows, device)
            each, longer = (
                builder.op(op, size, self.placement.count) for op in ("FloorDiv", "Mod")
            )
            start = builder.op(
                "AddV2", builder.op("Mul", each, number), builder.op("Minimum", longer, number)
            )
            extra = builder.cast(builder.op("Greater", longer, number), tf.int32)
            for name, part in (("start", start), ("length", builder.op("AddV2", each, extra))):
                scaled = part if block == 1 else builder.op("Mul", part, scope.size(block, device))
                scope._sizes[key, name] = scaled
        return scope._sizes[key, "start"], scope._sizes[key, "length"]

    def _from_contents(self, fact: Fact, dtype: tf.DType, device: int) -> Value:
        builder, contents = self.on(device), fact.contents
        assert contents is not None
        if (constant := fact.integers()) is not None:
            return builder.constant(contents.astype(int) if not contents.size else constant, dtype)
        if contents.ndim == 0:
            return self.size(contents.item(), device, dtype)
        flat = self.vector(list(contents.flat), device, dtype)
        return flat if contents.ndim == 1 else builder.op("Reshape", flat, list(contents.shape))

    def _innermost(self, size: Size) -> "Scope":
        homes, scope = self.record.homes_of(size), self
        while scope.parent is not None and scope.source not in homes:
            scope = scope.parent
        return scope

    def _symbol(self, symbol: Symbol, device: int) -> Value:
        value, scope, bounds = symbol.value, self.home_of(symbol.value), self.lowering.plan.bounds
        if (value, device) not in scope._shapes:
            sizes, count = self.lowering.bounds, len(bounds)
            if value is not None:
                tensor, at = scope._as_computed(value, device)
                sizes, count = scope.on(at).op("Shape", tensor), len(self.facts[value].dims or ())
            scope._shapes[value, device] = scope.on(device).node("Unpack", sizes, num=count).outputs
        axis = bounds.index(Polynomial.of(symbol)) if value is None else symbol.axis
        return scope._shapes[value, device][axis]

    def _as_computed(self, value: Value, device: int) -> tuple[Value, int]:
        """The tensor or a part of it, preferably on this device, and the device that it is on."""
        if (value, HOST) in self.tensors:
            return self.tensors[value, HOST], HOST
        if self.facts[value].layout.by_slice:
            one = self.first_slice(device)
            return self.tensors[value, one], one.device
        at = next(d for d in (device, *self.devices) if (value, d) in self.tensors)
        return self.tensors[value, at], at


def _holding(number: int) -> tf.DType:
    return tf.int32 if abs(number) < 2**31 else tf.int64
