"""A recipe's run folder, opened to evaluate, predict or export."""

import sys
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras

from samestep.compat import keras_files
from samestep.errors import InputError
from samestep.runs.description import read_description
from samestep.storage import working_copy
from samestep.trainer.trainer import Trainer

NEEDS_HUB = "Run: pip install 'samestep[hub]'"


@dataclass(frozen=True)
class Run:
    """A run folder, and the job that its run.json describes."""

    path: Path
    job: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> "Run":
        working_copy.fetch(path)
        return cls(path, read_description(path)["job"])

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.job["settings"])

    @property
    def recipe(self) -> str:
        return str(self.settings["recipe"])

    def file(self, name: str) -> Path:
        """One of those that are written when training ends."""
        if not (self.path / name).exists():
            raise InputError(f"{self.path} has no {name} yet. Run its training command again.")
        return self.path / name

    def model(self) -> keras.Model:
        return load_model(self.file("model.keras"))

    def trainer(self, devices: int | None, step: Callable[..., Any] | None = None) -> Trainer:
        """A Trainer that evaluates and predicts with the saved model, as it was trained."""
        return Trainer(
            model=self.model,
            step=step,
            global_batch_size=self.job["global_batch_size"],
            precision=self.job["precision"],
            seed=self.job["seed"],
            devices=devices,
        )


def load_model(path: Path) -> keras.Model:
    """Load a model in Keras's safe mode, which runs no code from the file."""
    if path.suffix != ".keras" or not zipfile.is_zipfile(path):
        raise InputError(f"{path} is missing, damaged, or not a .keras file.")
    try:
        return keras_files.load_model(path)
    except (OSError, ValueError, TypeError, KeyError, ImportError, zipfile.BadZipFile) as error:
        cause = str(error).strip().splitlines()[0][:300]
        if "keras_hub" in str(error) and "keras_hub" not in sys.modules:
            raise InputError(f"{path} holds a KerasHub model. {NEEDS_HUB}") from None
        raise InputError(f"{path} cannot be loaded with stock Keras layers: {cause}") from None
