import json
import subprocess
import sys

import jobs
import keras
import numpy as np
import pytest
import tensorflow as tf
from commands import samestep
from PIL import Image
from sklearn import metrics

from samestep import InputError, SamestepWarning
from samestep.recipes.image import models, recipe
from samestep.report.classification import Scores

SMALL = ["--model", "cnn", "--width", "4", "--batch-size", "8"]


def colours(folder, names, count=12):
    """Each class is noise with one bright channel."""
    random = np.random.default_rng(0)
    for channel, name in enumerate(names):
        (folder / name).mkdir(parents=True)
        for i in range(count):
            pixels = random.integers(0, 100, (8 + i % 3, 8, 3)) + 150 * np.eye(3)[channel]
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{i}.png")
    return folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return colours(tmp_path_factory.mktemp("data"), ["red", "green", "=blue"])


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    samestep("train", "image", data, "--out", out, *SMALL, "--epochs", 12, "--devices", 2)
    return out


def test_evaluate_and_predict_agree_with_plain_keras_and_scikit_learn(run, data):
    files = sorted(data.glob("*/*.png"))
    files = [file for file in files if int(file.stem) % 3 == 0]  # Those that need no resizing.
    classes = json.loads((run / "run.json").read_text())["job"]["settings"]["classes"]
    logits = keras.saving.load_model(run / "model.keras")(np.stack([Image.open(f) for f in files]))
    said = json.loads(samestep("predict", run, *files, "--format", "json").stdout)
    assert [row["input"] for row in said] == list(map(str, files))
    assert [row["label"] for row in said] == [classes[i] for i in np.argmax(logits, 1)]
    np.testing.assert_allclose(
        [row["probability"] for row in said], np.max(tf.nn.softmax(logits), 1), atol=1e-5
    )

    everything = json.loads(samestep("predict", run, data, "--format", "json").stdout)
    truth = [row["input"].split("/")[-2] for row in everything]
    figures = json.loads(samestep("evaluate", run, data, "--format", "json", "--devices", 4).stdout)
    assert figures["examples"] == 36
    assert figures["accuracy"] == metrics.accuracy_score(
        truth, [row["label"] for row in everything]
    )
    assert figures["accuracy"] > 0.9


def test_a_label_that_looks_like_a_formula_is_printed_as_text(run, data):
    assert "  '=blue  " in samestep("predict", run, data / "=blue" / "0.png").stdout


@pytest.mark.slow
def test_the_same_command_resumes_on_other_devices(data, tmp_path):
    def train(out, *more):
        samestep(
            "train",
            "image",
            data,
            "--out",
            out,
            *SMALL,
            "--steps",
            12,
            "--precision",
            "float64",
            *more,
        )
        return jobs.flat(keras.saving.load_model(out / "model.keras"))

    halfway = train(tmp_path / "b", "--devices", 4, "--stop-after", 6)
    assert jobs.drift(halfway, train(tmp_path / "a"), train(tmp_path / "b", "--devices", 2)) <= 1e-9
    with pytest.raises(InputError, match='augment: "flip" there, "none" now'):
        train(tmp_path / "b", "--augment", "none")


@pytest.mark.slow
def test_patience_stops_and_keeps_the_best_weights(data, tmp_path):
    result = samestep(
        "train", "image", data, "--out", tmp_path, *SMALL, "--epochs", 60, "--patience", 2
    )
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    epochs = [line for line in lines if "val_accuracy" in line]
    best = max(epochs, key=lambda line: line["val_accuracy"])
    assert len(epochs) == best["epoch"] + 2 < 60
    printed = dict(line.split() for line in result.stdout.splitlines())
    assert float(printed["loss"]) == pytest.approx(best["val_loss"], abs=1e-4)


@pytest.mark.slow
def test_fine_tuning_keeps_the_body_and_replaces_the_head(run, tmp_path):
    new = colours(tmp_path / "new", ["a", "b"], count=3)
    flags = [
        "--init-from",
        run,
        "--steps",
        1,
        "--learning-rate",
        1e-9,
        "--precision",
        "mixed_bfloat16",
    ]
    samestep("train", "image", new, "--out", tmp_path / "run", *flags)
    old, tuned = (keras.saving.load_model(out / "model.keras") for out in (run, tmp_path / "run"))
    assert tuned.output_shape == (None, 2)
    assert tuned.layers[2].compute_dtype == "bfloat16"
    np.testing.assert_allclose(tuned.get_weights()[0], old.get_weights()[0], atol=1e-6)


def test_a_run_that_diverges_says_so_once_and_in_its_report(data, tmp_path):
    flags = "--epochs", 3, "--optimizer", "sgd", "--learning-rate", 50
    with pytest.warns(SamestepWarning, match="diverged.*--learning-rate 5 or --optimizer") as seen:
        samestep("train", "image", data, "--out", tmp_path, *SMALL, *flags)
    assert len(seen) == 1
    assert "Training diverged" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--optimizer", "sgd"]])
def test_the_cnns_defaults_are_stable_on_a_thousand_photos(shared_data, tmp_path, flags):
    flowers = shared_data / "flowers" / "flower_photos.zip"
    small = "--model", "cnn", "--image-size", 32
    printed = samestep("train", "image", flowers, "--out", tmp_path, *small, *flags).stdout
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert max(line["loss"] for line in lines) < 2 * np.log(5)
    assert float(dict(map(str.split, printed.splitlines()))["accuracy"]) > 0.55


def test_predict_names_a_picture_whose_range_it_guessed(run, data, tmp_path):
    grey = np.asarray(Image.open(data / "red" / "0.png").convert("L")) // 4 * 2 + 128
    Image.fromarray(grey).save(tmp_path / "plain.png")
    Image.fromarray(grey.astype(np.uint16) * 16).save(tmp_path / "12-bit.tif")
    with pytest.warns(SamestepWarning, match=r"(?s)1 picture.*more than 8 bits.*12-bit\.tif"):
        deep, plain = json.loads(samestep("predict", run, tmp_path, "--format", "json").stdout)
    assert deep["probability"] == pytest.approx(plain["probability"], abs=1e-6)


def test_bad_input_is_explained(run, data, tmp_path):
    with pytest.raises(InputError, match="lacks: 'violet'"):
        samestep("evaluate", run, colours(tmp_path / "other", ["RED", "violet"], count=1))
    with pytest.raises(InputError, match="has only the class 'red'"):
        samestep("train", "image", colours(tmp_path / "one", ["red"]), "--out", tmp_path / "run")
    with pytest.raises(InputError, match=r"run\.json: not a picture"):
        samestep("predict", run, run / "run.json")
    with pytest.raises(InputError, match="not a run folder"):
        samestep("evaluate", data, data)
    with pytest.raises(InputError, match=r"not a \.keras file"):
        samestep("train", "image", data, "--out", tmp_path / "run", "--init-from", run / "run.json")
    assert not (tmp_path / "run").exists()


# The published counts of trainable weights, for 1000 classes.
@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("resnet18", 11_689_512),
        ("resnet50", 25_557_032),
        pytest.param("resnet34", 21_797_672, marks=pytest.mark.slow),
        pytest.param("resnet101", 44_549_160, marks=pytest.mark.slow),
        pytest.param("resnet152", 60_192_808, marks=pytest.mark.slow),
    ],
)
def test_resnets_have_their_published_sizes(name, count):
    model = models.build(name, 64, 224, 3, 1000)
    assert sum(np.prod(weight.shape) for weight in model.trainable_weights) == count


def test_augmentation_is_a_padded_crop_that_may_be_mirrored():
    picture = np.arange(64).reshape(8, 8)
    padded = np.pad(picture, 1, "reflect")
    crops = [padded[y : y + 8, x : x + 8] for y in range(3) for x in range(3)]
    tf.random.set_seed(0)
    for flip, possible in ((False, crops), (True, crops + [crop[:, ::-1] for crop in crops])):
        seen = recipe.shift_and_flip(
            tf.constant(np.tile(picture[..., None], (400, 1, 1, 1))), flip=flip
        )
        assert {one.tobytes() for one in seen.numpy()[..., 0]} == {
            crop.tobytes() for crop in possible
        }


def test_the_reports_figures_match_scikit_learn():
    random = np.random.default_rng(0)
    labels = random.integers(0, 4, 300)
    scores = Scores(labels, random.normal(size=(300, 4)) + np.eye(4)[labels], list("abcd"))
    expected = metrics.classification_report(labels, scores.predicted, output_dict=True)
    assert scores.figures()["loss"] == pytest.approx(metrics.log_loss(labels, scores.probabilities))
    assert scores.figures()["macro_f1"] == pytest.approx(expected["macro avg"]["f1-score"])
    for i, row in enumerate(scores.sections()[-1].table.rows):
        own, truth = expected[str(i)], (labels == i, scores.probabilities[:, i])
        areas = metrics.roc_auc_score(*truth), metrics.average_precision_score(*truth)
        assert row[1:] == pytest.approx(
            [own["precision"], own["recall"], own["f1-score"], *areas, own["support"]]
        )


@pytest.mark.slow
def test_demo(tmp_path):
    command = [sys.executable, "-m", "samestep", "demo"]
    said = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    _, ours, stock, accuracy, _, _, one, four = (line.split()[-1] for line in said.splitlines())
    assert float(ours) <= 1e-9 < 0.1 < float(stock)
    assert float(accuracy.rstrip("%")) > 95
    assert (tmp_path / "runs" / "demo" / "report.html").exists()
    assert (one, len(one)) == (four, 64)
