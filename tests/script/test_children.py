"""Training on a thread or in a child process is spread and counted, with plain Python's result."""

import json
import subprocess
import sys

import numpy as np
import pytest

SCRIPT = """\
import concurrent.futures, multiprocessing, sys
import numpy as np

def train(slope):
    import keras
    x = np.linspace(-1, 1, 14, dtype="float32")[:, None]
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, None, False, "zeros")])
    model.compile(keras.optimizers.SGD(0.3), "mse")
    model.fit(x, slope * x, batch_size=7, epochs=2, shuffle=False, verbose=0)
    return model.get_weights()[0].item()

if __name__ == "__main__":
    if sys.argv[1] == "threads":
        import keras
        pool = concurrent.futures.ThreadPoolExecutor(2)
    else:
        pool = multiprocessing.get_context(sys.argv[1]).Pool(1)
    with pool:
        print(list(pool.map(train, [3, -2])))
"""


def descended(slope):
    weight = 0.0
    for x in [*np.linspace(-1, 1, 14).reshape(2, 7)] * 2:
        weight -= 0.3 * 2 * np.mean((weight - slope) * x * x)
    return weight


@pytest.mark.parametrize(
    ("how", "options"),
    [
        ("spawn", []),
        pytest.param("threads", [], marks=pytest.mark.slow),
        pytest.param("fork", [], marks=pytest.mark.slow),
        pytest.param("threads", ["--out", "run"], marks=pytest.mark.slow),
        pytest.param("spawn", ["--out", "run"], marks=pytest.mark.slow),
    ],
)
def test_it_is_spread_and_counted(tmp_path, how, options):
    (tmp_path / "train.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "samestep", "run", "--devices", "3", *options, "train.py", how]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    np.testing.assert_allclose(json.loads(done.stdout), [descended(3), descended(-2)], rtol=1e-5)
    assert done.stderr.count("training steps") == 1
    assert "8 training steps were spread over 3 devices, and 0 were not" in done.stderr
    assert ("no checkpoints" in done.stderr) == (how == "spawn" and bool(options))
