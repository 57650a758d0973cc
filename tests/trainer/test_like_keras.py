"""What a Keras user expects of `fit`, against Keras itself and against NumPy."""

import contextlib
import functools
import json

import jobs
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import samestep
from samestep.trainer.job import building

X, Y = DATA = jobs.rows(21)
QUIET = {"shuffle": False, "verbose": False}


def assert_as_in_keras(
    data, *, model, optimizer=lambda: keras.optimizers.SGD(0.125), fit=None, devices=3, **compiled
):
    """`data` is a function, and so may each argument of `compile` be."""

    def arguments():
        return {name: one() if callable(one) else one for name, one in compiled.items()}

    trainer = jobs.trainer(
        model=model, optimizer=optimizer, devices=devices, **{"loss": None} | arguments()
    )
    trainer.fit(data(), steps=0, **QUIET, **(fit or {}))
    start, weights = jobs.flat(trainer.model), trainer.model.get_weights()
    ours = trainer.fit(data(), epochs=2, **QUIET, **(fit or {})).history
    with building.precision("float64"):
        stock, given = model(), data()
        if not stock.built:
            stock(X)
        stock.set_weights(weights)
        if optimizer:
            stock.compile(optimizer(), run_eagerly=True, **arguments())
        given = (
            dict(zip(("x", "y", "sample_weight"), given, strict=False), batch_size=8)
            if isinstance(given, tuple)
            else {"x": given}
        )
        theirs = stock.fit(**given, epochs=2, **QUIET, **(fit or {})).history
    assert jobs.drift(start, jobs.flat(stock), jobs.flat(trainer.model)) <= 1e-9
    assert ours == {name: pytest.approx(values, rel=1e-9) for name, values in theirs.items()}


def several_outputs(random):
    """A model with one to three outputs, and targets, losses, metrics and weights in some form."""
    names = list(random.permutation(["size", "age", "price"])[: random.integers(1, 4)])
    shape = random.choice(["list", "tuple", "dict", "nested"])
    functional = shape != "nested" and random.random() < 0.6

    def arranged(values, form):
        if form == "dict":
            return {name: values[name] for name in random.permutation(names)}
        if form == "nested":
            return (
                {"first": values[names[0]], "rest": [values[name] for name in names[1:]]}
                if names[1:]
                else {"first": values[names[0]]}
            )
        return {"list": list, "tuple": tuple}[form](values[name] for name in names)

    class Heads(keras.Model):
        def __init__(self):
            super().__init__()
            self.heads = [layers.Dense(1, name=name) for name in names]

        def call(self, x):
            return arranged({head.name: head(x) for head in self.heads}, shape)

    def model():
        if not functional:
            return Heads()
        x = keras.Input((6,))
        return keras.Model(
            x, arranged({name: layers.Dense(1, name=name)(x) for name in names}, shape)
        )

    def some_form(values, *more):
        forms = [shape, *(["dict"] if functional else []), *more]
        return arranged(values, random.choice(forms))

    targets = some_form({name: X[:, i : i + 1] + 3 * i for i, name in enumerate(names)})
    losses = dict(zip(names, ["mse", "mae", "huber"], strict=False))
    compiled = {"loss": "mse" if random.random() < 0.2 else some_form(losses, "list")}
    if not isinstance(compiled["loss"], str) and random.random() < 0.5:
        compiled["loss_weights"] = keras.tree.map_structure(
            lambda loss: len(loss) + (loss == "mae") / 4, compiled["loss"]
        )
    metrics = {name: [kind] for name, kind in zip(names, ["mae", "mse", "msle"], strict=False)}
    if shape != "nested":
        compiled[random.choice(["metrics", "weighted_metrics"])] = some_form(metrics, "list")
    weights = [
        (),
        (random.uniform(0, 2, 21),),
        (keras.tree.map_structure(lambda _: random.uniform(0, 2, 21), targets),),
    ]
    return model, (X, targets, *weights[random.integers(3)]), compiled


def keras_takes(model, data, compiled):
    try:
        with building.precision("float64"):
            stock = model()
            stock.compile("sgd", run_eagerly=True, **compiled)
            stock.test_on_batch(*data)
    except (ValueError, KeyError, TypeError, IndexError):
        return False
    return True


@pytest.mark.parametrize(
    "seed", [*range(8), *(pytest.param(s, marks=pytest.mark.slow) for s in range(8, 40))]
)
def test_outputs_are_paired_with_targets_losses_metrics_and_weights_as_keras_pairs_them(seed):
    random = np.random.default_rng(seed)
    jobs_drawn = (several_outputs(random) for _ in range(20))
    model, data, compiled = next(job for job in jobs_drawn if keras_takes(*job))
    assert_as_in_keras(lambda: data, model=model, devices=2, **compiled)


@pytest.mark.filterwarnings("ignore:Gradients do not exist", "ignore:.*has no gradient for")
def test_an_output_with_no_loss():
    def model():
        x = keras.Input((6,))
        return keras.Model(x, {"size": layers.Dense(1)(x), "spare": layers.Dense(2)(x)})

    assert_as_in_keras(
        lambda: (X, {"size": X[:, :1], "spare": X[:, :2]}),
        model=model,
        loss={"size": "mse", "spare": None},
    )


def dice(y, p):
    return 2 * ops.sum(y * p) / (ops.sum(y) + ops.sum(p))


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_losses_layers_and_metrics_whose_rows_mix(micro_batches, monkeypatch):
    class Centre(layers.Layer):
        def call(self, x):
            return x - ops.max(x, axis=0) * ops.roll(x, 1, axis=0)

    def model():
        return keras.Sequential(
            [keras.Input((6,)), layers.Dense(4), Centre(), layers.Dense(1, "sigmoid")]
        )

    arguments = jobs.arguments
    monkeypatch.setattr(
        jobs, "arguments", lambda **job: arguments(micro_batches=micro_batches, **job)
    )
    metrics = lambda: [dice, keras.metrics.PearsonCorrelation(axis=0)]  # noqa: E731
    assert_as_in_keras(
        lambda: (X, Y[:, None] % 2 * 1.0),
        model=model,
        loss=lambda: keras.losses.Dice(),
        metrics=metrics,
    )


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, i):
        return X[8 * i : 8 * i + 8], Y[8 * i : 8 * i + 8]


def dataset():
    return tf.data.Dataset.from_tensor_slices(DATA)


@pytest.mark.parametrize(
    ("data", "fit"),
    [
        (lambda: dataset().batch(8), {}),
        (lambda: dataset().batch(5, drop_remainder=True).prefetch(1), {}),
        (Batches, {}),
        (lambda: dataset().batch(8).repeat(), {"steps_per_epoch": 2}),
    ],
)
def test_data_that_is_already_in_batches(data, fit):
    assert_as_in_keras(data, model=jobs.mlp(), loss=jobs.logits_loss, fit=fit)


def test_padded_batches_are_traced_twice_at_most():
    rows = tf.data.Dataset.range(1, 22).map(lambda n: (tf.range(n) % 5, n % 5))
    model = lambda: keras.Sequential([layers.Embedding(5, 5), layers.GlobalAveragePooling1D()])  # noqa: E731
    trainer = jobs.trainer(model=model, global_batch_size=None, devices=2)
    trainer.fit(rows.padded_batch(4), **QUIET)
    assert len(trainer._steps._traced["train"]) == 2


@pytest.mark.parametrize(
    "data", [lambda: DATA, lambda: dataset().filter(lambda *_: True), lambda: dataset().repeat()]
)
def test_steps_per_epoch_cuts_one_stream_of_batches_into_epochs_that_resume(data, tmp_path):
    with (
        pytest.warns(samestep.SamestepWarning, match="no epoch will")
        if data_never_ends(data())
        else contextlib.nullcontext()
    ):
        start, expected, _ = jobs.trained(data(), {"steps": 8, "shuffle": False})
    fit = {
        "epochs": 4,
        "steps_per_epoch": 2,
        "validation": dataset().repeat(),
        "validation_steps": 1,
        **QUIET,
    }
    for stop_after in (5, None):
        trainer = jobs.trainer(directory=tmp_path)
        history = trainer.fit(data(), stop_after=stop_after, **fit).history
    assert jobs.drift(start, expected, jobs.flat(trainer.model)) <= 1e-9
    assert len(history["val_loss"]) == 4
    assert history["val_loss"][-1] == pytest.approx(trainer.evaluate((X[:8], Y[:8]))["loss"])


def data_never_ends(data):
    return isinstance(data, tf.data.Dataset) and data.cardinality() == tf.data.INFINITE_CARDINALITY


class OwnLoss(keras.Sequential):
    def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
        return ops.std(y_pred - x[:, :1])


class TwoPlayers(keras.Model):
    """It is compiled by its factory, with two optimizers, as Keras's GAN examples are."""

    def __init__(self):
        super().__init__()
        self.players = [keras.Sequential([keras.Input((6,)), layers.Dense(6)]) for _ in range(2)]
        self.first, self.second = keras.optimizers.Adam(0.01), keras.optimizers.SGD(0.125)
        self.tracker, self.built = keras.metrics.Mean(name="gap"), True
        self.compile()

    def train_step(self, data):
        for optimizer, player in zip((self.first, self.second), self.players, strict=True):
            with tf.GradientTape() as tape:
                gap = ops.mean(ops.square(self.players[1](self.players[0](data[0])) - data[0]))
            optimizer.apply_gradients(
                zip(tape.gradient(gap, player.weights), player.weights, strict=True)
            )
        self.tracker.update_state(gap)
        return {"gap": self.tracker.result()}


def test_a_models_own_compute_loss():
    assert_as_in_keras(lambda: DATA, model=lambda: OwnLoss([keras.Input((6,)), layers.Dense(1)]))


def test_a_models_own_train_step():
    assert_as_in_keras(lambda: DATA, model=TwoPlayers, optimizer=None)


def test_batch_norm_in_an_rnn_cell_and_a_grouped_convolution():
    class Cell(layers.Layer):
        state_size = 3

        def build(self, shape):
            self.dense, self.norm = layers.Dense(3), layers.BatchNormalization()
            self.dense.build((None, shape[-1] + 3))
            self.norm.build((None, 3))

        def call(self, x, states, training=False):
            state = ops.tanh(
                self.norm(self.dense(ops.concatenate([x, states[0]], -1)), training=training)
            )
            return state, [state]

    def model():
        front = [keras.Input((6,)), layers.Reshape((3, 2)), layers.Conv1D(4, 1, groups=2)]
        return keras.Sequential([*front, layers.RNN(Cell()), layers.Dense(5)])

    assert_as_in_keras(lambda: DATA, model=model, loss=jobs.logits_loss, devices=2)


def test_a_tensor_array_that_cannot_be_split_is_kept_whole():
    class Concatenated(layers.Layer):
        def call(self, x):
            halves = tf.TensorArray(x.dtype, 2).write(0, x).write(1, tf.sin(x)).concat()
            return tf.reshape(halves, [-1, 12])

    def model():
        return keras.Sequential([keras.Input((6,)), Concatenated(), layers.Dense(5)])

    assert_as_in_keras(lambda: DATA, model=model, loss=jobs.logits_loss)


class Extremes(layers.Layer):
    def build(self, _):
        self.least = self.add_weight((), keras.initializers.Constant(np.inf), trainable=False)
        self.most = self.add_weight((), keras.initializers.Constant(-1e30), trainable=False)
        self.calls = self.add_weight((), "zeros", "int64", trainable=False)
        self.average = self.add_weight((), "ones", trainable=False)

    def call(self, x, training=False):
        if training:
            self.least.assign(ops.minimum(self.least, ops.min(x)))
            self.most.assign(ops.maximum(self.most, ops.max(x)))
            self.calls.assign_add(1)
            self.average.assign(self.average * 0.75)
        return x


def test_assignments_are_made_once_a_step_and_exactly():
    model = lambda: keras.Sequential([keras.Input((6,)), Extremes(), layers.Dense(5)])  # noqa: E731
    trainer = jobs.trainer(model=model, devices=2, micro_batches=2)
    trainer.fit(DATA, **QUIET)
    assert trainer.model.layers[0].get_weights() == [X.min(), X.max(), 3, 0.75**3]


def test_names_that_collide_are_all_reported_apart(tmp_path):
    def step(model, x, _):
        for value, tracker in enumerate(model.layers[0].trackers, 1):
            tracker.update_state(value)
        ones = tf.ones_like(x)
        return {"loss": model(x) ** 2, "step": 7 * ones, "epoch": 8 * ones, "skipped": 9 * ones}

    def model():
        return keras.Sequential([keras.Input((6,)), Holder(1)])

    class Holder(layers.Dense):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.trackers = [keras.metrics.Mean(name=name) for name in ("loss", "size", "size")]

    trainer = jobs.trainer(
        model=model, step=step, optimizer=lambda: keras.optimizers.SGD(0.0), directory=tmp_path
    )
    history = {name: values[0] for name, values in trainer.fit(X, **QUIET).history.items()}
    loss = np.mean(trainer.predict(X) ** 2)
    assert history == pytest.approx(
        {"loss": loss, "step": 7, "epoch": 8, "skipped": 9, "loss_1": 1, "size": 2, "size_1": 3}
    )
    first = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[0])
    assert [first.get(name) for name in ("step", "epoch", "skipped")] == [1, 1, None]
    assert [first[name] for name in ("step_1", "epoch_1", "skipped_1")] == [7, 8, 9]


class Halve(keras.callbacks.Callback):
    def on_train_end(self, logs=None):
        self.model.set_weights([weight / 2 for weight in self.model.get_weights()])


@pytest.mark.parametrize(
    ("options", "callback"),
    [
        ({"use_ema": True}, keras.callbacks.Callback),
        (
            {},
            lambda: keras.callbacks.EarlyStopping(
                mode="max", patience=1, restore_best_weights=True
            ),
        ),
        ({}, Halve),
    ],
)
def test_a_finished_run_opens_with_the_weights_that_it_ended_with(options, callback, tmp_path):
    def opened():
        return jobs.trainer(
            optimizer=lambda: keras.optimizers.SGD(0.125, **options), directory=tmp_path
        )

    def fitted(trainer):
        trainer.fit(DATA, validation=DATA, epochs=3, callbacks=[callback()], **QUIET)
        return trainer

    first = fitted(opened())
    expected = first.predict(X)
    for trainer in (opened(), fitted(opened()), fitted(first)):
        np.testing.assert_array_equal(trainer.predict(X), expected)
    np.testing.assert_allclose(
        keras.saving.load_model(tmp_path / "model.keras")(X), expected, atol=1e-12
    )


def test_terminate_on_nan_stops_at_a_loss_that_is_not_finite_and_not_at_an_overflow():
    def steps_taken(y):
        trainer = jobs.trainer(model=jobs.mlp(), loss="mse", precision="mixed_float16")
        seen, guard = [], keras.callbacks.TerminateOnNaN()
        watch = keras.callbacks.LambdaCallback(on_train_batch_end=lambda _, logs: seen.append(logs))
        trainer.fit((X, y), epochs=4, callbacks=[guard, watch], **QUIET)
        assert seen[0]["skipped_steps"] == 1
        return len(seen)

    targets = np.full((21, 5), 9.0)
    assert steps_taken(targets) == 12
    targets[-1] = np.nan
    assert steps_taken(targets) == 3


def test_callbacks_get_the_calls_that_keras_makes():
    class Witness(keras.callbacks.Callback):
        def __init__(self):
            self.seen = []
            for hook in dir(self):
                if hook.startswith(("on_train", "on_test", "on_epoch")):
                    setattr(self, hook, functools.partial(self.note, hook))

        def note(self, hook, *args, **_):
            self.seen.append([hook, *(arg for arg in args if isinstance(arg, int))])
            if self.seen.count(["on_train_batch_end", 1]) == 2:
                self.model.stop_training = True
            if hook == "on_epoch_end":
                loss = self.model.evaluate(X, Y, verbose=0)
                assert loss == pytest.approx(args[1]["val_loss"], rel=1e-5)
            if hook == "on_train_end":
                assert len(self.model.history.history["loss"]) == 2

    ours, theirs, stock = Witness(), Witness(), jobs.mlp()()
    jobs.trainer(devices=2, precision="float32").fit(
        DATA, validation=DATA, epochs=3, callbacks=[ours], **QUIET
    )
    stock.compile("sgd", jobs.logits_loss())
    stock.fit(X, Y, 8, 3, validation_data=DATA, callbacks=[theirs], **QUIET)
    assert ours.seen == theirs.seen
