import json

import jobs
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import samestep


def large_image_cnn():
    return keras.Sequential(
        [
            keras.Input((224, 224, 3)),
            layers.Conv2D(4, 7, 4, use_bias=False),
            layers.BatchNormalization(),
            layers.ReLU(),
            layers.MaxPooling2D(4),
            layers.Flatten(),
            layers.Dense(64, activation="relu"),
            layers.Dense(100, dtype="float32"),
        ]
    )


def test_mixed_precision_lowers_the_loss_as_float32_does():
    random = np.random.default_rng(0)
    data = random.normal(size=(4, 224, 224, 3)), random.integers(0, 100, 4)
    curves = {}
    for precision in ("float32", "mixed_float16", "mixed_bfloat16"):
        trainer = jobs.trainer(
            model=large_image_cnn,
            optimizer=lambda: keras.optimizers.SGD(0.002, momentum=0.9, global_clipnorm=5),
            global_batch_size=4,
            precision=precision,
            devices=2,
        )
        history = trainer.fit(data, steps=20, verbose=False).history
        assert {weight.dtype for weight in trainer.model.weights} == {"float32"}
        assert trainer.model.layers[0].compute_dtype == precision.removeprefix("mixed_")
        curves[precision] = [loss for loss in history["loss"] if np.isfinite(loss)]
    exact = curves.pop("float32")
    assert exact[-1] < exact[0] / 2
    for curve in curves.values():  # Steps skipped while the scale settles shift the curve.
        assert len(curve) >= 17
        np.testing.assert_allclose(curve, exact[: len(curve)], atol=0.05 * exact[0])


@pytest.mark.parametrize("scale", [1024, "dynamic"])
def test_clipping_comes_after_unscaling(scale):
    job = {"optimizer": lambda: keras.optimizers.SGD(0.1, global_clipnorm=0.1), "devices": 2}
    start, expected, _ = jobs.trained(jobs.rows(), **job)
    _, actual, _ = jobs.trained(jobs.rows(), loss_scale=scale, **job)
    assert jobs.drift(start, expected, actual) <= 1e-9


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.125)),
        lambda: keras.optimizers.SGD(0.125, loss_scale_factor=256.0),
    ],
)
def test_an_optimizers_own_scale_is_not_applied_twice(optimizer):
    start, expected, _ = jobs.trained(jobs.rows())
    _, actual, _ = jobs.trained(jobs.rows(), optimizer=optimizer)
    assert jobs.drift(start, expected, actual) <= 1e-9


def test_the_scale_saves_gradients_that_float16_would_lose():
    x, y = jobs.rows(8)
    moved = {}
    for scale in (1, 2**15):
        start, end, _ = jobs.trained(
            (x, y, np.full(8, 1e-8)),
            optimizer=lambda: keras.optimizers.SGD(1e6),
            precision="mixed_float16",
            loss_scale=scale,
        )
        moved[scale] = np.abs(end - start).max()
    assert moved[1] == 0
    assert moved[2**15] > 1e-3


def test_float16_overflow_on_the_last_replica_skips_the_step_on_all(tmp_path, capsys):
    x, y = jobs.rows(8)
    weights = np.r_[np.ones(7), 1e3]
    trainer = jobs.trainer(
        model=jobs.mlp(layers.BatchNormalization),
        precision="mixed_float16",
        devices=4,
        directory=tmp_path,
    )
    start = jobs.flat(trainer.model)
    history = trainer.fit((x, y, weights), steps=2, shuffle=False).history
    np.testing.assert_array_equal(jobs.flat(trainer.model), start)
    assert history["skipped_steps"] == [1, 2]
    assert "2 step(s) were skipped" in capsys.readouterr().err
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [(line["loss_scale"], line["skipped"]) for line in lines] == [
        (2**15, True),
        (2**14, True),
    ]

    trainer.fit((x, y, weights), steps=20, shuffle=False, verbose=False)
    assert np.isfinite(jobs.flat(trainer.model)).all()
    assert int(trainer.optimizer.iterations) > 5


def test_the_scale_grows_after_good_steps(tmp_path):
    def optimizer():
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(), 4.0, 2)

    jobs.trainer(optimizer=optimizer, directory=tmp_path).fit(jobs.rows(40), verbose=False)
    lines = (tmp_path / "metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["loss_scale"] for line in lines] == [4, 4, 8, 8, 16]


class Spoils(layers.Layer):
    """Gives NaN once its fuse has been lit."""

    def build(self, _):
        self.fuse = self.add_weight((), "ones", trainable=False)

    def call(self, x):
        return x * tf.sqrt(self.fuse)


def test_a_loss_that_stays_non_finite_names_the_step_and_layer_and_keeps_the_checkpoint(tmp_path):
    model = jobs.mlp(lambda: Spoils(name="culprit"))
    trainer = jobs.trainer(model=model, devices=2, directory=tmp_path, checkpoint_every=2)

    def light(epoch, _):
        trainer.model.get_layer("culprit").fuse.assign(-1 if epoch else 1)

    with pytest.raises(samestep.SamestepError, match=r"since step 4; .*culprit \(Spoils\)"):
        trainer.fit(jobs.rows(), epochs=9, callbacks=[keras.callbacks.LambdaCallback(light)])
    assert max(path.name for path in (tmp_path / "checkpoints").iterdir()) == "step-000000003.npz"
    assert np.isfinite(jobs.trainer(model=model, directory=tmp_path).predict(jobs.rows()[0])).all()


def test_nan_in_the_data_is_named_even_in_a_short_run():
    x, y = jobs.rows(8)
    x[5, 2] = np.nan
    with pytest.raises(samestep.SamestepError, match="Row 5 of the data holds NaN"):
        jobs.trainer().fit((x, y), epochs=2, verbose=False)
