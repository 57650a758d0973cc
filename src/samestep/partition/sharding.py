"""Sharding the optimizer's state and the weights: each replica keeps and updates a piece.

A sharded tensor is flattened, and cut into one piece for each replica. What treats each entry by
itself runs on the pieces: a gradient comes to it by reduce-scatter, and a weight leaves by
all-gather. Any other operation, such as Muon's matrix products, gets the whole tensor. So no
optimizer needs code of its own here. A large embedding table is looked up where it lies.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import tensorflow as tf

from samestep.cluster.mesh import Mesh
from samestep.graph import reading
from samestep.graph.building import Builder
from samestep.graph.nodes import Function, Node, Value
from samestep.partition.placement import Placement
from samestep.partition.shapes.facts import PARTIAL, REPLICATED, SHARDED, Dims, Fact, Layout

LEAST_ENTRIES = 1 << 14  # For a smaller variable, two collectives cost more than its memory.

# Pieces start where a vector register would, so that a kernel rounds as on the whole tensor.
_ALIGNED_ENTRIES = 16
_ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"  # TensorFlow's name for a temporary variable.
BY_ROWS = ("GatherV2", "UnsortedSegmentSum")  # A look-up in a table, and its gradient.
_OF_TABLES = ("ResourceGather", "ResourceScatterAdd", "ResourceScatterSub")


@dataclass
class Sharded:
    variables: set[Value] = field(default_factory=set)  # Their handles.
    sums: set[Dims | None] = field(default_factory=set)  # The shapes that are reduce-scattered.
    tables: set[Dims | None] = field(default_factory=set)  # The shapes that are never gathered.


def piece_size(shape: Sequence[int], mesh: Mesh) -> int:
    """That of every piece but the last, which may be shorter."""
    unit = _ALIGNED_ENTRIES * (shape[1] if _is_cut_between_rows(shape, mesh) else 1)
    return -(-math.prod(shape) // (mesh.size * unit)) * unit


def piece(shape: Sequence[int], mesh: Mesh, replica: int) -> range:
    """The entries that a replica has."""
    size = piece_size(shape, mesh)
    return range(math.prod(shape))[mesh.ranks[replica] * size :][:size]


def _is_cut_between_rows(shape: Sequence[int], mesh: Mesh) -> bool:
    return len(shape) == 2 and shape[0] >= 4 * _ALIGNED_ENTRIES * mesh.size**2


def choose(
    graph: Function, state: dict[Value, tf.TensorSpec], placement: Placement, table_bytes: float
) -> Sharded:
    """Of the variables in `state`, those to shard. The graph gains some temporary ones."""
    mesh = placement.mesh

    def is_large(spec: tf.TensorSpec) -> bool:
        entries = spec.shape.num_elements() or 0
        is_enough = entries >= LEAST_ENTRIES and spec.dtype.is_floating and mesh.size > 1
        return is_enough and piece_size(spec.shape, mesh) * (mesh.size - 1) < entries

    chosen = {handle for handle, spec in state.items() if is_large(spec)}
    by_rows = _OF_TABLES if placement.shards == "weights" else ()
    for node in graph.walk():
        if (
            node.operation.role not in ("access", "fused update", "shape")
            and node.op not in by_rows
        ):
            chosen -= set(node.inputs)
    for node in graph.walk():
        if node.operation.role == "fused update" and not chosen >= set(slots := _slots(node)):
            chosen -= {node.inputs[0], *slots}
    sharded = Sharded(chosen)
    if not placement.virtual:  # There, a gradient and its norm must be added alike on any count.
        sharded.sums = {tuple(state[handle].shape) for handle in chosen}
    for spec in (state[handle] for handle in chosen if by_rows and not placement.virtual):
        is_a_table = spec.shape.num_elements() * spec.dtype.size >= table_bytes
        if is_a_table and _is_cut_between_rows(spec.shape, mesh):
            sharded.tables.add(tuple(spec.shape))

    def without_indices(node: Node, into: Function) -> list[Value] | None:
        """A variable's pieces are only read and written whole."""
        if node.op not in (*_OF_TABLES, "VariableShape") or node.inputs[0] not in chosen:
            return None
        builder, (handle, *rest), spec = Builder(into), node.inputs, state[node.inputs[0]]
        if node.op == "VariableShape":
            return [builder.constant(spec.shape.as_list(), node.outputs[0].dtype)]
        if node.op == "ResourceGather":
            table = builder.op("ReadVariableOp", handle, dtype=spec.dtype)
            axis = node.attr("batch_dims")
            rows = builder.op("GatherV2", table, *rest, axis, batch_dims=axis)
            table.shape, rows.shape = tuple(spec.shape), node.outputs[0].shape
            return [rows]
        dense = builder.op("UnsortedSegmentSum", rest[1], rest[0], spec.shape[0])
        dense.shape = tuple(spec.shape)
        op = "AssignAddVariableOp" if node.op == "ResourceScatterAdd" else "AssignSubVariableOp"
        return builder.node(op, handle, dense).outputs

    def update_a_piece(node: Node, into: Function) -> list[Value] | None:
        """A fused kernel changes the weight in place, so it is given a variable for its piece."""
        if node.operation.role != "fused update" or node.inputs[0] in chosen:
            return None
        if node.inputs[1] not in chosen:
            return None
        builder, weight, spec = Builder(into), node.inputs[0], state[node.inputs[1]]

        def copy(source: Value, target: Value, *after: Node) -> Node:
            value = builder.op("ReadVariableOp", source, dtype=spec.dtype, after=after)
            value.shape = tuple(spec.shape)
            return builder.node("AssignVariableOp", target, value)

        unknown = tf.TensorShape(None)
        own = builder.op("VarHandleOp", dtype=spec.dtype, shape=unknown, shared_name=_ANONYMOUS)
        chosen.add(own)
        filled = copy(weight, own)
        update = builder.copy(node, [own, *node.inputs[1:]])
        update.after.append(filled)
        copy(own, weight, update)
        return []

    for replace in (without_indices, update_a_piece):
        reading.replace_nodes(graph, replace)
    return sharded


def _slots(fused_update: Node) -> list[Value]:
    return [value for value in fused_update.inputs[1:] if value.dtype == tf.resource]


def needs(node: Node, given: Sequence[Fact], sharded: Sharded) -> list[Layout] | None:
    """How a node takes each input if it runs on pieces, else None."""
    variables, scattered = sharded.variables, sharded.sums
    if node.op == "GatherV2" and given[0].layout == SHARDED and given[0].dims in sharded.tables:
        picks_rows = given[2].integers() == 0 and not node.attr("batch_dims")
        return [SHARDED, REPLICATED, REPLICATED] if picks_rows else None
    if node.op == "UnsortedSegmentSum" and node.outputs[0].shape in sharded.tables:
        return [REPLICATED] * 3
    layouts = [
        REPLICATED if value.dtype == tf.resource or is_one_number(fact) else SHARDED
        for value, fact in zip(node.inputs, given, strict=True)
    ]
    if any(value in variables for value in node.inputs):
        return layouts
    if node.operation.role == "norm":
        shape = node.outputs[0].shape
        if not scattered or shape is None or set(shape) - {1}:
            return None
        layouts[1:] = [REPLICATED] * (len(layouts) - 1)
    elif node.operation.axes != "elementwise" or node.op == "EnsureShape":
        return None
    operands = [fact for fact, layout in zip(given, layouts, strict=True) if layout == SHARDED]
    has_pieces = any(
        fact.layout == SHARDED or (fact.layout == PARTIAL and fact.dims in scattered)
        for fact in operands
    )
    alike = all(
        fact.dims == operands[0].dims and fact.layout.kind not in ("split", "local")
        for fact in operands
    )
    return layouts if has_pieces and alike else None


def is_one_number(fact: Fact) -> bool:
    return fact.dims is not None and all(size == 1 for size in fact.dims)


def cut(builder: Builder, whole: Value, shape: Sequence[int], mesh: Mesh, replica: int) -> Value:
    """A replica's piece of a tensor that it has whole."""
    own = piece(shape, mesh, replica)
    return builder.op("Slice", builder.op("Reshape", whole, [-1]), [own.start], [len(own)])


def by_rows(
    builder: Builder, node: Node, given: list[Value], shape: Sequence[int], mesh: Mesh, replica: int
) -> Value:
    """A replica's part of a look-up in a table, with zeros for others' rows; or of its gradient."""
    own, (rows, width), ids = piece(shape, mesh, replica), shape, builder.cast(given[1], tf.int64)
    first, count = (builder.constant(n // width, tf.int64) for n in (own.start, len(own)))
    if node.op == "GatherV2":  # For an id past the table, a CPU raises and a GPU gives zeros.
        one, end = (builder.constant(n, tf.int64) for n in (1, rows + 1))
        found = builder.op("GatherV2", builder.op("Range", one, end, one), ids, 0)
        ids = builder.op("Sub", found, one)
    ids, zero = builder.op("Sub", ids, first), builder.constant(0, tf.int64)
    is_own = builder.op(
        "LogicalAnd", builder.op("GreaterEqual", ids, zero), builder.op("Less", ids, count)
    )
    if node.op == "UnsortedSegmentSum":
        kept = builder.op("SelectV2", is_own, ids, builder.constant(-1, tf.int64))
        return builder.op("Reshape", builder.op(node.op, given[0], kept, count), [-1])
    table = builder.op("Reshape", given[0], [-1, width])
    picked = builder.op("GatherV2", table, builder.op("SelectV2", is_own, ids, zero), 0)
    nothing = builder.constant(0, picked.dtype)
    return builder.op("SelectV2", builder.op("ExpandDims", is_own, -1), picked, nothing)
