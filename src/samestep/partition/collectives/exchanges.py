"""Turning the sums over slices into a few collectives: NCCL on GPUs, TensorFlow's ring on CPUs."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from samestep.cluster.collectives import Group
from samestep.data.sources import ALIGNMENT
from samestep.graph.building import Builder
from samestep.graph.nodes import CannotSplit, Exchange, Function, Node, Slice, Value
from samestep.partition import sharding
from samestep.partition.placement import Placement, halves

# What lowering leaves for this module. Each has an `Exchange` as its tag.
ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER = "_AllReduce", "_ReduceScatter", "_AllGather"
_REDUCE, _GATHER = "CollectiveReduceV2", "CollectiveGatherV2"
_REDUCE_SCATTER = "CollectiveReduceScatterV2"
_SMALL_BYTES = 1 << 16  # Between hosts, less than this is gathered, which takes half the hops.
_SIZE_CLASSES = 40  # A sum whose size changes is padded to a power of two. Each has its own key.


def lower(
    function: Function, placement: Placement, bucket_bytes: float, within: Sequence[str] = ()
) -> None:
    """Write the collectives, here and in loops and branches. `within` names those around it."""
    heights = _heights(function)
    meetings: dict[int, list[Node]] = defaultdict(list)
    for node in function.nodes:
        for inner in node.functions:
            lower(inner, placement, bucket_bytes, [*within, node.op])
        if isinstance(node.tag, Exchange):
            meetings[-heights[node]].append(node)

    writer = _Writer(function, placement)
    for _, nodes in sorted(meetings.items()):
        # The optimizer asks for the first layer's gradient first, but that is the last to be ready.
        nodes.sort(key=lambda node: _exchange(node).ready)
        for node in (node for node in nodes if node.op == REDUCE_SCATTER):
            writer.reduce_scatter(node)
        for node in (node for node in nodes if node.op == ALL_GATHER):
            writer.all_gather(node)
        for bucket in _buckets([node for node in nodes if node.op == ALL_REDUCE], bucket_bytes):
            writer.sum(bucket)
        for node in nodes:
            if node.functions and node.has_collective:
                node.after += writer.latest.values()
                writer.latest = dict.fromkeys(placement.mesh.devices, node)
    lowered = ALL_REDUCE, REDUCE_SCATTER, ALL_GATHER
    function.nodes = [node for node in function.nodes if node.op not in lowered]
    if "While" in within[1:] and placement.mesh.workers.count > 1:
        # TensorFlow names an inner loop in its own way on each worker, and a collective meets only
        # those in a loop of its name. In a function of its own, it is in no loop.
        for node in function.nodes:
            if node.operation.role == "collective":
                Builder(function).run_apart(node)
    function.sort()


def _heights(function: Function) -> dict[Node, int]:
    """For each node, the most exchanges that can follow it.

    Exchanges of one height do not depend on each other, so they can share a collective. Going
    through the heights from the top gives every device the same order, which NCCL needs.
    """
    heights: dict[Node, int] = defaultdict(int)
    for node in reversed(function.nodes):
        own = heights[node] + isinstance(node.tag, Exchange)
        for before in node.predecessors():
            heights[before] = max(heights[before], own)
    return heights


def _exchange(node: Node) -> Exchange:
    assert isinstance(node.tag, Exchange)
    return node.tag


def _shape(node: Node) -> list[int]:
    shape = _exchange(node).shape
    assert shape is not None
    return list(shape)


def _buckets(sums: list[Node], limit: float) -> Iterator[list[Node]]:
    """Sums of one type and known size go together, in the order in which they are ready."""
    open_buckets: dict[tuple[tf.DType, tuple[Slice, ...], bool], list[Node]] = {}
    for node in sums:
        if _exchange(node).shape is None:
            yield [node]
            continue
        key = node.outputs[0].dtype, tuple(_exchange(node).slices), _exchange(node).of_pieces
        open_buckets.setdefault(key, []).append(node)
        if _bytes(open_buckets[key]) >= limit:
            yield open_buckets.pop(key)
    yield from open_buckets.values()


def _bytes(bucket: Sequence[Node]) -> float:
    if _exchange(bucket[0]).shape is None:
        return math.inf
    return sum(math.prod(_shape(node)) * node.outputs[0].dtype.size for node in bucket)


@dataclass
class _Writer:
    function: Function
    placement: Placement
    latest: dict[str, Node] = field(default_factory=dict)  # Each device's last collective.

    def __post_init__(self) -> None:
        self._on = [Builder(self.function, name) for name in self.placement.mesh.devices]

    def sum(self, bucket: list[Node]) -> None:
        mesh, slices = self.placement.mesh, _exchange(bucket[0]).slices
        if not slices:  # One addend from each worker.
            addends, group = {0: bucket[0].inputs}, mesh.first_devices
        elif self.placement.virtual and not _exchange(bucket[0]).of_pieces:
            self._give(bucket, self._in_a_tree(bucket, slices))
            return
        else:
            addends, group = defaultdict(list), mesh.group
            for node in bucket:
                for device, own in _by_device(slices, node.inputs).items():
                    addends[device].append(functools.reduce(self._adder(device), own))
        if group.size > 1:
            keys = group.new_keys(1 if _exchange(bucket[0]).shape is not None else _SIZE_CLASSES)
            small = mesh.workers.count > 1 and not group.nccl and _bytes(bucket) < _SMALL_BYTES
            for device, own in addends.items():
                packed = self._pack(device, bucket, own)
                op = _GATHER if small else _REDUCE
                total = self._collective(op, device, group, keys, packed, bucket)
                total = self._on[device].op("Sum", total, 0) if small else total
                addends[device] = self._unpack(device, bucket, total, own)
        self._give(bucket, addends)

    def reduce_scatter(self, node: Node) -> None:
        """TensorFlow has one for NCCL alone. Elsewhere, the sum is made in place, and then cut."""
        mesh, entries = self.placement.mesh, math.prod(shape := _shape(node))
        group, size, results = mesh.group, sharding.piece_size(shape, mesh), {}
        key = group.new_keys(1)
        for device, own in _by_device(_exchange(node).slices, node.inputs).items():
            builder, piece = self._on[device], sharding.piece(shape, mesh, mesh.local[device])
            flat = builder.op("Reshape", functools.reduce(self._adder(device), own), [-1])
            if group.nccl:
                padded = self._padded(device, flat, size * mesh.size - entries)
                pieces = builder.op("Reshape", padded, [mesh.size, size])
                total = self._collective(_REDUCE_SCATTER, device, group, key, pieces, [node])
                flat = builder.op("Reshape", total, [-1])
                results[device] = [builder.op("Slice", flat, [0], [len(piece)])]
            else:  # A slice alone would keep the whole tensor in memory.
                total = self._collective(_REDUCE, device, group, key, flat, [node])
                cut = builder.op("Slice", total, [piece.start], [len(piece)])
                results[device] = [builder.op("DeepCopy", cut)]
        self._give([node], results)

    def all_gather(self, node: Node) -> None:
        mesh, entries = self.placement.mesh, math.prod(shape := _shape(node))
        key, size, results = mesh.group.new_keys(1), sharding.piece_size(shape, mesh), {}
        for device, own in enumerate(node.inputs):
            builder = self._on[device]
            missing = size - len(sharding.piece(shape, mesh, mesh.local[device]))
            padded = self._padded(device, builder.cast(own, _sendable(own.dtype)), missing)
            pieces = self._collective(_GATHER, device, mesh.group, key, padded, [node])
            flat = builder.op("Slice", builder.op("Reshape", pieces, [-1]), [0], [entries])
            whole = builder.op("Reshape", flat, _shape(node))
            results[device] = [builder.cast(whole, own.dtype)]
        self._give([node], results)

    def _adder(self, device: int) -> Callable[[Value, Value], Value]:
        return functools.partial(self._on[device].op, "AddV2")

    def _padded(self, device: int, vector: Value, zeros: int) -> Value:
        return self._on[device].op("Pad", vector, [[0, zeros]]) if zeros else vector

    def _in_a_tree(self, bucket: list[Node], slices: Sequence[Slice]) -> dict[int, list[Value]]:
        """Add the slices' tensors in pairs, then pairs of those, whichever device holds them."""
        placement, mesh = self.placement, self.placement.mesh
        own_leaves = {
            range(one.number, one.number + one.length): [node.inputs[i] for node in bucket]
            for i, one in enumerate(slices)
        }
        subtrees = {r: list(placement.subtrees(placement.slices_of(r))) for r in range(mesh.size)}

        def added(device: int, span: range, known: dict[range, list[Value]]) -> list[Value]:
            if span in known:
                return known[span]
            sums = (added(device, half, known) for half in halves(span))
            return [self._on[device].op("AddV2", a, b) for a, b in zip(*sums, strict=True)]

        if mesh.size == 1:
            return {0: added(0, range(placement.count), own_leaves)}
        most, results = max(map(len, subtrees.values())), {}
        keys = mesh.group.new_keys(1 if _exchange(bucket[0]).shape is not None else _SIZE_CLASSES)
        for device, replica in enumerate(mesh.local):
            builder = self._on[device]
            roots = [added(device, span, own_leaves) for span in subtrees[replica]]
            vectors = [self._pack(device, bucket, root) for root in roots]
            stacked = (
                builder.op("ConcatV2", [*vectors, *vectors[:1] * (most - len(vectors))], 0)
                if most > 1
                else vectors[0]
            )
            gathered = self._collective(_GATHER, device, mesh.group, keys, stacked, bucket)
            rows = builder.op("Reshape", gathered, [mesh.size * most, -1])
            parts = builder.node("Unpack", rows, num=mesh.size * most).outputs
            known = {
                span: [parts[mesh.ranks[owner] * most + i]]
                for owner, spans in subtrees.items()
                for i, span in enumerate(spans)
            }
            (total,) = added(device, range(placement.count), known)
            results[device] = self._unpack(device, bucket, total, roots[0])
        return results

    def _pack(self, device: int, bucket: list[Node], tensors: list[Value]) -> Value:
        """One vector, of a type that collectives take."""
        builder, dtype = self._on[device], tensors[0].dtype
        if not dtype.is_floating and not dtype.is_integer and dtype != tf.bool:
            raise CannotSplit(f"workers cannot exchange {dtype.name} tensors")
        flat = [builder.op("Reshape", tensor, [-1]) for tensor in tensors]
        if _exchange(bucket[0]).shape is None:
            missing = builder.op(
                "Sub", self._padded_size(device, flat[0])[0], builder.op("Size", flat[0])
            )
            paddings = builder.op("Reshape", builder.op("Pack", [0, missing]), [1, 2])
            flat = [builder.op("Pad", flat[0], paddings)]
        elif len(flat) > 1:
            gaps = [
                [builder.constant([0] * gap, dtype)] if gap else [] for _, gap in _spans(bucket)
            ]
            flat = [
                builder.op(
                    "ConcatV2",
                    [x for one, gap in zip(flat, gaps, strict=True) for x in (one, *gap)],
                    0,
                )
            ]
        return builder.cast(flat[0], _sendable(dtype))

    def _unpack(
        self, device: int, bucket: list[Node], total: Value, like: list[Value]
    ) -> list[Value]:
        builder = self._on[device]
        parts = [builder.cast(total, like[0].dtype)]
        if _exchange(bucket[0]).shape is None:
            size = builder.op("Pack", [builder.op("Size", like[0])])
            return [
                builder.op(
                    "Reshape",
                    builder.op("Slice", parts[0], [0], size),
                    builder.op("Shape", like[0]),
                )
            ]
        if len(bucket) > 1:
            spans = _spans(bucket)
            lengths = [size + gap for size, gap in spans]
            parts = builder.node("SplitV", parts[0], lengths, 0, num_split=len(bucket)).outputs
            parts = [
                builder.op("Slice", part, [0], [size]) if gap else part
                for part, (size, gap) in zip(parts, spans, strict=True)
            ]
        return [
            builder.op("Reshape", part, _shape(node))
            for part, node in zip(parts, bucket, strict=True)
        ]

    def _padded_size(self, device: int, vector: Value) -> tuple[Value, Value]:
        """The first power of two that is no less than the vector's size, and its exponent."""
        size, powers = self._on[device].op("Size", vector), [1 << i for i in range(31)]
        # On a GPU, these would be kernels, and the step would wait for each to come back.
        host = Builder(self._on[device].function, self.placement.mesh.host)
        exponent = host.op("Sum", host.cast(host.op("Less", powers, size), tf.int32), 0)
        return host.op("LeftShift", 1, exponent), exponent

    def _collective(
        self, op: str, device: int, group: Group, first_key: int, vector: Value, bucket: list[Node]
    ) -> Value:
        builder, key = self._on[device], self._on[device].constant(first_key)
        if _exchange(bucket[0]).shape is None:
            key = builder.op("AddV2", key, self._padded_size(device, vector)[1])
        attrs: dict[str, Any] = {"communication_hint": "nccl" if group.nccl else "ring"}
        if op == _GATHER:
            vector = builder.op("ExpandDims", vector, 0)
        else:
            attrs |= {"merge_op": "Add", "final_op": "Id"}
        after = [self.latest[builder.device]] if builder.device in self.latest else []
        node = builder.node(op, vector, group.size, group.key, key, [], after=after, **attrs)
        node.tag = _bytes(bucket)
        self.latest[builder.device] = node
        return node.outputs[0]

    def _give(self, bucket: list[Node], results: dict[int, list[Value]]) -> None:
        """Let the sums' outputs, which other nodes refer to, come from the new nodes."""
        for position, device in enumerate(sorted(results)):
            for node, tensor in zip(bucket, results[device], strict=True):
                identity = self._on[device].node("Identity", tensor)
                identity.outputs.clear()
                identity.adopt(node.outputs[position])


def _sendable(dtype: tf.DType) -> tf.DType:
    if dtype == tf.bfloat16:  # TensorFlow's gather does not take it.
        return tf.float32
    return dtype if dtype.is_floating else tf.int64


def _by_device(slices: Sequence[Slice], tensors: list[Value]) -> dict[int, list[Value]]:
    own = defaultdict(list)
    for one, tensor in zip(slices, tensors, strict=True):
        own[one.device].append(tensor)
    return own


def _spans(bucket: list[Node]) -> list[tuple[int, int]]:
    """Each tensor's size, and a gap that aligns the next, so that splitting copies nothing."""
    step = ALIGNMENT // bucket[0].outputs[0].dtype.size
    return [(size, -size % step) for size in (math.prod(_shape(node)) for node in bucket)]
