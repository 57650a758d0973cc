"""A sharded optimizer gives the weights that a whole one gives, with a share of its state."""

import functools

import jobs
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import optimizers

from samestep.cluster import devices, mesh
from samestep.compat import models
from samestep.partition import sharding
from samestep.runtime import shards

DATA = jobs.rows(26)  # The last batch has fewer rows than there are devices.
FIT = {"epochs": 2, "verbose": False}
QUICK = {"Adam", "Muon"}


def pieces(trainer):
    """For each sharded variable, the number of entries on each device."""
    handles = (models.storage(variable).handle for variable in trainer.optimizer.variables)
    held = (getattr(handle, "samestep_pieces", None) for handle in handles)
    return [[int(tf.size(own)) for own in one.variables] for one in held if one]


def assert_same_as_whole(optimizer, **job):
    job |= {"model": jobs.wide, "optimizer": optimizer}
    start, expected, history = jobs.trained(DATA, {"epochs": 2}, devices=1, **job)
    trainer = jobs.trainer(devices=3, shard_optimizer=True, **job)
    losses = trainer.fit(DATA, **FIT).history["loss"]
    assert jobs.drift(start, expected, jobs.flat(trainer.model)) <= 1e-9
    np.testing.assert_allclose(losses, history["loss"], rtol=1e-9)
    return trainer


@pytest.mark.parametrize(
    "kind",
    [
        pytest.param(k, marks=[] if k.__name__ in QUICK else pytest.mark.slow)
        for k in jobs.STOCK_OPTIMIZERS
    ],
    ids=lambda kind: kind.__name__,
)
def test_every_stock_optimizer(kind):
    trainer = assert_same_as_whole(lambda: jobs.with_state(kind))
    # Adafactor keeps a row and a column for each matrix, which are too small to shard.
    assert pieces(trainer) or kind is optimizers.Adafactor


@pytest.mark.parametrize(
    ("options", "job"),
    [
        ({"global_clipnorm": 0.1, "use_ema": True}, {"loss_scale": 64.0, "micro_batches": 2}),
        pytest.param({"clipnorm": 0.05, "amsgrad": True}, {}, marks=pytest.mark.slow),
        pytest.param(
            {"clipvalue": 1e-3, "gradient_accumulation_steps": 2}, {}, marks=pytest.mark.slow
        ),
    ],
)
def test_clipping_decay_averages_and_loss_scaling_keep_their_meaning(options, job):
    trainer = assert_same_as_whole(lambda: optimizers.AdamW(0.01, 0.1, **options), **job)
    assert jobs.programs(trainer)[0].sharded


def test_a_device_holds_its_share_and_no_large_gradient_is_all_reduced():
    job = {"model": jobs.wide, "optimizer": optimizers.Adam}
    whole, trainer = jobs.trainer(**job), jobs.trainer(devices=3, shard_optimizer=True, **job)
    for one in (whole, trainer):
        one.fit(DATA, steps=2, verbose=False)
    assert pieces(trainer) == [[5680, 5680, 5670]] * 2
    large = [node.op for node in jobs.collectives(trainer) if node.tag >= 131 * 130 * 8]
    assert large == ["CollectiveReduceV2", "CollectiveGatherV2"]

    for ours, theirs in zip(trainer.optimizer.variables, whole.optimizer.variables, strict=True):
        np.testing.assert_allclose(tf.abs(ours.value), np.abs(theirs.numpy()), atol=1e-15)
    assert not pieces(trainer)  # Reading has put them together.


def test_a_checkpoint_resumes_on_any_count_sharded_or_not(tmp_path):
    job = {"model": jobs.wide, "optimizer": optimizers.Adam}
    start, expected, _ = jobs.trained(DATA, {"epochs": 2}, **job)
    for count, sharded, stop_after in ((3, True, 2), (1, False, 3), (2, True, None)):
        trainer = jobs.trainer(devices=count, shard_optimizer=sharded, directory=tmp_path, **job)
        trainer.fit(DATA, stop_after=stop_after, **FIT)
        assert bool(pieces(trainer)) == sharded  # Writing a checkpoint leaves them apart.
    assert jobs.drift(start, expected, jobs.flat(trainer.model)) <= 1e-9


def test_virtual_devices_keep_their_bits_in_whatever_order_devices_are_ranked(monkeypatch):
    """On GPUs, TensorFlow ranks the members of a collective by the links between them."""
    job = {"model": jobs.wide, "virtual_devices": 4, "precision": "float32"}
    job["optimizer"] = functools.partial(optimizers.Adam, global_clipnorm=0.1)
    one = jobs.trainer(**job)
    one.fit(DATA, steps=3, verbose=False)
    first, second, third = devices.choose(3)
    monkeypatch.setattr(devices, "choose", lambda _: [first, third, second])
    many = jobs.trainer(devices=3, shard_optimizer=True, **job)
    many.fit(DATA, steps=3, verbose=False)
    assert mesh.connect(3).ranks == [0, 2, 1]
    assert pieces(many)
    assert jobs.flat(many.model).tobytes() == jobs.flat(one.model).tobytes()


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(2, 4), st.integers(sharding.LEAST_ENTRIES, 40_000))
def test_the_pieces_make_up_the_variable(count, entries):
    variable, replicas = tf.Variable(np.arange(entries, dtype=float)), mesh.connect(count)
    shards.handles(variable.handle, replicas)
    np.testing.assert_array_equal(shards.value(variable.handle), np.arange(entries))
    shards.join(variable.handle)
    np.testing.assert_array_equal(variable, np.arange(entries))
