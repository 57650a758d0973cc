"""`samestep train image`: from class folders to a classifier."""

import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from samestep.data import splits
from samestep.errors import InputError
from samestep.formats import idx, pictures
from samestep.formats.images import Images, open_picture
from samestep.recipes import classifier, picture_inputs
from samestep.recipes.divergence import loss_of_guessing
from samestep.recipes.image import fine_tuning, models
from samestep.recipes.optimizers import make_optimizer, warm_up_and_decay
from samestep.recipes.options import TrainingOptions
from samestep.recipes.picture_inputs import GUESS_RANGE
from samestep.recipes.prediction import Prediction
from samestep.recipes.pretrained import Pretrained, refuse_options
from samestep.recipes.run import Run, load_model
from samestep.recipes.training import Training, say
from samestep.report.classification import Scores
from samestep.report.page import Picture, Section
from samestep.storage.files import local_path

# Keras's decay is decoupled: with momentum 0.9, 0.01 acts like an L2 gradient of 0.001 * w.
_WEIGHT_DECAY = {"sgd": 0.01, "adam": 0.0, "adamw": 0.05}
_PICTURES_FOR_SGD = 10_000


def step(model: keras.Model, batch: Any, training: bool, *, augment: str) -> dict[str, Any]:
    images, labels = tf.cast(batch[0], keras.config.floatx()), batch[1]  # No GPU gathers uint8.
    if training and augment != "none":
        images = shift_and_flip(images, flip=augment == "flip")
    logits = model(images, training=training)
    return classifier.losses(logits, labels, smoothing=0.1 if training else 0.0)


def shift_and_flip(images: tf.Tensor, *, flip: bool) -> tf.Tensor:
    """Move each picture by up to an eighth of its size, mirroring at the edges."""
    rows, size = tf.shape(images)[0], images.shape[1]
    shifts = keras.random.randint((rows, 2, 1), -(size // 8), size // 8 + 1, "int64")
    places = tf.abs(tf.range(size, dtype=tf.int64) + shifts)  # A GPU leaves int32 to the host.
    places = tf.minimum(places, 2 * (size - 1) - places)
    ys, xs = places[:, 0], places[:, 1]
    if flip:
        xs = tf.where(keras.random.uniform((rows, 1)) < 0.5, size - 1 - xs, xs)
    return tf.gather(tf.gather(images, ys, axis=1, batch_dims=1), xs, axis=2, batch_dims=1)


def default_optimizer(
    model: str, pictures: int, batch_size: int, fine_tuning: bool
) -> tuple[str, dict[str, float]]:
    """The default optimizer, and the default peak learning rates of SGD and Adam.

    SGD at a high rate trains the small ResNets best, but it needs a long warm-up, and a last layer
    with few inputs. The cnn's has thousands, and a small data set warms up in a few steps.
    """
    suits_sgd = model in ("resnet18", "resnet34") and pictures >= _PICTURES_FOR_SGD
    sgd = (0.2 if suits_sgd else 0.005 if model == "cnn" else 0.02) * min(batch_size, 512) / 128
    divisor = 4 if fine_tuning else 1
    return "sgd" if suits_sgd else "adamw", {"sgd": sgd / divisor, "adam": 2e-3 / divisor}


def train(
    options: TrainingOptions,
    *,
    model: str = "resnet18",
    width: int | None = None,
    image_size: int | None = None,
    augment: str = "flip",
    weight_decay: float | None = None,
    patience: int | None = None,
    init_from: Path | None = None,
    pretrained: str | None = None,
    lora: int | None = None,
) -> dict[str, Any] | None:
    refuse_options(
        pretrained, lora, model=model != "resnet18", width=bool(width), init_from=bool(init_from)
    )
    batch_size, epochs = (32, 3) if pretrained else (128, 20)
    job = Training("image", options, batch_size=batch_size, epochs=epochs)
    width, channels = width or (32 if model == "cnn" else 64), None
    architecture: dict[str, Any] = {"model": model, "width": width}
    if init_from is not None:
        file = init_from / "model.keras" if init_from.is_dir() else init_from
        trained = load_model(file)
        fixed_size, channels = models.input_shape(trained, file)
        if image_size and fixed_size and image_size != fixed_size:
            raise InputError(f"{file} takes {fixed_size}-pixel pictures. Leave out --image-size.")
        image_size = fixed_size or image_size
        weights = b"".join(weight.tobytes() for weight in trained.get_weights())
        architecture = {
            "model": trained.name,
            "init_from": hashlib.sha256(weights).hexdigest()[:16],
        }

    backbone = None if pretrained is None else fine_tuning.Backbone(Pretrained(pretrained, lora))
    if backbone is not None:
        image_size, channels = backbone.size(image_size), backbone.channels
        architecture = {"model": backbone.pretrained.name, **backbone.pretrained.settings}

    guess_range = job.stored_or(GUESS_RANGE, True)
    data, held_out = _read(options, image_size, channels, guess_range)
    if patience is not None and held_out is None:
        raise InputError(f"{options.data} is too small to split, so --patience needs --validation.")

    def build_model() -> keras.Model:
        if backbone is not None:
            return backbone.classifier(data.size, len(data.classes))
        if init_from is not None:
            return models.with_new_head(trained, len(data.classes))
        return models.build(model, width, data.size, data.channels, len(data.classes))

    defaults = default_optimizer(architecture["model"], len(data), job.batch_size, bool(init_from))
    name, peak = job.choose_optimizer(*backbone.optimizer if backbone else defaults)
    schedule = warm_up_and_decay(peak, job.total_steps(-(-len(data) // job.batch_size)))
    decay = _WEIGHT_DECAY[name] if weight_decay is None else weight_decay
    trainer = job.trainer(
        {
            **architecture,
            "image_size": data.size,
            "channels": data.channels,
            "classes": data.classes,
            GUESS_RANGE: guess_range,
            "augment": augment,
            "learning_rate": peak,
            "patience": patience,
        },
        model=build_model,
        optimizer=lambda: make_optimizer(name, schedule, weight_decay=decay),
        step=functools.partial(step, augment=augment),
    )
    job.fit(
        trainer,
        data,
        validation=held_out,
        callbacks=classifier.early_stopping(patience),
        untrained_loss=loss_of_guessing(len(data.classes)),
    )
    if not trainer.is_chief:
        return None

    shown = held_out or data
    scores = _score(trainer.predict(shown), shown)
    which = "held-out" if held_out else "training"
    subtitle = (
        f"{architecture['model']} trained on {len(data):,} pictures; figures are for {which} ones."
    )
    job.report(subtitle, scores.headline(), [_mistakes(scores, shown), *scores.sections()])
    return scores.figures()


def evaluate(run: Run, data: Path, devices: int | None, encoding: str | None) -> dict[str, Any]:
    trainer, settings = run.trainer(devices), run.settings
    images = _read_held_out(
        data, settings["classes"], encoding=encoding, **picture_inputs.as_trained(run)
    )
    return _score(trainer.predict(images), images).figures()


def predict(
    run: Run, inputs: Sequence[str], devices: int | None, encoding: str | None
) -> list[Prediction]:
    """Each input is a picture, or a folder, zip or IDX file of them."""
    if not inputs:
        raise InputError("Name one or more pictures, or a folder of them.")
    trainer, settings, results = run.trainer(devices), run.settings, []
    reading = picture_inputs.as_trained(run)
    for path in map(local_path, inputs):
        if path.is_dir() or path.suffix.lower() == ".zip" or idx.find_images(path, held_out=True):
            images = picture_inputs.read(
                path, labelled=False, held_out=True, encoding=encoding, **reading
            )
            names = [str(path / images.name_of(i)) for i in range(len(images))]
            logits = trainer.predict(images)
        else:
            pixels, rescaled = open_picture(path, **reading)
            picture_inputs.warn_of_rescaled([str(path)] if rescaled else [], reading["guess_range"])
            names, logits = [str(path)], trainer.predict(pixels[None])
        results += classifier.predictions(names, logits, settings["classes"])
    return list(map(Prediction, results))


def _read(
    options: TrainingOptions, size: int | None, channels: int | None, guess_range: bool | None
) -> tuple[Images, Images | None]:
    reading: dict[str, Any] = {"encoding": options.encoding, "guess_range": guess_range}
    data = picture_inputs.read(options.data, size=size, channels=channels, **reading)
    classifier.require_classes(data.classes, options.data)
    validation = options.validation
    test_file = idx.find_images(options.data, held_out=True)
    if validation is None and test_file != idx.find_images(options.data, held_out=False):
        validation = test_file
    if validation is not None:
        held_out = _read_held_out(
            validation, data.classes, size=data.size, channels=data.channels, **reading
        )
    else:
        data, held_out = map(
            data.subset, splits.stratified(np.asarray(data.labels), options.seed, data.contents)
        )
    say(
        options,
        f"{len(data):,} pictures to train on and {len(held_out):,} to validate"
        f"{f' (from {validation})' if validation else ''}, in {len(data.classes)} classes, "
        f"at {data.size}x{data.size}.",
    )
    return data, held_out or None


def _read_held_out(path: Path, classes: list[str], **reading: Any) -> Images:
    """Read pictures to evaluate on, with their labels numbered as in `classes`."""
    images = picture_inputs.read(path, held_out=True, **reading)
    labels = classifier.class_numbers(images.classes, classes, path)[images.labels]
    return dataclasses.replace(images, labels=labels, classes=classes)


def _score(logits: np.ndarray, images: Images) -> Scores:
    return Scores(np.asarray(images.labels), logits, images.classes)


def _mistakes(scores: Scores, images: Images) -> Section:
    gallery = []
    for row in scores.most_confident_mistakes(16):
        pixels = pictures.fit(images.pixels(row), min(images.size, 128), images.channels)
        said = f"{scores.classes[scores.predicted[row]]} ({scores.probabilities[row].max():.0%})"
        caption = [
            f"predicted {said}",
            f"labelled {scores.classes[scores.labels[row]]}",
            images.name_of(row),
        ]
        gallery.append(Picture(pictures.encode_png(pixels), "image/png", caption[2], caption))
    note = "Wrong labels in the data tend to show up here." if gallery else "There are none."
    return Section("The most confident mistakes", note, gallery=gallery)
