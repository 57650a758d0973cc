"""The commands that work on every supported TensorFlow. CI also runs this on old ones."""

import importlib.util
import json
import subprocess
import sys

import numpy as np
import pytest

from samestep.compat import versions

pytestmark = pytest.mark.slow
SCRIPT = """\
import json, os, numpy as np, tensorflow as tf
keras = tf.keras
keras.utils.set_random_seed(0)
x = np.random.normal(size=(22, 4)).astype("float32")
layers = [keras.layers.Dense(5), keras.layers.BatchNormalization(), keras.layers.Dropout(0.2)]
model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(1)])
model.compile("sgd", "mse")
model.fit(x, x[:, :1], batch_size=8, epochs=2, verbose=0, shuffle=False)
print(json.dumps(np.concatenate([one.ravel() for one in model.get_weights()]).tolist()))
"""
SAMESTEP = "-m", "samestep"


@pytest.fixture
def python(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)

    def run(*words, code=0):
        command = [sys.executable, *map(str, words)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == code, done.stdout[-1000:] + done.stderr[-3000:]
        return done

    return run


def weights(done):
    return json.loads(done.stdout[done.stdout.rindex("[") :].splitlines()[0])


def test_run_on_two_workers_and_again_from_its_folder(python):
    run = *SAMESTEP, "run", "--devices", 2, "--out", "run", "train.py"
    expected, first = (
        weights(python("train.py")),
        python(*SAMESTEP, "launch", "--workers", 2, "--", sys.executable, *run),
    )
    again = python(*run)
    for done in (first, again):
        np.testing.assert_allclose(weights(done), expected, atol=1e-5)
    assert "6 training steps were spread over 4 devices, and 0 were not" in first.stderr
    resumes = versions.keras_is_recent() or versions.keras_is_version_2()
    assert ("is not trained again" if resumes else "will train this loop again") in again.stderr


def test_verify(python):
    done = python(*SAMESTEP, "verify", "--steps", 2, "--format", "json", "train.py")
    assert "and 0 were not" in json.loads(done.stdout)["summary"]


ESTIMATOR = """\
import numpy as np, tensorflow as tf
x = np.random.RandomState(0).normal(size=(8, 3)).astype("float32")
def model(features, labels, mode):
    loss = tf.losses.mean_squared_error(labels, tf.layers.dense(features, 1))
    step = tf.train.GradientDescentOptimizer(0.1).minimize(loss, tf.train.get_global_step())
    return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=step)
strategy = tf.contrib.distribute.MirroredStrategy(num_gpus=2)
config = tf.estimator.RunConfig("model", train_distribute=strategy)
tf.estimator.Estimator(model, config=config).train(
    lambda: tf.data.Dataset.from_tensors((x, x[:, :1])).repeat(3)
)
"""


@pytest.mark.skipif(not importlib.util.find_spec("tensorflow_estimator"), reason="no Estimator")
def test_an_estimator_of_tensorflow_1_is_spread(python, tmp_path):
    (tmp_path / "train.py").write_text(ESTIMATOR)
    done = python(*SAMESTEP, "run", "--devices", 2, "train.py")
    assert "3 training steps were spread over 2 devices, and 0 were not" in done.stderr


def test_doctor(python):
    report = json.loads(python(*SAMESTEP, "doctor", "--format", "json").stdout)
    assert not [one for one in report["findings"] if one["severity"] == "error"]


def test_check(python):
    assert "No faults found" in python(*SAMESTEP, "check", "train.py").stdout


@pytest.mark.skipif(versions.keras_is_recent(), reason="this Keras is new enough for everything")
def test_what_needs_a_recent_keras_says_so(python, tmp_path):
    (tmp_path / "texts.csv").write_text("text,label\n" + "a,b\nc,d\n" * 3)
    said = python(*SAMESTEP, "train", "text", "texts.csv", "--out", "run", code=1).stderr
    assert "needs Keras 3.13 or newer" in said and "Traceback" not in said
