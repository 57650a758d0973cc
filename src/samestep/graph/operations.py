"""The table of operations: all that samestep knows of each, stated once.

An operation that is not in the table gets its inputs whole. It has effects if TensorFlow defines it
as stateful or lets it change an input in place, and then it runs once.

`axes` says how an operation can be split. It is the name of a function in `partition/rules`, or a
signature like those of `einsum`, with a term for each input and each output:

    n     an axis that can be split. If an output lacks it, that output is the sum of the parts'.
    N     an axis that stays whole, and has the same size wherever the letter stands
    _     an axis that stays whole
    *     any number of leading axes that can be split; with ~ in its place, they are broadcast
    .     an input that is needed whole, as are those past the last term
    #n__  an input that holds the sizes of these axes
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from samestep.compat import runtime

Sizes = Sequence[Sequence[float]]  # The shape of each input, or of each output.
Cost = Callable[[Sizes, Sizes], float]  # Floating-point operations, from the inputs and outputs.

Role = Literal[
    "identity",  # Its output is its input.
    "shape",  # It reads only its inputs' shapes.
    "filled",  # It gives a constant tensor of its input's shape.
    "linear",  # The sum of its results is its result for the sum.
    "addition",
    "norm",  # It can reduce a tensor to one number piece by piece, as clipping does.
    "empty",  # It makes a TensorList or an Optional that holds nothing yet.
    "query",  # It asks something about such a container, and any slice's gives the answer.
    "holds",  # It puts a tensor into a container, or takes one out.
    "iterator",  # It reads a batch.
    "access",  # It reads or writes a variable entry by entry.
    "fused update",  # An optimizer's kernel, which changes a weight and its state in place.
    "collective",
    "move",  # In a plan, it changes a tensor's layout without waiting for other slices.
    "exchange",  # In a plan, it changes a tensor's layout and needs all slices for that.
    "old control flow",  # Of TensorFlow 1.
]


@dataclass(frozen=True)
class Operation:
    axes: str | None = None
    # "reads": TensorFlow calls it stateful, but leaving it out changes nothing. "writes": it
    # changes a resource or the world. "python": it calls Python, which may do anything.
    effect: Literal["none", "reads", "writes", "python"] = "none"
    stops: bool = False  # Raising an error is part of its job.
    raises_for: Literal["any", "integers"] | None = None  # Some values of these types, such as 0.
    # "stateful": its kernel keeps the place in a stream of numbers. "keyed": its inputs give that.
    random: Literal["stateful", "keyed"] | None = None
    stateless: str | None = None  # The keyed operation that can stand in for a stateful one.
    cost: Cost | None = None  # Only of those whose arithmetic matters.
    rows: int | None = None  # The input along whose first axis a whole batch is split anew.
    once: bool = False  # It runs on the first device alone, though it has no effect.
    convolves: bool = False
    sized_by_data: bool = False  # XLA would fail on it, or compile it again for every batch.
    scatters: bool = False  # It adds entries up into rows, so its result can be a batch again.
    workspace: bool = False  # It is a gradient that takes a private result of its operation.
    private_from: int | None = None  # Its outputs from this one on are for that gradient alone.
    refuses_determinism: bool = False  # Its kernel for GPUs raises under op determinism.
    role: Role | None = None


TABLE: dict[str, Operation] = {}


@functools.cache
def of(op: str) -> Operation:
    if op in TABLE:
        return TABLE[op]
    definition = runtime.op_definition(op)
    changes = definition.is_stateful or any(given.is_ref for given in definition.input_arg)
    return Operation(effect="writes" if changes else "none")


def _add(names: str, axes: str | None = None, **properties: Any) -> None:
    for name in names.split():
        assert name not in TABLE, name
        TABLE[name] = Operation(axes, **properties)


def _product(inputs: Sizes, outputs: Sizes) -> float:
    """Of stacks of matrices, in which either may be transposed: (ik * kj * ij) is (ijk) squared."""
    matrices = [math.prod(shape[-2:]) for shape in (*inputs, *outputs)]
    return 2 * math.prod(outputs[0][:-2]) * math.sqrt(math.prod(matrices))


def _contraction(inputs: Sizes, outputs: Sizes) -> float:
    """As `_product`, but axes that all three tensors have are not told apart from the others."""
    sizes = [math.prod(shape) for shape in (*inputs, *outputs)]
    return 2 * math.sqrt(math.prod(sizes)) if len(inputs) == 2 else sizes[0]


def _convolution(features: int, kernel: int, *, depthwise: bool = False) -> Cost:
    """The positions of the forward result and of the kernel. The output comes after the inputs."""

    def cost(inputs: Sizes, outputs: Sizes) -> float:
        shapes = [*inputs, *outputs]
        return 2 * math.prod(shapes[features]) * math.prod(shapes[kernel][: -1 - depthwise])

    return cost


def _factorization(inputs: Sizes, _outputs: Sizes) -> float:
    return sum(math.prod(shape) for shape in inputs) * math.prod(inputs[0][-1:])


def _transform(inputs: Sizes, outputs: Sizes) -> float:
    size = max(math.prod(inputs[0]), math.prod(outputs[0]))
    return 5 * size * math.log2(2 + math.prod(outputs[0][-1:]))


def _recurrence(inputs: Sizes, _outputs: Sizes) -> float:
    return 2 * math.prod(inputs[0][:2]) * math.prod(inputs[3])


def _sparse_product(inputs: Sizes, outputs: Sizes) -> float:
    return 2 * math.prod(inputs[1]) * math.prod(outputs[0][-1:])


def _interpolation(position: int) -> Cost:
    return lambda inputs, outputs: 8 * math.prod([*inputs, *outputs][position])


# Entry by entry.
_add(
    """
    Abs Acos Acosh Angle ApproximateEqual Asin Asinh Atan Atan2 Atanh BesselI0 BesselI0e BesselI1
    BesselI1e Betainc BitwiseAnd BitwiseOr BitwiseXor Bucketize Ceil ClipByValue Complex ComplexAbs
    Conj Cos Cosh Digamma DivNoNan Elu EluGrad Equal Erf Erfc Erfinv Exp Expm1
    FakeQuantWithMinMaxArgs FakeQuantWithMinMaxArgsGradient FakeQuantWithMinMaxVars Floor
    Greater GreaterEqual Igamma IgammaGradA Igammac Imag Inv InvGrad Invert IsFinite IsInf
    IsNan LeakyRelu LeakyReluGrad LeftShift Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot
    LogicalOr Maximum Minimum Mul MulNoNan Ndtri NextAfter NotEqual Polygamma
    RandomGammaGrad Real RealDiv Reciprocal ReciprocalGrad Relu Relu6 Relu6Grad ReluGrad RightShift
    Rint Round Rsqrt RsqrtGrad SelectV2 Selu SeluGrad Sigmoid SigmoidGrad Sign Sin Sinh Softplus
    SoftplusGrad Softsign SoftsignGrad Sqrt SqrtGrad Square SquaredDifference Sub Tan Tanh TanhGrad
    Xdivy Xlog1py Xlogy Zeta
    """,
    "elementwise",
)
_add("Div FloorDiv FloorMod Mod Pow TruncateDiv TruncateMod", "elementwise", raises_for="integers")
_add("Add AddV2 AddN", "elementwise", role="addition")
_add("Neg Cast EnsureShape", "elementwise", role="linear")
_add("ZerosLike OnesLike", "elementwise", role="filled")
_add("Identity", "elementwise", role="identity")
_add("IdentityN PlaceholderWithDefault PreventGradient Snapshot StopGradient", role="identity")
_add("CheckNumerics CheckNumericsV2", "elementwise", effect="writes", stops=True)
_add("FakeQuantWithMinMaxVarsGradient", "*,*->*,,", refuses_determinism=True)
_add("FakeQuantWithMinMaxVarsPerChannelGradient", refuses_determinism=True)
_add("Select", "select")
_add("Bitcast", "bitcast")

# Along some axes.
_add("Sum All", "reduction", role="norm")
_add("L2Loss", "*->", role="norm")
_add("Mean Max Min Prod Any ArgMax ArgMin EuclideanNorm", "reduction")
_add("Cumsum Cumprod CumulativeLogsumexp ReverseV2 Roll", "along_axes")
_add("BiasAdd", "bias_add")
_add("BiasAddGrad", "bias_gradient")
_add("Softmax LogSoftmax RGBToHSV HSVToRGB", "*C->*C")
_add("TopKV2", "*_->*_,*_")
_add("NthElement", "*_->*")
_add("Cross", "*C,*C->*C")
_add("InTopKV2", "n_,n->n")
_add("LowerBound UpperBound", "n_,nV->nV")
_add("SparseSoftmaxCrossEntropyWithLogits", "nC,n->n,nC")
_add("SoftmaxCrossEntropyWithLogits", "~C,~C->~,~C")
_add("ReverseSequence", "reverse_sequence")
_add("OneHot", "one_hot")

# Products, solves and transforms.
_add("MatMul BatchMatMul BatchMatMulV2 BatchMatMulV3", "matrix_product", cost=_product, rows=0)
_add("Einsum", "einsum", cost=_contraction, rows=0)
_add(
    "SparseTensorDenseMatMul",
    "sparse_product",
    cost=_sparse_product,
    rows=1,
    refuses_determinism=True,
    scatters=True,
)
_add("MatrixBandPart", "*MN->*MN")
_add("MatrixDiagV3", "diagonal_to_matrix")
_add("MatrixDiagPartV3", "matrix_to_diagonal")
_add("MatrixSetDiagV3", "set_diagonal")
for _names, _axes in (
    ("MatrixInverse Cholesky MatrixSquareRoot", "*MN->*MN"),
    ("MatrixSolve", "*__,*MK->*MK"),
    ("MatrixTriangularSolve", "~__,~MK->~MK"),
    ("MatrixSolveLs", "*_N,*_K->*NK"),
    ("MatrixDeterminant", "*__->*"),
    ("LogMatrixDeterminant", "*__->*,*"),
    ("Qr", "*__->*__,*__"),
    ("Lu", "*MN->*MN,*M"),
    ("Svd SelfAdjointEigV2", "decomposition"),
):
    _add(_names, _axes, cost=_factorization, rows=0, raises_for="any")
_add("FFT IFFT", "*T->*T", cost=_transform, rows=0)
_add("FFT2D IFFT2D", "*HW->*HW", cost=_transform, rows=0)
_add("FFT3D IFFT3D", "*DHW->*DHW", cost=_transform, rows=0)
_add("RFFT IRFFT", "*_->*_", cost=_transform, rows=0)
_add("RFFT2D IRFFT2D", "*__->*__", cost=_transform, rows=0)
_add("RFFT3D IRFFT3D", "*___->*___", cost=_transform, rows=0)
_add("CudnnRNN", "cudnn_rnn", effect="reads", cost=_recurrence, private_from=3)
_add("CudnnRNNBackprop", "cudnn_rnn_gradient", effect="reads", cost=_recurrence, workspace=True)
_add("CudnnRNNV3", "cudnn_rnn", effect="reads", cost=_recurrence, rows=4, private_from=3)
_add("CudnnRNNBackpropV3", "cudnn_rnn_gradient", effect="reads", cost=_recurrence, workspace=True)

# Images and volumes.
for _names, _row, _depthwise in (
    ("Conv2D Conv2DBackpropInput Conv2DBackpropFilter", "n___", False),
    ("Conv3D Conv3DBackpropInputV2 Conv3DBackpropFilterV2", "n____", False),
    (
        "DepthwiseConv2dNative DepthwiseConv2dNativeBackpropInput "
        "DepthwiseConv2dNativeBackpropFilter",
        "n___",
        True,
    ),
):
    _forward, _of_input, _of_kernel = _names.split()
    _cost = functools.partial(_convolution, depthwise=_depthwise)
    _add(_forward, f"{_row}->{_row}", cost=_cost(2, 1), rows=0, convolves=True)
    _add(_of_input, f"#{_row},.,{_row}->{_row}", cost=_cost(2, 1), rows=2, convolves=True)
    _add(_of_kernel, f"{_row},.,{_row}->_{_row[1:]}", cost=_cost(2, 3), rows=0, convolves=True)
_add(
    """
    Dilation2D MaxPool MaxPoolV2 AvgPool ResizeBilinear ResizeBicubic ResizeNearestNeighbor
    ResizeArea ScaleAndTranslate SpaceToDepth DepthToSpace ExtractImagePatches
    """,
    "n___->n___",
)
_add("ResizeBilinearGrad ResizeBicubicGrad ScaleAndTranslateGrad", "n___,n___->n___")
_add("MaxPoolGrad MaxPoolGradV2 MaxPoolGradGrad LRNGrad", "n___,n___,n___->n___")
_add("Dilation2DBackpropInput", "n___,.,n___->n___", refuses_determinism=True)
_add("Dilation2DBackpropFilter", "n___,.,n___->___", refuses_determinism=True)
_add("ResizeNearestNeighborGrad", "n___->n___", refuses_determinism=True)
_add("MaxPoolGradWithArgmax", refuses_determinism=True)
_add("AvgPoolGrad", "#n___,n___->n___")
_add("MaxPool3D AvgPool3D ExtractVolumePatches", "n____->n____")
_add("MaxPool3DGrad", "n____,n____,n____->n____")
_add("AvgPool3DGrad", "#n____,n____->n____")
_add("AdjustContrastv2", "*HWC->*HWC", refuses_determinism=True)
_add("AdjustHue AdjustSaturation LRN", "*HWC->*HWC")
_add("ImageProjectiveTransformV2 ImageProjectiveTransformV3", "projective_transform")
_add("CropAndResize", ".,k_,k->k___", cost=_interpolation(-1), rows=1)
_add(
    "CropAndResizeGradBoxes",
    "k___,.,k_,k->k_",
    cost=_interpolation(0),
    rows=0,
    refuses_determinism=True,
)
_add(
    "CropAndResizeGradImage",
    "crop_gradient",
    cost=_interpolation(0),
    rows=0,
    refuses_determinism=True,
    scatters=True,
)
_add("SpaceToBatchND BatchToSpaceND", "space_and_batch")
_add("FusedBatchNormV3", "batch_norm", private_from=3)
_add("FusedBatchNormGradV3", "batch_norm_gradient", workspace=True)

# Picking entries, and adding them up by their indices.
_add("GatherV2", "gather", rows=1)
_add("ResourceGather", "gather", effect="reads", rows=1)
_add("GatherNd", "gather_nd")
_add("ScatterNd", "scatter_nd", scatters=True)
_add("TensorScatterUpdate TensorScatterAdd TensorScatterSub", "scatter_into")
_add("TensorScatterMax TensorScatterMin", "scatter_into")
_add("UnsortedSegmentSum", "segments", scatters=True)
_add("UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd", "segments")
_add("SegmentSum SegmentMean SegmentMax SegmentMin SegmentProd", "sorted_segments")
_add("SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN", "sorted_segments")
_add("DenseBincount", "count_in_each_row", sized_by_data=True, refuses_determinism=True)
_add("Bincount", sized_by_data=True, refuses_determinism=True)
_add("Unique UniqueV2 Where DynamicPartition", sized_by_data=True)

# Making, reshaping, cutting and joining.
_add("Shape ShapeN Size Rank", role="shape")
_add("Fill", "fill")
_add("Range", "count_up")
_add("BroadcastTo", "broadcast_to")
_add("Tile", "tile")
_add("Reshape", "reshape", role="linear")
_add("ExpandDims", "expand_dims", role="linear")
_add("Squeeze", "squeeze", role="linear")
_add("Transpose", "transpose", role="linear")
_add("ConjugateTranspose", "transpose")
_add("Pack", "pack")
_add("Unpack", "unpack")
_add("ConcatV2", "concat")
_add("Split", "split")
_add("SplitV", "split_by_sizes")
_add("Slice", "plain_slice")
_add("StridedSlice", "strided_slice")
_add("StridedSliceGrad", "strided_slice_gradient")
_add("Pad PadV2 MirrorPad MirrorPadGrad", "pad")
_add("RaggedTensorToTensor", "ragged_to_dense")
_add("SparseToDense", "sparse_to_dense")
_add(
    """
    StringLower StringUpper StaticRegexReplace RegexReplace StringStrip StringLength AsString
    StringToNumber StringToHashBucketFast StringToHashBucketStrong
    """,
    "on_each_string",
)

# TensorLists and Optionals, which hold what loops and branches keep for the backward pass.
_add("EmptyTensorList TensorListReserve OptionalNone FakeParam", role="empty")
_add("TensorListLength TensorListElementShape OptionalHasValue", role="query")
_add("TensorListFromTensor", "list_from_tensor")
_add("TensorListStack", "list_to_tensor")
_add("TensorListGetItem", "get_item")
_add("TensorListGather", "get_items")
_add("TensorListSetItem", "set_item")
_add("TensorListScatterIntoExistingList", "set_items")
_add("TensorListResize", "resize_list")
_add("TensorListPushBack", "push_item", role="holds")
_add("TensorListPopBack", "pop_item", role="holds")
_add("OptionalFromValue OptionalGetValue", "optional", role="holds")

# Random numbers.
for _stateful, _keyed, _axes in (
    ("RandomUniform", "StatelessRandomUniformV2", "skipping_random"),
    ("RandomUniformInt", "StatelessRandomUniformIntV2", "skipping_random"),
    ("RandomStandardNormal", "StatelessRandomNormalV2", "skipping_random"),
    ("TruncatedNormal", "StatelessTruncatedNormalV2", "whole_random"),
    ("RandomGamma", "StatelessRandomGammaV3", "whole_random"),
    ("RandomPoissonV2", "StatelessRandomPoisson", "whole_random"),
    ("RandomShuffle", "StatelessShuffle", "shuffle"),
    ("Multinomial", "StatelessMultinomial", "categorical"),
):
    _add(_stateful, effect="writes", random="stateful", stateless=_keyed)
    _add(_keyed, _axes, random="keyed")
_add("StatelessRandomUniformFullIntV2", "skipping_random", random="keyed")
_add(
    """
    StatelessRandomUniform StatelessRandomUniformInt StatelessRandomUniformFullInt
    StatelessRandomNormal StatelessTruncatedNormal StatelessParameterizedTruncatedNormal
    StatelessRandomGammaV2 StatelessRandomBinomial
    """,
    "whole_random",
    random="keyed",
)
_add("StatelessRandomGetKeyCounter StatelessRandomGetKeyCounterAlg", random="keyed")
_add("StatelessRandomGetAlg StatelessSampleDistortedBoundingBox", random="keyed")
_add(
    """
    ParameterizedTruncatedNormal RandomCrop SampleDistortedBoundingBox SampleDistortedBoundingBoxV2
    UniformCandidateSampler LogUniformCandidateSampler FixedUnigramCandidateSampler
    LearnedUnigramCandidateSampler ThreadUnsafeUnigramCandidateSampler
    """,
    effect="writes",
    random="stateful",
)

# Variables, tables and the world.
_add("ReadVariableOp", effect="reads", role="access")
_add("AssignVariableOp AssignAddVariableOp AssignSubVariableOp", effect="writes", role="access")
_add(
    "ResourceApplyAdam ResourceApplyKerasMomentum ResourceApplyGradientDescent",
    effect="writes",
    role="fused update",
)
_add("VariableShape", effect="reads", role="shape")
_add("ResourceGatherNd VarIsInitializedOp LookupTableSizeV2", effect="reads")
_add("LookupTableFindV2", "lookup", effect="reads")
_add("VariableV2", effect="reads", once=True)
_add("Assert", effect="writes", stops=True)
_add("IteratorGetNext IteratorGetNextSync", effect="writes", stops=True, role="iterator")
_add("IteratorGetNextAsOptional", effect="writes", role="iterator")
_add("PyFunc EagerPyFunc", effect="python")
_add("PyFuncStateless", once=True)
_add(
    "Enter RefEnter Exit RefExit Switch RefSwitch Merge RefMerge NextIteration LoopCond",
    role="old control flow",
)
_add(
    "CollectiveReduceV2 CollectiveGatherV2 CollectiveReduceScatterV2",
    effect="reads",
    role="collective",
)

# Samestep's own. `partition/plan/moves.py` says what the moves do.
_add("_Rows _Join _Known _Same _Check _AllReduce")
_add("_Scatter _Turn _Broadcast _Addend _Piece", role="move")
_add("_Gather _Sum _Reduce _ReduceScatter _AllGather _SumPieces _SumOnDevice", role="exchange")
