"""Working out small integer tensors, which are mostly shapes and axes, before the graph runs.

A value is a NumPy array of objects, each an int, a polynomial in unknown sizes, or UNKNOWN.
"""

import math
import operator
from collections.abc import Callable, Sequence
from types import EllipsisType

import numpy as np
import tensorflow as tf

from samestep.graph.nodes import Node
from samestep.partition.shapes.facts import BroadcastAxes, Dims, Fact
from samestep.partition.shapes.sizes import UNKNOWN, Polynomial, Size, divide, product, same

_LARGEST = 64  # Elements. A larger tensor is data, not a shape.
_TYPES = (tf.int32, tf.int64, tf.bool)
_MODEST = 1 << 15  # A size that is multiplied by more than this may wrap around in int32.

Contents = np.ndarray | BroadcastAxes | None
Index = Size | slice | EllipsisType | None
_Evaluator = Callable[..., object]  # From a node and its inputs' contents to its outputs'.


def evaluate(
    node: Node, facts: Sequence[Fact], exceeds_one: Callable[[Size], bool]
) -> list[Contents]:
    """The contents of each output, or None where they are not known."""
    unknown: list[Contents] = [None] * len(node.outputs)
    if node.op == "StringSplitV2" and facts[0].dims:
        return [None, None, _array([facts[0].dims[0], UNKNOWN])]
    if not node.outputs or any(value.dtype not in _TYPES for value in node.outputs):
        return unknown
    if node.operation.role == "shape":
        if any(fact.dims is None for fact in facts):
            return unknown
        measures: dict[str, Callable[[Dims], object]] = {"Size": product, "Rank": len}
        return [_array(measures.get(node.op, tuple)(fact.dims or ())) for fact in facts]
    if node.op == "Const":
        tensor = node.attrs["value"].tensor
        if math.prod(dim.size for dim in tensor.tensor_shape.dim) > _LARGEST:
            return unknown
        return [_array(tf.make_ndarray(tensor).astype(np.int64))]
    given = [array for fact in facts if (array := _given(fact)) is not None]
    if len(given) < len(facts):
        return unknown
    if node.op == "BroadcastGradientArgs":
        a, b = map(tuple, given)
        return [_summed_axes(a, b, exceeds_one), _summed_axes(b, a, exceeds_one)]
    if node.op == "BroadcastArgs":
        return [_array([broadcast(pair, exceeds_one) for pair in _aligned(*map(tuple, given))])]
    if node.op not in _FUNCTIONS:
        return unknown
    try:
        results = _FUNCTIONS[node.op](node, *given)
    except (TypeError, IndexError, ValueError, ZeroDivisionError):
        return unknown  # An index is not a constant, or is wrong, which TensorFlow will report.
    arrays = [_array(one) for one in (results if isinstance(results, list) else [results])]
    return [array if array.size <= _LARGEST and not _overflows(array) else None for array in arrays]


def _overflows(array: np.ndarray) -> bool:
    """Python's integers do not wrap around as TensorFlow's do."""
    return any(type(x) is int and abs(x) >= 2**31 for x in array.flat)


def broadcast(sizes: Sequence[Size], exceeds_one: Callable[[Size], bool]) -> Size:
    """The size of an axis along which tensors of these sizes are broadcast."""
    others = [size for size in sizes if not same(size, 1)]
    if all(same(size, others[0]) for size in others):
        return others[0] if others else 1
    certain = [size for size in others if exceeds_one(size)]
    return min(certain, key=lambda size: type(size) is int, default=UNKNOWN)


def strided_index(
    node: Node, begin: Sequence[Size], end: Sequence[Size], strides: Sequence[Size]
) -> tuple[Index, ...]:
    """The NumPy index that a StridedSlice stands for. Its numbers may be unknown."""

    def entry(i: int) -> Index:
        def has(mask: str) -> bool:
            return bool(node.attr(f"{mask}_mask", 0) >> i & 1)

        if has("ellipsis"):
            return ...
        if has("new_axis"):
            return None
        if has("shrink_axis"):
            return begin[i]
        return slice(None if has("begin") else begin[i], None if has("end") else end[i], strides[i])

    return tuple(map(entry, range(len(strides))))


def entries(fact: Fact) -> list[Size] | None:
    """The elements of a vector, as far as they are known; None if not even its length is."""
    array = _given(fact)
    return None if array is None or array.ndim != 1 else list(array)


def _given(fact: Fact) -> np.ndarray | None:
    if fact.contents is not None or fact.axes is not None:
        return fact.contents
    if (shape := fact.static_shape) is not None and math.prod(shape) <= _LARGEST:
        return np.full(shape, UNKNOWN, object)
    return None


def _array(values: object) -> np.ndarray:
    array = np.array(values.tolist() if isinstance(values, np.ndarray) else values, object)
    return array.reshape(values.shape) if isinstance(values, np.ndarray) else array


def _aligned(a: Sequence[Size], b: Sequence[Size]) -> list[tuple[Size, Size]]:
    rank = max(len(a), len(b))
    first, second = ([*[1] * (rank - len(one)), *one] for one in (a, b))
    return list(zip(first, second, strict=True))


def _summed_axes(own: Dims, other: Dims, exceeds_one: Callable[[Size], bool]) -> Contents:
    pairs, missing = _aligned(own, other), max(0, len(other) - len(own))
    axes = [
        i
        for i, (a, b) in enumerate(pairs)
        if i < missing or not (same(a, b) or same(b, 1) or exceeds_one(a))
    ]
    if all(same(pairs[i][0], 1) for i in axes):
        return _array(axes)
    return BroadcastAxes(frozenset(axes), tuple(a for a, _ in pairs))


def _elementwise(function: Callable[..., int], otherwise: Callable[..., Size]) -> _Evaluator:
    """`function` takes plain integers, and `otherwise` any other sizes."""

    def one(*sizes: Size) -> Size:
        return int(function(*sizes)) if all(type(x) is int for x in sizes) else otherwise(*sizes)

    return lambda _node, *arrays: np.frompyfunc(one, len(arrays), 1)(*arrays)


def _if_equal(result: Callable[[Size], Size]) -> Callable[[Size, Size], Size]:
    return lambda a, b: result(a) if same(a, b) else UNKNOWN


def _reduction(function: Callable[..., object]) -> _Evaluator:
    return lambda node, x, axes: function(x, axis=tuple(axes.flat), keepdims=node.attr("keep_dims"))


def _cast(node: Node, x: np.ndarray) -> object:
    if node.outputs[0].dtype == tf.bool:
        return _elementwise(bool, lambda _: UNKNOWN)(node, x)
    if node.outputs[0].dtype.size > node.inputs[0].dtype.size:
        return _elementwise(int, _unless_it_may_wrap)(node, x)
    return x


def _unless_it_may_wrap(size: Size) -> Size:
    large = isinstance(size, Polynomial) and any(abs(c) > _MODEST for _, c in size.terms)
    return UNKNOWN if large else size


def _stitch(node: Node, *given: np.ndarray) -> np.ndarray:
    count = node.attr("N")
    merged: dict[int, Size] = {}
    for indices, data in zip(given[:count], given[count:], strict=True):
        if indices.shape != data.shape:
            raise ValueError("Only vectors are stitched here.")
        merged.update(zip(map(operator.index, indices.flat), data.flat, strict=True))
    return _array([merged.get(i, UNKNOWN) for i in range(len(merged))])


def _concat_offsets(_node: Node, axis: np.ndarray, *shapes: np.ndarray) -> list[np.ndarray]:
    offsets = [np.zeros(len(shape), object) for shape in shapes]
    for i, offset in enumerate(offsets):
        offset[axis.item()] = sum(shape[axis.item()] for shape in shapes[:i])
    return offsets


def _gather(node: Node, x: np.ndarray, indices: np.ndarray, axis: np.ndarray) -> object:
    if node.attr("batch_dims") or (indices.astype(int) < 0).any():
        raise ValueError("Only plain gathers are worked out here.")
    return np.take(x, indices.astype(int), axis.item())


def _slice(_node: Node, x: np.ndarray, begin: np.ndarray, size: np.ndarray) -> np.ndarray:
    ends = [whole if n == -1 else b + n for whole, b, n in zip(x.shape, begin, size, strict=True)]
    if not all(0 <= b <= end <= whole for whole, b, end in zip(x.shape, begin, ends, strict=True)):
        raise ValueError("The slice is out of bounds.")
    return x[tuple(map(slice, begin, ends))]


def _range(_node: Node, *bounds: np.ndarray) -> np.ndarray:
    return _array(list(range(*(bound.item() for bound in bounds))[: _LARGEST + 1]))


def _fill(_node: Node, shape: np.ndarray, value: np.ndarray) -> np.ndarray:
    if math.prod(shape) > _LARGEST:
        raise ValueError("It is too large to be a shape.")
    return np.full(tuple(shape), value.item(), object)


def _unknown(*_: Size) -> Size:
    return UNKNOWN


_FUNCTIONS: dict[str, _Evaluator] = {
    "Identity": lambda _, x: x,
    "Cast": _cast,
    "AddV2": lambda _, a, b: a + b,
    "Add": lambda _, a, b: a + b,
    "Sub": lambda _, a, b: a - b,
    "Mul": lambda _, a, b: a * b,
    "Neg": lambda _, x: -x,
    "FloorDiv": _elementwise(operator.floordiv, divide),
    "FloorMod": _elementwise(operator.mod, _unknown),
    "Maximum": _elementwise(max, _if_equal(lambda size: size)),
    "Minimum": _elementwise(min, _if_equal(lambda size: size)),
    "Equal": _elementwise(operator.eq, _if_equal(lambda _: 1)),
    "NotEqual": _elementwise(operator.ne, _if_equal(lambda _: 0)),
    "Less": _elementwise(operator.lt, _unknown),
    "LessEqual": _elementwise(operator.le, _unknown),
    "Greater": _elementwise(operator.gt, _unknown),
    "GreaterEqual": _elementwise(operator.ge, _unknown),
    "LogicalAnd": _elementwise(operator.and_, _unknown),
    "LogicalOr": _elementwise(operator.or_, _unknown),
    "LogicalNot": _elementwise(operator.not_, _unknown),
    "SelectV2": lambda _, chosen, a, b: np.where(chosen.astype(int), a, b),
    "Prod": _reduction(np.prod),
    "All": _reduction(np.prod),
    "Sum": _reduction(np.sum),
    "Pack": lambda node, *parts: np.stack(parts, node.attr("axis")),
    "Unpack": lambda node, x: list(np.moveaxis(x, node.attr("axis"), 0)),
    "ConcatV2": lambda _, *given: np.concatenate(given[:-1], given[-1].item()),
    "ConcatOffset": _concat_offsets,
    "StridedSlice": lambda node, x, *bounds: x[strided_index(node, *bounds)],
    "Slice": _slice,
    "GatherV2": _gather,
    "Reshape": lambda _, x, shape: x.reshape(tuple(shape.flat)),
    "ExpandDims": lambda _, x, axis: np.expand_dims(x, axis.item()),
    "Squeeze": lambda node, x: x.squeeze(tuple(node.attr("squeeze_dims")) or None),
    "Transpose": lambda _, x, order: x.transpose(tuple(order)),
    "ReverseV2": lambda _, x, axes: np.flip(x, tuple(axes)),
    "Range": _range,
    "Fill": _fill,
    "ZerosLike": lambda _, x: np.zeros(x.shape, object),
    "OnesLike": lambda _, x: np.ones(x.shape, object),
    "DynamicStitch": _stitch,
    "InvertPermutation": lambda _, order: np.argsort(order.astype(int)),
}
