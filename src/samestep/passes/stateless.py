"""Replacing the operations of `tf.random`, which keep their state inside a kernel.

Each becomes a stateless operation, with a variable that counts what it has drawn. That can be
split by rows, copied to other devices and saved. The uniform and normal ones follow the same
Philox stream as TensorFlow's kernels, so a seeded script draws the numbers that it always drew.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from samestep.graph import reading
from samestep.graph.building import Builder
from samestep.graph.nodes import Function, Node, Value

_PHILOX = 1
_RESERVED = 256  # A kernel sets aside this many blocks of its stream for each number it draws.
_BY_SHAPE = {
    "RandomUniform": "StatelessRandomUniformV2",
    "RandomStandardNormal": "StatelessRandomNormalV2",
    "TruncatedNormal": "StatelessTruncatedNormalV2",
    "RandomUniformInt": "StatelessRandomUniformIntV2",
}
OPS = {*_BY_SHAPE, "RandomShuffle", "Multinomial", "RandomGamma", "RandomPoissonV2"}


def count(function: Function) -> int:
    return sum(node.op in OPS for node in function.walk())


def rewrite(function: Function, seed: int) -> None:
    """The function gains an input for each operation: the handle of an int64 variable."""
    first = len(function.inputs)

    def replace(node: Node, into: Function) -> Sequence[Value] | None:
        if node.op not in OPS:
            return None
        seeds = node.attr("seed"), node.attr("seed2")
        if seeds == (0, 0):
            seeds = hashed(seed, len(function.inputs) - first), 0
        builder, counter = Builder(into), function.add_input(tf.resource)
        position = builder.op("ReadVariableOp", counter, dtype=tf.int64)
        position.shape = ()
        amount = builder.constant(1 << 40, tf.int64)
        if node.op in _BY_SHAPE:
            size = builder.op("Prod", builder.cast(node.inputs[0], tf.int64), 0)
            amount = builder.op("Mul", size, builder.constant(_RESERVED, tf.int64))
        builder.node("AssignVariableOp", counter, builder.op("AddV2", position, amount))
        drawn = _draw(builder, node, position, *(builder.constant(s, tf.int64) for s in seeds))
        drawn.shape = node.outputs[0].shape
        return [drawn]

    reading.replace_nodes(function, replace)


def _draw(builder: Builder, node: Node, position: Value, seed: Value, seed2: Value) -> Value:
    dtype, given = node.outputs[0].dtype, node.inputs
    key, counter = (
        builder.op("Bitcast", builder.op("Pack", words), type=tf.uint64)
        for words in ([seed], [position, seed2])
    )
    if node.op in _BY_SHAPE:
        return builder.op(
            _BY_SHAPE[node.op], given[0], key, counter, _PHILOX, *given[1:], dtype=dtype
        )
    if node.op == "RandomShuffle":
        return builder.op("StatelessShuffle", given[0], key, counter, _PHILOX)
    pair = builder.op("Pack", [builder.op("AddV2", seed, position), seed2])
    if node.op == "Multinomial":
        return builder.op("StatelessMultinomial", *given, pair, output_dtype=dtype)
    of_parameter = builder.op("Shape", given[1], out_type=given[0].dtype)
    shape = builder.op("ConcatV2", [given[0], of_parameter], 0)
    op = "StatelessRandomGammaV2" if node.op == "RandomGamma" else "StatelessRandomPoisson"
    return builder.op(op, shape, pair, given[1], dtype=dtype)


def hashed(*parts: Any) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little", signed=True)
