"""The gradient of a strided 1x1 convolution, on the instructions for which oneDNN gets it wrong."""

import os
import subprocess
import sys

import pytest

SCRIPT = """
import numpy as np, tensorflow as tf

def gradient(x, kernel, dy):
    with tf.GradientTape() as tape:
        tape.watch(kernel)
        y = tf.nn.convolution(x, kernel, 2, "SAME", ["NWC", "NHWC", "NDHWC"][x.shape.rank - 3])
    return tape.gradient(y, kernel, dy)

random = np.random.default_rng(0)
for rank in (1, 2, 3):
    for channels in (1, 3, 8, 12, 16, 20):
        x = random.normal(size=(10, *[12] * rank, channels)).astype("float32")
        dy = random.normal(size=(10, *[6] * rank, 8)).astype("float32")
        picked = x[(slice(None), *[slice(None, None, 2)] * rank)]
        expected = picked.reshape(-1, channels).T @ dy.reshape(-1, 8)
        for function in (gradient, tf.function(gradient, autograph=False)):
            actual = function(*map(tf.constant, (x, np.ones((*[1] * rank, channels, 8), "f"), dy)))
            np.testing.assert_allclose(np.reshape(actual, (-1, 8)), expected, atol=1e-3)
"""


@pytest.mark.slow
def test_eagerly_and_traced_it_is_what_numpy_gives(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2", "TF_ENABLE_ONEDNN_OPTS": "1"}
    command = [sys.executable, "-m", "samestep", "run", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
