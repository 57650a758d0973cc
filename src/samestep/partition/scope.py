"""One function of the rewritten graph, and the tensors that stand for the one-device graph's."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import tensorflow as tf

from samestep.graph.building import Builder
from samestep.graph.nodes import Function, Node, Value
from samestep.partition.analysis import Analysis
from samestep.partition.facts import Layout
from samestep.partition.placement import Placement, Slice
from samestep.partition.sizes import UNKNOWN, Polynomial, Size, Symbol, divide, symbols

HOST = -1  # In place of a device's number: this worker's first CPU.
REDUCE_SCATTER, ALL_GATHER = "_ReduceScatter", "_AllGather"  # As "_Sum", for sharded tensors.
Place = int | Slice  # A device, or a slice on its device.


class Exchange(NamedTuple):
    """The tag of a node that waits for all slices. A "_Sum" becomes a collective later."""

    shape: tuple[int, ...] | None = None  # If it is known.
    slices: Sequence[Slice] = ()  # That give its inputs. With none, each worker gives one.
    group: int | None = None  # If it is a sum within one group of slices.


@dataclass
class Job:
    """What all scopes of one rewrite share."""

    analysis: Analysis
    placement: Placement
    bounds: list[Size]  # The first row of each slice of the batch, and then the batch's size.
    supplied: dict[Symbol, int]  # Where each of these is in the vector that the caller passes.
    vector: Value | None
    xla: Callable[[Node], bool]


def device_of(place: Place) -> int:
    return place.device if isinstance(place, Slice) else place


@dataclass
class Scope:
    """`source` is written into `target` for these devices and slices."""

    job: Job
    sources: list[Function]
    devices: Sequence[int]
    slices: Sequence[Slice]
    parent: "Scope | None" = None
    target: Function = field(default_factory=Function)
    # By (value, device) for a whole tensor, and by (value, layout, slice) for a part of one.
    forms: dict[Any, Value] = field(default_factory=dict)
    copies: dict[Node, list[tuple[Place | None, Node]]] = field(default_factory=dict)
    _builders: dict[Place, Builder] = field(default_factory=dict)
    _sizes: dict[Any, Any] = field(default_factory=dict)

    def on(self, place: Place) -> Builder:
        if place not in self._builders:
            device, names = device_of(place), self.job.placement.mesh.devices
            name = self.job.placement.mesh.host if device == HOST else names[device]
            tag = place if isinstance(place, Slice) else None
            self._builders[place] = Builder(self.target, name, tag)
        return self._builders[place]

    def home_of(self, function: Function | None) -> "Scope":
        """The enclosing scope in which a function's nodes are written."""
        scope = self
        while scope.parent is not None and function not in scope.sources:
            scope = scope.parent
        return scope

    def first_slice(self, device: int) -> Slice:
        return next((one for one in self.slices if one.device == device), self.slices[0])

    def size(self, size: Size | Value, device: int) -> Value:
        """A size as an int32 scalar."""
        builder = self.on(device)
        if isinstance(size, Value):
            return size
        if not isinstance(size, Polynomial):
            return builder.constant(size)
        scope = self._innermost(size)
        if (size, device) not in scope._sizes:
            builder, terms = scope.on(device), []
            for product, factor in size.terms:
                factors = [scope._symbol(symbol, device) for symbol in product]
                factors += [builder.constant(factor)] * (factor != 1 or not product)
                terms.append(functools.reduce(functools.partial(builder.op, "Mul"), factors))
            total = functools.reduce(functools.partial(builder.op, "AddV2"), terms)
            scope._sizes[size, device] = total
        return scope._sizes[size, device]

    def vector(self, sizes: Sequence[Any], device: int, dtype: tf.DType = tf.int32) -> Value:
        if all(type(size) is int for size in sizes):
            return self.on(device).constant(list(sizes), dtype)
        key = tuple(sizes), device, dtype
        if key not in self._sizes:
            packed = self.on(device).op("Pack", [self.size(size, device) for size in sizes])
            self._sizes[key] = self.on(device).cast(packed, dtype)
        return self._sizes[key]

    def span(self, total: Size, layout: Layout, number: int, device: int) -> tuple[Any, Any]:
        """Where a slice's part of an axis starts, and its length."""
        job, rows = self.job, layout.rows
        inner = job.analysis.inner_bounds
        bounds = job.placement.bounds(rows) if type(rows) is int else inner.get(rows, job.bounds)
        first, count = bounds[number], bounds[number + 1] - bounds[number]
        if (block := divide(total, rows)) is not UNKNOWN:
            return first * block, count * block
        # The axis may turn out to be of size 1 and to be broadcast. Then every slice takes all.
        builder, size = self.on(device), functools.partial(self.size, device=device)
        block = builder.op("FloorDiv", size(total), size(rows))
        length = builder.op("Mul", size(count), block)
        least = builder.op("Minimum", size(total), 1)
        return builder.op("Mul", size(first), block), builder.op("Maximum", length, least)

    def _innermost(self, size: Size) -> "Scope":
        functions, scope = {symbol.function for symbol in symbols(size)}, self
        while scope.parent is not None and functions.isdisjoint(scope.sources):
            scope = scope.parent
        return scope

    def _symbol(self, symbol: Symbol, device: int) -> Value:
        scope, job = self.home_of(symbol.function), self.job
        builder, key = scope.on(device), (symbol.value, symbol.is_element, device)
        if key not in scope._sizes:
            if symbol.value is None:
                sizes, count = job.vector, len(job.bounds)
            elif symbol.is_element:
                sizes, count = scope._as_computed(symbol.value, device)[0], len(job.bounds)
            else:
                fact = job.analysis.facts[symbol.value]
                tensor, at = scope._as_computed(symbol.value, device)
                sizes, count = scope.on(at).op("Shape", tensor), len(fact.dims or ())
            scope._sizes[key] = builder.node("Unpack", sizes, num=count).outputs
        return scope._sizes[key][job.supplied[symbol] if symbol.value is None else symbol.axis]

    def _as_computed(self, value: Value, device: int) -> tuple[Value, int]:
        """The tensor or a part of it, preferably on this device, and the device that it is on."""
        layout = self.job.analysis.facts[value].layout
        if (value, HOST) in self.forms:
            return self.forms[value, HOST], HOST
        if not layout.is_whole:
            one = self.first_slice(device)
            return self.forms[value, layout, one], one.device
        at = next(d for d in (device, *self.devices) if (value, d) in self.forms)
        return self.forms[value, at], at
