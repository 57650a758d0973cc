"""`samestep train gan`: from a folder of pictures to a generator of more."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from samestep.errors import InputError
from samestep.formats import pictures
from samestep.formats.images import Images
from samestep.recipes import picture_inputs
from samestep.recipes.gan import quality
from samestep.recipes.gan.models import NOISE, Sampler, build
from samestep.recipes.gan.samples import Samples, spread, write
from samestep.recipes.optimizers import make_optimizer, warm_up_and_decay
from samestep.recipes.options import TrainingOptions
from samestep.recipes.picture_inputs import GUESS_RANGE
from samestep.recipes.prediction import Prediction
from samestep.recipes.run import Run
from samestep.recipes.training import Training, say

_BATCH_SIZES = {32: 64, 64: 64, 128: 32, 256: 16}
_WRITTEN_AT_ONCE = 64
_HIGHEST_USUAL_LOSS = 25.0  # A GAN's loss does not fall as it learns, so only a huge one is bad.


def step(models: dict[str, keras.Model], real: tf.Tensor, training: bool) -> dict[str, tf.Tensor]:
    """Each loss has the name of the model that it trains. Both models learn from one pass."""
    noise = keras.random.normal((tf.shape(real)[0], NOISE))
    fake = models["generator"](noise, training=training)
    # Two calls, so that batch norm sees real and generated pictures apart.
    of_real, of_fake = (
        tf.cast(models["discriminator"](pixels, training=training), noise.dtype)
        for pixels in (tf.cast(real, noise.dtype), fake)
    )
    # softplus(-x) is -log(sigmoid(x)): the cross-entropy of a logit that should say "real".
    return {
        "generator": tf.nn.softplus(-of_fake),
        "discriminator": tf.nn.softplus(-of_real) + tf.nn.softplus(of_fake),
    }


def train(
    options: TrainingOptions, *, image_size: int = 64, width: int = 32
) -> dict[str, Any] | None:
    job = Training("gan", options, batch_size=_BATCH_SIZES[image_size], epochs=25)
    guess_range = job.stored_or(GUESS_RANGE, True)
    read = functools.partial(
        _read, size=image_size, encoding=options.encoding, guess_range=guess_range
    )
    data = read(options.data)
    held_out = options.validation and read(
        options.validation, channels=data.channels, held_out=True
    )
    say(options, f"{len(data):,} pictures to train on, at {image_size}x{image_size}.")

    name, peak = job.choose_optimizer(
        "adam", {"sgd": 5e-3, "adam": 5e-4 if image_size <= 64 else 2e-4}
    )
    steps = job.total_steps(-(-len(data) // job.batch_size))
    # Low momentum, because each model's gradient goes out of date as the other one learns.
    tuning = {} if name == "sgd" else {"beta_1": 0.5}
    trainer = job.trainer(
        {
            "image_size": image_size,
            "channels": data.channels,
            GUESS_RANGE: guess_range,
            "width": width,
            "learning_rate": peak,
        },
        model=lambda: build(image_size, data.channels, width),
        optimizer=lambda: {
            player: make_optimizer(name, warm_up_and_decay(peak, steps, warm_up=0.01), **tuning)
            for player in ("generator", "discriminator")
        },
        step=step,
    )
    generator = trainer.model["generator"]
    untrained = keras.models.clone_model(generator)
    untrained.set_weights(generator.get_weights())
    samples = Samples(Sampler(generator), data, options.out, writes=trainer.is_chief)
    job.fit(trainer, data, callbacks=[samples], untrained_loss=_HIGHEST_USUAL_LOSS)
    if not trainer.is_chief:
        return None

    samples.save_grid("samples.png", int(trainer.optimizer["generator"].iterations))
    figures = _measure(generator, held_out or data)
    figures["untrained_distance"] = _measure(untrained, held_out or data)["distance"]
    job.report(
        f"A DCGAN trained on {len(data):,} pictures; figures are against "
        f"{'held-out' if held_out else 'training'} ones. The distance is sliced Wasserstein, and "
        "lower is better. A variety of 1 is that of real pictures.",
        {name.replace("_", " "): value for name, value in figures.items()},
        [samples.section()],
    )
    return figures


def evaluate(run: Run, data: Path, devices: int | None, encoding: str | None) -> dict[str, Any]:
    reading = picture_inputs.as_trained(run)
    return _measure(run.model(), _read(data, held_out=True, encoding=encoding, **reading))


def predict(
    run: Run,
    inputs: Sequence[str],
    devices: int | None,
    encoding: str | None,
    *,
    out: Path | None = None,
    count: int = 16,
    seed: int = 0,
) -> list[Prediction]:
    """Write a PNG file for each of `count` seeds, from `seed` on."""
    if inputs or out is None:
        raise InputError(
            f"A GAN takes no input, and needs a folder: samestep predict {run.path} --count 16 "
            "--out pictures"
        )
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file. Give --out a folder.")
    sampler, results = Sampler(run.model()), []
    for start in range(seed, seed + count, _WRITTEN_AT_ONCE):
        seeds = range(start, min(start + _WRITTEN_AT_ONCE, seed + count))
        for number, pixels in zip(seeds, sampler(seeds), strict=True):
            path = out / f"seed-{number:06}.png"
            write(path, pictures.encode_png(pixels))
            results.append(Prediction({"seed": number, "path": str(path)}))
    return results


def _read(path: Path, **reading: Any) -> Images:
    return picture_inputs.read(path, labelled=False, **reading)


def _measure(generator: keras.Model, data: Images) -> dict[str, Any]:
    real = spread(data, 2048 if data.size <= 64 else 256)
    generated = Sampler(generator)(range(len(real)))
    return {
        "distance": quality.distance(real, generated),
        "variety": quality.variety(real[:: 1 + len(real) // 256], generated),
        "examples": len(real),
    }
