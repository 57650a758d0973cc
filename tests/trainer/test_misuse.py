"""What would go wrong in silence raises, with the way out, before any weight has changed."""

import jobs
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import samestep
from samestep.cluster import devices
from samestep.graph.writing import Executable

X, Y = DATA = jobs.rows()


class Unused(keras.Model):
    def __init__(self):
        super().__init__()
        self.used, self.spare = layers.Dense(5), layers.Dense(2, name="spare")

    def call(self, x):
        self.spare(x)
        return self.used(x)


class OnlyInTraining(Unused):
    def call(self, x, training=False):
        return self.used(x) + (tf.reduce_sum(self.spare(x)) if training else 0)


class WithABackbone(Unused):
    """It is no KerasHub task, which may leave a part of its backbone unused."""

    backbone = property(lambda self: self.used)


class WithItsOwnStep(Unused):
    def train_step(self, data):
        return super().train_step(data)


class NewLayerEachCall(keras.Model):
    def __init__(self):
        super().__init__()
        self.first = layers.Dense(5)

    def call(self, x):
        return layers.Dense(5)(self.first(x))


class RawVariable(layers.Layer):
    def build(self, _):
        self.gain = tf.Variable(1.0, dtype=tf.float64, name="gain")

    def call(self, x):
        return x * self.gain


def losses(model, batch):
    return keras.losses.sparse_categorical_crossentropy(batch[1], model(batch[0]), from_logits=True)


def dataset(*arrays):
    return tf.data.Dataset.from_tensor_slices(arrays or DATA)


LAST_IS_5 = np.r_[Y[:-1], 5]
MISUSES = {
    "no loss for the optimizer": (
        {"step": lambda model, batch, _: {"cost": losses(model, batch)}},
        "must return a loss named 'loss'",
    ),
    "no gradient": ({"model": Unused}, r"no gradient for .*spare/kernel"),
    "no gradient beside a backbone": ({"model": WithABackbone}, "no gradient for"),
    "a layer built in training only": ({"model": OnlyInTraining}, "after its first call"),
    "a layer made in call": ({"model": NewLayerEachCall}, "after its first call"),
    "an untracked variable": ({"model": jobs.mlp(RawVariable)}, "no part of the model .*gain"),
    "rows of varying length": (
        {"data": lambda: dataset().map(lambda x, y: (x[: y + 1], x[:y]))},
        "rows of varying length",
    ),
    "rows, and no batch size": ({"global_batch_size": None}, "needs a `global_batch_size`"),
    "more devices than virtual devices": ({"virtual_devices": 1}, "only 1 virtual devices"),
    "an endless Dataset": ({"data": lambda: dataset().repeat()}, "never ends"),
    "a label too large": ({"data": lambda: (X, LAST_IS_5)}, "label 5 is out of range.*0 to 4"),
    "a negative label in the first row": ({"data": lambda: (X, -1 - Y)}, "is out of range"),
    "a label in a Dataset": ({"data": lambda: dataset(X, np.roll(LAST_IS_5, 5))}, "out of range"),
    "logits as probabilities": ({"loss": "sparse_categorical_crossentropy"}, "from_logits=True"),
    "unequal lengths": ({"data": lambda: (X, Y[:-1])}, "same number of rows"),
    "no rows": ({"data": lambda: (X[:0], Y[:0])}, "no rows"),
    "no targets": ({"data": lambda: X}, "no targets"),
    "a generator": ({"data": lambda: iter([])}, "Pass .x, y. as arrays"),
    "rows of two shapes": ({"data": lambda: [(X[0], 0), (X[0, :3], 0)] * 2}, "Row 0 has shapes"),
    "half weights": (
        {"model": jobs.mlp(dtype="float16"), "precision": "float32"},
        "stored in float16",
    ),
    "a batch of 0": ({"global_batch_size": 0}, "global_batch_size is 0"),
    "too many micro-batches": ({"micro_batches": 9}, "only 8 rows"),
    "an unknown precision": ({"precision": "fp16"}, "'mixed_float16'"),
    "more devices than the runtime has": ({"devices": 64}, "set_logical_device_configuration"),
}


@pytest.mark.filterwarnings("ignore:`build\\(\\)` was called on layer")
@pytest.mark.parametrize("case", MISUSES)
def test_misuse_raises(case, tmp_path):
    changes, message = MISUSES[case]
    changes = dict(changes)
    data = changes.pop("data", lambda: DATA)()
    with pytest.raises(samestep.InputError, match=message):
        jobs.trainer(**{"devices": 2, **changes}, directory=tmp_path).fit(data, verbose=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore:`build\\(\\)` was called on layer")
def test_a_models_own_step_goes_on_without_a_gradient_and_warns_as_keras_does():
    trainer = jobs.trainer(model=WithItsOwnStep)
    with pytest.warns(samestep.SamestepWarning, match=r"no gradient for .*spare/kernel"):
        trainer.fit(DATA, verbose=False)
    assert int(trainer.optimizer.iterations) == 3


def test_objects_in_place_of_factories():
    with pytest.raises(samestep.InputError, match="model=build_model"):
        jobs.trainer(model=jobs.mlp()())
    with pytest.raises(samestep.InputError, match="optimizer=lambda"):
        jobs.trainer(optimizer=keras.optimizers.SGD())


def test_sequences_made_with_batch_are_rows_not_batches():
    text = tf.data.Dataset.range(72).map(lambda i: i % 5).batch(9, drop_remainder=True)
    pairs = text.map(lambda window: (window[:-1], window[1:]))
    trainer = jobs.trainer(model=lambda: keras.Sequential([layers.Embedding(5, 5)]))
    first, second = trainer.fit(pairs, epochs=2, verbose=False).history["loss"]
    assert second < first


def test_more_devices_than_gpus(monkeypatch):
    gpus = [tf.config.LogicalDevice(f"/device:GPU:{i}", "GPU") for i in range(2)]
    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind: gpus * (kind == "GPU"))
    assert devices.choose(None) == ["/device:GPU:0", "/device:GPU:1"]
    with pytest.raises(
        samestep.InputError, match="3 devices were asked for, but TensorFlow sees 2"
    ):
        devices.choose(3)


def test_out_of_memory_gives_the_micro_batches_to_use(monkeypatch):
    def exhausted(*_):
        raise tf.errors.ResourceExhaustedError(
            None, None, "OOM when allocating tensor with shape[2,8] and type float"
        )

    monkeypatch.setattr(Executable, "__call__", exhausted)
    words = r"(?s)shape \[2,8\].* 2 of the batch's 8 rows.*--micro-batches 4"
    with pytest.raises(samestep.SamestepError, match=words):
        jobs.trainer(devices=2, micro_batches=2).fit(DATA, verbose=False)
