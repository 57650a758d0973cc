"""The signatures of operations that compute. Those that only move data are in `shape_rules.py`."""

import re
from typing import Any

import tensorflow as tf

from samestep.graph.nodes import Node
from samestep.partition.facts import BroadcastAxes, Fact
from samestep.partition.signature import (
    NoRule,
    Signature,
    axes,
    axis_numbers,
    constant,
    dims,
    rule,
    without,
)
from samestep.partition.sizes import same

_ELEMENTWISE = """
    Abs Acos Acosh Add AddN AddV2 Angle ApproximateEqual Asin Asinh Atan Atan2 Atanh BesselI0e
    BesselI1e Betainc BitwiseAnd BitwiseOr BitwiseXor Bucketize Cast Ceil CheckNumerics
    CheckNumericsV2 ClipByValue Complex ComplexAbs Conj Cos Cosh Digamma Div DivNoNan Elu EluGrad
    EnsureShape Equal Erf Erfc Erfinv Exp Expm1 FakeQuantWithMinMaxArgs
    FakeQuantWithMinMaxArgsGradient FakeQuantWithMinMaxVars Floor FloorDiv FloorMod Greater
    GreaterEqual Identity Igamma Igammac Imag Inv InvGrad Invert IsFinite IsInf IsNan LeakyRelu
    LeakyReluGrad LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr Maximum
    Minimum Mod Mul MulNoNan Ndtri Neg NextAfter NotEqual OnesLike Polygamma Pow Real RealDiv
    Reciprocal ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad RightShift Rint Round Rsqrt RsqrtGrad
    SelectV2 Selu SeluGrad Sigmoid SigmoidGrad Sign Sin Sinh Softplus SoftplusGrad Softsign
    SoftsignGrad Sqrt SqrtGrad Square SquaredDifference Sub Tan Tanh TanhGrad TruncateDiv
    TruncateMod Xdivy Xlog1py Xlogy ZerosLike Zeta
"""
ELEMENTWISE = frozenset(_ELEMENTWISE.split())


def _from_the_end(sizes: Any) -> list[Any]:
    """Labels as broadcasting aligns axes."""
    return [None if same(size, 1) else i - len(sizes) for i, size in enumerate(sizes)]


@rule(_ELEMENTWISE)
def _elementwise(node: Node, *operands: Fact) -> Signature:
    if node.outputs[0].dtype == tf.variant:  # TensorLists, of which some may be empty.
        filled = next((one for one in operands if not one.empty), operands[0])
        return Signature([axes(filled)] * len(operands), [axes(filled)], dims=[filled.dims])
    rank = max(len(dims(operand)) for operand in operands)
    labels = [_from_the_end(operand.dims) for operand in operands]
    attrs = {}
    if node.attr("incompatible_shape_error") is False:
        # `a == b` is one False for shapes that do not match. A slice cannot tell, so it must fail.
        pairs = zip(*(dims(operand)[::-1] for operand in operands), strict=False)
        if any(type(a) is type(b) is int and a != b and 1 not in (a, b) for a, b in pairs):
            raise NoRule
        attrs = {"incompatible_shape_error": True}
    return Signature(labels, [range(-rank, 0)], broadcasts=True, attrs=attrs)


@rule("Select")
def _select(_node: Node, condition: Fact, x: Fact, _y: Fact) -> Signature:
    return Signature([axes(condition), axes(x), axes(x)], [axes(x)])


@rule("Bitcast")
def _bitcast(node: Node, x: Fact) -> Signature:
    before, after, labels = node.inputs[0].dtype.size, node.outputs[0].dtype.size, axes(x)
    kept = labels[:-1] if after > before else labels
    return Signature([without(labels, labels[len(kept) :])], [kept + [None] * (after < before)])


def _channels(node: Node, x: Fact) -> int:
    return 1 if node.attr("data_format", "NHWC").startswith("NC") else len(dims(x)) - 1


@rule("BiasAdd")
def _bias_add(node: Node, x: Fact, _bias: Fact) -> Signature:
    return Signature([axes(x)], [axes(x)], whole=[_channels(node, x)])


@rule("BiasAddGrad")
def _bias_gradient(node: Node, x: Fact) -> Signature:
    return Signature([axes(x)], [[_channels(node, x)]], "sum")


@rule("L2Loss")
def _l2_loss(_node: Node, x: Fact) -> Signature:
    return Signature([axes(x)], [[]], "sum")


@rule("Sum Mean Max Min Prod All Any ArgMax ArgMin EuclideanNorm")
def _reduction(node: Node, x: Fact, over: Fact) -> Signature:
    labels = axes(x)
    if isinstance(over.contents, BroadcastAxes):  # A Reshape follows, so axes may be kept.
        if len(over.contents.result) != len(labels):
            raise NoRule
        kept = without(labels, list(over.contents.summed))
        known = [i for i in labels if kept[i] is not None or same(over.contents.result[i], 1)]
        given = [i if i in known else None for i in labels]
        return Signature(
            [given], [kept], "sum", dims=[over.contents.result], attrs={"keep_dims": True}
        )
    reduced = axis_numbers(over, len(labels))
    remaining = [i for i in labels if node.attr("keep_dims") or i not in reduced]
    sizes = tuple(1 if i in reduced else dims(x)[i] for i in remaining)
    combine = {"Sum": "sum", "Mean": "mean", "ArgMax": None, "ArgMin": None}.get(node.op, "again")
    if combine == "mean" and not node.outputs[0].dtype.is_floating:
        combine = None
    return Signature([labels], [without(remaining, reduced)], combine, dims=[sizes])


@rule("Cumsum Cumprod CumulativeLogsumexp ReverseV2 Roll")
def _along_axes(_node: Node, x: Fact, *arguments: Fact) -> Signature:
    return Signature([axes(x)], [axes(x)], whole=axis_numbers(arguments[-1], len(dims(x))))


@rule("Softmax LogSoftmax RGBToHSV HSVToRGB")
def _along_the_last_axis(_node: Node, x: Fact) -> Signature:
    return Signature([axes(x)], [axes(x)], whole=axes(x)[-1:])


@rule("MatrixBandPart MatrixInverse Cholesky")
def _on_each_matrix(_node: Node, x: Fact, *_: Fact) -> Signature:
    return Signature([axes(x)], [axes(x)], whole=axes(x)[-2:])


@rule("AdjustContrastv2 AdjustHue AdjustSaturation LRN")
def _on_each_image(_node: Node, x: Fact, *_: Fact) -> Signature:
    return Signature([axes(x)], [axes(x)], whole=axes(x)[-3:])


@rule("TopKV2 RFFT IRFFT FFT IFFT")
def _resizing_the_last_axis(node: Node, x: Fact, *_: Fact) -> Signature:
    labels = [*axes(x)[:-1], None]
    return Signature([labels], [labels] * len(node.outputs))


@rule("InTopKV2")
def _in_top_k(*_: Any) -> Signature:
    return Signature([["n", None], ["n"]], [["n"]])


@rule("SparseSoftmaxCrossEntropyWithLogits")
def _sparse_cross_entropy(*_: Any) -> Signature:
    return Signature(["nc", "n"], ["n", "nc"], whole="c")


@rule("SoftmaxCrossEntropyWithLogits")
def _cross_entropy(_node: Node, logits: Fact, labels: Fact) -> Signature:
    given = [_from_the_end(dims(logits)), _from_the_end(dims(labels))]
    return Signature(given, [[-2], [-2, -1]], whole=[-1], broadcasts=True)


@rule("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _matrix_product(node: Node, a: Fact, b: Fact) -> Signature:
    flips = ("transpose_a", "transpose_b") if node.op == "MatMul" else ("adj_x", "adj_y")
    given = [
        [*_from_the_end(dims(operand)[:-2]), *(labels[::-1] if node.attr(flip) else labels)]
        for operand, labels, flip in zip((a, b), ("ik", "kj"), flips, strict=True)
    ]
    stack = range(2 - max(map(len, given)), 0)
    return Signature(given, [[*stack, "i", "j"]], "sum", broadcasts=True, rows_input=0)


@rule("Einsum")
def _einsum(node: Node, *operands: Fact) -> Signature:
    *inputs, output = re.split(",|->", node.attr("equation").replace("...", "."))
    given, longest = [], 0
    for letters, operand in zip(inputs, operands, strict=True):
        front, dots, back = letters.partition(".")
        middle = dims(operand)[len(front) : len(dims(operand)) - len(back)] if dots else ()
        given.append([*front, *_from_the_end(middle), *back])
        longest = max(longest, len(middle))
    front, dots, back = output.partition(".")
    result = [*front, *(range(-longest, 0) if dots else ()), *back]
    repeated = [x for letters in (*inputs, output) for x in letters if letters.count(x) > 1]
    return Signature(given, [result], "sum", whole=repeated, broadcasts=True, rows_input=0)


@rule("SparseTensorDenseMatMul")
def _sparse_product(node: Node, _indices: Fact, _values: Fact, shape: Fact, _b: Fact) -> Signature:
    if shape.contents is None:
        raise NoRule
    rows = shape.contents[int(node.attr("adjoint_a"))]
    return Signature([], [[None, None]], dims=[(rows, dims(_b)[int(not node.attr("adjoint_b"))])])


def _for_each_row(ops: str, *inputs: int, shape: int | None = None, rank: int = 4) -> None:
    """Operations on images: `inputs` and the outputs have the batch first, and so has `shape`."""

    @rule(ops)
    def signature(node: Node, *facts: Fact) -> Signature:
        labels = ["n", *[None] * (rank - 1)]
        if any(facts[i].dims is not None and len(dims(facts[i])) != rank for i in inputs):
            raise NoRule
        given = [labels if i in inputs else None for i in range(len(facts))]
        costly = inputs[0] if "Conv" in node.op else None
        if "BackpropFilter" in node.op:
            return Signature(given, [[None] * rank], "sum", rows_input=costly)
        if shape is None:
            return Signature(given, [labels], rows_input=costly)
        sizes = facts[shape].contents
        result = None if sizes is None or len(sizes) != rank else [tuple(sizes)]
        return Signature(given, [labels], shapes={shape: labels}, dims=result, rows_input=costly)


_for_each_row("Conv2D DepthwiseConv2dNative Dilation2D MaxPool MaxPoolV2 AvgPool", 0)
_for_each_row("ResizeBilinear ResizeBicubic ResizeNearestNeighbor ResizeArea ScaleAndTranslate", 0)
_for_each_row("SpaceToDepth DepthToSpace ExtractImagePatches ResizeNearestNeighborGrad", 0)
_for_each_row("ResizeBilinearGrad ResizeBicubicGrad ScaleAndTranslateGrad", 0, 1)
_for_each_row("MaxPoolGrad MaxPoolGradV2 MaxPoolGradGrad LRNGrad", 0, 1, 2)
_for_each_row("AvgPoolGrad", 1, shape=0)
_for_each_row("Conv2DBackpropInput DepthwiseConv2dNativeBackpropInput", 2, shape=0)
_for_each_row("Conv2DBackpropFilter DepthwiseConv2dNativeBackpropFilter", 0, 2)
_for_each_row("Conv3D MaxPool3D AvgPool3D ExtractVolumePatches", 0, rank=5)
_for_each_row("MaxPool3DGrad", 0, 1, 2, rank=5)
_for_each_row("AvgPool3DGrad", 1, shape=0, rank=5)
_for_each_row("Conv3DBackpropInputV2", 2, shape=0, rank=5)
_for_each_row("Conv3DBackpropFilterV2", 0, 2, rank=5)


@rule("ImageProjectiveTransformV2 ImageProjectiveTransformV3")
def _projective_transform(_node: Node, _images: Fact, transforms: Fact, *_: Fact) -> Signature:
    labels, shared = ["n", None, None, None], same(dims(transforms)[0], 1)
    return Signature([labels, None if shared else ["n", None]], [labels], broadcasts=True)


@rule("FusedBatchNormV3")
def _batch_norm(node: Node, x: Fact, *_: Fact) -> Signature:
    """In training, `batch_norm.py` has rewritten it if the batch is split."""
    whole = axes(x) if node.attr("is_training") else axes(x)[1:]
    return Signature([axes(x)], [axes(x), *[None] * 5], whole=whole)


@rule("FusedBatchNormGradV3")
def _batch_norm_gradient(node: Node, _dy: Fact, x: Fact, *_: Fact) -> Signature:
    whole = axes(x) if node.attr("is_training") else axes(x)[1:]
    return Signature([axes(x)] * 2, [axes(x), [None], [None], None, None], "sum", whole=whole)


def _cudnn_labels(node: Node) -> tuple[list[Any], list[Any]]:
    """Of sequences, and of states."""
    order = slice(None) if node.attr("time_major") else slice(None, None, -1)
    return [*["t", "n"][order], None], [*[None, "n"][order], None]


@rule("CudnnRNNV3")
def _cudnn_rnn(node: Node, *_: Fact) -> Signature:
    sequence, state = _cudnn_labels(node)
    cell = state if node.attr("rnn_mode") == "lstm" else None
    outputs = [sequence, state, cell, None, None]
    return Signature([sequence, state, cell, None, ["n"]], outputs, whole="t", rows_input=4)


@rule("CudnnRNNBackpropV3")
def _cudnn_rnn_gradient(node: Node, *_: Fact) -> Signature:
    sequence, state = _cudnn_labels(node)
    cell = state if node.attr("rnn_mode") == "lstm" else None
    three = [sequence, state, cell]
    return Signature([*three, "p", ["n"], *three, *three], [*three, "p"], "sum", whole="tp")


@rule("ReverseSequence")
def _reverse_sequence(node: Node, x: Fact, _lengths: Fact) -> Signature:
    labels = axes(x)
    return Signature([labels, [node.attr("batch_dim")]], [labels], whole=[node.attr("seq_dim")])


@rule("OneHot")
def _one_hot(node: Node, indices: Fact, *_: Fact) -> Signature:
    labels = axes(indices)
    labels.insert(node.attr("axis") % (len(labels) + 1), None)
    return Signature([axes(indices)], [labels])


@rule("DenseBincount")
def _count_in_each_row(_node: Node, ids: Fact, _size: Fact, weights: Fact) -> Signature:
    if len(dims(ids)) != 2:
        raise NoRule
    by_row = [0, None]
    return Signature([by_row, None, by_row if len(dims(weights)) == 2 else None], [by_row])


@rule("GatherV2 ResourceGather")
def _gather(node: Node, table: Fact, indices: Fact, along: Fact | None = None) -> Signature:
    of_table, of_indices = axes(table), [("index", i) for i in axes(indices)]
    shared = node.attr("batch_dims", 0)
    shared += len(of_indices) if shared < 0 else 0
    axis = shared if along is None else constant(along) % len(of_table)
    of_indices[:shared] = of_table[:shared]
    result = [*of_table[:axis], *of_indices[shared:], *of_table[axis + 1 :]]
    whole = of_table if node.op == "ResourceGather" else [axis]
    return Signature([of_table, of_indices], [result], whole=whole, rows_input=1)


@rule("GatherNd")
def _gather_nd(_node: Node, table: Fact, indices: Fact) -> Signature:
    if type(depth := dims(indices)[-1]) is not int:
        raise NoRule
    of_table, of_indices = axes(table), [("index", i) for i in axes(indices)[:-1]]
    result = [*of_indices, *of_table[depth:]]
    return Signature([of_table, [*of_indices, None]], [result], whole=of_table[:depth])


@rule("UnsortedSegmentSum")
def _segment_sum(_node: Node, data: Fact, segments: Fact, count: Fact) -> Signature:
    rank = len(dims(segments))
    sizes = None if count.contents is None else [(count.contents.item(), *dims(data)[rank:])]
    return Signature([axes(data), axes(segments)], [[None, *axes(data)[rank:]]], "sum", dims=sizes)


@rule("ScatterNd")
def _scatter_nd(_node: Node, indices: Fact, updates: Fact, shape: Fact) -> Signature:
    if shape.contents is None:
        raise NoRule
    leading = axes(indices)[:-1]
    given = [[*leading, None], without(axes(updates), axes(updates)[len(leading) :])]
    return Signature(given, [[None] * len(shape.contents)], "sum", dims=[tuple(shape.contents)])
