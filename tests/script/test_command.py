"""`samestep run` as a command: what it says, how it ends, and how it resumes."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
import pytest

SAMESTEP = [sys.executable, "-m", "samestep"]


def run(folder, script, *words, before=(), **environment):
    (folder / "train.py").write_text(script)
    command = [*SAMESTEP, *before, "run", *map(str, words)]
    return subprocess.run(
        command, cwd=folder, capture_output=True, text=True, env=os.environ | environment
    )


UNSPREAD = """\
import sys
import keras, numpy as np, tensorflow as tf
print(sys.argv[1:], __name__)
tf.config.threading.set_inter_op_parallelism_threads(2)
with tf.distribute.MultiWorkerMirroredStrategy().scope() as strategy:
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
print(strategy.num_replicas_in_sync)
model.compile("sgd", "mse")
x = np.ones((10, 2), "float32")
model.fit(x, x[:, :1], batch_size=5, verbose=0)
for _ in range(3):
    with tf.GradientTape() as tape:
        loss = model(x)
    tape.gradient(loss, model.trainable_weights)
with tf.Graph().as_default(), tf.compat.v1.Session() as session:
    weight = tf.compat.v1.get_variable("weight", [])
    step = tf.compat.v1.train.GradientDescentOptimizer(0.1).minimize(weight * weight)
    session.run(weight.initializer)
    session.run(step)
@tf.function
def look_up(ids):
    return tf.gather(model(x), ids)
look_up(tf.constant([1, 99]))
"""


def test_it_says_what_was_not_spread_and_shows_the_users_frames(tmp_path):
    done = run(tmp_path, UNSPREAD, "--devices", 2, "train.py", "--devices", "9", "-m")
    assert done.stdout == "['--devices', '9', '-m'] __main__\n1\n"
    assert done.returncode == 1
    warned = [line for line in done.stderr.splitlines() if line.startswith("warning:")]
    assert [line.split(": ")[1] for line in warned] == ["train.py:19"]
    assert "it has no matrix product or convolution" in warned[0]
    assert "batch of 5 rows is the global batch. The devices get 3 + 2 rows" in done.stderr
    assert 'File "train.py", line 23, in <module>' in done.stderr
    assert 'File "train.py", line 22, in look_up' in done.stderr
    assert "samestep/" not in done.stderr
    assert (
        "4 training steps were spread over 2 devices, and 2 were not"
        in done.stderr.splitlines()[-1]
    )


def test_it_exits_with_the_scripts_code(tmp_path):
    assert run(tmp_path, "raise SystemExit(7)", "train.py").returncode == 7
    assert run(tmp_path, "print(1)", "-m", "train").stdout == "1\n"
    missing = run(tmp_path, "", "other.py")
    assert (missing.returncode, missing.stderr) == (
        2,
        "error: other.py does not exist. Give the path of a script or a notebook.\n",
    )


TWO_FITS = """\
import os, signal
import keras, numpy as np, tensorflow as tf
from keras import layers

class Noise(layers.Layer):
    def call(self, x):
        return x + tf.random.normal(tf.shape(x), stddev=0.1)

class Killer(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs):
        if f"{phase},{int(self.model.optimizer.iterations)}" == os.environ["KILL_AT"]:
            os.kill(os.getpid(), signal.SIGKILL)

x = np.random.normal(size=(23, 4)).astype("float32")
y = x.sum(1, keepdims=True)
data = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(23).batch(8)
hidden = [Noise(), layers.Dense(8), layers.BatchNormalization(), layers.ReLU(), layers.Dropout(0.2)]
model = keras.Sequential([keras.Input((4,)), *hidden, layers.Dense(1)])

phase = 1
model.compile(keras.optimizers.Adam(0.05, use_ema=True), "mse")
stop = keras.callbacks.EarlyStopping("loss", patience=2, mode="max", restore_best_weights=True)
slower = keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=9)
first = model.fit(data, epochs=9, callbacks=[stop, slower, Killer()], verbose=0, shuffle=False)

phase = 2
model.compile(keras.optimizers.SGD(0.05, momentum=0.9), "mse")
options = {"validation_data": (x, y), "callbacks": [Killer()], "verbose": 0, "shuffle": False}
second = model.fit(data.repeat(), steps_per_epoch=2, epochs=4, **options)
print(first.history, second.history, [weight.tobytes() for weight in model.get_weights()])
"""


def logged(folder):
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in line.items() if k != "examples_per_second"} for line in lines]


@pytest.mark.slow
def test_a_killed_script_resumes_on_other_devices_to_the_same_bytes(tmp_path):
    def attempt(out, devices, kill_at=""):
        options = "--out", out, "--devices", devices, "--virtual-devices", 4, "--seed", 0
        return run(tmp_path, TWO_FITS, *options, "train.py", KILL_AT=kill_at)

    unbroken = attempt("unbroken", 1)
    assert unbroken.returncode == 0, unbroken.stderr
    assert [attempt("killed", *how).returncode for how in ((3, "1,8"), (2, "2,5"))] == [
        -signal.SIGKILL
    ] * 2
    resumed = attempt("killed", 4)
    assert resumed.stdout == unbroken.stdout, resumed.stderr
    assert "warning" not in resumed.stderr
    lines = logged(tmp_path / "killed")
    assert lines == logged(tmp_path / "unbroken")
    assert "job 2, a `fit`, is resuming from step 4" in resumed.stderr
    assert {"val_loss", "learning_rate", "weights_sha256"} <= set(lines[-1])
    assert "learning rate" in (tmp_path / "killed" / "report.html").read_text()


STOPPED = """\
import json, os, signal
import keras, numpy as np, tensorflow as tf
keras.config.set_floatx("float64")
keras.config.set_dtype_policy("float64")
rank = json.loads(os.environ.get("TF_CONFIG", '{"task": {"index": 0}}'))["task"]["index"]
def evict(where):
    if where == os.environ["STOP_AT"] and rank == 1:
        signal.raise_signal(signal.SIGTERM)
x = np.random.normal(size=(12, 2))
y = np.array([list({"a", "b", "c", "d"}).index(name) for name in "abcd" * 3], float)
model = keras.Sequential([keras.Input((2,)), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
model.compile("adam", "mse")
steps = model.optimizer.iterations
def after_step(batch, logs):
    evict(f"fit {int(steps)}")
stop = keras.callbacks.LambdaCallback(on_train_batch_end=after_step)
model.fit(x, y, batch_size=4, epochs=3, verbose=0, callbacks=[stop])
for step in range(6):
    evict(f"loop {step}")
    model.train_on_batch(x + np.random.normal(), y)
np.save("weights.npy", model.get_weights()[0])
"""


@pytest.mark.slow
def test_a_signal_to_one_worker_stops_all_at_that_step(tmp_path):
    launch = ["launch", "--workers", "2", "--", *SAMESTEP]
    words = "--seed", 3, "--out", "run", "train.py"
    for stop, steps in ("fit 5", 5), ("loop 2", 9 + 3):
        done = run(tmp_path, STOPPED, *words, before=launch, STOP_AT=stop)
        assert (done.returncode, len(logged(tmp_path / "run"))) == (143, steps), done.stderr
    resumed = run(tmp_path, STOPPED, "--devices", 3, *words, STOP_AT="")
    assert "3 training steps were spread" in resumed.stderr
    weights = np.load(tmp_path / "weights.npy")
    run(tmp_path, STOPPED, "--seed", 3, "train.py", STOP_AT="")
    np.testing.assert_allclose(weights, np.load(tmp_path / "weights.npy"), rtol=1e-9)


ON_WORKERS = """\
import json, os
import keras, numpy as np
rank = json.loads(os.environ["TF_CONFIG"])["task"]["index"]
os.makedirs(f"worker-{rank}")
os.chdir(f"worker-{rank}")
x = np.random.normal(size=(8, 2))
model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
model.compile("sgd", "mse")
writers = [keras.callbacks.CSVLogger("log.csv"), keras.callbacks.ModelCheckpoint("best.keras")]
model.fit(x, x[:, :1], callbacks=writers)
model.save("model.keras")
np.save(f"../weights-{rank}.npy", keras.models.load_model("model.keras").get_weights()[0])
model.fit(x + rank, x[:, :1], verbose=0)
"""


def test_workers_share_a_seed_leave_the_writing_to_the_chief_and_compare_their_batches(tmp_path):
    done = run(
        tmp_path, ON_WORKERS, "train.py", before=["launch", "--workers", "2", "--", *SAMESTEP]
    )
    np.testing.assert_array_equal(*(np.load(tmp_path / f"weights-{rank}.npy") for rank in (0, 1)))
    assert sorted(os.listdir(tmp_path / "worker-0")) == ["best.keras", "log.csv", "model.keras"]
    assert not os.listdir(tmp_path / "worker-1")
    assert done.returncode == 2
    assert "another batch than the chief" in done.stderr


@pytest.mark.slow
def test_keras_2_is_spread_too(tmp_path):
    pytest.importorskip("tf_keras")
    script = """\
import os
os.environ["TF_USE_LEGACY_KERAS"] = "1"
import numpy as np, tensorflow as tf
tf.keras.utils.set_random_seed(0)
x, layers = np.random.normal(size=(14, 4, 4, 2)), tf.keras.layers
body = [layers.BatchNormalization(), layers.Dropout(0.2), layers.Flatten(), layers.Dense(1)]
model = tf.keras.Sequential(body)
model.compile("sgd", "mse")
model.fit(tf.data.Dataset.from_tensor_slices((x, x[:, 0, 0, :1])).batch(7), verbose=0)
print(np.concatenate([w.ravel() for w in model.get_weights()]).tolist())
"""
    ours = run(tmp_path, script, "--devices", 3, "train.py")
    plain = subprocess.run(
        [sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True
    )
    np.testing.assert_allclose(json.loads(ours.stdout), json.loads(plain.stdout), atol=1e-5)
    assert "2 training steps were spread over 3 devices, and 0 were not" in ours.stderr


SHARDED = """\
import sys
import keras, numpy as np
keras.config.set_floatx("float64")
keras.config.set_dtype_policy("float64")
keras.utils.set_random_seed(0)
x = np.random.normal(size=(20, 130))
model = keras.Sequential([keras.Input((130,)), keras.layers.Dense(131, "tanh")])
adam = keras.optimizers.Adam(clipnorm=0.1)
model.compile(keras.optimizers.LossScaleOptimizer(adam), "mse")
saving = [keras.callbacks.ModelCheckpoint("each.keras")]
model.fit(x, x[:, :1], batch_size=7, epochs=2, shuffle=False, verbose=0, callbacks=saving)
model.train_on_batch(x, x[:, :1])
print(sum(hasattr(v.value.handle, "samestep_pieces") for v in adam.variables), "are sharded")
np.save(sys.argv[1], np.concatenate([np.ravel(v) for v in (*model.weights, *adam.variables)]))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("devices", "before"), [(3, ()), (1, ["launch", "--workers", "2", "--", *SAMESTEP])]
)
def test_a_sharded_optimizer_is_saved_and_read_as_a_whole_one(tmp_path, devices, before):
    options = "--shard-optimizer", "--out", "run", "--devices", devices
    done = run(tmp_path, SHARDED, *options, "train.py", "sharded.npy", before=before)
    assert "2 are sharded" in done.stdout, done.stderr
    run(tmp_path, SHARDED, "train.py", "whole.npy")
    sharded, whole = (np.load(tmp_path / f"{name}.npy") for name in ("sharded", "whole"))
    np.testing.assert_allclose(sharded, whole, rtol=1e-9, atol=1e-12)
