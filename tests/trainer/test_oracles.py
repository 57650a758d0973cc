"""The trainer against things that share no code with it: NumPy, plain Keras and scikit-learn."""

import jobs
import keras
import numpy as np
import pytest
from keras import layers
from sklearn import metrics

from samestep.trainer.job import building


def softmax(logits):
    exponentials = np.exp(logits - logits.max(-1, keepdims=True))
    return exponentials / exponentials.sum(-1, keepdims=True)


def weights_of(trainer):
    return [weight.copy() for weight in trainer.model.get_weights()]


def assert_reaches(trainer, start, expected):
    start, expected = (np.concatenate([w.ravel() for w in ws]) for ws in (start, expected))
    assert jobs.drift(start, expected, jobs.flat(trainer.model)) <= 1e-9


@pytest.mark.parametrize(("devices", "micro_batches"), [(1, 1), (3, 1), (4, 3)])
def test_sgd_equals_numpy(devices, micro_batches):
    x, y = jobs.rows(19)
    sample_weights = np.random.default_rng(3).uniform(0, 2, 19)
    trainer = jobs.trainer(
        model=jobs.mlp(kernel_regularizer=keras.regularizers.L2(2**-6)),
        optimizer=lambda: keras.optimizers.SGD(0.125, global_clipnorm=0.5),
        devices=devices,
        micro_batches=micro_batches,
    )
    start, weights, clipped = weights_of(trainer), weights_of(trainer), 0
    trainer.fit((x, y, sample_weights), epochs=2, shuffle=False, verbose=False)

    for batch in [slice(i, i + 8) for i in (0, 8, 16)] * 2:
        w1, b1, w2, b2 = weights
        hidden = np.tanh(x[batch] @ w1 + b1)
        d_out = softmax(hidden @ w2 + b2) - np.eye(jobs.CLASSES)[y[batch]]
        d_out *= sample_weights[batch, None] / len(hidden)
        d_hidden = d_out @ w2.T * (1 - hidden**2)
        gradients = [
            x[batch].T @ d_hidden + w1 / 32,
            d_hidden.sum(0),
            hidden.T @ d_out,
            d_out.sum(0),
        ]
        norm = np.sqrt(sum((g**2).sum() for g in gradients))
        clipped += norm > 0.5
        weights = [
            w - 0.125 * g * min(1, 0.5 / norm) for w, g in zip(weights, gradients, strict=True)
        ]
    assert clipped
    assert_reaches(trainer, start, weights)


def test_repeated_tokens_are_summed_before_clipping_and_padding_is_not_counted():
    random = np.random.default_rng(0)
    x = random.integers(1, 4, (8, 6)) * (np.arange(6) < random.integers(1, 7, (8, 1)))
    y = random.integers(0, jobs.CLASSES, (8, 6))
    trainer = jobs.trainer(
        model=lambda: keras.Sequential(
            [keras.Input((6,), dtype="int32"), layers.Embedding(4, jobs.CLASSES, mask_zero=True)]
        ),
        optimizer=lambda: keras.optimizers.SGD(1.0, global_clipnorm=2**-5),
        devices=3,
        micro_batches=2,
    )
    (table,) = weights_of(trainer)
    loss = trainer.fit((x, y), verbose=False).history["loss"][0]

    real = x > 0
    gradient = np.zeros_like(table)
    np.add.at(
        gradient, x[real], (softmax(table[x[real]]) - np.eye(jobs.CLASSES)[y[real]]) / real.sum()
    )
    assert np.linalg.norm(gradient) > 2**-5
    assert_reaches(trainer, [table], [table - gradient * 2**-5 / np.linalg.norm(gradient)])
    assert loss == pytest.approx(metrics.log_loss(y[real], softmax(table[x[real]])), rel=1e-9)


def convnet(**norm):
    return lambda: keras.Sequential(
        [
            keras.Input((8, 8, 2)),
            layers.Conv2D(16, 3, padding="same", use_bias=False, kernel_constraint="unit_norm"),
            layers.BatchNormalization(**norm),
            layers.Activation("tanh"),
            layers.GlobalAveragePooling2D(),
            layers.Dense(jobs.CLASSES),
        ]
    )


def two_outputs():
    x = keras.Input((6,))
    hidden = layers.Dense(4, activation="tanh")(x)
    return keras.Model(
        x, [layers.Dense(5, name="kind")(hidden), layers.Dense(1, name="size")(hidden)]
    )


X, Y = jobs.rows(21)
WEIGHTS = np.random.default_rng(1).uniform(0, 2, 21)
SCHEDULE = keras.optimizers.schedules.CosineDecay(0.1, 5)
OPT = keras.optimizers
AS_IN_KERAS = {
    "batch norm": ({"model": convnet()}, jobs.rows(21, (8, 8, 2))),
    "batch norm under XLA, on another axis": (
        {"model": convnet(axis=1, scale=False), "jit_compile": True},
        jobs.rows(21, (8, 8, 2)),
    ),
    "adam, clipnorm": ({"optimizer": lambda: OPT.Adam(0.01, clipnorm=0.1)}, (X, Y)),
    "adamw, ema": ({"optimizer": lambda: OPT.AdamW(0.01, 0.1, use_ema=True)}, (X, Y)),
    "ema overwrites": (
        {"optimizer": lambda: OPT.RMSprop(0.01, use_ema=True, ema_overwrite_frequency=2)},
        (X, Y),
    ),
    "schedule, nesterov": (
        {"optimizer": lambda: OPT.SGD(SCHEDULE, 0.9, True, clipvalue=0.1)},
        (X, Y),
    ),
    "accumulation": ({"optimizer": lambda: OPT.Nadam(0.01, gradient_accumulation_steps=2)}, (X, Y)),
    "sample weights": ({}, (X, Y, WEIGHTS)),
    "mean of weights": (
        {"loss": lambda: jobs.logits_loss(reduction="mean_with_sample_weight")},
        (X, Y, WEIGHTS),
    ),
    "sum": ({"loss": lambda: jobs.logits_loss(reduction="sum")}, (X, Y)),
    "ignored class": ({"loss": lambda: jobs.logits_loss(ignore_class=2)}, (X, Y, WEIGHTS)),
    "class weights": ({"class_weight": {0: 4.0, 3: 0.5}}, (X, Y)),
    "two outputs": (
        {"model": two_outputs, "loss": lambda: {"kind": jobs.logits_loss(), "size": "mse"}},
        (X, {"kind": Y, "size": X[:, :1]}),
    ),
}


@pytest.mark.parametrize("case", AS_IN_KERAS)
def test_one_device_equals_plain_keras_fit(case):
    changes, data = AS_IN_KERAS[case]
    job = jobs.arguments(**{"loss": jobs.logits_loss, **changes})
    make_loss, fit = job.pop("loss"), {"class_weight": job.pop("class_weight", None)}
    fit |= {"epochs": 2, "shuffle": False, "verbose": False}
    trainer = jobs.trainer(loss=make_loss(), **job)
    start = weights_of(trainer)
    ours = trainer.fit(data, **fit).history

    with building.precision("float64"):
        model = job["model"]()
        model.set_weights(start)
        model.compile(job["optimizer"](), make_loss())
        given = dict(zip(("x", "y", "sample_weight"), data, strict=False))
        theirs = model.fit(**given, batch_size=8, **fit).history
    assert_reaches(trainer, start, model.get_weights())
    assert ours.keys() == theirs.keys()
    np.testing.assert_allclose(ours["loss"], theirs["loss"], rtol=1e-9)


def test_float32_batch_norm_keeps_its_precision_under_a_large_mean():
    x = (1000 + np.random.default_rng(0).normal(size=(64, 6))).astype(np.float32)
    trainer = jobs.trainer(
        model=lambda: keras.Sequential([keras.Input((6,)), layers.BatchNormalization(momentum=0)]),
        loss="mse",
        global_batch_size=64,
        precision="float32",
        devices=4,
    )
    trainer.fit((x, x), verbose=False)
    variance = trainer.model.layers[0].moving_variance.numpy()
    np.testing.assert_allclose(variance, x.astype(np.float64).var(0), rtol=1e-3)


def test_evaluate_is_exact_on_10001_rows():
    x, y = jobs.rows(10_001)
    results = []
    for devices in (1, 4):
        trainer = jobs.trainer(metrics=["accuracy"], global_batch_size=500, devices=devices)
        results.append(trainer.evaluate((x, y)))
        w1, b1, w2, b2 = trainer.model.get_weights()
        logits = np.tanh(x @ w1 + b1) @ w2 + b2
        np.testing.assert_allclose(trainer.predict(x), logits, atol=1e-12)
    expected = {
        "loss": metrics.log_loss(y, softmax(logits)),
        "accuracy": metrics.accuracy_score(y, logits.argmax(1)),
    }
    assert results == [pytest.approx(expected, rel=1e-12)] * 2


def test_metric_objects_match_scikit_learn():
    x, y = jobs.rows(101)
    y = y % 2
    trainer = jobs.trainer(
        model=lambda: keras.Sequential([layers.Dense(1, activation="sigmoid")]),
        loss="binary_crossentropy",
        metrics=lambda: [keras.metrics.Precision(name="p"), keras.metrics.Recall(name="r")],
        devices=3,
    )
    said = trainer.predict(x)[:, 0] > 0.5
    result = trainer.evaluate((x, y))
    assert result["p"] == pytest.approx(metrics.precision_score(y, said), rel=1e-12)
    assert result["r"] == pytest.approx(metrics.recall_score(y, said), rel=1e-12)
