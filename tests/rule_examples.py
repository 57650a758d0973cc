"""For each operation with a rule: a function that uses it, its arguments, and whether it splits.

A rule that never splits only tells the sizes of the results.
"""

import functools
import inspect

import numpy as np
import tensorflow as tf

from samestep.compat import runtime
from samestep.graph.operations import TABLE

EXAMPLES = {}
_random = np.random.default_rng(0)
raw = tf.raw_ops


def real(*shape, dtype=np.float64):
    return _random.uniform(0.1, 0.9, shape).astype(dtype)


def single(*shape):
    return real(*shape, dtype=np.float32)


def ids(limit, *shape):
    return _random.integers(0, limit, shape, dtype=np.int32)


def imaginary(*shape):
    return real(*shape) + 1j * real(*shape)


def example(names, *inputs, splits=True, keep=slice(None), **attrs):
    """Of the operation alone. Arrays among its inputs are arguments, and the rest constants."""

    def add(op):
        def function(*tensors):
            tensors = iter(tensors)
            given = [next(tensors) if isinstance(x, np.ndarray) else x for x in inputs]
            named = dict(zip(inspect.signature(getattr(raw, op)).parameters, given, strict=False))
            return tf.nest.flatten(getattr(raw, op)(**named, **attrs))[keep]

        EXAMPLES[op] = function, [x for x in inputs if isinstance(x, np.ndarray)], splits

    for op in names.split():
        add(op)


@functools.cache
def _made():
    """Not before a test runs, as that would start TensorFlow's runtime."""
    with tf.init_scope():
        words = tf.lookup.KeyValueTensorInitializer([1, 2], [7, 8])
        return tf.Variable(real(6, 4)), tf.lookup.StaticHashTable(words, -1)


def within(names, function, *arrays, splits=True):
    EXAMPLES.update(dict.fromkeys(names.split(), (function, list(arrays), splits)))


X, IMAGES, VOLUMES, MATRICES = (
    real(5, 4, 7),
    single(5, 4, 4, 4),
    single(5, 4, 4, 4, 2),
    real(5, 4, 4),
)
POSITIVE = MATRICES @ MATRICES.transpose(0, 2, 1) + np.eye(4)
S2, S3 = [1, 2, 2, 1], [1, 2, 2, 2, 1]

# Entry by entry. Those with floats for all inputs and no attributes need no line of their own.
example("Angle ComplexAbs Imag Real", imaginary(5, 4), Tout=tf.float64)
example("Conj", imaginary(5, 4))
example("Complex", single(5, 4), single(5, 4))
example("BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift", ids(9, 5, 4), ids(9, 4))
example("TruncateDiv", ids(9, 5, 4), 1 + ids(3, 4))
example("Invert", ids(9, 5, 4))
example("LogicalAnd LogicalOr", X > 0.5, X[0] > 0.3)
example("LogicalNot", X > 0.5)
example("SelectV2", real(5, 1, 7) > 0.5, X, real(7))
example("Select", real(5) > 0.5, X, -X)
example("Mul", X, real(4, 1))
example("Acosh", 1 + X)
example("Zeta", 1 + X, X)
example("Polygamma", np.ones_like(X), X)
example("Bucketize", X, boundaries=[0.3, 0.6])
example("Cast", X, DstT=tf.float32)
example("CheckNumerics CheckNumericsV2", X, message="x")
example("ClipByValue", X, 0.3, 0.6)
example("FakeQuantWithMinMaxArgs", IMAGES)
example("FakeQuantWithMinMaxArgsGradient", IMAGES, IMAGES)
example("FakeQuantWithMinMaxVars", IMAGES, 0.0, 0.5)
example("FakeQuantWithMinMaxVarsGradient", IMAGES, IMAGES, 0.0, 0.5)
example("Bitcast", X, type=tf.int32)
within("AddN", lambda a, b: tf.add_n([a, b, a]), X, 2 * X)
within("ZerosLike", lambda x: x + raw.ZerosLike(x=x), X)
within("OnesLike", lambda x: x + raw.OnesLike(x=x), X)
within(
    "EnsureShape",
    lambda x, n: tf.ensure_shape(x[:, : n[0]], [None, 3, None]),
    X,
    np.array([3]),
)


def _after_an_assertion(x):
    with tf.control_dependencies([tf.debugging.assert_positive(x[0, 0, 0])]):
        return tf.identity(x)


within("Identity", _after_an_assertion, X)
for _op, _entry in TABLE.items():
    if _entry.axes == "elementwise" and _op not in EXAMPLES:
        example(_op, *(real(5, 4) for _ in runtime.op_definition(_op).input_arg))

# Along some axes.
example("Sum Mean Max Min Prod EuclideanNorm", X, [0, 2])
example("All Any", X > 0.15, [0], keep_dims=True)
example("ArgMax ArgMin Cumsum Cumprod CumulativeLogsumexp", X, -2)
example("L2Loss Softmax LogSoftmax BiasAddGrad", X)
example("ReverseV2", X, [1])
example("Roll", X, [2], [-1])
example("BiasAdd", X, real(7))
example("RGBToHSV HSVToRGB", real(5, 4, 3))
example("TopKV2 NthElement", X, 2)
example("Cross", real(5, 4, 3), real(5, 4, 3))
example("InTopKV2", single(5, 4), ids(4, 5), 2)
example("LowerBound UpperBound", np.sort(real(5, 4)), real(5, 7))
example("SparseSoftmaxCrossEntropyWithLogits", real(5, 4), ids(4, 5))
example("SoftmaxCrossEntropyWithLogits", real(5, 4), real(1, 4))
example("ReverseSequence", X, ids(5, 5), seq_dim=1)
example("OneHot", ids(3, 5, 4), 3, 1.0, 0.0, axis=1)

# Products, solves and transforms.
example("MatMul", real(4, 5), real(7, 4), transpose_a=True, transpose_b=True)
example("BatchMatMul", X, real(5, 7, 4))
example("BatchMatMulV2", X, real(4, 1, 5, 7), adj_y=True)
example("BatchMatMulV3", X, real(7, 4), Tout=tf.float64)
within("Einsum", lambda a, b: tf.einsum("...ij,...jk->k...i", a, b), X, real(5, 7, 4))
example("SparseTensorDenseMatMul", ids(4, 7, 2), real(7), [5, 4], real(5, 4), adjoint_a=True)
example("MatrixBandPart", X, 1, 0)
example("MatrixDiagV3", X, 1, -1, -1, 0.0)
example("MatrixDiagPartV3", X, 1, 0.0)
example("MatrixSetDiagV3", X, real(5, 4), 0)
example("MatrixInverse Cholesky MatrixSquareRoot MatrixDeterminant LogMatrixDeterminant", POSITIVE)
example("Qr Lu Svd SelfAdjointEigV2", POSITIVE)
example("MatrixSolve", POSITIVE, X)
example("MatrixTriangularSolve", POSITIVE, real(1, 4, 7))
example("MatrixSolveLs", POSITIVE, X, 0.1)
example("FFT IFFT FFT2D IFFT2D FFT3D IFFT3D", imaginary(5, 4, 4, 4))
for _rank, _suffix in enumerate(["", "2D", "3D"], 1):
    example(f"RFFT{_suffix}", IMAGES, [4] * _rank)
    example(f"IRFFT{_suffix}", imaginary(5, 4, 4, 4).astype(np.complex64), [4] * _rank)


def _cudnn(version, x, h, c, weights, lengths):
    """These have no kernel for a CPU, so only their plans are looked at."""
    given = {"input": x, "input_h": h, "input_c": c, "params": weights}
    given |= {"sequence_lengths": lengths} if version else {}
    y, last_h, last_c, *kept = getattr(raw, f"CudnnRNN{version}")(**given)
    given |= {"output": y, "output_h": last_h, "output_c": last_c}
    given |= {f"{name}_backprop": given[name] for name in ("output", "output_h", "output_c")}
    given |= dict(zip(("reserve_space", "host_reserved"), kept, strict=False))
    return getattr(raw, f"CudnnRNNBackprop{version}")(**given)


_RNN = single(4, 5, 2), single(1, 5, 2), single(1, 5, 2), single(48), 1 + ids(4, 5)
for _v in ("", "V3"):
    within(f"CudnnRNN{_v} CudnnRNNBackprop{_v}", functools.partial(_cudnn, _v), *_RNN)

# Images and volumes.
_SAME2, _SAME3 = {"strides": S2, "padding": "SAME"}, {"strides": S3, "padding": "SAME"}
_KERNEL, _HALF, _HALF3 = single(2, 2, 4, 4), single(5, 2, 2, 4), single(5, 2, 2, 2, 2)
example("Conv2D", IMAGES, _KERNEL, **_SAME2)
example("Conv2DBackpropInput", [5, 4, 4, 4], _KERNEL, _HALF, **_SAME2)
example("Conv2DBackpropFilter", IMAGES, [2, 2, 4, 4], _HALF, **_SAME2)
example("DepthwiseConv2dNative", IMAGES, _KERNEL, **_SAME2)
example("DepthwiseConv2dNativeBackpropInput", [5, 4, 4, 4], single(2, 2, 4, 1), _HALF, **_SAME2)
example("DepthwiseConv2dNativeBackpropFilter", IMAGES, [2, 2, 4, 1], _HALF, **_SAME2)
example("Conv3D", VOLUMES, single(2, 2, 2, 2, 2), **_SAME3)
example("Conv3DBackpropInputV2", [5, 4, 4, 4, 2], single(2, 2, 2, 2, 2), _HALF3, **_SAME3)
example("Conv3DBackpropFilterV2", VOLUMES, [2] * 5, _HALF3, **_SAME3)
example("Dilation2D", IMAGES, single(2, 2, 4), rates=[1] * 4, **_SAME2)
for _op in ("Dilation2DBackpropInput", "Dilation2DBackpropFilter"):
    example(_op, IMAGES, single(2, 2, 4), _HALF, rates=[1] * 4, **_SAME2)
example("MaxPool AvgPool", IMAGES, ksize=S2, **_SAME2)
example("MaxPoolV2", IMAGES, S2, S2, padding="SAME")
example("MaxPoolGrad", IMAGES, _HALF, _HALF, ksize=S2, **_SAME2)
example("MaxPoolGradV2", IMAGES, _HALF, _HALF, S2, S2, padding="SAME")
example("MaxPoolGradGrad", IMAGES, _HALF, IMAGES, ksize=S2, **_SAME2)
example("AvgPoolGrad", [5, 4, 4, 4], _HALF, ksize=S2, **_SAME2)
example("MaxPool3D AvgPool3D", VOLUMES, ksize=S3, **_SAME3)
example("MaxPool3DGrad", VOLUMES, _HALF3, _HALF3, ksize=S3, **_SAME3)
example("AvgPool3DGrad", [5, 4, 4, 4, 2], _HALF3, ksize=S3, **_SAME3)
example("ExtractImagePatches", IMAGES, ksizes=S2, rates=[1] * 4, **_SAME2)
example("ExtractVolumePatches", VOLUMES, ksizes=S3, **_SAME3)
example("ResizeBilinear ResizeBicubic ResizeNearestNeighbor ResizeArea", IMAGES, [3, 5])
example("ResizeNearestNeighborGrad", IMAGES, [3, 5])
example("ResizeBilinearGrad ResizeBicubicGrad", _HALF, IMAGES)
example("ScaleAndTranslate", IMAGES, [2, 2], [0.5, 0.5], [0.0, 0.0])
example("ScaleAndTranslateGrad", _HALF, IMAGES, [0.5, 0.5], [0.0, 0.0])
example("SpaceToDepth DepthToSpace", IMAGES, block_size=2)
example("LRN", IMAGES, depth_radius=1)
example("LRNGrad", IMAGES, IMAGES, IMAGES, depth_radius=1)
example("AdjustContrastv2 AdjustHue AdjustSaturation", single(5, 4, 4, 3), 0.3)
_WARP = IMAGES, single(5, 8), [4, 4]
example("ImageProjectiveTransformV2", *_WARP, interpolation="BILINEAR")
example("ImageProjectiveTransformV3", *_WARP, 0.0, interpolation="BILINEAR")
_BOXES, _CROPS = (single(7, 4), ids(5, 7)), single(7, 2, 2, 4)
example("CropAndResize", IMAGES, *_BOXES, [2, 2])
example("CropAndResizeGradBoxes", _CROPS, IMAGES, *_BOXES)
example("CropAndResizeGradImage", _CROPS, *_BOXES, [5, 4, 4, 4], T=tf.float32)
example("SpaceToBatchND", IMAGES, [2, 3], [[0, 0], [1, 1]])
within(
    "BatchToSpaceND",
    lambda x, y: tf.batch_to_space(tf.space_to_batch(x, [2], [[0, 2]]) * y, [2], [[1, 0]]),
    X,
    real(10, 1, 7),
)
_CHANNELS = [single(4) for _ in range(4)]
_AS_LAYER_NORM = {"data_format": "NCHW", "exponential_avg_factor": 0.5}
example("FusedBatchNormV3", single(1, 4, 7, 1), *_CHANNELS, keep=slice(3), **_AS_LAYER_NORM)
within(
    "FusedBatchNormGradV3",
    lambda dy, x, *own: raw.FusedBatchNormGradV3(
        y_backprop=dy,
        x=x,
        scale=own[0],
        reserve_space_1=own[1],
        reserve_space_2=own[2],
        reserve_space_3=tf.zeros([0]),
        is_training=False,
    )[:3],
    IMAGES,
    2 * IMAGES,
    *_CHANNELS[:3],
)

# Picking entries, and adding them up by their indices.
example("GatherV2", X, ids(7, 5, 4), 2, batch_dims=1)
within("ResourceGather", lambda x: _made()[0].sparse_read(x), ids(6, 5, 4))
example("GatherNd", X, ids(4, 7, 2))
example("ScatterNd", ids(4, 5, 1), X, [6, 4, 7])
example(
    "TensorScatterAdd TensorScatterSub TensorScatterMax TensorScatterMin",
    X,
    ids(4, 7, 1),
    real(7, 4, 7),
)
example("TensorScatterUpdate", X, np.array([[3], [0], [1], [4]]), real(4, 4, 7))
example(
    "UnsortedSegmentSum UnsortedSegmentMax UnsortedSegmentMin UnsortedSegmentProd", X, ids(3, 5), 4
)
example("SegmentSum SegmentMean SegmentMax SegmentMin SegmentProd", X, np.sort(ids(3, 5)))
example("SparseSegmentSum SparseSegmentMean SparseSegmentSqrtN", X, ids(5, 7), np.sort(ids(3, 7)))
example("DenseBincount", ids(6, 5, 4), 6, real(5, 4))

# Making, reshaping, cutting and joining.
within("Fill", lambda x: x + tf.fill(raw.Shape(input=x), x[0, 0, 0]), X)
within(
    "Range",
    lambda x: (
        x[:, 0, 0]
        + tf.cast(raw.Range(start=0, limit=raw.Shape(input=x)[0] * 20, delta=1), x.dtype)[::20]
    ),
    X,
    splits=False,
)
within("BroadcastTo", lambda x, y: x * tf.broadcast_to(y, [5, 4, 7]), X, real(4, 1))
within("Tile", lambda x, y: x * tf.tile(y, [5, 1, 7]), X, real(1, 4, 1))
example("Reshape", X, [10, 2, -1])
example("ExpandDims", X, -2)
example("Squeeze", real(4, 1, 5))
example("Transpose ConjugateTranspose", X, [2, 0, 1])
example("Unpack", X, num=4, axis=1)
within("Pack", lambda a, b: tf.stack([a, b], 1), X, 2 * X)
within("ConcatV2", lambda a, b: tf.concat([a, b], 1), X, real(5, 5, 7))
example("Split", 1, X, num_split=2)
example("SplitV", X, [2, -1], 2, num_split=2)
example("Slice", X, [0, 1, 0], [5, 2, -1])
within("StridedSlice", lambda x: x[:, None, 1:, ..., ::-1], X)
example("StridedSliceGrad", [5, 6, 7], [0, 1], [0, 5], [1, 1], X, begin_mask=1, end_mask=1)
example("Pad", X, [[0, 0], [1, 2], [0, 0]])
example("PadV2", X, [[0, 0], [1, 2], [0, 0]], 0.5)
example("MirrorPad MirrorPadGrad", X, [[0, 0], [0, 0], [1, 2]], mode="REFLECT")
within(
    "RaggedTensorToTensor",
    lambda x: tf.RaggedTensor.from_row_splits(x, [0, 2, 2, 5]).to_tensor(),
    X,
    splits=False,
)
example("SparseToDense", np.arange(5), [7], real(5), 0.0, splits=False)
for _op, _attrs in {
    "AsString StringLower StringUpper StringStrip StringLength StringToNumber": {},
    "StaticRegexReplace": {"pattern": "1", "rewrite": "2"},
    "RegexReplace": {"pattern": "1", "rewrite": "2"},
    "StringToHashBucketFast": {"num_buckets": 9},
    "StringToHashBucketStrong": {"num_buckets": 9, "key": [1, 2]},
}.items():
    for _name in _op.split():

        def _on_text(x, op=_name, attrs=_attrs):
            first = runtime.op_definition(op).input_arg[0].name
            return getattr(raw, op)(**{first: x if op == "AsString" else tf.as_string(x)}, **attrs)

        within(_name, _on_text, X, splits=False)
within("LookupTableFindV2", lambda x: _made()[1].lookup(x), ids(4, 5, 4), splits=False)


def _lists(x):
    kind = {"element_dtype": x.dtype, "element_shape": -1}
    items = raw.TensorListFromTensor(tensor=x, element_shape=x.shape[1:])
    item = raw.TensorListGetItem(input_handle=items, index=1, **kind)
    items = raw.TensorListSetItem(input_handle=items, index=0, item=2 * item)
    items = raw.TensorListPushBack(input_handle=items, tensor=3 * item)
    items, last = raw.TensorListPopBack(input_handle=items, **kind)
    items = raw.TensorListResize(input_handle=items, size=6)
    items = raw.TensorListScatterIntoExistingList(input_handle=items, tensor=x[:2], indices=[5, 2])
    picked = raw.TensorListGather(input_handle=items, indices=[5, 0], **kind)
    return raw.TensorListStack(input_handle=items, **kind), last, picked


within(
    """
    TensorListFromTensor TensorListGetItem TensorListSetItem TensorListPushBack TensorListPopBack
    TensorListResize TensorListScatterIntoExistingList TensorListGather TensorListStack
    """,
    _lists,
    X,
)
within(
    "OptionalFromValue OptionalGetValue",
    lambda x: tf.experimental.Optional.from_value(x).get_value(),
    X,
)


# Random numbers.
def _drawing(op, dtype, **more):
    key = {"key": np.array([3], np.uint64), "counter": np.array([5, 1], np.uint64), "alg": 1}
    return lambda x: x + tf.cast(getattr(raw, op)(shape=x.shape, **key, **more, **dtype), x.dtype)


for _op, _dtype, _more, _splits in [
    ("StatelessRandomUniformV2", {"dtype": tf.float32}, {}, True),
    ("StatelessRandomNormalV2", {"dtype": tf.float64}, {}, True),
    ("StatelessRandomUniformIntV2", {}, {"minval": 0, "maxval": 9}, True),
    ("StatelessRandomUniformFullIntV2", {"dtype": tf.uint32}, {}, True),
    ("StatelessTruncatedNormalV2", {}, {}, False),
    ("StatelessRandomGammaV3", {}, {"alpha": 2.0}, False),
]:
    within(_op, _drawing(_op, _dtype, **_more), real(5, 7), splits=_splits)
_SEED = [1, 2]
for _op, _more in {
    "StatelessRandomUniform": {},
    "StatelessRandomNormal": {},
    "StatelessTruncatedNormal": {},
    "StatelessRandomUniformInt": {"minval": 0, "maxval": 9},
    "StatelessRandomUniformFullInt": {"dtype": tf.int32},
    "StatelessRandomGammaV2": {"alpha": 2.0},
    "StatelessRandomPoisson": {"lam": 2.0, "dtype": tf.float32},
    "StatelessRandomBinomial": {"counts": 5.0, "probs": 0.5},
    "StatelessParameterizedTruncatedNormal": {
        "means": 0.0,
        "stddevs": 1.0,
        "minvals": -1.0,
        "maxvals": 1.0,
    },
}.items():

    def _with_a_seed(x, op=_op, more=_more):
        return x + tf.cast(getattr(raw, op)(shape=x.shape, seed=_SEED, **more), x.dtype)

    within(_op, _with_a_seed, real(5, 2), splits=False)
example("StatelessMultinomial", real(5, 4), 3, _SEED, splits=False)
within("StatelessShuffle", lambda x: tf.random.experimental.stateless_shuffle(x, _SEED), X)
