"""Eager loops that are resumed, and those that stay eager. `scripts/eager` has their results."""

import json
import signal

import forked_scripts
import numpy as np
import pytest

slow = pytest.mark.slow
LOOP = """\
import json, keras, numpy as np, tensorflow as tf
keras.config.set_floatx("float64")
keras.config.set_dtype_policy("float64")
keras.utils.set_random_seed(0)
X = np.random.normal(size=(200, 3))
layers = [keras.layers.Dense(200), keras.layers.Dropout(0.2), keras.layers.Dense(20)]
model, optimizer = keras.Sequential([keras.Input((3,)), *layers]), keras.optimizers.Adam()
mean, seen = keras.metrics.Mean(), []
for step in range(12):
    with tf.GradientTape() as tape:
        outputs = model(X[step:][:20], training=True)
        loss = tf.reduce_mean(outputs**2)
    gradients = tape.gradient(loss, model.trainable_weights)
    optimizer.apply(gradients, model.trainable_weights)
    mean.update_state(outputs)
    seen.append(float(loss))
print(json.dumps([*seen, float(mean.result()), *model.get_weights()[0][0]]))
"""
OUT = "run", "--devices", 2, "--out", "run", "train.py"


@pytest.mark.parametrize(
    "script",
    [
        LOOP,
        pytest.param(
            LOOP.replace("float(loss)", "float(gradients[2][0, 0] if step == 4 else loss)"),
            marks=slow,
        ),
        pytest.param(LOOP.replace("[:20]", "[: 20 - step % 3 // 2]"), marks=slow),
    ],
    ids=["plain", "reads a gradient", "two shapes"],
)
def test_a_killed_loop_resumes_and_keeps_its_log(tmp_path, script):
    expected = forked_scripts.run(tmp_path, script).result
    killed = forked_scripts.run(tmp_path, script, *OUT, stop=(6, signal.SIGTERM))
    resumed = forked_scripts.run(tmp_path, script, *OUT)
    assert killed.code == 143
    np.testing.assert_allclose(resumed.result, expected, atol=1e-9)
    assert "a loop, is resuming from step" in resumed.said
    assert resumed.steps <= 8
    lines = map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())
    losses = [line["loss"] for line in lines]
    assert len(losses) == 12
    np.testing.assert_allclose(losses[5:], expected[5:12], atol=1e-9)


@slow
@pytest.mark.parametrize(
    ("edit", "options", "said"),
    [
        (
            ("[:20]", "[: 20 + step]"),
            ["--devices", 2],
            "keeps changing its operations or its shapes",
        ),
        (
            ("mean, seen", "model.call = tf.function(model.call)\nmean, seen"),
            ["--devices", 2],
            "calls a tf.function under its tape",
        ),
        (("", ""), [], "too small to gain"),
    ],
)
def test_a_loop_that_stays_eager_is_told_why(tmp_path, edit, options, said):
    script = LOOP.replace(*edit)
    ended = forked_scripts.run(tmp_path, script, "run", *options, "train.py")
    np.testing.assert_allclose(ended.result, forked_scripts.run(tmp_path, script).result, atol=1e-9)
    assert said in ended.said
    assert "samestep: 0 training steps were spread" in ended.said
