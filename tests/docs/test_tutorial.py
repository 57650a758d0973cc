"""docs/tutorial.md, followed with the installed `samestep`. Only its ports are changed."""

import contextlib
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import httpx
import keras
import numpy as np
import pytest

PAGE = Path(__file__).parents[2] / "docs" / "tutorial.md"
STEPS = 20 * 157  # The script's epochs, and its batches in each.


@contextlib.contextmanager
def started(words):
    """The process is killed at the end of the block."""
    with subprocess.Popen(
        words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def finished(words):
    with started(words) as process:
        output = process.stdout.read()
        assert process.wait() == 0, output
    return output


def read_until(process, text):
    output = ""
    while text not in output:
        line = process.stdout.readline()
        assert line, output
        output += line


def spread_steps(output, devices):
    found = re.search(
        rf"([\d,]+) training steps were spread over {devices} devices, and 0 ", output
    )
    assert found, output
    return int(found[1].replace(",", ""))


def free_ports():
    with (
        socket.create_server(("127.0.0.1", 0)) as one,
        socket.create_server(("127.0.0.1", 0)) as two,
    ):
        return str(one.getsockname()[1]), str(two.getsockname()[1])


def outputs_of_the_trained_model(script, points):
    names = {}
    exec(script.partition("keras.utils.set_random_seed")[0], names)  # The layer, and no training.
    layers = {"GatedDense": names["GatedDense"]}
    model = keras.saving.load_model("runs/circle/model.keras", layers, compile=False)
    return np.ravel(model(np.array(points, "float32")))


@pytest.mark.slow
def test_a_script_is_run_verified_killed_resumed_exported_and_served(tmp_path, monkeypatch):
    if not (client_python := os.environ.get("SERVING_API_PYTHON")):
        pytest.skip("SERVING_API_PYTHON does not name a Python with tensorflow-serving-api")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONUNBUFFERED", "1")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("no_proxy", "localhost")
    grpc_port, rest_port = free_ports()
    text = PAGE.read_text(encoding="utf-8").replace("8500", grpc_port).replace("8501", rest_port)
    files = {
        name: block
        for block, name in re.findall(r"^```python\n(# (\w+\.py)\n.*?)^```", text, re.M | re.S)
    }
    for name, block in files.items():
        Path(name).write_text(block, encoding="utf-8")
    assert "samestep" not in files["train.py"]
    commands = map(shlex.split, re.findall(r"^```sh\n(.*?)^```", text, re.M | re.S))
    run, verify, start, resume, export, serve, curl = commands

    assert spread_steps(finished(run), 2) == STEPS
    assert "The same as plain Python" in finished(verify)
    with started(start) as training:
        read_until(training, "Epoch 4/20")
    assert not Path("runs/circle/model.keras").exists()
    assert 0 < spread_steps(finished(resume), 4) < STEPS - 157
    assert Path("runs/circle/report.html").exists()
    finished(export)

    with started([*serve, "--rest_api_port", rest_port]) as server:
        read_until(server, "serving at")
        status = f"http://localhost:{rest_port}/v1/models/circle"
        while "AVAILABLE" not in httpx.get(status, trust_env=False, timeout=120).text:
            time.sleep(0.2)
        rest = json.loads(subprocess.check_output(curl))["predictions"]
        grpc = json.loads(subprocess.check_output([client_python, "client.py"]))

    points = json.loads(curl[curl.index("-d") + 1])["instances"]
    own = outputs_of_the_trained_model(files["train.py"], points)
    assert own[0] > 0.9 and own[1] < 0.1
    np.testing.assert_allclose(np.ravel(rest), own, rtol=1e-4)
    np.testing.assert_allclose(grpc, own, rtol=1e-4)
