"""Real worker processes, which meet on the loopback address."""

import functools
import json
import os
import signal

import jobs
import kill_and_resume
import local_cluster
import numpy as np
import pytest
import tensorflow as tf
import worker_scripts
from worker_scripts import DATA, JOB


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("workers")
    with local_cluster.workers(2, folder, worker_scripts.many_things, folder) as processes:
        assert local_cluster.exit_codes(processes) == [0, 0], local_cluster.output(folder, 0)
    return folder


@pytest.fixture(scope="module")
def found(folder):
    return [json.loads((folder / f"found-{rank}.json").read_text()) for rank in (0, 1)]


def test_two_workers_with_two_devices_resume_and_equal_one_device(found):
    trainer = jobs.trainer(**JOB)
    start = jobs.flat(trainer.model)
    history = trainer.fit(DATA, validation=DATA, epochs=2, verbose=False).history
    for own in found:
        assert jobs.drift(start, jobs.flat(trainer.model), own["weights"]) <= 1e-9
        assert own["evaluated"] == pytest.approx(trainer.evaluate(DATA), rel=1e-9)
        assert own["history"]["accuracy"] == pytest.approx(history["accuracy"], rel=1e-9)


@pytest.mark.parametrize(("name", "drift"), [("rows that mix", 1e-9), ("virtual devices", 0)])
def test_other_jobs_on_two_workers_equal_one_device(found, name, drift):
    start, expected, _ = jobs.trained(worker_scripts.DATA, **worker_scripts.OTHER_JOBS[name])
    for own in found:
        assert jobs.drift(start, expected, np.array(own[name], expected.dtype)) <= drift


def test_a_sharded_optimizer_resumes_whole_and_back(found):
    start, expected, _ = jobs.trained(DATA, {"epochs": 2}, **worker_scripts.SHARDED_JOB)
    for own in found:
        assert jobs.drift(start, expected, own["sharded"]) <= 1e-9


@pytest.mark.slow
def test_every_stock_optimizer_sharded_and_resumed_whole_and_back(tmp_path):
    script = worker_scripts.every_optimizer_sharded, tmp_path
    with local_cluster.workers(2, tmp_path, *script) as processes:
        assert local_cluster.exit_codes(processes) == [0, 0], local_cluster.output(tmp_path, 0)
    for kind in jobs.STOCK_OPTIMIZERS:
        job = {"model": jobs.wide, "optimizer": functools.partial(jobs.with_state, kind)}
        start, expected, _ = jobs.trained(DATA, {"epochs": 2}, **job)
        for rank in (0, 1):
            weights = np.load(tmp_path / f"{kind.__name__}-{rank}.npy")
            assert jobs.drift(start, expected, weights) <= 1e-9, kind


def test_workers_that_step_alone_take_the_chiefs_rounding_but_hide_no_fault(found):
    assert [own["following"] for own in found] == [[1.5, 2.0, 0.0], [1.5, 2.0, 1.0]]


def test_a_dataset_is_shared_out_in_its_own_order(found):
    start, expected, _ = jobs.trained(tf.data.Dataset.from_tensor_slices(DATA).shuffle(34, seed=1))
    assert jobs.drift(start, expected, found[1]["from a Dataset"]) <= 1e-9


def test_only_the_chief_prints_and_writes(folder):
    assert "epoch 2/2" in local_cluster.output(folder, 0)
    assert "The slowest was worker" in local_cluster.output(folder, 0)
    assert "epoch" not in local_cluster.output(folder, 1)
    assert (folder / "run-0" / "model.keras").exists()
    assert not (folder / "run-1").exists()


def test_a_worker_reads_only_its_own_rows(found):
    assert [len(own["read"]) for own in found] == [16, 16]
    assert sorted(found[0]["read"] + found[1]["read"]) == list(range(32))


@pytest.mark.parametrize(
    ("case", "words"),
    [
        ("seed", ["worker 1 (127.0.0.1:", "seed: 0 on the chief, 1 there"]),
        ("data", ["worker 1 (127.0.0.1:", "data.fingerprint"]),
        ("shuffle", ["worker 1 (127.0.0.1:", "other rows than the chief"]),
        ("devices", ["has 3", "has 4"]),
        ("folder", ["holds a different job"]),
    ],
)
def test_workers_that_differ_are_refused_by_name_on_every_worker(found, case, words):
    assert all(word in own[case] for own in found for word in words)


def test_sigterm_to_one_worker_makes_all_save_the_same_step(tmp_path):
    script = worker_scripts.with_a_mishap, tmp_path, 1, "SIGTERM"
    with local_cluster.workers(2, tmp_path, *script) as processes:
        assert local_cluster.exit_codes(processes) == [128 + signal.SIGTERM] * 2
    assert all("ended at 3" in local_cluster.output(tmp_path, rank) for rank in (0, 1))
    assert max(os.listdir(tmp_path / "run" / "checkpoints")) == "step-000000003.npz"


@pytest.mark.parametrize(
    ("victim", "mishap"),
    [(1, "SIGKILL"), (1, "stuck"), (0, "SIGSTOP")]
    + [pytest.param(*case, marks=pytest.mark.slow) for case in [(0, "SIGKILL"), (1, "SIGSTOP")]],
)
@pytest.mark.slow
def test_a_dead_frozen_or_stuck_peer_is_an_error_and_no_hang(tmp_path, victim, mishap):
    script = worker_scripts.with_a_mishap, tmp_path, victim, mishap
    with local_cluster.workers(
        2, tmp_path, *script, environment={"SAMESTEP_TIMEOUT": "15"}
    ) as both:
        assert local_cluster.exit_codes([both[1 - victim]], seconds=120) == [1]
    said = local_cluster.output(tmp_path, 1 - victim)
    assert "lost another worker" in said
    assert "Traceback" not in said
    assert os.listdir(tmp_path / "run" / "checkpoints") == ["step-000000002.npz"]


@pytest.mark.slow
def test_killed_runs_resume_to_the_same_weights(tmp_path):
    results = list(kill_and_resume.trials(tmp_path, kills=2, seed=1))
    assert [(drift <= 1e-9, whole) for _, drift, whole in results] == [(True, True)] * 2, results
