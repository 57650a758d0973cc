"""Sharding the optimizer's state (ZeRO stage 1): each replica keeps and updates a piece of it.

A sharded tensor is flattened, and cut into one piece for each replica. What treats each entry by
itself runs on the pieces: a gradient comes to it by reduce-scatter, and the new weight leaves by
all-gather. Any other operation, such as Muon's matrix products, gets the whole tensor. So no
optimizer needs code of its own here.
"""

import math
from collections.abc import Collection, Sequence

import tensorflow as tf

from samestep.cluster.mesh import Mesh
from samestep.graph import reading
from samestep.graph.building import Builder
from samestep.graph.nodes import Function, Node, Value
from samestep.partition.shapes.facts import PARTIAL, REPLICATED, SHARDED, Fact, Layout

LEAST_ENTRIES = 1 << 14  # For a smaller variable, two collectives cost more than its memory.

# Pieces start where a vector register would, so that a kernel rounds as on the whole tensor.
_ALIGNED_ENTRIES = 16
_ANONYMOUS = "cd2c89b7-88b7-44c8-ad83-06c2a9158347"  # TensorFlow's name for a temporary variable.


def piece_size(entries: int, mesh: Mesh) -> int:
    """That of every piece but the last, which may be shorter."""
    return -(-entries // (mesh.size * _ALIGNED_ENTRIES)) * _ALIGNED_ENTRIES


def piece(entries: int, mesh: Mesh, replica: int) -> range:
    """The entries that a replica has."""
    size = piece_size(entries, mesh)
    return range(entries)[mesh.ranks[replica] * size :][:size]


def choose(graph: Function, state: dict[Value, tf.TensorSpec], mesh: Mesh) -> set[Value]:
    """Return the variables to shard: of the optimizers' `state`, and new temporary ones."""

    def is_large(spec: tf.TensorSpec) -> bool:
        entries = spec.shape.num_elements() or 0
        return entries >= LEAST_ENTRIES and piece_size(entries, mesh) * (mesh.size - 1) < entries

    chosen = {handle for handle, spec in state.items() if is_large(spec) and mesh.size > 1}
    for node in graph.walk():
        if node.operation.role not in ("access", "fused update"):
            chosen -= set(node.inputs)
    for node in graph.walk():
        if node.operation.role == "fused update" and not chosen >= set(slots := _slots(node)):
            chosen -= set(slots)

    def update_a_piece(node: Node, into: Function) -> list[Value] | None:
        """A fused kernel changes the weight in place, so it is given a variable for its piece."""
        if node.operation.role != "fused update" or node.inputs[1] not in chosen:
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

    reading.replace_nodes(graph, update_a_piece)
    return chosen


def _slots(fused_update: Node) -> list[Value]:
    return [value for value in fused_update.inputs[1:] if value.dtype == tf.resource]


def needs(
    node: Node, given: Sequence[Fact], variables: Collection[Value], scattered: Collection[object]
) -> list[Layout] | None:
    """How a node takes each input if it runs on pieces, else None.

    A gradient whose shape is one of `scattered` is reduce-scattered, and not all-reduced.
    """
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
    own = piece(math.prod(shape), mesh, replica)
    return builder.op("Slice", builder.op("Reshape", whole, [-1]), [own.start], [len(own)])
