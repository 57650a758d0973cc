"""Replacing the operations of `tf.random`, which keep their state inside a kernel.

Each gets a variable that counts what it has drawn, which can be copied to other devices and saved.
Most become stateless operations that follow the same Philox stream as TensorFlow's kernels, and the
others keep their kernel. Either way, a seeded script draws the numbers that it always drew.
"""

import hashlib
from collections.abc import Sequence

import tensorflow as tf

from samestep.graph import reading
from samestep.graph.building import Builder
from samestep.graph.nodes import Function, Node, Value
from samestep.passes.kept_kernels import STRIDE, KeptKernel

_PHILOX = 1
_RESERVED = 256  # A kernel sets aside this many blocks of its stream for each number it draws.


def samplers(function: Function) -> list[Node]:
    """In the order of their counters, which checkpoints rely on."""
    stateful = [node for node in function.walk() if node.operation.random == "stateful"]
    counted = [node for node in stateful if node.operation.stateless or _is_seeded(node)]
    return sorted(counted, key=lambda node: node.operation.stateless is None)


def rewrite(function: Function, seed: int, kernels: dict[int, KeptKernel]) -> None:
    """The function gains an input for each sampler: the handle of an int64 variable.

    `kernels` are shared by all the graphs of one traced function. Missing ones are added.
    """
    numbers = {node: number for number, node in enumerate(samplers(function))}
    counters = [function.add_input(tf.resource) for _ in numbers]

    def replace(node: Node, into: Function) -> Sequence[Value] | None:
        if (number := numbers.get(node)) is None:
            return None
        # XLA ignores the seeds of these operations, so it has no numbers to keep to.
        builder, node.xla = Builder(into), False
        position = builder.op("ReadVariableOp", counters[number], dtype=tf.int64)
        position.shape = ()
        if _is_seeded(node) and not has_a_key(node):
            if number not in kernels:
                kernels[number] = KeptKernel(node)
            end, *drawn = kernels[number].call(position, node.inputs, into)
        else:
            seeds = node.attr("seed"), node.attr("seed2")
            seeds = seeds if _is_seeded(node) else (hashed(seed, number), 0)
            end = builder.op("AddV2", position, _blocks(builder, node))
            drawn = [
                _draw(builder, node, position, *(builder.constant(s, tf.int64) for s in seeds))
            ]
        end.shape = ()
        builder.node("AssignVariableOp", counters[number], end)
        for new, old in zip(drawn, node.outputs, strict=True):
            new.shape = old.shape
        return drawn

    reading.replace_nodes(function, replace)


def _is_seeded(node: Node) -> bool:
    return bool(node.attr("seed") or node.attr("seed2"))


def has_a_key(node: Node) -> bool:
    """Whether its stand-in takes Philox's key and counter, and not a seed that it scrambles."""
    return node.operation.stateless is not None and node.op not in (
        "Multinomial",
        "RandomPoissonV2",
    )


def _blocks(builder: Builder, node: Node) -> Value:
    """How far the operation's kernel would move its stream."""

    def apply(op: str, x: Value, y: int) -> Value:
        return builder.op(op, x, builder.constant(y, tf.int64))

    if not has_a_key(node):
        return builder.constant(STRIDE, tf.int64)
    if node.op == "RandomShuffle":  # A word for each row but one. A block has four.
        shape = builder.op("Shape", node.inputs[0], out_type=tf.int64)
        padded = builder.op("ConcatV2", [shape, builder.constant([1], tf.int64)], 0)
        return apply("FloorDiv", apply("AddV2", builder.op("GatherV2", padded, 0, 0), 2), 4)
    size = builder.op("Prod", builder.cast(_shape(builder, node), tf.int64), 0)
    return apply("Mul", size, _RESERVED)


def _shape(builder: Builder, node: Node) -> Value:
    if node.op not in ("RandomGamma", "RandomPoissonV2"):
        return node.inputs[0]
    of_parameter = builder.op("Shape", node.inputs[1], out_type=node.inputs[0].dtype)
    return builder.op("ConcatV2", [node.inputs[0], of_parameter], 0)


def _draw(builder: Builder, node: Node, position: Value, seed: Value, seed2: Value) -> Value:
    op, dtype, rest = node.operation.stateless, node.outputs[0].dtype, node.inputs[1:]
    assert op
    if has_a_key(node):
        key, counter = (
            builder.op("Bitcast", builder.op("Pack", words), type=tf.uint64)
            for words in ([seed], [position, seed2])
        )
        return builder.op(op, _shape(builder, node), key, counter, _PHILOX, *rest, dtype=dtype)
    pair = builder.op("Pack", [builder.op("AddV2", seed, position), seed2])
    if node.op == "Multinomial":
        return builder.op(op, *node.inputs, pair, output_dtype=dtype)
    return builder.op(op, _shape(builder, node), pair, *rest, dtype=dtype)


def hashed(*parts: object) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little", signed=True)
