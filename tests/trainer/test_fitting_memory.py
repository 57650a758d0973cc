"""A step that is too large for its budget, or for its device, gets a layout that fits."""

import jobs
import keras
import pytest
import tensorflow as tf
from keras import layers

import samestep
from samestep.runtime import spread
from samestep.validation import byte_count


def deep():
    body = [layers.Dense(128), layers.BatchNormalization(), layers.Dense(128, "tanh")]
    return keras.Sequential([keras.Input((6,)), *body, layers.Dense(jobs.CLASSES)])


def broad():
    body = [layers.Dense(160, "tanh") for _ in range(9)]
    return keras.Sequential([keras.Input((6,)), *body, layers.Dense(jobs.CLASSES)])


def assert_as_with_room(model, rows, **options):
    data, job = jobs.rows(2 * rows), {"model": model, "global_batch_size": rows}
    job["optimizer"] = lambda: keras.optimizers.Adam(0.01, epsilon=1e-3)
    start, expected, _ = jobs.trained(data, **job)
    _, actual, _ = jobs.trained(data, **job, **options)
    assert jobs.drift(start, expected, actual) <= 1e-9


@pytest.mark.parametrize(
    ("model", "rows", "options", "said"),
    [
        (deep, 1024, {"memory_per_device": "3MiB"}, "each batch runs in"),
        pytest.param(
            broad,
            8,
            {"memory_per_device": "7MiB", "devices": 4},
            "optimizer's state is sharded",
            marks=pytest.mark.slow,
        ),
        pytest.param(
            broad,
            8,
            {"memory_per_device": "3.5MiB", "devices": 4},
            "the weights are sharded",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_the_cheapest_layout_that_fits_is_taken(model, rows, options, said, capsys):
    assert_as_with_room(model, rows, **options)
    (line,) = capsys.readouterr().err.splitlines()
    assert said in line and " and each" not in line


def test_a_call_that_runs_out_after_its_update_is_undone_and_repeated(monkeypatch, capsys):
    def call(program, given, rows):
        outputs = stock(program, given, rows)
        if program.placement.count == 2:
            raise tf.errors.ResourceExhaustedError(None, None, "OOM")
        return outputs

    stock = spread.Program.__call__
    monkeypatch.setattr(spread.Program, "__call__", call)
    assert_as_with_room(deep, 1024, memory_per_device="8MiB", devices=2)
    assert "micro-batches" in capsys.readouterr().err


def test_if_nothing_fits_the_largest_tensors_are_named():
    def step(model, batch, training):
        return tf.reduce_sum(tf.tile(model(batch[0]), [1, 100_000]) ** 2, 1)

    trainer = jobs.trainer(step=step, loss=None, memory_per_device="1MiB")
    words = r"(?s)not fit the 1 MiB.* 1 of the batch's 8 rows.*\[8, 500000\], from .*memory.py:"
    with pytest.raises(samestep.SamestepError, match=words):
        trainer.fit(jobs.rows(8), verbose=False)


def test_sizes():
    assert list(map(byte_count, ["12GiB", "1.5 g", "500MB", 7])) == [12 << 30, 3 << 29, 5e8, 7]
    for text in ("12", "0GB", "much", "-1GB"):
        with pytest.raises(samestep.InputError, match="not an amount of memory"):
            byte_count(text)
