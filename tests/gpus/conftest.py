import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import stand_in

PROGRAMS = Path(__file__).parent / "programs"
sys.path.append(str(PROGRAMS))  # For the names of their cases.


class Machine:
    """Runs Python on the stand-in's four GPUs."""

    def __init__(self, libraries, folder):
        self._libraries, self.folder = libraries, folder

    def environment(self, *, nccl=True, **variables):
        """A variable that is None is unset."""
        path = [PROGRAMS, PROGRAMS.parents[1], os.environ.get("PYTHONPATH", "")]
        merged = os.environ | stand_in.environment(self._libraries, nccl=nccl)
        merged |= {"PYTHONPATH": os.pathsep.join(map(str, path)), "CUDA_VISIBLE_DEVICES": None}
        return {name: value for name, value in (merged | variables).items() if value is not None}

    def python(self, *words, code=0, before=(), **variables):
        command = [*map(str, before), sys.executable, *map(str, words)]
        done = subprocess.run(
            command,
            env=self.environment(**variables),
            cwd=self.folder,
            capture_output=True,
            text=True,
            timeout=1500,
        )
        assert code in (None, done.returncode), done.stdout[-2000:] + done.stderr[-6000:]
        return done

    def samestep(self, *words, **options):
        return self.python("-m", "samestep", *words, **options)

    def launch(self, workers, *words, **options):
        return self.samestep(
            "launch", "--workers", workers, "--", sys.executable, *words, **options
        )

    @staticmethod
    def results(done):
        """What `cases.run` has printed: for each worker, the result of each case."""
        found = map(json.loads, re.findall(r"RESULTS (.*)", done.stdout + done.stderr))
        return [results for _, results in sorted(found)]


@pytest.fixture(scope="session")
def new_machine(tmp_path_factory):
    if missing := stand_in.what_is_missing():
        # CI must not pass by skipping.
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"the stand-in needs {missing}")
    stand_in.build(libraries := tmp_path_factory.mktemp("stand-in"))
    return lambda: Machine(libraries, tmp_path_factory.mktemp("machine"))


@pytest.fixture
def machine(new_machine):
    return new_machine()


@pytest.fixture(scope="session")
def assert_spread():
    def check(counts, gpus, *, evenly=True):
        """Just these GPUs worked, and if there are several, all summed through NCCL."""
        assert "error" not in counts, counts["error"]
        launches, sums = counts["launches"], counts["nccl_calls"]
        assert [gpu for gpu in range(stand_in.GPUS) if launches[gpu]] == list(gpus)
        assert [gpu for gpu in range(stand_in.GPUS) if sums[gpu]] == list(gpus) * (len(gpus) > 1)
        if evenly:
            assert min(launches[gpu] for gpu in gpus) > 0.6 * max(launches)

    return check
