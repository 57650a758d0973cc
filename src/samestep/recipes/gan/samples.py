"""A callback that saves a grid of the GAN's samples after each epoch, and warns of collapse."""

import warnings
from pathlib import Path
from typing import Any

import keras
import numpy as np

from samestep.errors import SamestepWarning
from samestep.formats import pictures
from samestep.formats.images import Images
from samestep.recipes.gan import quality
from samestep.recipes.gan.models import Sampler
from samestep.report.page import Picture, Section
from samestep.storage import files

COLLAPSED = 0.25  # As a fraction of the real pictures' variety.
_SETTLING_STEPS = 200  # Until then, a generator's pictures are all grey, which is normal.


def write(path: Path, data: bytes) -> None:
    with files.atomically(path) as partial:
        partial.write_bytes(data)


def spread(data: Images, count: int) -> np.ndarray:
    """Up to `count` pictures, evenly spaced: the first files are often all of one kind."""
    rows = np.linspace(0, len(data) - 1, min(count, len(data))).round().astype(int)
    return np.stack([data.pixels(row) for row in rows])


class Samples(keras.callbacks.Callback):
    def __init__(self, sampler: Sampler, data: Images, run: Path, *, writes: bool) -> None:
        super().__init__()
        self._sampler, self._run, self._writes = sampler, run, writes
        self._seeds = range(64 if data.size <= 64 else 16)
        self._real = spread(data, len(self._seeds))
        self._collapsed = False

    def on_epoch_end(self, epoch: int, logs: dict[str, Any]) -> None:
        name, step = f"samples/epoch-{epoch + 1:04}.png", (epoch + 1) * self.params["steps"]
        logs["variety"] = self.save_grid(name, step)

    def save_grid(self, name: str, step: int) -> float:
        """Write the grid under this name, and return the samples' variety."""
        samples = self._sampler(self._seeds)
        variety = quality.variety(self._real, samples)
        collapsed = variety < COLLAPSED and step >= _SETTLING_STEPS
        if self._writes:
            write(self._run / name, pictures.encode_png(quality.grid(samples)))
            if collapsed and not self._collapsed:
                warnings.warn(
                    f"The samples have collapsed: at step {step} they have {variety:.0%} of the "
                    f"real pictures' variety. Look at {self._run / name}. If they stay alike, "
                    "train again with a lower --learning-rate, a larger --batch-size or more data.",
                    SamestepWarning,
                    stacklevel=2,
                )
        self._collapsed = collapsed
        return variety

    def section(self) -> Section:
        """Write samples.gif, of every epoch's grid and then samples.png, and show all of it."""
        last = self._run / "samples.png"
        epochs = sorted(self._run.glob("samples/epoch-*.png"), key=lambda p: (len(p.name), p.name))
        animation = quality.animation([*epochs, last])
        write(self._run / "samples.gif", animation)
        real = pictures.encode_png(quality.grid(self._real))
        shown = [
            Picture(last.read_bytes(), "image/png", "generated pictures", ["generated"]),
            Picture(real, "image/png", "real pictures", ["real"]),
            Picture(animation, "image/gif", "the samples after each epoch", ["after each epoch"]),
        ]
        note = f"Seeds 0 to {self._seeds[-1]}."
        if self._collapsed:
            note += " They have collapsed: they are far more alike than real pictures are."
        return Section("Samples", note, figures=shown)
