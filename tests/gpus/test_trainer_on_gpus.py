import re

import pytest
from trainers import CASES, PICTURES, STEPS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results(new_machine):
    machine = new_machine()
    return machine.results(machine.python("-m", "trainers"))[0]


@pytest.mark.parametrize("name", CASES)
def test_it_runs_on_the_gpus_that_it_was_given(results, assert_spread, name):
    count = int(found[1]) if (found := re.search(r"on (\d)$", name)) else 4
    assert_spread(
        results[name], range(count), evenly=name not in ("resume", "verify", "evaluate and predict")
    )


@pytest.mark.parametrize("name", ["float32", "mixed_float16", "determinism"])
def test_a_gpu_gets_its_rows_and_sends_its_gradients_and_little_else(results, name):
    counts, share = results[name], PICTURES[0].nbytes / 4
    gradients = STEPS * 4 * counts["weights"]
    for gpu in (1, 2, 3):  # The first also serves the checks at the end of `fit`.
        assert share <= counts["bytes_from_host"][gpu] < 1.1 * share
        assert 0.9 * gradients < counts["nccl_bytes"][gpu] < 1.5 * gradients
        # Each stalls the GPU: the flag that skips a step, and the int32 of Keras's argmax.
        assert counts["copies_to_host"][gpu] <= 2 * STEPS


def test_xla_fuses_kernels(results):
    assert results["XLA on 1"]["launches"][0] < 0.8 * results["float32 on 1"]["launches"][0]


def test_an_lstm_uses_cudnn_on_every_gpu(results):
    assert results["LSTM on 2"]["rnn_launches"] == [3 * STEPS, 3 * STEPS, 0, 0]
