"""Scripts that are put together from parts at random, killed, edited or not, and run again.

The end must be that of an unbroken run of the final script: under plain Python if the script seeds
itself, and otherwise under `samestep run --seed` with no run folder.
"""

import json
import random
import signal
import textwrap
from dataclasses import dataclass, replace

import forked_scripts
import numpy as np

START = """\
import json, os
import numpy as np, tensorflow as tf
import {library} as keras
keras.backend.set_floatx("float64")
keras.mixed_precision.set_global_policy("float64")
layers, results = keras.layers, []
{seed}
numbers = np.random.default_rng(0)
X = numbers.normal(size=(23, 4))
Y = X[:, :1] * X[:, 1:2]
{data_edit}

class Noise(layers.Layer):
    def call(self, x):
        return x + tf.random.normal(tf.shape(x), stddev=0.1, dtype=x.dtype)

def network(is_random=True):
    middle = [layers.BatchNormalization()] + ([layers.Dropout(0.2), Noise()] if is_random else [])
    return keras.Sequential([keras.Input((4,)), layers.Dense(5, "tanh"), *middle, layers.Dense(1)])

class Batches(keras.utils.Sequence):
    def __init__(self):
        super().__init__()
        self.numbers, self.order = np.random.default_rng(1), np.arange(23)
    def __len__(self):
        return 3
    def __getitem__(self, i):
        rows = self.order[8 * i : 8 * i + 8]
        return X[rows] + self.numbers.normal(size=4) / 10, Y[rows]
    def on_epoch_end(self):
        self.numbers.shuffle(self.order)

def generate():
    numbers = np.random.default_rng(2)
    while True:
        rows = numbers.integers(0, 23, 8)
        yield X[rows], Y[rows]

def rows():
    return tf.data.Dataset.from_tensor_slices((X, Y))

def jitter(x, y):
    return x + tf.random.uniform([4], -0.1, 0.1, x.dtype), y

def report(*models):
    results.extend(float(x) for model in models for w in model.get_weights() for x in np.ravel(w))
"""
DATA = {
    "arrays": "X, Y, batch_size=8",
    "dataset": "rows().shuffle(23).map(jitter).batch(8).prefetch(1)",
    "endless": "rows().shuffle(9).repeat().batch(8), steps_per_epoch=2",
    "cached": "rows().cache().shuffle(23).batch(8)",
    "filtered": "rows().shuffle(23).filter(lambda x, y: x[0] > -1).batch(8)",
    "sequence": "Batches()",
    "generator": "generate(), steps_per_epoch=3",
}
VALIDATION = ["", "validation_data=(X, Y), ", "validation_data=rows().shuffle(23).batch(12), "]
CALLBACKS = {
    "schedule": """
        callbacks.append(keras.callbacks.LearningRateScheduler(
            lambda epoch, rate: float(rate) * ({decay} if epoch >= 2 else 1.0)))""",
    "plateau": """
        callbacks.append(keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=9))""",
    "early": """
        callbacks.append(keras.callbacks.EarlyStopping(
            "loss", patience=2, mode="max", restore_best_weights=True))""",
    "weight": """
        callbacks.append(keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_: beta.assign_add(0.25)))""",
    "average": """
        class Average(keras.callbacks.Callback):
            def on_train_begin(self, logs=None):
                self.other = network()
            def on_train_batch_end(self, batch, logs=None):
                for a, b in zip(self.other.trainable_weights, self.model.trainable_weights):
                    a.assign(0.5 * a + 0.5 * b)
            def on_train_end(self, logs=None):
                report(self.other)
        callbacks.append(Average())""",
    "list": """
        callbacks.append(keras.callbacks.LambdaCallback(
            on_epoch_end=lambda epoch, logs: results.append(float(logs["loss"]))))""",
    "best": """
        callbacks.append(keras.callbacks.ModelCheckpoint(
            "best.weights.h5", "loss", save_best_only=True, save_weights_only=True))
        afterwards.append(lambda: model.load_weights("best.weights.h5"))""",
    "csv": """
        callbacks.append(keras.callbacks.CSVLogger("log.csv"))
        afterwards.append(lambda: results.extend(
            float(line.split(",")[0]) for line in open("log.csv").readlines()[1:]))""",
    "backup": """
        callbacks.append(keras.callbacks.BackupAndRestore("backup{number}"))""",
}
FIT = """
model, beta = network(), tf.Variable(0.0, False, dtype="float64")
loss = lambda y, p: (y - p) ** 2 + beta * p**2
model.compile(keras.optimizers.Adam({rate}), loss, metrics=["mae"])
callbacks, afterwards = [], []
{callbacks}
history = model.fit({data}, {validation}epochs={epochs}, callbacks=callbacks, verbose=0).history
for action in afterwards:
    action()
results.extend([*history["mae"], *history.get("val_loss", []), float(beta)])
report(model)
"""
STAGES = {
    "fit": FIT,
    "two phases": FIT
    + """
model._training_state = None  # tf_keras's BackupAndRestore deletes it, and the next `fit` fails.
model.layers[0].trainable = False
model.compile(keras.optimizers.SGD({rate}, momentum=0.5), "mse")
model.fit({data}, epochs={epochs} + 2, initial_epoch={epochs}, verbose=0)
report(model)
""",
    "short fits": """
model = network()
model.compile(keras.optimizers.Adam({rate}), "mse")
for turn in range({epochs} + 3):
    model.optimizer.learning_rate.assign({rate} * ({decay} if turn >= 2 else 1.0))
    results.extend(model.fit({data}, verbose=0).history["loss"])
    results.append(model.evaluate(X, Y, verbose=0))
report(model)
""",
    "folds": """
for fold in range(3):
    if not os.path.exists(name := f"fold{number}-{{fold}}.json"):
        {reseed}
        model, held = network(), np.arange(23) % 3 == fold
        model.compile(keras.optimizers.Adam({rate}), "mse")
        model.fit(X[~held], Y[~held], batch_size=8, epochs=2, verbose=0)
        with open(name, "w") as file:
            json.dump(model.evaluate(X[held], Y[held], verbose=0), file)
    results.append(json.load(open(name)))
{reseed_after}
""",
    "on batch": """
model = network()
model.compile(keras.optimizers.Adam({rate}), "mse")
for epoch in range({epochs}):
    for x, y in rows().shuffle(23).batch(8):
        results.append(float(model.train_on_batch(x, y)))
    results.append(float(model.test_on_batch(X, Y)))
report(model)
""",
    "function": """
model, optimizer, mean = network(), keras.optimizers.Adam({rate}), keras.metrics.Mean()
@tf.function
def step(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x, training=True) - y) ** 2)
    weights = model.trainable_weights
    optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights))
    mean.update_state(loss)
    return loss
for epoch in range({epochs}):
    mean.reset_state()
    optimizer.learning_rate.assign({rate} * ({decay} if epoch >= 2 else 1.0))
    results.extend(float(step(x, y)) for x, y in rows().shuffle(23).batch(8))
    results.extend([float(mean.result()), float(model(X)[0, 0])])
report(model)
""",
    "initial epoch": """
model, name = network(is_random=False), "own{number}-{{epoch}}.weights.h5"
model.compile(keras.optimizers.SGD({rate}), "mse")
done = max((epoch for epoch in range(99) if os.path.exists(name.format(epoch=epoch))), default=0)
if done:
    model.load_weights(name.format(epoch=done))
saving = [keras.callbacks.ModelCheckpoint(name, save_weights_only=True)]
options = {{"callbacks": saving, "shuffle": False, "verbose": 0}}
model.fit(X, Y, batch_size=8, epochs={epochs}, initial_epoch=done, **options)
report(model)
""",
    "manager": """
w, done = tf.Variable(np.zeros((4, 1))), tf.Variable(0)
manager = tf.train.CheckpointManager(tf.train.Checkpoint(w=w, done=done), "own{number}", 1)
manager.restore_or_initialize()
@tf.function
def step(x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((x @ w - y) ** 2)
    w.assign_sub({rate} * tape.gradient(loss, w))
    done.assign_add(1)
    return loss
while done < 3 * {epochs}:
    step(X[int(done) :][:8], Y[int(done) :][:8])
    if done % 3 == 0:
        manager.save()
results.extend(w.numpy().ravel().tolist())
""",
}
# What the script itself has kept of an earlier run outlives an edit, under plain Python too.
KEEP_THEIR_OWN = ("folds", "initial epoch", "manager", "backup")
EDITS = {
    "nothing": {},
    "a comment and a print": {"remark": "# A remark.\nprint('Starting.')\n"},
    "more epochs": {"epochs": 6},
    "fewer epochs": {"epochs": 3},
    "the learning rate": {"rate": 0.02},
    "the schedule": {"decay": 0.25},
    "the last row": {"data_edit": "Y[-1] += 1"},
}


@dataclass(frozen=True)
class Script:
    library: str
    is_seeded: bool
    stages: tuple  # Of a name in STAGES, one in DATA, an entry of VALIDATION, and CALLBACKS' names.
    rate: float = 0.05
    epochs: int = 4
    decay: float = 0.5
    data_edit: str = ""
    remark: str = ""

    def text(self):
        seed = "keras.utils.set_random_seed({})".format if self.is_seeded else lambda _: "pass"
        parts = [self.remark, START.format(**vars(self), seed=seed(5))]
        for number, (stage, data, validation, names) in enumerate(self.stages):
            own = vars(self) | {"number": number, "data": DATA[data], "validation": validation}
            own |= {"reseed": seed("fold"), "reseed_after": seed(6)}
            callbacks = "".join(textwrap.dedent(CALLBACKS[name]).format(**own) for name in names)
            parts.append(STAGES[stage].format(**own, callbacks=callbacks))
        return "".join([*parts, "print(json.dumps(results))\n"])

    def __str__(self):
        stages = (
            f"{stage} ({', '.join([data, *names])})" if "{data}" in STAGES[stage] else stage
            for stage, data, _, names in self.stages
        )
        return f"{self.library}, {'seeded' if self.is_seeded else 'unseeded'}, {' + '.join(stages)}"


def draw(choices):
    def stage():
        name = choices.choice([*STAGES, "fit", "fit"])
        names = choices.sample(list(CALLBACKS), choices.randint(1, 3))
        data, validation = choices.choice(list(DATA)), choices.choice(VALIDATION)
        return name, data, validation, tuple(names if "{callbacks}" in STAGES[name] else ())

    stages = tuple(stage() for _ in range(choices.choice([1, 1, 2])))
    return Script(choices.choice(["keras", "tf_keras"]), choices.random() < 0.5, stages)


def trial(folder, seed):
    """Return the case in words, and what is wrong with its end, if anything is."""
    choices = random.Random(seed)
    script = draw(choices)
    names = {name for stage, _, _, own in script.stages for name in (stage, *own)}
    edit = choices.choice(
        list(EDITS)[: 3 if names & set(KEEP_THEIR_OWN) else None] + ["nothing"] * 2
    )
    final = replace(script, **EDITS[edit]).text()
    number = choices.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
    step = choices.randint(2, 11 * len(script.stages))

    def attempt(text, **how):
        words = "run", "--out", "run", "--devices", choices.randint(1, 3), "train.py"
        return forked_scripts.run(folder / "broken", text, *words, **how)

    first, second = attempt(script.text(), stop=(step, number)), attempt(final)
    stored = json.loads((folder / "broken/run/run.json").read_text())["job"]["seed"]
    words = () if script.is_seeded else ("run", "--seed", stored, "train.py")
    unbroken = forked_scripts.run(folder / "unbroken", final, *words)
    story = (
        f"{script}; {number.name} after {first.steps} steps, edited: {edit}; "
        f"{second.steps} steps more"
    )
    if first.code not in (0, -signal.SIGKILL if number == signal.SIGKILL else 128 + number):
        return story, f"the first run ended with {first.code}: {first.stderr[-1500:]}"
    if second.code:
        return story, f"the second run failed: {second.stderr[-1500:]}"
    ours, theirs = second.result, unbroken.result
    tolerance = 1e-6 if script.is_seeded else 1e-9
    if len(ours) != len(theirs) or not np.allclose(ours, theirs, tolerance, tolerance):
        return story, f"the results differ\n{second.said}"
    steps = [
        json.loads(x)["step"]
        for x in (folder / "broken/run/metrics.jsonl").read_text().splitlines()
    ]
    if steps != list(range(1, len(steps) + 1)):
        return story, f"the log has the steps {steps}"
    # A signal loses no step, so that the two runs have computed as many as the log has.
    is_saved = number != signal.SIGKILL and edit in ("nothing", "a comment and a print")
    if is_saved and "manager" not in names and first.steps + second.steps != len(steps):
        return (
            story,
            f"{first.steps} + {second.steps} steps were computed for {len(steps)}\n{second.said}",
        )
    return story, None
