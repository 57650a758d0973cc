import errno
import json
import os
import shutil
import signal
from pathlib import Path

import jobs
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import samestep
from samestep.runs import checkpoints
from samestep.runs.run_folder import RunFolder
from samestep.runtime import copies
from samestep.trainer.job import building

DATA = jobs.rows(37)  # Five steps an epoch, the last uneven.
JOB = {
    "model": jobs.mlp(layers.BatchNormalization, lambda: layers.Dropout(0.3)),
    "optimizer": lambda: keras.optimizers.Adam(0.01, use_ema=True),
    "metrics": ["accuracy"],
}
QUIET = {"verbose": False}


def logged(folder):
    """Without what depends on the machine's speed and on the last bits."""
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    left_out = "examples_per_second", "weights_sha256"
    return [{k: v for k, v in line.items() if k not in left_out} for line in lines]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.slow
def test_six_steps_on_4_devices_then_six_on_2_equal_twelve_on_1(tmp_path):
    def model():
        augment = [layers.RandomFlip(), layers.RandomTranslation(0.2, 0.2)]
        body = [layers.Conv2D(4, 3), layers.BatchNormalization(), layers.Dropout(0.3)]
        return keras.Sequential([*augment, *body, layers.Flatten(), layers.Dense(jobs.CLASSES)])

    data, job = jobs.rows(37, (6, 6, 3)), JOB | {"model": model, "loss_scale": "dynamic"}
    start, expected, history = jobs.trained(data, {"steps": 12}, directory=tmp_path / "a", **job)
    jobs.trainer(devices=4, directory=tmp_path / "b", **job).fit(data, steps=6, **QUIET)
    resumed = jobs.trainer(devices=2, directory=tmp_path / "b", **job)
    whole = resumed.fit(data, steps=12, **QUIET).history

    assert jobs.drift(start, expected, jobs.flat(resumed.model)) <= 1e-9
    assert whole == {name: pytest.approx(values, rel=1e-9) for name, values in history.items()}
    assert logged(tmp_path / "b") == [pytest.approx(x, rel=1e-9) for x in logged(tmp_path / "a")]
    assert [line["step"] for line in logged(tmp_path / "b")] == list(range(1, 13))


def test_a_finished_run_is_not_trained_again(tmp_path):
    _, expected, history = jobs.trained(DATA, {"epochs": 2}, directory=tmp_path, **JOB)
    again = jobs.trainer(directory=tmp_path, **JOB)
    assert again.fit(DATA, epochs=2, **QUIET).history == history
    np.testing.assert_array_equal(jobs.flat(again.model), expected)
    assert len(logged(tmp_path)) == 10

    before = contents(tmp_path)  # An earlier target must not replace the averaged weights.
    jobs.trainer(directory=tmp_path, **JOB).fit(DATA, epochs=1, **QUIET)
    assert contents(tmp_path) == before


@pytest.mark.slow
def test_a_dataset_is_replayed(tmp_path):
    def dataset(seed=3):
        return tf.data.Dataset.from_tensor_slices(DATA).shuffle(37, seed=seed)

    unbroken = jobs.trainer(**JOB)
    start = jobs.flat(unbroken.model)
    unbroken.fit(dataset(), epochs=4, **QUIET)
    for devices, stop_after in ((4, 3), (2, 12), (3, None)):
        resumed = jobs.trainer(devices=devices, directory=tmp_path, **JOB)
        resumed.fit(dataset(), epochs=4, stop_after=stop_after, **QUIET)
    assert jobs.drift(start, jobs.flat(unbroken.model), jobs.flat(resumed.model)) <= 1e-9

    resumed.fit(dataset(), steps=22, **QUIET)
    with pytest.warns(samestep.SamestepWarning, match="does not repeat the order"):
        jobs.trainer(directory=tmp_path, **JOB).fit(dataset(seed=None), steps=24, **QUIET)


def test_a_dataset_keeps_its_order_from_one_fit_to_the_next():
    def dataset():
        return tf.data.Dataset.from_tensor_slices(DATA).shuffle(37, seed=3)

    unbroken, paused, data = jobs.trainer(), jobs.trainer(), dataset()
    unbroken.fit(dataset(), steps=14, **QUIET)
    for steps in (2, 5, 8, 14):
        paused.fit(data, steps=steps, **QUIET)
    np.testing.assert_array_equal(jobs.flat(paused.model), jobs.flat(unbroken.model))


def usual_callbacks(folder):
    folder.mkdir(exist_ok=True)
    return [
        keras.callbacks.LearningRateScheduler(lambda _, rate: rate * 0.9),
        keras.callbacks.ReduceLROnPlateau("loss", patience=1, factor=0.5, min_delta=0.1),
        keras.callbacks.EarlyStopping(patience=4, restore_best_weights=True),
        keras.callbacks.ModelCheckpoint(
            folder / "{epoch}.keras", "val_accuracy", save_best_only=True
        ),
    ]


@pytest.mark.slow
def test_callbacks_act_as_in_keras_and_survive_resumes(tmp_path):
    held_out = jobs.rows(16, seed=9)
    job = {"optimizer": lambda: keras.optimizers.SGD(0.5), "metrics": ["accuracy"]}
    fit = {"epochs": 30, "shuffle": False, **QUIET}
    with building.precision("float64"), building.seeded(0):
        model = jobs.mlp()()
        start = jobs.flat(model)
        model.compile(job["optimizer"](), jobs.logits_loss(), metrics=["accuracy"])
        callbacks = usual_callbacks(tmp_path / "keras")
        theirs = model.fit(*DATA, 8, validation_data=held_out, callbacks=callbacks, **fit).history
    epochs = len(theirs["loss"])
    assert epochs < 30

    for devices, stop_after in (
        (2, 7),
        (4, 5 * epochs - 8),
        (1, 5 * epochs - 5),
        (3, None),
        (1, None),
    ):
        trainer = jobs.trainer(devices=devices, directory=tmp_path / "run", **job)
        callbacks = usual_callbacks(tmp_path / "ours")
        ours = trainer.fit(
            DATA, validation=held_out, callbacks=callbacks, stop_after=stop_after, **fit
        )
    assert ours.history == {
        name: pytest.approx(values, rel=1e-9) for name, values in theirs.items()
    }
    assert jobs.drift(start, jobs.flat(model), jobs.flat(trainer.model)) <= 1e-9
    assert sorted(os.listdir(tmp_path / "ours")) == sorted(os.listdir(tmp_path / "keras"))


def test_fine_tuning_in_two_phases_with_a_resume_in_the_second(tmp_path):
    def model():
        made = JOB["model"]()
        made.layers[0].trainable = made.layers[1].trainable = False
        return made

    def script(directory, stop_after=None, devices=1):
        trainer = jobs.trainer(**JOB | {"model": model}, directory=directory, devices=devices)
        start = trainer.model.get_weights()
        trainer.fit(DATA, epochs=1, **QUIET)
        between = trainer.model.get_weights()
        trainer.model.layers[0].trainable = True
        trainer.fit(DATA, epochs=3, stop_after=stop_after, **QUIET)
        return start, between, trainer.model.get_weights()

    start, between, end = script(None)
    assert [not np.array_equal(a, b) for a, b in zip(start, between, strict=True)] == [0] * 6 + [
        1
    ] * 2
    assert [not np.array_equal(a, b) for a, b in zip(start, end, strict=True)] == [
        1,
        1,
        0,
        0,
        0,
        0,
        1,
        1,
    ]
    script(tmp_path, stop_after=8, devices=3)
    for actual, expected in zip(script(tmp_path, devices=2)[2], end, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-12)


@pytest.fixture
def run(tmp_path):
    jobs.trainer(directory=tmp_path, checkpoint_every=1).fit(DATA, steps=7, **QUIET)
    return tmp_path


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"seed": 1}, "seed: 0 there, 1 now"),
        ({"global_batch_size": 4}, "global_batch_size: 8 there, 4 now"),
        ({"optimizer": lambda: keras.optimizers.SGD(0.5)}, "learning_rate: 0.125 there, 0.5 now"),
        ({"model": jobs.mlp(lambda: layers.Dropout(0.1))}, "model.architecture"),
        ({"loss": jobs.logits_loss(reduction="sum")}, "loss.reduction"),
    ],
)
def test_another_job_is_refused_and_the_folder_untouched(run, changes, named):
    before = contents(run)
    with pytest.raises(samestep.InputError, match="holds a different job") as error:
        jobs.trainer(directory=run, **changes).fit(DATA, steps=9)
    assert named in str(error.value)
    assert contents(run) == before


@pytest.mark.parametrize("rows", [37, 40])
def test_edited_data_is_named_as_the_cause(run, rows):
    with pytest.raises(samestep.InputError, match="training data has changed") as error:
        jobs.trainer(directory=run).fit(jobs.rows(rows, seed=1), steps=9)
    assert ("had 37 rows, and has 40" in str(error.value)) == (rows == 40)


def test_the_last_three_checkpoints_are_kept(run):
    assert sorted(os.listdir(run / "checkpoints")) == [f"step-00000000{i}.npz" for i in (5, 6, 7)]


def flip_a_byte(data):
    place = data.index(b"\x93NUMPY", len(data) // 2) + 130
    return data[:place] + bytes([data[place] ^ 1]) + data[place + 1 :]


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:2000], flip_a_byte])
def test_a_damaged_checkpoint_is_named_and_the_one_before_used(run, damage):
    newest = run / "checkpoints" / "step-000000007.npz"
    newest.write_bytes(damage(newest.read_bytes()))
    with pytest.warns(samestep.SamestepWarning, match="007.npz is damaged.*from step-000000006"):
        _, actual, _ = jobs.trained(DATA, {"steps": 9}, directory=run)
    np.testing.assert_array_equal(actual, jobs.trained(DATA, {"steps": 9})[1])
    assert [line["step"] for line in logged(run)] == list(range(1, 10))


def test_with_no_whole_checkpoint_nothing_is_overwritten(run):
    for path in (run / "checkpoints").iterdir():
        path.write_bytes(b"x")
    with pytest.raises(samestep.InputError, match="No checkpoint can be read"):
        jobs.trainer(directory=run).fit(DATA, steps=9)


def test_a_checkpoint_that_lacks_a_variable_is_refused(run):
    stored = checkpoints.Checkpoints(run / "checkpoints")
    snapshot = stored.open(7)
    snapshot["variables"]["optimizer:loss"].pop()
    stored.write(7, snapshot)
    with pytest.raises(
        samestep.InputError, match="has 1 optimizer:loss variables and the job has 2"
    ):
        jobs.trainer(directory=run).fit(DATA, steps=9)


def test_a_pickle_in_a_checkpoint_is_not_run(run):
    class Trap:
        def __reduce__(self):
            return Path.touch, (run / "ran",)

    np.savez(run / "checkpoints" / "step-000000007.npz", index=np.array([Trap()]))
    with pytest.warns(samestep.SamestepWarning, match="damaged"):
        jobs.trainer(directory=run).fit(DATA, steps=8, **QUIET)
    assert not (run / "ran").exists()


def test_a_full_disk_spoils_no_checkpoint(run, monkeypatch):
    def write_half(file, array, **_):
        file.write(array.tobytes()[:4])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = contents(run / "checkpoints")
    monkeypatch.setattr(np.lib.format, "write_array", write_half)
    with pytest.raises(samestep.SamestepError, match=r"009\.npz: No space left.*Free some disk"):
        jobs.trainer(directory=run).fit(DATA, steps=9, **QUIET)
    assert contents(run / "checkpoints") == before


def test_two_runs_cannot_write_one_folder(run):
    with (
        RunFolder(run).locked(),
        pytest.raises(samestep.InputError, match="Another run is writing"),
    ):
        jobs.trainer(directory=run).fit(DATA, steps=9)


def test_someone_elses_model_is_not_overwritten(tmp_path):
    (tmp_path / "model.keras").write_text("three days of training")
    with pytest.raises(samestep.InputError, match="would overwrite"):
        jobs.trainer(directory=tmp_path).fit(DATA)


@pytest.mark.parametrize(
    ("number", "ending"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)]
)
def test_a_signal_saves_and_ends(tmp_path, number, ending):
    send = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, _: batch == 2 and signal.raise_signal(number)
    )
    handler = signal.getsignal(number)
    with pytest.raises(ending):
        jobs.trainer(directory=tmp_path).fit(DATA, epochs=2, callbacks=[send], **QUIET)
    assert os.listdir(tmp_path / "checkpoints") == ["step-000000003.npz"]
    assert signal.getsignal(number) is handler
    _, actual, _ = jobs.trained(DATA, {"epochs": 2}, directory=tmp_path)
    np.testing.assert_array_equal(actual, jobs.trained(DATA, {"epochs": 2})[1])


def test_replicas_that_have_parted_stop_the_run(tmp_path, monkeypatch):
    trainer = jobs.trainer(devices=3, directory=tmp_path)
    run = trainer._steps.run

    def run_with_a_fault(*args):
        report = run(*args)
        *_, last = copies.of(trainer.model.weights[1].value.handle).variables.values()
        last.assign_add(np.full(8, 1e-12))
        return report

    monkeypatch.setattr(trainer._steps, "run", run_with_a_fault)
    with pytest.raises(samestep.SamestepError, match="At step 5, the weights of replica 2"):
        trainer.fit(DATA, **QUIET)
    assert not (tmp_path / "checkpoints").exists()


@pytest.mark.parametrize("stored", ["format_1", "format_2"])
def test_a_run_folder_of_an_earlier_release_still_opens(tmp_path, stored):
    shutil.copytree(Path(__file__).with_name(stored), tmp_path / "run")
    start, expected, _ = jobs.trained(DATA, {"steps": 9}, **JOB)
    resumed = jobs.trainer(directory=tmp_path / "run", **JOB)
    resumed.fit(DATA, steps=9, **QUIET)
    assert jobs.drift(start, expected, jobs.flat(resumed.model)) <= 1e-9
