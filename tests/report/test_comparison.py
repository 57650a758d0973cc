"""`samestep compare`, on run folders whose differences are known."""

import base64
import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from commands import as_json, samestep

from samestep import InputError, SamestepWarning
from samestep.runs import checkpoints

LOSSES = [2.0, 1.5, 1.2, 1.0]


def run_folder(path, losses=LOSSES, *, job=None, weights=None, digests=None, more=None):
    path.mkdir()
    description = {"format": 1, "job": {"seed": 0, **(job or {})}, "engine": {"replicas": 1}}
    (path / "run.json").write_text(json.dumps(description))
    with (path / "metrics.jsonl").open("w") as lines:
        for step, loss in enumerate(losses, 1):
            digest = {"weights_sha256": digests[step]} if step in (digests or {}) else {}
            print(json.dumps({"step": step, "loss": loss, **digest, **(more or {})}), file=lines)
    for step, values in (weights or {}).items():
        snapshot = {"variables": {"model": [np.array(values), np.array([step * 99])]}}
        checkpoints.Checkpoints(path / "checkpoints").write(step, snapshot)
    return path


def test_where_and_how_far_runs_part(tmp_path):
    a = run_folder(
        tmp_path / "a", weights={2: [3.0, 2.0], 4: [3.0, 4.0]}, digests={1: "x", 2: "y", 4: "z"}
    )
    b = run_folder(
        tmp_path / "b",
        [2.0, 1.5 + 1e-9, 1.2, 1.1, 0.9],
        job={"settings": {"width": 8}},
        weights={4: [3.3, 4.4], 5: [0.0, 0.0]},
        digests={1: "x", 2: "other", 4: "another"},
    )
    found = as_json("compare", a, b)
    assert found["settings"] == {"width": [None, 8]}
    assert found["comparisons"] == [
        {
            "run": str(b),
            "common_steps": 4,
            "first_difference": {"step": 2, "figure": "loss", "first": 1.5, "other": 1.5 + 1e-9},
            "first_noticeable_difference": {"step": 4, "figure": "loss", "first": 1, "other": 1.1},
            "last_equal_digest_step": 1,
            "first_unequal_digest_step": 2,
            "weights": pytest.approx(
                {"step": 4, "largest": 0.4, "relative": 0.1, "drift": 0.25, "drift_since_step": 2}
            ),
        }
    ]
    printed = samestep("compare", a, b).stdout
    assert "first differ at step 2: loss is 1.500000001 instead of 1.5" in printed
    assert "The drift is 2.5e-01" in printed


def test_speed_and_figures_that_one_run_lacks_are_no_difference(tmp_path):
    a = run_folder(tmp_path / "a", more={"examples_per_second": 1, "gradient_norm": 2})
    b = run_folder(tmp_path / "b", more={"examples_per_second": 5})
    with (b / "metrics.jsonl").open("a") as lines:
        lines.write('{"step": 5, "lo')  # It is still running.
    printed = samestep("compare", a, b).stdout
    assert "The settings are the same" in printed
    assert "equal at all 4 common steps" in printed
    assert "The weights were not compared" in printed


def test_a_loss_that_is_not_finite_and_a_run_with_no_steps(tmp_path):
    folders = [("a", LOSSES), ("b", [2.0, None]), ("c", [])]
    printed = samestep("compare", *(run_folder(tmp_path / n, x) for n, x in folders)).stdout
    assert "step 2: loss is not finite instead of 1.5" in printed
    assert "no step in common" in printed


def test_a_damaged_checkpoint_is_named_and_an_earlier_one_is_used(tmp_path):
    a, b = (run_folder(tmp_path / name, weights={2: [1.0], 4: [2.0]}) for name in "ab")
    (b / "checkpoints" / "step-000000004.npz").write_bytes(b"PK\3\4")
    with pytest.warns(SamestepWarning, match="step-000000004.npz cannot be read"):
        assert "At step 2 the weights are equal" in samestep("compare", a, b).stdout


def test_the_page_plots_the_runs_together_and_keeps_text_as_text(tmp_path):
    a = run_folder(tmp_path / "_a", more={"learning_rate": 0.1})
    b = run_folder(tmp_path / "<script>b", job={"loss": "<script>"})
    samestep("compare", a, b, "--out", tmp_path / "new" / "page.html")
    page = (tmp_path / "new" / "page.html").read_text()
    assert "<script" not in page
    plots = {
        name: base64.b64decode(data)
        for data, name in re.findall(r'base64,(.*?)" alt="(.*?)"', page)
    }
    assert list(plots) == ["loss", "learning rate"]
    assert b">1: _a<" in plots["loss"]
    assert b">2: &lt;script&gt;b<" in plots["loss"]


def test_bad_input_is_explained(tmp_path):
    a = run_folder(tmp_path / "a")
    for words, message in [
        ([a], "two or more"),
        ([a, tmp_path], "not a run folder"),
        ([a, a, "--out", a / "run.json"], "exists and is not a page"),
    ]:
        with pytest.raises(InputError, match=message):
            samestep("compare", *words)
    (a / "metrics.jsonl").write_text('{"step": 1}\n[]\n')
    with pytest.raises(InputError, match="line 2, is not a JSON object"):
        samestep("compare", a, a)


def test_stored_runs_are_compared_without_tensorflow():
    stored = Path(__file__).parents[1] / "released" / "format_1" / "runs"
    runs = [stored / name for name in ("text", "text", "image")]
    command = [sys.executable, "-X", "importtime", "-m", "samestep", "compare", *runs]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "At step 3 the weights are equal" in done.stdout
    assert re.search(r"recipe +text +text +image", done.stdout)
    assert " tensorflow" not in done.stderr
