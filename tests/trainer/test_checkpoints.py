"""The checkpoint files: frozen weights, types that NumPy lacks, and the thread that syncs them."""

import threading
import tracemalloc

import jobs
import keras
import ml_dtypes
import numpy as np
import pytest

import samestep
from samestep.runs import run_folder
from samestep.runs.checkpoints import KEPT, Checkpoints
from samestep.runtime.deferred import Deferred
from samestep.storage import files

DATA = jobs.rows(16)


def mostly_frozen():
    model = jobs.wide()
    model.layers[1].trainable = False
    return model


def test_frozen_weights_are_stored_once_and_their_damage_is_seen(tmp_path):
    def fit(**options):
        best = keras.callbacks.EarlyStopping("loss", patience=9, restore_best_weights=True)
        trainer = jobs.trainer(model=mostly_frozen, directory=tmp_path, checkpoint_every=1)
        trainer.fit(DATA, epochs=3, callbacks=[best], verbose=False, **options)
        return jobs.flat(trainer.model)

    fit(stop_after=3)
    np.testing.assert_array_equal(fit(), jobs.trained(DATA, {"epochs": 3}, model=mostly_frozen)[1])
    (frozen,) = (tmp_path / "checkpoints" / "frozen").iterdir()
    sizes = [path.stat().st_size for path in (tmp_path / "checkpoints").glob("*.npz")]
    assert len(sizes) == KEPT
    assert max(sizes) < frozen.stat().st_size / 3

    frozen.write_bytes(frozen.read_bytes()[:-1] + b"\x55")
    with pytest.raises(samestep.InputError, match=f"{frozen.stem} has changed"):
        fit()


def test_a_frozen_weight_is_deleted_with_the_last_checkpoint_that_has_it(tmp_path):
    stored = Checkpoints(tmp_path)
    for step in range(1, 7):
        array = np.full((300, 100), step, ml_dtypes.bfloat16)
        stored.write(step, {"x": Deferred(array.shape, "bfloat16", array.copy, frozen=True)})
        stored.settle(step)
    assert len(list(tmp_path.glob("frozen/*"))) == KEPT
    for step in stored.steps():
        found = stored.open(step)["x"].read()
        assert (found.dtype, found.shape, found.max()) == (ml_dtypes.bfloat16, (300, 100), step)


def test_one_tensor_at_a_time_is_in_memory(tmp_path):
    size, stored = 1 << 20, Checkpoints(tmp_path)
    arrays = [Deferred((size,), "uint8", lambda: np.ones(size, np.uint8)) for _ in range(30)]
    tracemalloc.start()
    try:
        stored.write(1, {"arrays": arrays})
        assert sum(int(array.read().sum()) for array in stored.newest()["arrays"]) == 30 * size
        assert tracemalloc.get_traced_memory()[1] < 5 * size
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("most_bytes", "slow"), [(1 << 20, "atomically"), (0, "sync")])
def test_training_goes_on_while_a_checkpoint_is_written(most_bytes, slow, tmp_path, monkeypatch):
    """One that is too large to hold in memory is written first. Only the disk is not waited for."""
    went_on, waited, weights, stock = threading.Event(), [], [], getattr(files, slow)

    def delayed(path, *args, **kwargs):
        if path.name == "step-000000004.npz" and not waited:
            waited.append(went_on.wait(30))
        return stock(path, *args, **kwargs)

    def end(batch, _):
        weights.append(trainer.model.get_weights())
        if len(weights) == 5:
            went_on.set()

    monkeypatch.setattr(files, slow, delayed)
    monkeypatch.setattr(run_folder, "_MOST_BYTES_HELD", most_bytes)
    trainer, callback = (
        jobs.trainer(directory=tmp_path),
        keras.callbacks.LambdaCallback(on_train_batch_end=end),
    )
    trainer.fit(DATA, epochs=3, callbacks=[callback], verbose=False)
    stored = Checkpoints(tmp_path / "checkpoints").open(4)["variables"]["model"]
    for value, expected in zip(stored, weights[3], strict=True):
        np.testing.assert_array_equal(value.read(), expected)
    assert waited == [True]
