"""`samestep verify` on real scripts: healthy ones, and ones that plant a fault in samestep."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from verified_scripts import verify

from samestep.verification import showing

SCRIPTS = Path(__file__).with_name("scripts")
slow = pytest.mark.slow
PLANT = """
from samestep.compat.patching import wrap
from samestep.kernels import fused_optimizers
from samestep.partition.lower import instances, moves
"""


@pytest.fixture
def script(tmp_path):
    def write(name, before=""):
        (path := tmp_path / "train.py").write_text(before + (SCRIPTS / f"{name}.py").read_text())
        return path

    return write


def policy(name):
    return f"import keras\nkeras.mixed_precision.set_global_policy({name!r})\n"


@pytest.mark.parametrize(
    ("name", "before", "kinds", "precision"),
    [
        ("traced_loop", "", "loss gradient weights", "float32"),
        ("session", "", "loss weights", "float32"),
        ("built_in_the_trace", "", "loss gradient weights", "float32"),
        pytest.param("eager_loop", "", "loss gradient weights", "float32", marks=slow),
        pytest.param("keras_2", "", "loss gradient weights state", "float32", marks=slow),
        ("batch_norm", "", "loss gradient weights state", "float32"),
        *(
            pytest.param("batch_norm", policy(name), "loss weights", precision, marks=slow, id=name)
            for name in ("mixed_float16", "mixed_bfloat16", "float64")
            for precision in [name.removeprefix("mixed_")]
        ),
    ],
)
def test_a_healthy_script_is_the_same(script, tmp_path, name, before, kinds, precision):
    found = verify(script(name, before))
    assert found.exit_code == 0, showing.as_text(found, None)
    assert (found.comparison.steps, found.plain.precision) == (3, precision)
    compared = {one.kind for one in found.comparison.totals}
    assert compared >= set(kinds.split()) if before else compared == set(kinds.split())
    assert all(one.rounding > 0 for one in found.comparison.totals if one.kind == "gradient")
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


@pytest.mark.parametrize(
    ("name", "fault", "named"),
    [
        pytest.param(
            "traced_loop",
            "wrap(instances, '_span', lambda stock, *a: (0, stock(*a)[1]))",
            "the gradient of kernel",
            id="every slice draws the first rows' dropout",
        ),
        pytest.param(
            "traced_loop",
            "wrap(moves, '_parts', lambda stock, scope, x: [\n"
            "    scope.on(one).op('ZerosLike', part) if one.number else part\n"
            "    for one, part in zip(scope.slices, stock(scope, x))])",
            "the gradient of kernel",
            id="a sum leaves out a slice",
            marks=slow,
        ),
        pytest.param(
            "batch_norm",
            "wrap(fused_optimizers, '_adam', lambda stock, own, rate: stock(own, rate * 1.002))",
            "the change of sequential/dense",
            id="the optimizer's steps are 0.2% too long",
            marks=slow,
        ),
    ],
)
def test_a_planted_fault_is_named(script, name, fault, named):
    found = verify(script(name, f"{PLANT}{fault}\n"), steps=2)
    assert found.exit_code == 1
    assert found.sentence.startswith(f"NOT the same: in step 1, {named}")


@slow
@pytest.mark.parametrize("before", ["", policy("mixed_bfloat16")], ids=["float32", "bfloat16"])
def test_virtual_devices_change_batch_norm(script, before):
    found = verify(script("batch_norm", before), steps=2, virtual_devices=4)
    assert found.exit_code == 1 and found.comparison.faults[0].step == 1


def test_a_script_that_does_not_repeat_itself_cannot_be_judged(script):
    clock = "import time, tensorflow as tf\ntf.random.set_seed(time.time_ns() % 2**31)\n"
    found = verify(script("traced_loop", clock), steps=1)
    assert found.exit_code == 2 and "two runs under plain Python differ" in found.sentence


def test_a_failure_under_samestep_alone_is_a_difference(script):
    fault = "from samestep.script.functions import Function\nFunction.__call__ = lambda *_: 1 / 0\n"
    found = verify(script("traced_loop", fault))
    assert found.exit_code == 1 and "failed with exit code 1 after 0 steps" in found.sentence
    assert "ZeroDivisionError" in found.output


def command(folder, *words):
    words = [sys.executable, "-m", "samestep", "verify", *words]
    return subprocess.run(words, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("text", "options", "said"),
    [
        ("open('notes.txt', 'w').write('lost')", [], "ended without a training step"),
        ("raise ValueError('no such data')", [], "ValueError: no such data"),
        ("import time; time.sleep(600)", ["--timeout", "1"], "ran out of time after 1 s"),
    ],
)
def test_the_command_says_why_it_could_not_tell(tmp_path, text, options, said):
    (tmp_path / "train.py").write_text(text)
    (tmp_path / "notes.txt").write_text("mine")
    done = command(tmp_path, *options, "train.py")
    assert done.returncode == 2 and said in done.stdout, done.stdout + done.stderr
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_the_report_never_replaces_a_script(tmp_path):
    (tmp_path / "train.py").write_text("pass")
    done = command(tmp_path, "--report", "train.py", "train.py")
    assert done.returncode == 2 and "ends in .html" in done.stderr


@slow
def test_the_command_finds_the_dialect_and_writes_json_and_a_page(tmp_path):
    text = (SCRIPTS / "session.py").read_text().replace("tensorflow.compat.v1", "tensorflow")
    (tmp_path / "<old>.py").write_text(text.replace("tf.disable_v2_behavior()", ""))
    done = command(tmp_path, "--steps", "2", "--format", "json", "--report", "a.html", "<old>.py")
    assert done.returncode == 0, done.stdout + done.stderr
    result = json.loads(done.stdout)
    assert (result["verdict"], result["steps"], result["first_differences"]) == ("same", 2, [])
    page = (tmp_path / "a.html").read_text()
    assert "image/svg+xml" in page and result["sentence"] in page and "<old>" not in page
