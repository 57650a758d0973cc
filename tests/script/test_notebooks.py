import json
import subprocess
import sys

import numpy as np
import pytest


def run(folder, *cells):
    (folder / "book").mkdir()
    listed = [{"cell_type": "markdown", "source": ["# Title"]}]
    listed += [{"cell_type": "code", "source": cell.splitlines(keepends=True)} for cell in cells]
    text = json.dumps({"cells": listed, "nbformat": 4})
    (folder / "book/train.ipynb").write_text(text, encoding="utf-8-sig")
    command = [sys.executable, "-m", "samestep", "run", "--devices", "3", "book/train.ipynb"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


STEP = """\
import numpy as np, tensorflow as tf
w = tf.Variable(np.zeros((4, 1)))
@tf.function
def step(x):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((x @ w - 1) ** 2)
    if loss > 0:
        w.assign_sub(0.1 * tape.gradient(loss, w))
"""


def test_cells_and_magics_run_and_their_steps_are_spread(tmp_path):
    done = run(
        tmp_path,
        "%matplotlib inline\nimport matplotlib.pyplot as plt\nplt.plot([1])\nplt.show()",
        "%%writefile settings.py\nSTEPS = 3",
        "from settings import STEPS\nrows = !echo 7",
        STEP,
        "%%time\nx = np.arange(4.0 * int(rows[0])).reshape(-1, 4) / 30\n"
        "for _ in range(STEPS): step(tf.constant(x))",
        "np.save('w.npy', w.numpy())",
    )
    assert "3 training steps were spread over 3 devices, and 0 were not" in done.stderr, done.stderr
    x, w = np.arange(28.0).reshape(7, 4) / 30, np.zeros((4, 1))
    for _ in range(3):
        w -= 0.1 * 2 * x.T @ (x @ w - 1) / 7
    np.testing.assert_allclose(np.load(tmp_path / "book/w.npy"), w, atol=1e-9)


@pytest.mark.parametrize(
    ("cell", "code", "shown"),
    [
        ("x = 1\n1 / 0", 1, 'train.ipynb#2", line 2'),
        ("%%capture\n1 / 0", 1, "ZeroDivisionError"),
        ("%%time\n1 / 0", 1, "ZeroDivisionError"),
        ("def", 1, "SyntaxError"),
        ("%unknown", 2, "cell 2"),
        ("raise SystemExit(3)", 3, ""),
    ],
)
def test_the_first_error_ends_the_run(tmp_path, cell, code, shown):
    done = run(tmp_path, cell, "print('went on')")
    assert (done.returncode, shown in done.stderr) == (code, True), done.stderr
    assert "went on" not in done.stdout and "IPython" not in done.stderr
