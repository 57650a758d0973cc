"""Which interpreter runs the script, and what is said when the probe cannot work in it."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from check.scripts import BROADCAST_LINE, BROADCASTING, TRAINING, found

from samestep import InputError, SamestepError
from samestep.check import environment
from samestep.check.evidence import Evidence
from samestep.check.judge import judge
from samestep.check.runner import Runner

WORKING = "TensorFlow 2.15 to 2.22 with Keras 2.15 to 3.16"


@pytest.fixture
def empty(tmp_path, monkeypatch):
    """A virtual environment with no packages."""
    for name in ("PYTHONPATH", "VIRTUAL_ENV", "CONDA_PREFIX"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.chdir(tmp_path)
    venv.create(tmp_path / "env", symlinks=True)
    return tmp_path / "env"


@pytest.fixture
def theirs(empty):
    """An environment with TensorFlow, but without samestep and the packages that only it needs."""
    (packages,) = empty.glob("lib/python*/site-packages")
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not any(name in entry.name for name in ("samestep", "typer", "chardet")):
            (packages / entry.name).symlink_to(entry)
    (packages / "only_here.py").write_text("")
    return empty


def test_the_probe_needs_nothing_of_ours_installed(theirs):
    python = theirs / "bin" / "python"
    assert subprocess.run([python, "-c", "import samestep"], capture_output=True).returncode
    Path("train.py").write_text(BROADCASTING + "import only_here")
    with Runner(str(theirs)) as runner:
        report = judge(runner.observe(Path("train.py")))
    assert (found(report), report.not_checked) == ([("broadcast-loss", BROADCAST_LINE)], [])
    assert f"run by {python}, on TensorFlow 2." in report.notes[0]


def test_the_active_environment_is_the_default_if_it_has_tensorflow(theirs, monkeypatch):
    monkeypatch.setenv("VIRTUAL_ENV", str(theirs))
    assert environment.find().python == str(theirs / "bin" / "python")
    next(theirs.glob("lib/python*/site-packages/tensorflow")).unlink()
    assert environment.find().python == sys.executable


@pytest.mark.parametrize(
    ("python", "message"),
    [
        ("absent/python", "there is no Python interpreter at absent/python"),
        ("true", "true is not a working Python 3 interpreter"),
        ("env", "TensorFlow is not installed for env"),
        ("./old", "is Python 3.8, and samestep check needs 3.10"),
    ],
)
def test_an_unusable_interpreter_is_refused(empty, python, message):
    Path("old").write_text("#!/bin/sh\necho '[[3, 8], true, true]'\n")
    Path("old").chmod(0o755)
    with pytest.raises(InputError, match=message):
        environment.find(python)


def test_a_missing_private_module_says_which_versions_work(empty):
    (packages,) = empty.glob("lib/python*/site-packages")
    (packages / "tensorflow.py").write_text("__version__ = '3.0.0'")
    Path("train.py").write_text(TRAINING)
    with Runner("env") as runner, pytest.raises(SamestepError, match=f"3.0.0.*{WORKING}"):
        runner.observe(Path("train.py"))


def test_a_missing_private_name_says_which_versions_work(check, tmp_path):
    (tmp_path / "tf_keras").mkdir()
    (tmp_path / "tf_keras" / "__init__.py").touch()
    with pytest.raises(SamestepError, match=rf"tf_keras\.src.*{WORKING}"):
        check("try:\n    import tf_keras\nexcept Exception:\n    pass\n" + TRAINING)


def test_a_newer_version_gets_one_note():
    (note,) = judge(Evidence(versions={"TensorFlow": "2.22.0", "Keras": "3.99.0"})).notes
    assert "not been tested on Keras 3.99.0" in note


def test_keras_gets_back_the_packages_that_were_hidden_from_it(check):
    pytest.importorskip("pandas")
    script = """
        import keras, numpy as np, pandas, sklearn.base
        assert issubclass(keras.wrappers.SKLearnRegressor, sklearn.base.BaseEstimator)
        frame = pandas.DataFrame(np.random.normal(size=(64, 4)))
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        model.fit(frame, frame[0], validation_split=0.25)
    """
    report = check(script)
    assert (report.status, report.not_checked) == ("clean", [])
