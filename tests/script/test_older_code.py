"""Scripts for Keras 2 and TensorFlow 1 run unedited, with the result of their hand-made ports."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from overlay import actions

pytest.importorskip("tf_keras")


def python(folder, *arguments, **environment):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=folder,
        env=os.environ | {"TMPDIR": str(folder)} | environment,
        capture_output=True,
        text=True,
    )


def run(folder, text, *options):
    (folder / "train.py").write_text(text)
    return python(folder, "-m", "samestep", "run", "--devices", "3", *options, "train.py")


def port(folder, text, *edits):
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    (folder / "port").mkdir()
    (folder / "port/train.py").write_text(text)
    return result(python(folder / "port", "train.py", TF_USE_LEGACY_KERAS="1"))


def result(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


KERAS_2 = """\
import os
os.mkdir("out")
print("started", file=open("log.txt", "a"), flush=True)
import numpy as np
import keras
import keras.backend as K
from keras.layers.core import Dense
from keras.optimizers import SGD
from keras.utils import np_utils
K.set_floatx("float64")
keras.utils.set_random_seed(0)
x = np.random.normal(size=(14, 4))
model = keras.Sequential([Dense(3, input_dim=4, activation="softmax")])
model.compile(SGD(lr=0.25, decay=0.5), "categorical_crossentropy", metrics=["accuracy"])
y = np_utils.to_categorical(x[:, :3].argmax(1))
history = model.fit(x, y, batch_size=7, epochs=2, shuffle=False, verbose=0).history
model.save_weights("out/weights.h5")
print([*history["acc"], *model.get_weights()[0].ravel().tolist()])
"""


def test_keras_2_code_is_started_again_and_leaves_one_set_of_files(tmp_path):
    (tmp_path / "log.txt").write_text("earlier\n")
    done = run(tmp_path, KERAS_2)
    expected = port(
        tmp_path,
        KERAS_2,
        ("import keras\n", "import tf_keras as keras\n"),
        ("import keras.backend", "import tf_keras.backend"),
        ("keras.layers.core", "tf_keras.layers"),
        ("keras.optimizers", "tf_keras.optimizers.legacy"),
        ("keras.utils import np_utils", "tf_keras import utils as np_utils"),
        ('"acc"', '"accuracy"'),
    )
    np.testing.assert_allclose(result(done), expected, atol=1e-6)
    assert re.search("train.py:7 fails .* again as Keras 2 code", done.stderr)
    assert "Traceback" not in done.stderr
    assert "4 training steps were spread over 3 devices, and 0 were not" in done.stderr
    assert (tmp_path / "log.txt").read_text() == "earlier\nstarted\n"


OLD_NAMES = """\
import numpy as np, tensorflow as tf
from tensorflow.python import keras, ops
from tensorflow import keras as public
model = keras.Sequential([keras.layers.Dense(1, input_dim=2)])
tf.keras.experimental.export_saved_model(model, "saved")
loaded = tf.keras.experimental.load_from_saved_model("saved")
x = keras.utils.to_categorical([0, 1])
print([int(public.__version__[0]), float(np.abs(loaded(x) - model(x)).max())])
"""


@pytest.mark.slow
def test_keras_2_has_its_old_home_its_version_and_its_old_export(tmp_path):
    assert result(run(tmp_path, OLD_NAMES, "--keras2")) == [2, 0]


TF_1 = """\
import numpy as np
import tensorflow as tf
import tensorflow.contrib.slim as slim
from tensorflow.contrib import rnn
tf.app.flags.DEFINE_float("rate", 0.1, "")

def main(_):
    tf.set_random_seed(0)
    rows = np.random.RandomState(0).normal(size=(8, 4, 4, 1))
    x = tf.placeholder(tf.float32, [None, 4, 4, 1])
    with tf.device("/gpu:1"):
        net = slim.conv2d(x, 2, 3, normalizer_fn=slim.batch_norm)
        _, state = rnn.static_rnn(rnn.GRUCell(3), tf.unstack(net[..., 0], axis=1), dtype=tf.float32)
        loss = tf.reduce_mean(tf.square(tf.layers.dense(state, x.shape[3].value) - 1))
    with tf.control_dependencies(tf.get_collection(tf.GraphKeys.UPDATE_OPS)):
        step = tf.train.AdamOptimizer(tf.app.flags.FLAGS.rate).minimize(loss)
    with tf.Session() as session:
        session.run(tf.global_variables_initializer())
        losses = [float(session.run([loss, step], {x: rows})[0]) for _ in range(3)]
        path = tf.train.Saver().save(session, "./model")
    print([*losses, *tf.train.load_variable(path, "Conv/BatchNorm/moving_mean").tolist()])

tf.app.run()
"""
PORTED_IMPORTS = """\
import sys, tensorflow.compat.v1 as tf, tf_slim as slim
import tf_keras.src.legacy_tf_layers.normalization as old
sys.modules["tf_keras.legacy_tf_layers.normalization"] = old
tf.disable_v2_behavior()
"""


@pytest.mark.slow
def test_tensorflow_1_code_runs_with_slim_flags_and_a_saver(tmp_path):
    done = run(tmp_path, TF_1)
    expected = port(
        tmp_path,
        TF_1,
        (TF_1[TF_1.index("import tensorflow") : TF_1.index("tf.app.flags")], PORTED_IMPORTS),
        ("rnn.static_rnn(rnn.", "tf.nn.static_rnn(tf.nn.rnn_cell."),
        ("/gpu:1", "/cpu:0"),
    )
    np.testing.assert_allclose(result(done), expected, atol=1e-6)
    assert "again as TensorFlow 1 code" in done.stderr
    assert "3 training steps were spread over 3 devices, and 0 were not" in done.stderr


LOSS_SCALE = """\
import tensorflow as tf
for line in ("from tensorflow.contrib import crf", "from tensorflow.examples.tutorials import mnist"):
    try:
        exec(compile(line, __file__, "exec"))
    except ImportError as error:
        print(error)
precision = tf.contrib.mixed_precision
manager = precision.ExponentialUpdateLossScaleManager(100, 2, 2, incr_ratio=3, decr_ratio=0.5)
weight, x = tf.Variable(0.0), tf.placeholder(tf.float32, [])
optimizer = precision.LossScaleOptimizer(tf.train.GradientDescentOptimizer(1), manager)
step, seen = optimizer.minimize(-weight * x), []
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    for value in "1 1 inf 1 nan 1 1".split():
        session.run(step, {x: float(value)})
        seen.append([float(one) for one in session.run([manager.get_loss_scale(), weight])])
print(seen)
"""  # noqa: E501


@pytest.mark.slow
def test_contribs_loss_scale_keeps_its_settings_and_what_is_gone_is_named(tmp_path):
    done = run(tmp_path, LOSS_SCALE, "--tf1")
    scales, weights = np.transpose(result(done))
    assert scales.tolist() == [100, 300, 300, 300, 150, 150, 450]
    np.testing.assert_allclose(weights, [1, 2, 2, 3, 3, 4, 5], rtol=1e-6)
    assert "tensorflow.contrib.crf" in done.stdout and "no tensorflow.examples" in done.stdout
    assert "again" not in done.stderr


FIT = """\
import numpy as np, tensorflow as tf
model = tf.keras.Sequential([tf.keras.Input((2,)), tf.keras.layers.Dense(1)])
model.compile("sgd", "mse")
"""
TRAIN = "model.fit(np.ones((4, 2)), np.ones(4), verbose=0)\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rest", "tries", "shown"),
    [
        (TRAIN + "model.save_weights('weights.h5')", 2, None),
        (TRAIN + "model.predict(np.ones((1, 3)))", 1, "ValueError"),
        ("raise ValueError('no keras here')", 1, "no keras here"),
        ("tf.keras.ops.abs(1)\nmodel(np.ones((1, 3)))", 2, "Sequential.call()"),
    ],
)
def test_only_an_error_of_the_version_costs_a_second_training(tmp_path, rest, tries, shown):
    done = run(tmp_path, "print('try')\n" + FIT + rest)
    assert (done.stdout.count("try"), done.returncode) == (tries, 1 if shown else 0), done.stderr
    assert done.stderr.count("Traceback") == bool(shown)
    assert not shown or shown in done.stderr.partition("Traceback")[2]


@pytest.mark.slow
def test_workers_start_again_together(tmp_path):
    (tmp_path / "train.py").write_text(
        FIT + TRAIN + "print(1, file=open('log', 'a'), flush=True)\nmodel.save_weights('w.h5')"
    )
    samestep = ["-m", "samestep"]
    command = ["launch", "--workers", "2", "--", sys.executable, *samestep, "run", "train.py"]
    done = python(tmp_path, *samestep, *command)
    assert done.returncode == 0, done.stderr
    assert (tmp_path / "w.h5").exists() and (tmp_path / "log").read_text() == "1\n"


UNDONE = """
import sys
sys.path.insert(0, sys.argv[1])
import actions
from samestep.script.undoing import Changes
changes = Changes(None)
for seed in range(200):
    actions.play(seed)
changes.undo()
"""


def test_random_changes_to_files_are_undone(tmp_path):
    actions.prepare(folder := tmp_path / "work", 200)
    before = actions.contents(folder)
    done = python(folder, "-c", UNDONE, Path(actions.__file__).parent, TMPDIR=str(tmp_path))
    assert done.returncode == 0, done.stderr
    assert actions.contents(folder) == before
