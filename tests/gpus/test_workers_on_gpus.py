"""Two workers of two GPUs each, with no option that says so."""

import pytest
import recipes
import scripts

pytestmark = pytest.mark.slow
SHARES = (0, 1), (2, 3)


def test_the_trainer_and_a_recipe(machine, assert_spread):
    recipes.write_data(machine.folder)
    done = machine.launch(2, "-m", "on_workers")
    for results, gpus in zip(machine.results(done), SHARES, strict=True):
        assert len(results) == 5
        for counts in results.values():
            assert_spread(counts, gpus, evenly=False)
        gradients = 2 * 4 * results["float32"]["weights"]
        assert all(results["float32"]["nccl_bytes"][gpu] > 0.9 * gradients for gpu in gpus)


def test_scripts_in_both_kerases(machine, assert_spread):
    done = machine.launch(
        2, "-m", "samestep", "run", scripts.__file__, "^keras, float32", "tf_keras, LSTM"
    )
    assert "were spread over 4 devices, and 0 were not" in done.stderr
    for results, gpus in zip(machine.results(done), SHARES, strict=True):
        assert len(results) == 2
        for counts in results.values():
            assert_spread(counts, gpus)
