"""The promise: in float64, 2, 3 and 4 devices end within 1e-9 of one."""

import inspect

import jobs
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import samestep
from samestep.runtime import tuning

OPTIMIZERS = {"sgd": keras.optimizers.SGD, "adam": keras.optimizers.Adam}


class OwnNoise(layers.Layer):
    def __init__(self):
        super().__init__()
        self.generator = keras.random.SeedGenerator(7)
        self.supports_masking = True

    def call(self, x):
        shape = keras.ops.shape(x)
        seeded = keras.random.normal(shape, seed=self.generator, dtype=x.dtype)
        return x + 0.1 * seeded * keras.random.uniform(shape, dtype=x.dtype)


def tokens(count):
    random = np.random.default_rng(1)
    x = random.integers(1, 9, (count, 7)) * (np.arange(7) < random.integers(1, 8, (count, 1)))
    return x, random.integers(0, jobs.CLASSES, (count, 7))


def tagger(*middle, **dense):
    return lambda: keras.Sequential(
        [
            keras.Input((7,), dtype="int32"),
            layers.Embedding(9, 6, mask_zero=True),
            layers.Dense(6, activation="tanh", **dense),
            *(make() for make in middle),
            layers.Dense(jobs.CLASSES),
        ]
    )


def overflowing(data):
    """The second batch has an infinite weight in a row that is not the first replica's."""
    weights = np.ones(len(data[0]))
    weights[15] = np.inf
    return *data, weights


NOISE = (lambda: layers.Dropout(0.3), lambda: layers.GaussianNoise(0.2), OwnNoise)
SYNCHRONIZED = jobs.mlp(
    lambda: layers.BatchNormalization(synchronized=True), kernel_regularizer="l2"
)
ROWS = {
    "even batches, L2, synchronized batch norm": (jobs.rows(24), {"model": SYNCHRONIZED}),
    "uneven last batch": (jobs.rows(21), {}),
    "last batch smaller than the devices": (jobs.rows(17), {}),
    "padded tokens": (tokens(24), {"model": tagger()}),
    "default batch norm": (jobs.rows(24), {"model": jobs.mlp(layers.BatchNormalization)}),
    "masked batch norm": (tokens(24), {"model": tagger(layers.BatchNormalization)}),
    "dropout and noise": (jobs.rows(24), {"model": jobs.mlp(*NOISE)}),
    "global_clipnorm": (jobs.rows(24), {"options": {"global_clipnorm": 0.05}}),
    "overflow on one replica": (overflowing(jobs.rows(24)), {"loss_scale": "dynamic"}),
    "accumulation, uneven first batch": (
        jobs.rows(28),
        {"options": {"gradient_accumulation_steps": 2}, "global_batch_size": 7},
    ),
    "all together": (
        overflowing(tokens(38)),
        {
            "model": tagger(layers.BatchNormalization, *NOISE, kernel_regularizer="l2"),
            "options": {"global_clipnorm": 0.05, "gradient_accumulation_steps": 2},
            "global_batch_size": 9,
            "micro_batches": 2,
            "loss_scale": "dynamic",
            "metrics": ["accuracy"],
        },
    ),
}


# Every run tries each row once, on devices and optimizers in turn; `-m slow` tries all of them.
CASES = [
    *((row, ("sgd", "adam")[i % 2 == 0], [(3, 2, 4)[i % 3]]) for i, row in enumerate(ROWS)),
    *(
        pytest.param(row, optimizer, [2, 3, 4], marks=pytest.mark.slow)
        for row in ROWS
        for optimizer in OPTIMIZERS
    ),
]


@pytest.mark.parametrize(("row", "optimizer", "devices"), CASES, ids=str)
def test_jobs_on_which_stock_keras_drifts(row, optimizer, devices):
    data, changes = ROWS[row]
    changes = dict(changes)
    options = changes.pop("options", {})
    history = jobs.assert_same_step(
        data,
        {"shuffle": False},
        devices,
        optimizer=lambda: OPTIMIZERS[optimizer](0.05, **options),
        **changes,
    )
    assert history.get("skipped_steps") == ([1] if len(data) == 3 else None)


class Block(keras.Model):
    def __init__(self, filters):
        super().__init__()
        self.convs = [layers.Conv2D(filters, 3, padding="same", use_bias=False) for _ in range(2)]
        self.norms = [layers.BatchNormalization() for _ in range(2)]

    @tf.function
    def call(self, x, training=None):
        y = tf.nn.relu(self.norms[0](self.convs[0](x), training=training))
        return tf.nn.relu(x + self.norms[1](self.convs[1](y), training=training))


class ResNet(keras.Model):
    def __init__(self):
        super().__init__()
        self.stem = layers.Conv2D(16, 3, padding="same")
        self.blocks = [Block(16), Block(16)]
        self.dropout = layers.Dropout(0.2)
        self.head = layers.Dense(jobs.CLASSES)

    @tf.function
    def call(self, x, training=None):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x, training=training)
        return self.head(self.dropout(tf.reduce_mean(x, (1, 2)), training=training))


@pytest.mark.parametrize(
    ("optimizer", "devices"),
    [("sgd", [3]), *(pytest.param(o, [2, 3, 4], marks=pytest.mark.slow) for o in OPTIMIZERS)],
)
@pytest.mark.slow
def test_subclassed_resnet_with_tf_function_on_each_call(optimizer, devices):
    job = {"model": ResNet, "optimizer": lambda: OPTIMIZERS[optimizer](0.01)}
    jobs.assert_same_step(jobs.rows(19, (8, 8, 3)), devices=devices, **job)


@pytest.mark.parametrize(
    ("model", "shape"),
    [pytest.param(ResNet, (8, 8, 3), marks=pytest.mark.slow), (jobs.mlp(*NOISE), (6,))],
    ids=["resnet", "mlp"],
)
def test_xla_gives_the_same_step(model, shape):
    data = jobs.rows(19, shape)
    start, plain, _ = jobs.trained(data, model=model, jit_compile=False)
    trainer = jobs.trainer(model=model, jit_compile=True, devices=2)
    trainer.fit(data, verbose=False)
    assert jobs.drift(start, plain, jobs.flat(trainer.model)) <= 1e-9
    assert any("_XlaCompile" in node.attrs for node in jobs.nodes(trainer))


def test_gradients_are_summed_in_buckets_as_on_gpus(monkeypatch):
    data, job = jobs.rows(24), {"model": jobs.mlp(layers.BatchNormalization), "micro_batches": 2}
    start, expected, _ = jobs.trained(data, **job)
    counts = []
    for limit in (1 << 20, 400):
        monkeypatch.setitem(tuning._BUCKET_BYTES, False, limit)
        trainer = jobs.trainer(devices=2, **job)
        trainer.fit(data, verbose=False)
        assert jobs.drift(start, expected, jobs.flat(trainer.model)) <= 1e-9
        counts.append(len(jobs.collectives(trainer)))
    assert counts[1] > counts[0]


def test_what_xla_cannot_compile_still_trains():
    class Parse(layers.Layer):
        def call(self, x):
            return tf.strings.to_number(tf.strings.as_string(x, precision=17), tf.float64)

    def model():
        return keras.Sequential([keras.Input((6,)), Parse(), layers.Dense(jobs.CLASSES)])

    start, plain, _ = jobs.trained(jobs.rows(), model=model)
    _, compiled, _ = jobs.trained(jobs.rows(), model=model, jit_compile=True, devices=2)
    assert jobs.drift(start, plain, compiled) <= 1e-9


@pytest.mark.slow
def test_many_steps_a_call_equal_one_step_a_call():
    data, model = jobs.rows(403), jobs.mlp(layers.BatchNormalization, *NOISE)
    each_step = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_: None)
    start, expected, _ = jobs.trained(data, {"callbacks": [each_step]}, model=model, devices=3)
    _, actual, _ = jobs.trained(data, model=model, devices=3)
    assert jobs.drift(start, expected, actual) == 0


@pytest.mark.slow
def test_stock_random_layers():
    def model():
        x = pixels = keras.Input((8, 8, 3))
        x = layers.RandomTranslation(0.2, 0.2)(layers.RandomFlip()(x))
        x = layers.SpatialDropout2D(0.3)(layers.Conv2D(4, 3, 2)(layers.RandomRotation(0.1)(x)))
        x = layers.Reshape((9, 4))(layers.GaussianDropout(0.1)(x))
        x = layers.MultiHeadAttention(2, 3, dropout=0.2)(x, x)
        x = layers.GRU(4, dropout=0.2, recurrent_dropout=0.2)(x)
        return keras.Model(pixels, layers.Dense(jobs.CLASSES)(x))

    jobs.assert_same_step(jobs.rows(18, (8, 8, 3)), model=model, devices=[3])


class Tracking(layers.Layer):
    """State of the user's own: a running mean, a counter, a sum, a metric, and added losses."""

    def build(self, shape):
        self.mean = self.add_weight(shape[1:], "zeros", trainable=False)
        self.calls = self.add_weight((), "zeros", "int64", trainable=False)
        self.seen = self.add_weight((), "zeros", trainable=False, aggregation="sum")
        self.size = keras.metrics.Mean(name="size")

    def call(self, x, training=False):
        mean, variance = keras.ops.moments(x, [0])
        if training:
            self.mean.assign(0.5 * self.mean + 0.5 * tf.reduce_mean(x, 0))
            self.calls.assign_add(1)
            self.seen.assign_add(tf.cast(tf.shape(x)[0], x.dtype))
        self.size.update_state(tf.norm(x, axis=1))
        self.add_loss(0.1 * keras.losses.MeanSquaredError()(x, 0 * x))
        self.add_loss(0.01 * tf.reduce_sum(x**2, axis=1))
        return (x - mean) / tf.sqrt(variance + 1)


def test_custom_layer_state_and_losses():
    has_renorm = "renorm" in inspect.signature(layers.BatchNormalization).parameters
    model = jobs.mlp(
        Tracking,
        lambda: layers.SpectralNormalization(layers.Dense(4)),
        lambda: layers.BatchNormalization(**{"renorm": True} if has_renorm else {}),
        activity_regularizer="l1",
    )
    history = jobs.assert_same_step(jobs.rows(18), model=model, devices=[4])
    assert "size" in history
    trainer = jobs.trainer(model=jobs.mlp(Tracking), devices=4)
    trainer.fit(jobs.rows(18), verbose=False)
    layer = trainer.model.layers[1]
    assert (int(layer.calls), float(layer.seen)) == (3, 18)


@pytest.mark.slow
def test_several_optimizers_and_a_gradient_penalty():
    def models():
        critic = [layers.Dense(8), layers.BatchNormalization(), layers.Activation("tanh")]
        return {
            "generator": keras.Sequential([layers.Dense(6), layers.BatchNormalization()]),
            "critic": keras.Sequential([*critic, layers.Dense(1)]),
        }

    def step(model, real, training):
        fake = model["generator"](keras.random.normal((tf.shape(real)[0], 3)), training=training)
        with tf.GradientTape() as tape:
            tape.watch(real)
            on_real = model["critic"](real, training=training)[:, 0]
        penalty = tf.reduce_sum(tape.gradient(on_real, real) ** 2, axis=1)
        on_fake = model["critic"](fake, training=training)[:, 0]
        softplus = tf.nn.softplus
        return {"generator": softplus(-on_fake), "critic": [softplus(on_fake - on_real), penalty]}

    optimizers = {"generator": keras.optimizers.Adam, "critic": lambda: keras.optimizers.SGD(0.1)}
    history = jobs.assert_same_step(
        jobs.rows(18)[0], model=models, optimizer=optimizers, step=step, devices=[4]
    )
    assert history["loss"][0] == pytest.approx(history["generator"][0] + history["critic"][0])


def test_python_control_flow_on_tensors():
    class Branching(layers.Layer):
        @tf.function
        def call(self, x):
            for _ in tf.range(2):
                x = tf.tanh(x)
            return x

    jobs.assert_same_step(jobs.rows(), model=jobs.mlp(Branching), devices=[2])


def test_verify_passes_a_sound_job_in_float64_and_in_its_own_precision():
    dataset = tf.data.Dataset.from_tensor_slices(jobs.rows()).shuffle(24)
    job = jobs.arguments(model=jobs.mlp(*NOISE), precision="float32")
    sound = samestep.verify(dataset, **job)
    assert sound
    assert (sound.devices, sound.steps) == (4, 3)
    rounded = samestep.verify(dataset, own_precision=True, **job)
    assert 1e-9 < rounded.drift < rounded.tolerance < 1e-3


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_verify_does_not_blame_the_devices_for_a_model_that_was_already_built(dtype):
    built = keras.Sequential([keras.Input((6,)), layers.Dense(jobs.CLASSES, dtype=dtype)])
    with pytest.raises(samestep.InputError, match="must build or load a new model each time"):
        samestep.verify(jobs.rows(), **jobs.arguments(model=lambda: built))


def test_local_batch_norm_gives_up_the_promise():
    job = jobs.arguments(model=jobs.mlp(layers.BatchNormalization), batch_norm="local")
    with pytest.warns(samestep.SamestepWarning, match="depends on the number of devices"):
        result = samestep.verify(jobs.rows(), **job)
    assert result.drift > 1e-2
    assert "NOT the same step" in str(result)
