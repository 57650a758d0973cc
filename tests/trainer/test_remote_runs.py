"""Run folders on object stores, against the same runs in local folders."""

import json
import os
import subprocess
import sys

import jobs
import keras
import numpy as np
import pytest

import samestep
from samestep.storage import remote, working_copy
from samestep.storage.remote import RemotePath

DATA = jobs.rows(37)
JOB = {"optimizer": lambda: keras.optimizers.Adam(0.01), "checkpoint_every": 2}
QUIET = {"verbose": False}


@pytest.fixture
def new_machine(monkeypatch):
    """Forget the working copies, as a new process would."""
    return lambda: monkeypatch.setattr(working_copy, "_COPIES", {})


@pytest.fixture(scope="module")
def uninterrupted():
    return jobs.trained(DATA, {"steps": 12}, **JOB)[1]


def assert_complete(url):
    folder = remote.folder(url)
    lines = (folder / "metrics.jsonl").read_bytes().splitlines()
    assert [json.loads(line)["step"] for line in lines] == list(range(1, 13))
    names = folder.listing()
    kept = [name for name in sorted(names) if name.startswith("checkpoints/")]
    assert kept == [f"checkpoints/step-{step:09d}.npz" for step in (8, 10, 12)]
    assert {"run.json", "model.keras", "tensorboard"} <= {name.split("/")[0] for name in names}


def test_a_run_resumes_on_another_machine(remote_url, new_machine, uninterrupted):
    jobs.trainer(directory=remote_url, devices=2, **JOB).fit(DATA, steps=5, **QUIET)
    new_machine()
    before = remote.folder(remote_url).listing()
    with pytest.raises(samestep.InputError, match=f"^{remote_url} holds a different job"):
        jobs.trainer(directory=remote_url, seed=1, **JOB).fit(DATA, steps=12, **QUIET)
    assert remote.folder(remote_url).listing() == before

    resumed = jobs.trainer(directory=remote_url, **JOB)
    resumed.fit(DATA, steps=12, **QUIET)
    np.testing.assert_allclose(jobs.flat(resumed.model), uninterrupted, rtol=1e-9)
    assert_complete(remote_url)
    new_machine()
    loaded = jobs.trainer(directory=remote_url, **JOB)
    np.testing.assert_array_equal(loaded.predict(DATA[0]), resumed.predict(DATA[0]))


@pytest.mark.slow
def test_a_run_that_is_cut_off_at_any_request_resumes(
    buckets, new_machine, uninterrupted, monkeypatch
):
    """Each attempt loses the network one write later than the one before."""
    url, writes_left = f"{buckets('s3')}/cut-off", [0]

    def failing(write):
        def attempt(*arguments):
            writes_left[0] -= 1
            if writes_left[0] < 0:
                raise remote.RemoteError("cut off")
            write(*arguments)

        return attempt

    for name in "upload", "unlink", "write_bytes":
        monkeypatch.setattr(RemotePath, name, failing(getattr(RemotePath, name)))
    for allowed in range(40):
        new_machine()
        writes_left[0], trainer = allowed, jobs.trainer(directory=url, **JOB)
        try:
            trainer.fit(DATA, steps=12, **QUIET)
            break
        except samestep.SamestepError as error:
            assert "cut off" in str(error)
    assert 6 < allowed < 39
    np.testing.assert_array_equal(jobs.flat(trainer.model), uninterrupted)
    lines = remote.folder(f"{url}/metrics.jsonl").read_bytes().splitlines()
    assert [json.loads(line)["step"] for line in lines] == list(range(1, 13))


KILLED = """
import os, signal, sys
import jobs, keras
from samestep.storage.remote import RemotePath

url, fatal = sys.argv[1:]
upload = RemotePath.upload
def upload_or_die(self, path):
    if self.name == fatal:
        os.kill(os.getpid(), signal.SIGKILL)
    upload(self, path)
RemotePath.upload = upload_or_die
optimizer = lambda: keras.optimizers.Adam(0.01)
jobs.trainer(directory=url, optimizer=optimizer, checkpoint_every=2).fit(jobs.rows(37), steps=12)
"""


@pytest.mark.slow
def test_a_killed_run_resumes(remote_url, uninterrupted, tmp_path):
    paths = os.pathsep.join([os.path.dirname(jobs.__file__), os.environ.get("PYTHONPATH", "")])
    environment = os.environ | {"PYTHONPATH": paths, "TMPDIR": str(tmp_path)}
    for fatal in "step-000000006.npz", "model.keras":
        command = [sys.executable, "-c", KILLED, remote_url, fatal]
        assert subprocess.run(command, env=environment, capture_output=True).returncode == -9
    resumed = jobs.trainer(directory=remote_url, **JOB)
    resumed.fit(DATA, steps=12, **QUIET)
    np.testing.assert_allclose(jobs.flat(resumed.model), uninterrupted, rtol=1e-9)
    assert_complete(remote_url)


def test_of_two_runs_in_one_folder_one_stops(remote_url):
    def write(copy, text):
        (copy.path / "run.json").write_text(text)
        copy.upload()

    first, second = (working_copy.WorkingCopy(remote.folder(remote_url)) for _ in range(2))
    write(first, "1")
    with pytest.raises(samestep.SamestepError, match="Another run is writing"):
        write(second, "2")  # It has not seen what the first wrote.
    second.fetch(checkpoints=True)
    write(second, "22")
    with pytest.raises(samestep.SamestepError, match="Another run is writing"):
        write(first, "111")
    assert (first.url / "run.json").read_bytes() == b"22"
