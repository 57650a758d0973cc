"""The Trainer's first call is compared with one device."""

import dataclasses
import tempfile

import jobs
import pytest
import tensorflow as tf
from keras import layers

import samestep
from samestep.graph import operations

DATA = jobs.rows(23)
JOB = {"model": jobs.mlp(layers.BatchNormalization, lambda: layers.Dropout(0.2))}


@pytest.fixture(autouse=True)
def checked(monkeypatch, tmp_path):
    monkeypatch.setenv("SAMESTEP_VERIFY", "1")
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def test_it_leaves_no_trace_in_a_healthy_run():
    _, expected, _ = jobs.trained(DATA, {"steps": 4}, devices=3, verify=False, **JOB)
    _, actual, _ = jobs.trained(DATA, {"steps": 4}, devices=3, **JOB)
    assert actual.tobytes() == expected.tobytes()


def test_a_wrong_rule_is_caught_and_the_run_is_right(monkeypatch):
    job = {"model": jobs.mlp(lambda: layers.Softmax(axis=0), lambda: layers.Lambda(cumulated))}
    start, expected, _ = jobs.trained(DATA, {"steps": 4}, devices=1, **job)
    wrong = dataclasses.replace(operations.of("Cumsum"), axes="*,.->*")
    monkeypatch.setitem(operations.TABLE, "Cumsum", wrong)
    operations.of.cache_clear()
    try:
        with pytest.warns(samestep.SamestepWarning, match="its own result differs"):
            _, actual, _ = jobs.trained(DATA, {"steps": 4}, devices=3, **job)
    finally:
        operations.of.cache_clear()
    assert jobs.drift(start, expected, actual) <= 1e-9


def cumulated(x):

    return tf.cumsum(x)
