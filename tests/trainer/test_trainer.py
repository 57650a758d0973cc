"""The forms of data, what is shown, and what is saved."""

import subprocess
import sys

import jobs
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import samestep
from samestep.trainer.job import building

X, Y = DATA = jobs.rows(21)


class Rows:
    def __init__(self):
        self.read = []

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        self.read.append(index)
        return X[index], Y[index]


@pytest.mark.slow
def test_every_form_of_data_gives_the_same_weights():
    forms = [DATA, list(DATA), Rows(), list(zip(X, Y, strict=True)), (tf.constant(X), Y.tolist())]
    forms.append(tf.data.Dataset.from_tensor_slices(DATA).filter(lambda *_: True))
    first, *others = (jobs.trained(form, {"shuffle": False}, devices=2)[1] for form in forms)
    for other in others:
        np.testing.assert_array_equal(other, first)


def test_each_row_is_read_once_an_epoch_in_a_new_order():
    rows, trainer = Rows(), jobs.trainer(global_batch_size=7, devices=3)
    trainer.fit(rows, epochs=2, verbose=False)
    first, second = rows.read[-42:-21], rows.read[-21:]
    assert sorted(first) == sorted(second) == list(range(21))
    assert set(first[:7]) != set(second[:7])


def test_named_inputs_strings_and_lookup_tables():
    def model():
        inputs = {
            "word": keras.Input((), dtype="string", name="word"),
            "x": keras.Input((6,), name="x"),
        }
        word = layers.Embedding(4, 6)(
            layers.StringLookup(vocabulary=["a", "b", "c"])(inputs["word"])
        )
        return keras.Model(inputs, layers.Dense(5)(layers.BatchNormalization()(word + inputs["x"])))

    x = {"word": np.array(list("abc") * 7), "x": X}
    jobs.assert_same_step((x, Y), model=model, devices=[3])
    assert jobs.trainer(model=model, devices=2).predict(x).shape == (21, 5)


@pytest.mark.slow
def test_buckets_are_traced_once_each_and_predictions_keep_their_order():
    class Sentences(list):
        buckets = np.arange(21) % 3

    rows = Sentences((X[i, : 2 + i % 3, None], Y[i]) for i in range(21))

    def model():
        return keras.Sequential([layers.Dense(5), layers.GlobalAveragePooling1D()])

    jobs.assert_same_step(rows, model=model, global_batch_size=4, devices=[4])
    trainer = jobs.trainer(model=model, global_batch_size=4, micro_batches=2, devices=3)
    trainer.fit(rows, epochs=2, verbose=False)
    assert len(trainer._steps._traced["train"]) == 3
    expected = [trainer.model(x[None])[0] for x, _ in rows]
    np.testing.assert_allclose(trainer.predict(rows), expected, atol=1e-12)


@pytest.mark.parametrize("norms", [0, 2])
def test_batch_norm_costs_one_collective_each_way_and_the_rest_one_in_all(norms):
    model = jobs.mlp(*[layers.BatchNormalization] * norms)
    trainer = jobs.trainer(model=model, devices=2, metrics=["accuracy"], precision="float32")
    trainer.fit(DATA, verbose=False)
    assert len(jobs.collectives(trainer)) == 2 * norms + 1


def test_progress_is_plain_lines_when_piped(capsys):
    jobs.trainer(metrics=["accuracy"]).fit(DATA, validation=DATA, epochs=2)
    out, err = capsys.readouterr()
    assert out == ""
    assert "\r" not in err
    assert "\x1b" not in err
    last = next(line for line in err.splitlines() if line.startswith("epoch 2/2"))
    assert all(word in last for word in ("loss", "val_accuracy", "examples/s"))


def test_progress_is_a_bar_on_a_terminal(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    jobs.trainer().fit(DATA, epochs=2)
    assert "━" in capsys.readouterr().err


def test_tensorboard_has_scalars_and_each_replicas_own_images(tmp_path):
    def model():
        return keras.Sequential([layers.Flatten(), layers.Dense(5)])

    trainer = jobs.trainer(model=model, devices=2, directory=tmp_path)
    history = trainer.fit(jobs.rows(16, (4, 4, 3)), epochs=2, verbose=False).history
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    losses = [float(tf.make_ndarray(event.tensor_proto)) for event in events.Tensors("epoch/loss")]
    assert losses == pytest.approx(history["loss"])
    first, second = (
        events.Tensors(f"input/replica_{i}")[0].tensor_proto.string_val[2:] for i in (0, 1)
    )
    assert len({*first, *second}) == 8


@pytest.mark.slow
def test_model_keras_loads_with_plain_keras_in_a_fresh_process(tmp_path):
    trainer = jobs.trainer(
        model=jobs.mlp(layers.BatchNormalization),
        devices=4,
        directory=tmp_path,
        precision="float32",
    )
    trainer.fit(DATA, verbose=False)
    np.save(tmp_path / "x.npy", X)
    script = (
        "import sys; sys.modules['samestep'] = None; import keras, numpy as np\n"
        "np.save('y.npy', keras.saving.load_model('model.keras')(np.load('x.npy')))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    np.testing.assert_allclose(np.load(tmp_path / "y.npy"), trainer.predict(X), atol=1e-6)


class Scaled(keras.Model):
    def __init__(self, scale=1.0, **kwargs):
        super().__init__(**kwargs)
        self.scale, self.dense = scale, layers.Dense(5)

    def call(self, x):
        return self.scale * self.dense(x)


class ScaledWithConfig(Scaled):
    def get_config(self):
        return {**super().get_config(), "scale": self.scale}


def test_a_model_that_would_lose_its_arguments_is_not_saved(tmp_path):
    trainer = jobs.trainer(model=lambda: Scaled(5.0), directory=tmp_path)
    with pytest.warns(samestep.SamestepWarning, match="Scaled.scale is 5.0 but loads as 1.0"):
        trainer.fit(DATA, verbose=False)
    with pytest.raises(samestep.InputError, match="get_config"):
        trainer.save(tmp_path / "other.keras")
    assert not list(tmp_path.glob("*.keras"))

    sound = jobs.trainer(model=lambda: ScaledWithConfig(5.0))
    sound.fit(DATA, verbose=False)
    sound.save(tmp_path / "sound.keras")
    with building.precision("float64"):  # Layers made in `__init__` take the policy of the day.
        custom = {"ScaledWithConfig": ScaledWithConfig}
        loaded = keras.saving.load_model(tmp_path / "sound.keras", custom)
    np.testing.assert_allclose(loaded(X), sound.predict(X), atol=1e-12)


def test_weights_set_between_calls_reach_every_device():
    trainer = jobs.trainer(devices=4)
    trainer.fit(DATA, verbose=False)
    trainer.model.set_weights([np.zeros_like(weight) for weight in trainer.model.get_weights()])
    assert trainer.evaluate(DATA)["loss"] == pytest.approx(np.log(jobs.CLASSES))
    assert not trainer.predict(X).any()
