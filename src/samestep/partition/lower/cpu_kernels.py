"""Operations that a CPU works out more quickly by other kernels than their own."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from samestep.graph.building import Builder
from samestep.graph.nodes import Node, Value
from samestep.partition.shapes.contents import strided_index
from samestep.partition.shapes.facts import Fact
from samestep.partition.shapes.sizes import same

_MOST_AXES_OF_PAD = 6
_FEW_CHANNELS = 4


def write(
    builder: Builder, node: Node, given: list[Value], facts: dict[Value, Fact]
) -> Value | None:
    """The node's result for these inputs, or None if its own kernel is to be used."""
    if node.op not in _WAYS or node.outputs[0].dtype not in (tf.float32, tf.float64):
        return None
    return _WAYS[node.op](_Writer(builder, node, facts), *given)


@dataclass
class _Writer:
    """Its operations stand for `node`: they wait as it does, and their errors name its line."""

    builder: Builder
    node: Node
    facts: dict[Value, Fact]

    def op(self, op: str, *inputs: Any, **attrs: Any) -> Value:
        new = self.builder.node(op, *inputs, **attrs)
        new.name, new.source = self.node.name, self.node.source
        return new.outputs[0]

    def transposed(self, tensor: Value, axes: str, wanted: str) -> Value:
        if axes == wanted:
            return tensor
        return self.op("Transpose", tensor, [axes.index(axis) for axis in wanted])


def _einsum(writer: _Writer, *operands: Value) -> Value | None:
    """A batch of matrix products, as in attention. Einsum's own transposes are slow."""
    if not (found := re.fullmatch(r"(\w+),(\w+)->(\w+)", writer.node.attr("equation"))):
        return None
    *terms, result = found.groups()
    ranks = [len(writer.facts[value].dims or ()) for value in writer.node.inputs]
    batch = "".join(axis for axis in result if all(axis in term for term in terms))
    left, right, matrix = ("".join(a for a in term if a not in batch) for term in found.groups())
    x, y = operands
    if matrix[:1] not in left:
        x, y, left, right, terms = y, x, right, left, terms[::-1]
    if (
        not batch
        or {*ranks, len(result), *(len(set(term)) for term in found.groups())} != {len(batch) + 2}
        or set(left) ^ set(right) != set(matrix)
        or matrix[1] not in right
    ):
        return None
    # Like Einsum, and unlike its own successors, this kernel refuses batches of unequal sizes.
    product = writer.op(
        "BatchMatMul",
        writer.transposed(x, terms[0], batch + left),
        writer.transposed(y, terms[1], batch + right),
        adj_x=left[0] != matrix[0],
        adj_y=right[1] != matrix[1],
    )
    return writer.transposed(product, batch + matrix, result)


def _sum_of_products(writer: _Writer, products: Value, _axes: Value) -> Value | None:
    """The gradient of a matrix that was applied to each sequence is one product over all tokens."""
    planned, own = writer.node.inputs[0].node, products.node
    if not (planned and own and planned.op == own.op == "BatchMatMulV2"):
        return None
    x, y = (writer.facts[value].dims or () for value in planned.inputs)
    if (
        (own.attr("adj_x"), own.attr("adj_y")) != (True, False)
        or own.after
        or writer.node.attr("keep_dims")
        or not 2 < len(x) == len(y)
        or not all(map(same, x[:-1], y[:-1]))
        or not all(isinstance(size, int) and size for size in (x[-1], y[-1]))
        or writer.facts[writer.node.inputs[1]].integers() != list(range(len(x) - 2))
    ):
        return None
    tokens = zip(own.inputs, (x[-1], y[-1]), strict=True)
    flat = [writer.op("Reshape", tensor, [-1, width]) for tensor, width in tokens]
    return writer.op("MatMul", *flat, transpose_a=True)


def _slice_gradient(writer: _Writer, *given: Value) -> Value | None:
    """The gradient of `x[:, a:b]`, as in a recurrent cell, only adds zeros."""
    shape, *bounds, gradient = (writer.facts[value] for value in writer.node.inputs)
    if shape.contents is None or any(fact.integers() is None for fact in bounds):
        return None
    sizes = list(shape.contents)
    index = list(strided_index(writer.node, *(fact.integers() for fact in bounds)))
    named = [part for part in index if part is not ...]
    place = index.index(...) if ... in index else len(index)
    index[place : place + 1] = [slice(None, None, 1)] * (len(sizes) - len(named))
    if not 0 < len(sizes) == len(index) == len(gradient.dims or ()) <= _MOST_AXES_OF_PAD:
        return None
    paddings = []
    for part, size, length in zip(index, sizes, gradient.dims or (), strict=True):
        if not isinstance(part, slice) or part.step != 1:
            return None
        if not part.start and part.stop is None:
            paddings.append([0, 0])
        elif isinstance(size, int) and (kept := range(size)[part]) and same(length, len(kept)):
            paddings.append([kept.start, size - kept.stop])
        else:
            return None
    return writer.op("Pad", given[-1], paddings)


def _upsampling(writer: _Writer, _shape: Value, kernel: Value, features: Value) -> Value | None:
    """A transposed convolution with stride 2 that gives a picture, like a generator's last.

    So few channels leave most of a vector register empty. A plain convolution gives four times as
    many, which are the pixels of each 2x2 block.
    """
    node = writer.node
    sizes, given, result = (writer.facts[v].dims or () for v in (*node.inputs[1:], *node.outputs))
    known = [size for size in (*sizes, *result[1:], *given[1:]) if isinstance(size, int)]
    settings = [node.attr(name) for name in ("strides", "dilations", "padding", "data_format")]
    if len(known) != 10 or settings != [[1, 2, 2, 1], [1] * 4, "SAME", "NHWC"]:
        return None
    window, (channels, depth), picture = known[:2], known[2:4], known[4:6]
    halves, taps = ([-(-size // 2) for size in pair] for pair in (picture, window))
    fits = known[6:] == [channels, *halves, depth] and same(result[0], given[0])
    if not fits or channels > _FEW_CHANNELS:
        return None

    even = writer.op("Pad", kernel, [[0, size % 2] for size in window] + [[0, 0]] * 2)
    blocks = writer.op("Reshape", even, [taps[0], 2, taps[1], 2, channels, depth])
    turned = writer.transposed(writer.op("ReverseV2", blocks, [0, 2]), "hawbcd", "hwdabc")
    pixels = writer.op(
        "Conv2D",
        writer.op("Pad", features, [[0, 0], *([count - 1] * 2 for count in taps), [0, 0]]),
        writer.op("Reshape", turned, [*taps, depth, 4 * channels]),
        strides=[1] * 4,
        padding="VALID",
    )
    margins = [max(k - 2 + size % 2, 0) // 2 for k, size in zip(window, picture, strict=True)]
    whole = writer.op("DepthToSpace", pixels, block_size=2)
    return writer.op("Slice", whole, [0, *margins, 0], [-1, *picture, -1])


_WAYS: dict[str, Callable[..., Value | None]] = {
    "Conv2DBackpropInput": _upsampling,
    "Einsum": _einsum,
    "Sum": _sum_of_products,
    "StridedSliceGrad": _slice_gradient,
}
