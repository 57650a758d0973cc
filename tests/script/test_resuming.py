"""With `--out`, a script ends as it would have ended without it, unbroken."""

import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import forked_scripts
import killed_scripts
import numpy as np
import pytest
from commands import as_json

slow = pytest.mark.slow
OUT = "run", "--out", "run", "train.py"
START = """\
import json, os
import keras, numpy as np, tensorflow as tf
keras.config.set_floatx("float64")
keras.config.set_dtype_policy("float64")
X = np.linspace(-1, 1, 32).reshape(16, 2)
Y = X[:, :1] * 3
def build(rate=0.05):
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dropout(0.1), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Adam(rate), "mse")
    return model
def flat(model):
    return [float(x) for weight in model.get_weights() for x in weight.ravel()]
"""
SEEDED = START + "keras.utils.set_random_seed(1)\n"
FIT = "model = build()\nmodel.fit(X, Y, batch_size=4, epochs=3, verbose=0)\n"
END = "print(json.dumps(flat(model)))\n"


@pytest.fixture
def run(tmp_path):
    def run(script, *words, folder="", **how):
        return forked_scripts.run(tmp_path / folder, textwrap.dedent(script), *words, **how)

    return run


def logged(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def assert_like_plain_python(run, ended, script):
    np.testing.assert_allclose(ended.result, run(script, folder="plain").result, rtol=1e-6)


@pytest.mark.parametrize(
    "seed", [3, 8, *(pytest.param(n, marks=slow) for n in (33, *range(100, 112)))]
)
def test_scripts_of_random_parts_end_as_unbroken_ones(tmp_path, seed):
    story, problem = killed_scripts.trial(tmp_path, seed)
    assert problem is None, story


def test_other_settings_train_anew_and_the_first_job_is_kept(run, tmp_path):
    script = SEEDED + FIT + END
    first, edited = run(script, *OUT), run(script.replace("build()", "build(0.2)"), *OUT)
    assert "differs from job 1 in: optimizer.learning_rate (0.05 there, 0.2 now)" in edited.said
    assert (edited.steps, len(logged(tmp_path / "run"))) == (12, 12)
    assert edited.result != first.result

    again = run("# A comment.\n" + script, *OUT)
    assert (again.result, again.steps) == (first.result, 0)
    assert "job 1, a `fit` of 3 epochs, is finished" in again.said
    lines = logged(tmp_path / "run")
    assert {line["job"] for line in lines} == {1}
    assert {"loss", "learning_rate", "gradient_norm", "weights_sha256"} <= set(lines[-1])
    assert {"model.keras", "report.html", "tensorboard"} <= {
        path.name for path in (tmp_path / "run").iterdir()
    }


FOLDS = (
    START
    + """
for fold in range(3):
    if not os.path.exists(f"{fold}.json"):
        model = build()
        model.fit(X, Y, batch_size=4, epochs=2, verbose=0)
        json.dump(flat(model), open(f"{fold}.json", "w"))
print(json.dumps([json.load(open(f"{fold}.json")) for fold in range(3)]))
"""
)


def test_an_ensemble_that_skips_its_finished_members_gets_no_copies(run):
    words = "run", "--seed", 4, *OUT[1:]
    stopped = run(FOLDS, *words, stop=(10, signal.SIGTERM))
    resumed = run(FOLDS, *OUT)
    assert (stopped.code, stopped.steps + resumed.steps) == (143, 24)
    assert resumed.result == run(FOLDS, "run", "--seed", 4, "train.py", folder="unbroken").result
    assert len({tuple(weights) for weights in resumed.result}) == 3


@slow
def test_each_new_folder_and_fresh_get_a_new_seed_and_keep_the_old_job(run, tmp_path):
    script = START + FIT + END
    first, other = run(script, *OUT), run(script, *OUT, folder="other")
    assert run(script, *OUT).result == first.result
    fresh = run(script, "run", "--fresh", *OUT[1:])
    assert len({tuple(one.result) for one in (first, other, fresh)}) == 3
    seed = json.loads((tmp_path / "run/run.json").read_text())["job"]["seed"]
    assert f"the seed is {seed}" in fresh.said
    assert run(script, *OUT).result == fresh.result
    assert list((tmp_path / "run/checkpoints/job-1").glob("*.npz"))
    by_variable = run(script, "run", "train.py", environment={"SAMESTEP_SEED": str(seed)})
    assert by_variable.result == fresh.result


def test_a_loop_over_temporary_paths_has_the_same_seeds_in_each_run(run):
    script = (
        START
        + """
import tempfile
from tempfile import mkstemp
folder, file = tempfile.TemporaryDirectory(prefix="data"), tempfile.NamedTemporaryFile()
paths = [f"{folder.name}/fold-{i}.csv" for i in range(int(os.environ["FIRST"]), 2)]
results = []
for path in [*paths, folder.name, file.name, mkstemp(".csv", dir=".")[1]]:
    results.append(flat(build()))
print(json.dumps(results))
"""
    )
    first, again = (
        run(script, "run", "--seed", 1, "train.py", environment={"FIRST": fold}).result
        for fold in "01"
    )
    assert again == first[1:]
    assert len(set(map(tuple, first))) == 5


@slow
def test_the_gradient_norm_is_that_of_numpy(run, tmp_path):
    script = (
        START
        + """
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="zeros")])
model.compile(keras.optimizers.SGD(clipnorm=0.01), "mse")
model.fit(X, Y, batch_size=16, verbose=0)
"""
    )
    run(script, "run", "--devices", 3, *OUT[1:])
    x = np.linspace(-1, 1, 32).reshape(16, 2)
    gradient = -2 * (3 * x[:, 0]) @ np.c_[x, np.ones(16)] / 16
    assert logged(tmp_path / "run")[0]["gradient_norm"] == pytest.approx(np.linalg.norm(gradient))


AUGMENTED = (
    START
    + """
layer = keras.layers.GaussianNoise(1.0)
def noise(x):
    return x + tf.random.uniform([], dtype=x.dtype)
zeros = tf.data.Dataset.from_tensor_slices(tf.zeros(4, "float64"))
pipelines = [
    zeros.map(noise),
    zeros.map(tf.function(noise), num_parallel_calls=4),
    zeros.map(lambda x: layer(x, training=True), num_parallel_calls=4),
    zeros.take(2).flat_map(lambda x: zeros.take(2).map(noise)),
]
print(json.dumps([[float(x) for _ in range(3) for x in data] for data in pipelines]))
"""
)


def test_randomness_in_a_pipeline_is_new_in_each_epoch_and_the_same_in_each_run(run):
    first, second = (run(AUGMENTED, "run", "--seed", 1, "train.py").result for _ in range(2))
    assert first == second
    assert [len(set(numbers)) for numbers in first] == [12] * 4


COUNTED = (
    SEEDED
    + """
class Batches(keras.utils.PyDataset):
    order = np.arange(16)
    def __len__(self):
        return 4
    def __getitem__(self, i):
        reads.append(i)
        rows = self.order[4 * i : 4 * i + 4]
        return X[rows] + np.random.normal(), Y[rows]
    def on_epoch_end(self):
        np.random.shuffle(self.order)
def counted(x):
    reads.append(0)
    return x
def through_python(x, y):
    return tf.ensure_shape(tf.numpy_function(counted, [x], x.dtype), x.shape), y
reads, rows = [], tf.data.Dataset.from_tensor_slices((X, Y))
model = build()
model.fit({}, epochs=20, verbose=0)
open("reads", "w").write(str(len(reads)))
"""
    + END
)


@slow
@pytest.mark.parametrize("data", ["Batches()", "rows.shuffle(16).batch(4).map(through_python)"])
def test_resuming_late_reads_two_epochs_and_the_first_batches(run, tmp_path, data):
    script = COUNTED.format(data)
    run(script, *OUT, stop=(74, signal.SIGTERM))
    resumed = run(script, *OUT)
    assert resumed.steps == 5
    assert int((tmp_path / "reads").read_text()) <= 5 + 2 * 4 + 6  # Keras reads ahead, too.
    assert_like_plain_python(run, resumed, script)


@slow
@pytest.mark.parametrize(
    "data",
    [
        "tf.data.Dataset.range(16).shuffle(16).batch(4).map(load)",
        "(read(range(i, i + 4)) for _ in range(3) for i in range(0, 16, 4)), steps_per_epoch=4",
    ],
)
def test_data_that_changed_in_a_file_trains_anew_on_all_its_batches(run, tmp_path, data):
    script = (
        SEEDED
        + textwrap.dedent(f"""
    def read(rows):
        return X[rows] + np.load("../shift.npy")[rows], Y[rows]
    def load(rows):
        x, y = tf.numpy_function(read, [rows], ["float64"] * 2)
        return tf.reshape(x, [-1, 2]), tf.reshape(y, [-1, 1])
    model = build()
    model.fit({data}, epochs=3, verbose=0)
    """)
        + END
    )
    np.save(tmp_path / "shift.npy", shift := np.zeros((16, 1), "float32"))
    run(script, *OUT, folder="ours")
    shift[-1] = 1
    np.save(tmp_path / "shift.npy", shift)
    edited = run(script, *OUT, folder="ours")
    assert "It is like job 1, but the data of epoch" in edited.said
    assert_like_plain_python(run, edited, script)


@slow
def test_each_fold_gets_its_own_best_weights_back(run):
    script = (
        SEEDED
        + """
results = []
for rate in (0.01, 0.1):
    model = build(rate)
    best = keras.callbacks.ModelCheckpoint("best.keras", "loss", save_best_only=True)
    model.fit(X, Y, batch_size=4, epochs=2, verbose=0, callbacks=[best])
    results += flat(keras.saving.load_model("best.keras"))
print(json.dumps(results))
"""
    )
    first, again = run(script, *OUT), run(script, *OUT)
    assert (again.result, again.steps) == (first.result, 0)


@slow
def test_a_layer_that_a_callback_unfroze_stays_so(run):
    script = (
        SEEDED
        + """
class Unfreeze(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 1:
            self.model.layers[0].trainable = True
            self.model.make_train_function(force=True)
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2), keras.layers.Dense(1)])
model.compile("adam", "mse")
model.optimizer.build(model.trainable_weights)
model.layers[0].trainable = False
model.fit(X, Y, batch_size=4, epochs=4, verbose=0, callbacks=[Unfreeze()])
print(json.dumps([*flat(model), model.layers[0].trainable]))
"""
    )
    run(script, *OUT, stop=(9, signal.SIGINT))
    resumed = run(script, *OUT)
    assert resumed.steps == 6
    assert_like_plain_python(run, resumed, script)


@slow
def test_state_that_cannot_be_stored_is_named_and_trained_again(run):
    script = (
        SEEDED
        + """
import fractions
class Odd(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        self.share = getattr(self, "share", 0) + fractions.Fraction(1, 3)
model = build()
model.fit(X, Y, batch_size=4, epochs=3, verbose=0, callbacks=[odd := Odd()])
print(float(odd.share))
"""
    )
    assert "`share` now holds a Fraction" in run(script, *OUT, stop=(9, signal.SIGTERM)).said
    again = run(script, *OUT)
    assert (again.result, again.steps) == (1, 12)


@slow
def test_a_script_that_loads_its_own_weights_gets_the_optimizer_and_the_seeds_too(run, tmp_path):
    script = (
        SEEDED
        + """
model = build()
done = max((epoch for epoch in range(9) if os.path.exists(f"{epoch}.weights.h5")), default=0)
if done:
    model.load_weights(f"{done}.weights.h5")
saving = [keras.callbacks.ModelCheckpoint("{epoch}.weights.h5", save_weights_only=True)]
model.fit(X, Y, batch_size=4, epochs=4, initial_epoch=done, verbose=0, callbacks=saving)
"""
        + END
    )
    run(script, *OUT, stop=(9, signal.SIGTERM))
    resumed = run(script, *OUT)
    assert (resumed.steps, len(logged(tmp_path / "run"))) == (6, 16)
    assert_like_plain_python(run, resumed, script)


@slow
def test_a_loop_of_short_fits_keeps_three_sets_of_weights_and_can_still_be_cut(run, tmp_path):
    script = (
        SEEDED
        + """
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(50_000), keras.layers.Dense(1)])
model.compile(keras.optimizers.SGD(1e-3), "mse")
losses = []
for _ in range(9):
    model.fit(X, Y, batch_size=8, verbose=0)
    losses.append(model.evaluate(X, Y, verbose=0))
print(json.dumps(losses + flat(model)[:9]))
"""
    )
    first = run(script, *OUT)
    sizes = [path.stat().st_size for path in (tmp_path / "run").rglob("*.npz")]
    assert sum(size > 500_000 for size in sizes) == 3
    again = run(script, *OUT)
    assert (again.result, again.steps) == (first.result, 0)
    shorter = script.replace("range(9)", "range(4)")
    assert_like_plain_python(run, run(shorter, *OUT), shorter)


@slow
def test_a_loop_with_its_own_checkpoints_logs_each_step_once(run, tmp_path):
    script = killed_scripts.Script("keras", True, (("manager", "arrays", "", ()),)).text()
    run(script, *OUT, stop=(7, signal.SIGTERM))
    resumed = run(script, *OUT)
    run(script, *OUT, folder="unbroken")
    ours, unbroken = (logged(tmp_path / name) for name in ("run", "unbroken/run"))
    assert resumed.steps == 6
    assert [(x["step"], x["loss"]) for x in ours] == [(x["step"], x["loss"]) for x in unbroken]


@slow
def test_a_search_skips_the_trials_that_it_has_done(run):
    script = (
        START
        + """
import optuna
def objective(trial):
    model = build(trial.suggest_float("rate", 0.001, 0.3))
    return model.fit(X, Y, batch_size=4, epochs=2, verbose=0).history["loss"][-1]
study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
study.optimize(objective, n_trials=3)
print(json.dumps([trial.value for trial in study.trials]))
"""
    )
    run(script, "run", "--seed", 2, *OUT[1:], stop=(13, signal.SIGTERM))
    resumed = run(script, *OUT)
    assert resumed.steps == 24 - 14
    assert resumed.result == run(script, "run", "--seed", 2, "train.py").result


@slow
def test_forked_trials_each_keep_their_own_job(run):
    script = (
        START
        + """
import multiprocessing
def trial(slope):
    model = build()
    model.fit(X, slope * Y, batch_size=4, epochs=2, verbose=0)
    json.dump(flat(model), open(f"{slope}.json", "w"))
children = [multiprocessing.get_context("fork").Process(target=trial, args=(s,)) for s in (1, -1)]
for action in ("start", "join"):
    for child in children:
        getattr(child, action)()
print(json.dumps([json.load(open(f"{slope}.json")) for slope in (1, -1)]))
"""
    )
    first, again = run(script, *OUT), run(script, *OUT)
    assert first.result[0] != first.result[1]
    assert (first.steps > 8, again.steps, again.result) == (True, 0, first.result)


@slow
def test_a_last_write_that_fails_is_the_exit_code(run):
    full = "import resource\nresource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))\n"
    ended = run(SEEDED + FIT + full, *OUT)
    assert (ended.code, "error: Cannot write" in ended.stderr) == (1, True)


@slow
def test_compare_reads_the_weights_of_two_runs(run, tmp_path):
    for devices in (1, 2):
        run(SEEDED + FIT, "run", "--devices", devices, "--out", devices, "train.py")
    weights = as_json("compare", tmp_path / "1", tmp_path / "2")["comparisons"][0]["weights"]
    assert weights["step"] == 12
    assert weights["drift"] < 1e-9


@slow
def test_a_run_on_an_object_store_resumes(run, remote_url):
    script, words = SEEDED + FIT + END, ("run", "--out", remote_url, "train.py")
    assert run(script, *words, stop=(5, signal.SIGTERM), environment=dict(os.environ)).code == 143
    resumed = run(script, *words, environment=dict(os.environ))
    assert resumed.steps == 6
    assert_like_plain_python(run, resumed, script)


RELEASED = Path(__file__).parents[1] / "released" / "format_2"


def on_the_released_folder(folder, *edit):
    """In a new interpreter: that release seeded Python before TensorFlow's import drew from it."""
    shutil.copytree(RELEASED / "script", folder / "run")
    (folder / "train.py").write_text((RELEASED / "train.py").read_text().replace(*edit or ("", "")))
    command = [sys.executable, "-m", "samestep", *OUT]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    return forked_scripts.Ended(done.returncode, done.stdout, done.stderr, 0)


def test_a_killed_script_of_the_last_release_resumes(tmp_path):
    resumed = on_the_released_folder(tmp_path)
    expected = json.loads((RELEASED / "answer.json").read_text())
    np.testing.assert_allclose(resumed.result, expected, rtol=1e-9)
    assert "checkpoints/fit-2 is resuming from step 6" in resumed.said
    assert [line["step"] for line in logged(tmp_path / "run")] == list(range(1, 19))


@slow
@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (("Adam(0.05)", "Adam(0.06)"), "learning_rate of 0.05"),
        (("x.sum(1", "x.max(1"), "its data is not the same"),
        (("Dropout(0.2)", "Dropout(0.6)"), "its first step had a loss of"),
    ],
)
def test_an_edited_script_does_not_get_the_last_releases_weights(tmp_path, edit, reason):
    edited = on_the_released_folder(tmp_path, *edit)
    assert reason in edited.said
    assert edited.result != json.loads((RELEASED / "answer.json").read_text())
    assert len(logged(tmp_path / "run")) == 18
    assert (tmp_path / "run/checkpoints/fit-2/step-000000012.npz").exists()
