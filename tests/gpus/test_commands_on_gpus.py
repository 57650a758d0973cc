import json

import pytest
import recipes
import scripts

from samestep.doctor.examine import FULL_CHECKS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results(new_machine):
    machine = new_machine()
    recipes.write_data(machine.folder)
    return machine.results(machine.python("-m", "recipes"))[0]


@pytest.mark.parametrize("name", recipes.CASES)
def test_a_recipe_trains_and_exports(results, assert_spread, name):
    assert_spread(results[name], range(2 if name.endswith("on 2") else 4), evenly=False)


def test_the_doctors_full_checks_run(machine):
    done = machine.samestep(
        "doctor", "--full", "--format", "json", code=None, CUDA_VISIBLE_DEVICES="0,1"
    )
    report = json.loads(done.stdout)
    assert report["gpus_seen"] == 2
    assert [one for one in report["findings"] if one["severity"] == "error"] == []
    assert set(FULL_CHECKS) <= set(report["facts"])
    assert "2 GPU(s)" in report["facts"]["XLA"]


def test_verify_runs_a_script_both_ways(machine):
    words = "--devices", 2, "--steps", 2, "--format", "json", scripts.__file__, "^keras, float32"
    report = json.loads(machine.samestep("verify", *words, code=None).stdout)  # Any verdict.
    assert {how: len(steps) for how, steps in report["seconds"].items()} == {
        "python": 2,
        "samestep": 2,
    }
    assert "spread over 2 devices, and 0 were not" in report["summary"]
