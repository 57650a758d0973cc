"""Unedited scripts under `samestep run`, in float64, against plain Python and one device."""

import collections
import functools
import importlib.util
import json
import os
import subprocess
import sys
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).parent
NAMES = os.environ.get("SCRIPTS", "").split() or sorted(
    path.relative_to(HERE / "scripts").with_suffix("").as_posix()
    for path in HERE.glob("scripts/**/*.py")
)
QUICK = ["contrastive", "fit_arrays", "own_train_step", "strategy_loop", "eager/classifier"]
HAS_TF_KERAS = importlib.util.find_spec("tf_keras") is not None
SAMESTEP = [sys.executable, "-m", "samestep"]
WAYS = {
    "python": [sys.executable],
    **{count: [*SAMESTEP, "run", "--devices", str(count)] for count in (1, 3, 4)},
    "workers": [*SAMESTEP, "launch", "--workers", "2", "--", *SAMESTEP, "run"],
}


def group(name):
    """The scripts of one group run in one process."""
    return "quick" if name in QUICK else name.rpartition("/")[0]


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    @functools.cache
    def folder(way, names):
        out = tmp_path_factory.mktemp(str(way))
        done = subprocess.run(
            [*WAYS[way], HERE / "run_all.py", out, *names],
            cwd=out,
            env=os.environ
            | {"TF_USE_LEGACY_KERAS": str(int(names[0].startswith("tf1/") and HAS_TF_KERAS))},
            capture_output=True,
            text=True,
        )
        return out, done

    def outcome(way, name):
        out, done = folder(way, tuple(n for n in NAMES if group(n) == group(name)))
        assert done.returncode == 0, done.stderr[-3000:]
        found = json.loads((out / "0" / f"{name}.json").read_text())
        assert "error" not in found, found["error"]
        assert not found["warnings"]
        found["rows"] = collections.Counter()
        for path in out.glob(f"*/{name}.rows"):
            for device, rows in map(str.split, path.read_text().splitlines()):
                found["rows"][path.parent, device] += int(rows.strip("[]"))
        return found

    return outcome


def assert_close(actual, expected, tolerance):
    np.testing.assert_allclose(
        actual["values"], expected["values"], rtol=tolerance, atol=tolerance, equal_nan=False
    )


def assert_spread(outcome, name):
    """An eager step runs as it is the first time that it takes a shape or a branch."""
    most = outcome["spread"] // 2 if name.startswith("eager/") else 0
    assert outcome["spread"] and outcome["not spread"] <= most


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in NAMES]
)
def test_three_devices_give_what_plain_python_gives(ran, name):
    ours, plain = ran(3, name), ran("python", name)
    if plain["plain"]:
        assert_close(ours, plain, 1e-6)
    assert len(ours["rows"]) == 3
    assert_spread(ours, name)
    assert 7 * max(ours["rows"].values()) <= 3 * ours["rows"].total()  # 3 rows of 7 is the most.


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NAMES if "/" in name])
def test_one_device_gives_what_plain_python_gives(ran, name):
    assert_close(ran(1, name), ran("python", name), 1e-6)
    assert_spread(ran(1, name), name)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NAMES if not name.startswith("eager/")])
@pytest.mark.parametrize(("way", "replicas"), [(3, 3), (4, 4), ("workers", 2)])
def test_several_replicas_give_what_one_gives_and_share_its_rows(ran, way, replicas, name):
    many, one = ran(way, name), ran(1, name)
    assert_close(many, one, 1e-9)
    assert len(many["rows"]) == replicas
    # Batches are uneven: one of 3 replicas may get 3 rows of 7, and one of 4 may get 2 of 5.
    most = {2: Fraction(13, 20), 3: Fraction(3, 7), 4: Fraction(2, 5)}[replicas]
    assert max(many["rows"].values()) <= most * many["rows"].total()
    # Each worker predicts by itself, on up to a third of a script's rows. The rest is done once.
    repeated = Fraction(1, 3) if way == "workers" else 0
    assert one["rows"].total() <= many["rows"].total() <= one["rows"].total() * (1 + repeated)
