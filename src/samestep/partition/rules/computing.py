"""The signatures of operations that compute. Those that only move data are in `arranging.py`."""

import math
import re
from fractions import Fraction

import numpy as np
import tensorflow as tf

from samestep.graph.nodes import Node
from samestep.partition.rules.signature import (
    Label,
    Labels,
    NoRule,
    Signature,
    axes,
    axis_numbers,
    constant,
    dims,
    elements,
    from_text,
    from_the_end,
    rule,
    without,
)
from samestep.partition.shapes.facts import LOCAL, Fact
from samestep.partition.shapes.sizes import UNKNOWN, divide, same


@rule
def elementwise(node: Node, *operands: Fact) -> Signature:
    if node.outputs[0].dtype == tf.variant:  # TensorLists, of which some may be empty.
        filled = next((one for one in operands if not one.empty), operands[0])
        return Signature([axes(filled)] * len(operands), [axes(filled)], dims=[filled.dims])
    rank = max(len(dims(operand)) for operand in operands)
    labels = [from_the_end(dims(operand)) for operand in operands]
    attrs = {}
    if node.attr("incompatible_shape_error") is False:
        # `a == b` is one False for shapes that do not match. A slice cannot tell, so it must fail.
        pairs = zip(*(dims(operand)[::-1] for operand in operands), strict=False)
        if any(type(a) is type(b) is int and a != b and 1 not in (a, b) for a, b in pairs):
            raise NoRule
        attrs = {"incompatible_shape_error": True}
    return Signature(labels, [range(-rank, 0)], broadcasts=True, attrs=attrs)


@rule
def select(_node: Node, condition: Fact, x: Fact, _y: Fact) -> Signature:
    return Signature([axes(condition), axes(x), axes(x)], [axes(x)])


@rule
def bitcast(node: Node, x: Fact) -> Signature:
    before, after, labels = node.inputs[0].dtype.size, node.outputs[0].dtype.size, axes(x)
    kept = labels[:-1] if after > before else labels
    return Signature([without(labels, labels[len(kept) :])], [kept + [None] * (after < before)])


def _channels(node: Node, x: Fact) -> int:
    return 1 if node.attr("data_format", "NHWC").startswith("NC") else len(dims(x)) - 1


@rule
def bias_add(node: Node, x: Fact, _bias: Fact) -> Signature:
    return Signature([axes(x)], [axes(x)], whole=[_channels(node, x)])


@rule
def bias_gradient(node: Node, x: Fact) -> Signature:
    return Signature([axes(x)], [[_channels(node, x)]], "sum")


@rule
def reduction(node: Node, x: Fact, over: Fact) -> Signature:
    labels = range(len(dims(x)))
    if over.axes is not None:  # A Reshape follows, so axes may be kept.
        if len(over.axes.result) != len(labels):
            raise NoRule
        kept = without(labels, list(over.axes.summed))
        known = [i for i in labels if kept[i] is not None or same(over.axes.result[i], 1)]
        given = [i if i in known else None for i in labels]
        return Signature([given], [kept], "sum", dims=[over.axes.result], attrs={"keep_dims": True})
    reduced = axis_numbers(over, len(labels))
    remaining = [i for i in labels if node.attr("keep_dims") or i not in reduced]
    sizes = tuple(1 if i in reduced else dims(x)[i] for i in remaining)
    signature = Signature([labels], [without(remaining, reduced)], dims=[sizes])
    if node.op == "Sum":
        signature.combine = "sum"
    elif node.op == "Mean":
        signature.combine = "mean" if node.outputs[0].dtype.is_floating else None
    elif node.op not in ("ArgMax", "ArgMin"):
        signature.combine = "again"
    return signature


@rule
def along_axes(_node: Node, x: Fact, *arguments: Fact) -> Signature:
    return Signature([axes(x)], [axes(x)], whole=axis_numbers(arguments[-1], len(dims(x))))


@rule
def matrix_product(node: Node, a: Fact, b: Fact) -> Signature:
    flips = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
    given = [
        [*from_the_end(dims(operand)[:-2]), *(labels[::-1] if node.attr(flip) else labels)]
        for operand, labels, flip in zip((a, b), ("ik", "kj"), flips, strict=True)
    ]
    stack = range(2 - max(map(len, given)), 0)
    return Signature(given, [[*stack, "i", "j"]], "sum", broadcasts=True)


@rule
def einsum(node: Node, *operands: Fact) -> Signature:
    *inputs, output = re.split(",|->", node.attr("equation").replace("...", "."))
    given, longest = [], 0
    for letters, operand in zip(inputs, operands, strict=True):
        front, dots, back = letters.partition(".")
        middle = dims(operand)[len(front) : len(dims(operand)) - len(back)] if dots else ()
        given.append([*front, *from_the_end(middle), *back])
        longest = max(longest, len(middle))
    front, dots, back = output.partition(".")
    result = [*front, *(range(-longest, 0) if dots else ()), *back]
    repeated = [x for letters in (*inputs, output) for x in letters if letters.count(x) > 1]
    return Signature(given, [result], "sum", whole=repeated, broadcasts=True)


@rule
def sparse_product(node: Node, _indices: Fact, _values: Fact, shape: Fact, b: Fact) -> Signature:
    """Each slice takes some of the sparse matrix's entries."""
    rows = elements(shape)[int(node.attr("adjoint_a"))]
    columns = dims(b)[int(not node.attr("adjoint_b"))]
    return Signature([["e", None], "e"], [[None, None]], "sum", dims=[(rows, columns)])


@rule
def decomposition(node: Node, x: Fact) -> Signature:
    if not (node.attr("compute_uv") or node.attr("compute_v")):  # The vectors mean nothing then.
        signature = from_text("*__->*_", [x])
        signature.outputs = [*signature.outputs, *[None] * (len(node.outputs) - 1)]
        return signature
    return from_text("*__->*_" + ",*__" * (len(node.outputs) - 1), [x])


def _one_diagonal(which: Fact) -> None:
    if len(set(np.ravel(constant(which)))) != 1:
        raise NoRule


@rule
def diagonal_to_matrix(_node: Node, x: Fact, which: Fact, *_: Fact) -> Signature:
    _one_diagonal(which)
    return from_text("*_->*__", [x])


@rule
def matrix_to_diagonal(_node: Node, x: Fact, which: Fact, _padding: Fact) -> Signature:
    _one_diagonal(which)
    return from_text("*__->*_", [x])


@rule
def set_diagonal(_node: Node, x: Fact, diagonal: Fact, which: Fact) -> Signature:
    _one_diagonal(which)
    return from_text("*MN,*_->*MN", [x, diagonal])


@rule
def crop_gradient(_node: Node, _dy: Fact, _boxes: Fact, _images: Fact, shape: Fact) -> Signature:
    given: list[Labels] = [["k", None, None, None], ["k", None], "k"]
    return Signature(given, [[None] * 4], "sum", dims=[tuple(elements(shape))])


@rule
def space_and_batch(node: Node, x: Fact, block: Fact, edges: Fact) -> Signature:
    """A dilated convolution moves pixels into the batch axis, as one batch after another."""
    rows, *rest = dims(x)
    factors, margins = constant(block), [a + b for a, b in np.reshape(_known(edges), (-1, 2))]
    spread, count = node.op == "SpaceToBatchND", math.prod(factors)
    for i, (factor, margin) in enumerate(zip(factors, margins, strict=True)):
        rest[i] = divide(rest[i] + margin, factor) if spread else rest[i] * factor - margin
    labels, sizes = ["n", *[None] * len(rest)], (rows * count if spread else divide(rows, count),)
    repeats = Fraction(count) if spread else Fraction(1, count)
    return Signature([labels], [labels], dims=[(*sizes, *rest)], repeats=repeats)


def _known(fact: Fact) -> np.ndarray:
    if fact.contents is not None:
        return fact.contents
    if fact.static_shape is None:
        raise NoRule
    return np.full(fact.static_shape, UNKNOWN, object)


@rule
def projective_transform(_node: Node, _images: Fact, transforms: Fact, *_: Fact) -> Signature:
    labels, shared = [-1, None, None, None], same(dims(transforms)[0], 1)
    return Signature([labels, None if shared else [-1, None]], [labels], broadcasts=True)


@rule
def batch_norm(node: Node, x: Fact, *_: Fact) -> Signature:
    """In training, only channels stay apart. `passes/batch_norm_kernels.py` deals with rows."""
    if not node.attr("is_training"):
        return Signature([axes(x)], [axes(x), *[None] * 5], whole=axes(x)[1:])
    own = [_channels(node, x)]
    moving = own if node.attr("exponential_avg_factor", 1.0) != 1 else None
    inputs: list[Labels | None] = [axes(x), own, own, moving, moving]
    outputs: list[Labels | None] = [axes(x), own, own, own, own, None]
    return Signature(inputs, outputs, whole=without(axes(x), own))


@rule
def batch_norm_gradient(node: Node, _dy: Fact, x: Fact, *_: Fact) -> Signature:
    if not node.attr("is_training"):
        outputs: list[Labels | None] = [axes(x), [None], [None], None, None]
        return Signature([axes(x)] * 2, outputs, "sum", whole=axes(x)[1:])
    own = [_channels(node, x)]
    inputs: list[Labels] = [axes(x), axes(x), own, own, own]
    return Signature(inputs, [axes(x), own, own, None, None], whole=without(axes(x), own))


def _cudnn_labels(node: Node) -> tuple[list[Label], list[Label]]:
    """Of sequences, and of states."""
    order = slice(None) if node.attr("time_major", True) else slice(None, None, -1)
    return [*["t", "n"][order], None], [*[None, "n"][order], None]


@rule
def cudnn_rnn(node: Node, *_: Fact) -> Signature:
    sequence, state = _cudnn_labels(node)
    cell = state if node.attr("rnn_mode") == "lstm" else None
    outputs = [sequence, state, cell, None, None]
    inputs: list[Labels | None] = [sequence, state, cell, None, ["n"]]
    return Signature(inputs[: len(node.inputs)], outputs[: len(node.outputs)], whole="t")


@rule
def cudnn_rnn_gradient(node: Node, *given: Fact) -> Signature:
    if given[-1].layout != LOCAL:  # The forward pass was not split, and so neither is what it kept.
        raise NoRule
    sequence, state = _cudnn_labels(node)
    cell = state if node.attr("rnn_mode") == "lstm" else None
    three = [sequence, state, cell]
    lengths = [["n"]] if node.op == "CudnnRNNBackpropV3" else []
    return Signature([*three, "p", *lengths, *three, *three], [*three, "p"], "sum", whole="tp")


@rule
def reverse_sequence(node: Node, x: Fact, _lengths: Fact) -> Signature:
    labels = axes(x)
    return Signature([labels, [node.attr("batch_dim")]], [labels], whole=[node.attr("seq_dim")])


@rule
def one_hot(node: Node, indices: Fact, *_: Fact) -> Signature:
    labels = axes(indices)
    labels.insert(node.attr("axis") % (len(labels) + 1), None)
    return Signature([axes(indices)], [labels])
