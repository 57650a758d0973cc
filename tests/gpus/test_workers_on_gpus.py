"""Two workers of two GPUs each, with no option that says so."""

import pytest
import recipes

pytestmark = pytest.mark.slow
SHARES = (0, 1), (2, 3)


def test_the_trainer_the_recipes_and_scripts(machine, assert_spread):
    recipes.write_data(machine.folder)
    done = machine.launch(2, "-m", "on_workers")
    assert "were spread over 4 devices, and 0 were not" in done.stderr
    for results, gpus in zip(machine.results(done), SHARES, strict=True):
        assert len(results) == 10
        for counts in results.values():
            assert_spread(counts, gpus, evenly=False)
        gradients = 2 * 4 * results["float32"]["weights"]
        assert all(results["float32"]["nccl_bytes"][gpu] > 0.9 * gradients for gpu in gpus)
