"""Five kinds of model under `samestep run`, in every layout, against plain Python in float64."""

import itertools
import json
import signal
import subprocess
import sys
from pathlib import Path

import forked_scripts
import numpy as np
import pytest

pytestmark = pytest.mark.slow
SCRIPT = f"""\
import json, sys
sys.path.append({str(Path(__file__).parents[1])!r})
import large_models, numpy as np, tensorflow as tf
from samestep.partition import sharding
sharding.LEAST_ENTRIES = 32
result = []
with large_models.in_float64():
    for name in large_models.STEPS:
        step, arrays, variables = large_models.traced(name)
        step = tf.function(step, autograph=False)
        for _ in range(3):
            step(*arrays)
        result += (x for variable in variables for x in np.ravel(variable).tolist())
print(json.dumps(result), file=open("result.json", "w"), flush=True)
print(json.dumps(result))
"""


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return forked_scripts.run(tmp_path_factory.mktemp("plain"), SCRIPT).result


def options(parts, is_sharded):
    return ["--micro-batches", str(parts), *["--shard-weights"] * is_sharded]


@pytest.mark.parametrize(
    ("devices", "parts", "is_sharded"),
    [one for one in itertools.product((1, 3), (1, 3, 16), (False, True)) if one[::2] != (1, True)],
)
def test_on_one_worker(tmp_path, plain, devices, parts, is_sharded):
    words = "run", "--devices", devices, *options(parts, is_sharded), "train.py"
    ended = forked_scripts.run(tmp_path, SCRIPT, *words)
    np.testing.assert_allclose(ended.result, plain, atol=1e-6)
    assert "15 training steps were spread" in ended.said


@pytest.mark.parametrize(
    ("parts", "is_sharded"), list(itertools.product((1, 3, 16), (False, True)))
)
def test_on_two_workers(tmp_path, plain, parts, is_sharded):
    (tmp_path / "train.py").write_text(SCRIPT.rpartition("print(")[0])
    samestep = [sys.executable, "-m", "samestep"]
    run = [*samestep, "run", *options(parts, is_sharded), "train.py"]
    command = [*samestep, "launch", "--workers", "2", "--", *run]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "15 training steps were spread over 2 devices" in done.stderr, done.stderr[-3000:]
    np.testing.assert_allclose(json.loads((tmp_path / "result.json").read_text()), plain, atol=1e-6)


def test_killed_in_each_model_and_resumed_on_another_layout(tmp_path, plain):
    layouts = itertools.cycle([(3, 3, True), (1, 16, False), (2, 1, True)])
    for steps in (1, 2, 2, 2, 2, None):
        devices, *layout = next(layouts)
        words = "run", "--out", "run", "--devices", devices, *options(*layout), "train.py"
        ended = forked_scripts.run(tmp_path, SCRIPT, *words, stop=steps and (steps, signal.SIGTERM))
        assert ended.code == (143 if steps else 0), ended.stderr[-3000:]
    np.testing.assert_allclose(ended.result, plain, atol=1e-6)
    assert ended.steps == 1
