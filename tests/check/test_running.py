"""What the checker can run, how it shortens training, and when it says `incomplete`."""

import json

import pytest
from check.scripts import BROADCAST_LINE, BROADCASTING, TRAINING, found
from hypothesis import given, settings
from hypothesis import strategies as st

from samestep.check import rules


def notebook(*cells):
    cells = [{"cell_type": "code", "source": cell.splitlines(keepends=True)} for cell in cells]
    return json.dumps({"cells": [{"cell_type": "markdown", "source": "# Title"}, *cells]})


def test_arguments_and_local_imports(check, tmp_path):
    (tmp_path / "model.py").write_text(BROADCASTING)
    script = """
        import argparse
        parser = argparse.ArgumentParser()
        parser.add_argument("--name", required=True)
        assert parser.parse_args().name == "a b"
        import model
    """
    report = check(script, "--name", "a b")
    assert [(f.file, f.line) for f in report.findings] == [("model.py", BROADCAST_LINE)]
    assert not list(tmp_path.rglob("*.pyc"))
    missing = check(script)
    assert missing.status == "incomplete"
    assert "required: --name" in missing.not_checked[0].reason


def test_a_notebook_finding_names_cell_and_line(check):
    setup, _, loop = BROADCASTING.partition("for rows")
    setup = setup.replace("def step", "@tf.function\ndef step")
    cells = "!pip install it's\n%matplotlib inline\nfiles = !ls", "%%bash\nexit 1", setup
    report = check(notebook(*cells, "%%time\nfor rows" + loop), name="my #1.ipynb")
    (finding,) = report.findings
    assert (finding.file, finding.cell, finding.line) == ("my #1.ipynb", 4, BROADCAST_LINE + 1)
    assert "reduce_mean" in finding.excerpt


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252"])
def test_encoding_and_line_ends_change_nothing(check, encoding):
    text = BROADCASTING.replace("def step", "@tf.function\ndef step") + "# déjà vu, café\n"
    text = ("#" if encoding == "utf-8-sig" else f"# coding: {encoding}") + "\n" + text
    report = check(text.replace("\n", "\r\n").encode(encoding))
    assert found(report) == [("broadcast-loss", BROADCAST_LINE + 2)]


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("import no_such_package", "train.py:1 with ModuleNotFoundError"),
        ("open('absent.csv')", "No such file or directory: 'absent.csv'"),
        ("x = 1\ndef broken(:", "train.py:2 with SyntaxError"),
        ("import tensorflow as tf\ntf.Session()\ntf.contrib.kfac", "contrib"),
        ("print('nothing to learn')", "never trained"),
        ("import os\nos.abort()", "SIGABRT"),
        (TRAINING + "1 / 0", "ZeroDivisionError"),
    ],
)
def test_a_script_that_cannot_be_judged_is_incomplete(check, script, cause):
    report = check(script)
    assert (report.status, report.exit_code) == ("incomplete", 2)
    assert cause in report.not_checked[0].reason


def test_a_fault_before_a_crash_is_still_reported(check):
    report = check(BROADCASTING + "import no_such_package")
    assert (report.status, report.exit_code) == ("findings", 1)
    assert "no_such_package" in report.not_checked[0].reason


def test_independent_faults_are_all_reported(check):
    script = rules.load()["loss-scale"].script(fixed=False)
    script = script.replace("network()", 'network(layers.Dense(4, kernel_regularizer="l2"))', 2)
    script = script.replace("strategy = ", "x[:] = x[np.argsort(y[:, 0])]\ny.sort(0)\nstrategy = ")
    script = script.replace("data.batch", "tf.data.Dataset.from_tensor_slices((x, y)).batch")
    codes = {finding.code for finding in check(script).findings}
    assert codes == {"loss-scale", "regularizer-dropped", "unshuffled"}


def test_sleeps_prompts_and_plots_do_not_block(check):
    script = "import time\ntime.sleep(1e5)\nimport matplotlib.pyplot as plt\nplt.plot([1])\n"
    report = check(script + "plt.show()\n" + TRAINING + "while True:\n    input('more? ')")
    assert report.status == "clean"


# Each of these would train for days, and ends in a fault that only the code after the loop shows.
LONG = {
    "eager": TRAINING
    + """
checkpoint = tf.train.Checkpoint(w=w)
for turn in range(10**9 + 7):
    step(x, x[:, :1])
    if (turn + 1) % 50_000 == 0:
        path = checkpoint.save("run/model")
assert turn == 10**9 + 6
w = tf.Variable(tf.ones([4, 1]))
tf.train.Checkpoint(other=w).restore(path)
print(x @ w)
""",
    "fit": rules.PREAMBLE
    + """
model = network()
model.compile("sgd", "mse")
saving = keras.callbacks.ModelCheckpoint("last.keras")
history = model.fit(data.repeat().batch(32), epochs=200, steps_per_epoch=10**6, callbacks=[saving])
assert len(history.history["loss"]) == 200
keras.models.load_model("last.keras")
network().predict(x)
""",
    "session": """
import numpy as np
import tensorflow as tf
x = np.random.default_rng(0).normal(size=(64, 4))
rows = tf.placeholder(tf.float32, [None, 4])
loss = tf.reduce_mean((rows @ tf.get_variable("w", [4, 1]) - rows[:, :1]) ** 2)
counter = tf.train.create_global_step()
train, saver = tf.train.AdamOptimizer().minimize(loss, counter), tf.train.Saver()
with tf.Session() as session:
    session.run(tf.global_variables_initializer())
    turns = 0
    while session.run(counter) < 10**9:
        session.run(train, {rows: x})
        turns += 1
    assert session.run(counter) == turns
    saver.restore(session, saver.save(session, "./model"))
    session.run(tf.global_variables_initializer())
    session.run(loss, {rows: x})
""",
}


@pytest.mark.parametrize("style", LONG)
@pytest.mark.slow
def test_long_training_is_shortened_and_the_rest_still_runs(check, style):
    report = check(LONG[style])
    assert report.shortened
    assert ([f.code for f in report.findings], report.not_checked) == (["restore-incomplete"], [])


def test_a_crash_that_shortening_caused_is_no_finding(check):
    loop = "losses = [step(x, x[:, :1]) for _ in range(10**9)]\nlosses[10**8]"
    report = check(TRAINING + loop)
    assert (report.status, report.findings) == ("clean", [])
    assert "shortened" in report.not_checked[0].reason


@pytest.mark.slow
def test_more_devices(check):
    report = check(rules.load()["loss-scale"].script(fixed=False), devices=4)
    assert [finding.message for finding in report.findings] == ["the gradient is 4 times too large"]


def test_device_memory_decides_what_is_too_big(check):
    script = rules.load()["too-big"].script(fixed=True)
    (finding,) = check(script, device_memory=2**21).findings
    assert "400 x 400" in finding.evidence


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.integers(0, 50), st.integers(1, 5000), st.sets(st.integers(2, 500), max_size=3))
@pytest.mark.slow
def test_a_cut_loop_keeps_its_last_turn_and_its_periodic_ones(start, count, periods):
    from samestep.check.probe.world.pacing import landmarks

    rest = range(start, start + count)
    kept = landmarks(rest, periods)
    assert kept == sorted(set(kept) & set(rest))
    assert kept[-1] == rest[-1]
    assert len(kept) <= 7
    for period in periods:
        for offset in (0, 1):
            if any((turn + offset) % period == 0 for turn in rest if turn + offset):
                assert any((turn + offset) % period == 0 for turn in kept)
