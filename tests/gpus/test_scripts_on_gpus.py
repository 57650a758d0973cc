from pathlib import Path

import pytest
import scripts
from scripts import CASES, STEPS, TABLE

pytestmark = pytest.mark.slow
SCRIPT = Path(scripts.__file__)


@pytest.fixture(scope="module")
def results(new_machine):
    machine = new_machine()
    done = machine.samestep("run", "--devices", 2, SCRIPT)
    assert "were spread over 2 devices, and 1 were not" in done.stderr, done.stderr[-3000:]
    assert "to fit in memory" not in done.stderr
    return machine.results(done)[0]


@pytest.mark.parametrize("name", CASES)
def test_it_runs_on_both_gpus(results, assert_spread, name):
    assert_spread(results[name], range(2))


@pytest.mark.parametrize("library", scripts.LIBRARIES)
@pytest.mark.parametrize(("name", "layers"), [("LSTM", 1), ("GRU", 2)])
def test_an_rnn_uses_cudnn_forward_and_backward_on_each_gpu(results, library, name, layers):
    assert results[f"{library}, {name}"]["rnn_launches"] == [3 * layers * STEPS] * 2 + [0] * 2


@pytest.mark.parametrize("name", [name for name in CASES if "pinned" in name])
def test_a_pinned_table_stays_on_the_cpu_and_its_gradient_sparse(results, name):
    moved = "bytes_from_host", "bytes_to_host", "bytes_from_gpus", "nccl_bytes"
    assert sum(sum(results[name][way]) for way in moved) < 0.1 * 4 * TABLE[0] * TABLE[1]


@pytest.mark.parametrize("library", scripts.LIBRARIES)
def test_each_gpu_gets_only_its_own_rows_of_an_array(results, library):
    counts, size = results[f"{library}, float32"], scripts.PICTURES.nbytes
    assert all(size / 2 <= sent < 0.6 * size for sent in counts["bytes_from_host"][:2])
    assert sum(counts["bytes_to_host"]) < 0.1 * size


@pytest.mark.parametrize("library", scripts.LIBRARIES)
def test_determinism_sends_no_more(results, library):
    usual, deterministic = (results[f"{library}, {name}"] for name in ("float32", "determinism"))
    assert deterministic["nccl_bytes"] == usual["nccl_bytes"]


@pytest.mark.parametrize(
    ("options", "gpus"),
    [
        (["--devices", 1], 1),
        (["--shard-weights", "--micro-batches", 2], 4),
        (["--virtual-devices", 4, "--devices", 2], 2),
    ],
)
def test_the_options_of_run(machine, assert_spread, options, gpus):
    done = machine.samestep("run", *options, SCRIPT, "^keras, float32", "own loop$")
    (results,) = machine.results(done)
    assert len(results) == 2
    for counts in results.values():
        assert_spread(counts, range(gpus))


def test_a_second_run_finds_every_compiled_step_in_xlas_cache(machine):
    cache, kept = machine.folder / "compiled", []
    flags = f"--tf_xla_persistent_cache_directory={cache}"
    for _ in range(2):
        machine.samestep("run", "--devices", 2, SCRIPT, "^keras, XLA", TF_XLA_FLAGS=flags)
        kept.append({file.name: file.stat().st_mtime_ns for file in cache.iterdir()})
    assert kept[0] == kept[1] != {}
