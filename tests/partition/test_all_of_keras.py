"""Every layer, loss, metric and optimizer that Keras has, against TensorFlow on one device."""

import inspect

import keras
import numpy as np
import pytest
import spreading
import tensorflow as tf
from keras import layers

from samestep.trainer.job import building

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

RANDOM = np.random.default_rng(0)
ROWS = 7
# Base classes, wrappers of other frameworks or of files, and what holds no computation.
NOT_RUN = {
    *("Layer", "Wrapper", "Loss", "Metric", "Optimizer", "InputLayer"),
    *("FlaxLayer", "JaxLayer", "TorchModuleWrapper", "TFSMLayer"),
}


def classes(module, base):
    found = {one for one in vars(module).values() if inspect.isclass(one) and issubclass(one, base)}
    own = sorted(
        (one for one in found if one.__name__ not in NOT_RUN), key=lambda one: one.__name__
    )
    return pytest.mark.parametrize("kind", own, ids=lambda one: one.__name__)


def made(kind):
    """With a value for each argument that it requires, or that it does nothing without."""
    values = {
        **dict.fromkeys(["units", "filters", "head_dim", "key_dim", "num_heads", "n"], 2),
        **dict.fromkeys(["kernel_size", "pool_size", "output_size", "num_query_heads"], 2),
        **dict.fromkeys(
            ["factor", "height_factor", "width_factor", "rate", "stddev", "scale"], 0.3
        ),
        **dict.fromkeys(["recall", "precision", "specificity", "sensitivity"], 0.5),
        **dict.fromkeys(["input_dim", "output_dim", "num_bins", "height", "width"], 4),
        "num_classes": 4,
        "target_class_ids": [0, 1],
        "num_key_value_heads": 1,
        "axes": 1,
        "activation": "gelu",
        "dims": (2, 1),
        "target_shape": (-1, 2),
        "max_number": 3,
        "equation": "abc,cd->abd",
        "output_shape": (None, 3),
        "function": keras.ops.sin,
        "fn": keras.losses.mean_squared_error,
    }
    parameters = list(inspect.signature(kind.__init__).parameters.values())[1:]
    required = [p.name for p in parameters if p.default is p.empty and p.name in values]
    return SPECIAL.get(kind.__name__, lambda _: kind(**{n: values[n] for n in required}))(kind)


SPECIAL = {
    "Bidirectional": lambda kind: kind(layers.GRU(2)),
    "TimeDistributed": lambda kind: kind(layers.Dense(2)),
    "SpectralNormalization": lambda kind: kind(layers.Dense(2)),
    "Pipeline": lambda kind: kind([layers.Rescaling(2.0), layers.Dropout(0.2)]),
    "RNN": lambda kind: kind(layers.SimpleRNNCell(2)),
    "StackedRNNCells": lambda kind: layers.RNN(kind([layers.GRUCell(2), layers.LSTMCell(2)])),
    **dict.fromkeys(["GRUCell", "LSTMCell", "SimpleRNNCell"], lambda kind: layers.RNN(kind(2))),
    "GroupNormalization": lambda kind: kind(2),
    "Normalization": lambda kind: kind(mean=0.5, variance=2.0),
    "CategoryEncoding": lambda kind: kind(4, "count"),
    "Discretization": lambda kind: kind([0.3, 0.6]),
    "IntegerLookup": lambda kind: kind(vocabulary=[1, 3]),
    "StringLookup": lambda kind: kind(vocabulary=["1", "3"]),
    "TextVectorization": lambda kind: kind(vocabulary=["1", "3"]),
    "MelSpectrogram": lambda kind: kind(8, 4, num_mel_bins=3),
    "STFTSpectrogram": lambda kind: kind("log", 8, 4, 8),
    "Cropping3D": lambda kind: kind(1),
    "Cropping2D": lambda kind: kind(1),
    "MaxNumBoundingBoxes": lambda kind: kind(3, bounding_box_format="xyxy"),
    "RandomShear": lambda kind: kind(0.2, 0.2),
    "Solarization": lambda kind: kind(0.2, 0.2, (0, 1)),
    "RandomPosterization": lambda kind: kind(4, (0, 1)),
    "RandomColorJitter": lambda kind: kind((0, 1), 0.2, 0.2, 0.2, 0.2),
    "AugMix": lambda kind: kind((0, 1), num_chains=1, chain_depth=1),
    "ContrastLimitedAdaptiveHistogramEqualization": lambda kind: kind((0, 1), 4.0, (2, 2)),
    "LossScaleOptimizer": lambda kind: kind(keras.optimizers.SGD(), dynamic_growth_steps=2),
    "MultiOptimizer": lambda kind: kind(lambda _, own=keras.optimizers.SGD: own()),
}
ON_IDS = {"Embedding", "ReversibleEmbedding", "CategoryEncoding", "Hashing", "IntegerLookup"}
ON_PAIRS = {"Add", "Average", "Concatenate", "Dot", "Maximum", "Minimum", "Multiply", "Subtract"}


def is_for_images(kind):
    return "image_preprocessing" in kind.__module__


def shape_for(kind):
    name = kind.__name__
    for rank in (1, 2, 3):
        if f"{rank}D" in name:
            return (*[2] * name.startswith("ConvLSTM"), *[4] * rank, 2)
    others = {"RepeatVector": (4,), "MelSpectrogram": (16,), "STFTSpectrogram": (16, 1)}
    return (8, 8, 3) if is_for_images(kind) else others.get(name, (3, 4))


def apply(layer, x):
    name, ids = (
        type(layer).__name__,
        tf.cast(4 * tf.reshape(x, [-1, np.prod(x.shape[1:])]), "int32"),
    )
    if name in ("MultiHeadAttention", "GroupedQueryAttention"):
        return layer(x, x * x, training=True)
    if name in ON_PAIRS or name.endswith("Attention"):
        x = [x, 1 - x * x]
    elif name in ON_IDS:
        x = ids
    elif name == "HashedCrossing":
        x = ids[:, 0], ids[:, 1]
    elif name in ("StringLookup", "TextVectorization"):
        x = tf.as_string(ids[:, :1])
    elif name == "MaxNumBoundingBoxes":
        boxes = {"boxes": tf.reshape(x[:, :4, :4, 0], [-1, 4, 4]), "labels": x[:, :4, 0, 0]}
        return layer({"images": x, "bounding_boxes": boxes})["bounding_boxes"]["boxes"]
    return layer(x, training=True)


def storage(variables):
    return [variable.value for variable in variables]


def assert_is_spread(program):
    assert program.placement.count == 3 and any(
        decision.runs.by_slice for decision in program.plan.record.decisions.values()
    )


@classes(layers, keras.Layer)
def test_a_layer_and_its_gradients(kind):
    # These compute in float32 whatever they are told.
    single = is_for_images(kind) or any(x in kind.__name__ for x in ("Pooling", "gram", "UpSamp"))
    dtype = "float32" if single else "float64"
    x = RANDOM.uniform(0.05, 0.95, (ROWS, *shape_for(kind))).astype(dtype)
    with building.precision(dtype):
        layer, scale = made(kind), tf.Variable(0.9, dtype=dtype)
        apply(layer, tf.constant(x))
        sources = [scale, *storage(layer.trainable_variables)]

        def step(x):
            with tf.GradientTape() as tape:
                y = tf.cast(apply(layer, x * scale), dtype)
                loss = tf.reduce_mean(tf.sin(y))
            if is_for_images(kind):  # Many have no gradient, and none has weights.
                return y
            found = tape.gradient(loss, sources, unconnected_gradients="zero")
            return y, [tf.convert_to_tensor(gradient) for gradient in found]

        options = {"calls": 2, "tolerance": 2e-5 if single else 1e-10}
        state = storage(layer.variables)
        assert_is_spread(spreading.assert_as_on_one_device(step, [x], state, **options))


def examples(kind):
    """Labels, what a weight turns into predictions, and the rows' weights."""
    name, classes = kind.__name__, np.arange(ROWS) % 4
    x, labels = RANDOM.normal(size=(ROWS, 4)), np.eye(4)[classes]
    if name == "CTC":
        x, labels = RANDOM.normal(size=(ROWS, 5, 4)), RANDOM.integers(1, 4, (ROWS, 2))
    elif name.startswith("Sparse") or name in ("Circle", "CategoricalGeneralizedCrossEntropy"):
        labels = classes
    return [labels, x, RANDOM.uniform(0.5, 2, ROWS)]


@classes(keras.losses, keras.Loss)
def test_a_loss_and_its_gradient(kind):
    with building.precision("float64"):
        loss, weight = made(kind), tf.Variable(RANDOM.normal(size=(4, 4)))

        def step(labels, x, weights):
            with tf.GradientTape() as tape:
                whole = kind.__name__ in ("Dice", "Tversky")
                value = loss(labels, tf.nn.softmax(x @ weight), None if whole else weights)
            return value, tape.gradient(value, weight)

        tolerance = 1e-6 if kind is keras.losses.CTC else 1e-10  # Keras computes it in float32.
        program = spreading.assert_as_on_one_device(step, examples(kind), tolerance=tolerance)
        assert_is_spread(program)


@classes(keras.metrics, keras.Metric)
def test_a_metric(kind):
    dtype = "float32" if "TopK" in kind.__name__ else "float64"  # Its kernel takes no other.
    with building.precision(dtype):
        metric, weight = made(kind), tf.Variable(RANDOM.normal(size=(4, 4)), dtype=dtype)

        def step(labels, x, weights):
            predicted = tf.nn.softmax(tf.cast(x, dtype) @ weight)
            given = [predicted] if kind.__name__ in ("Mean", "Sum") else [labels, predicted]
            metric.update_state(
                *given, sample_weight=weights[:, None] if "IoU" not in kind.__name__ else None
            )
            return metric.result()

        arrays = examples(kind)
        step(*map(tf.constant, arrays))
        state = storage(metric.variables)
        single = any(variable.dtype == tf.float32 for variable in state)
        options = {"calls": 2, "tolerance": 1e-5 if single else 1e-10}
        assert_is_spread(spreading.assert_as_on_one_device(step, arrays, state, **options))


@classes(keras.optimizers, keras.Optimizer)
def test_an_optimizer_with_dense_and_sparse_gradients(kind):
    with building.precision("float64"):
        body = [layers.Embedding(9, 4), layers.Flatten(), layers.Dense(3, "tanh"), layers.Dense(2)]
        model = keras.Sequential([keras.Input((2,), dtype="int32"), *body])
        model.compile(made(kind), "mse")
        arrays = [RANDOM.integers(0, 9, (ROWS, 2)), RANDOM.normal(size=(ROWS, 2))]
        model.train_on_batch(*arrays)
        state = storage([*model.variables, *model.optimizer.variables, *model.metrics_variables])
        program = spreading.assert_as_on_one_device(
            lambda x, y: model.train_step((x, y)), arrays, state, calls=3, tolerance=1e-10
        )
    assert program.plan.estimate(ROWS).split == 1
