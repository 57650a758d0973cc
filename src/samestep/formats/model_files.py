"""Look into a `.keras` or `.h5` file without loading it. This imports no TensorFlow."""

import json
import os
import sys
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samestep.errors import InputError

SUFFIXES = (".keras", ".h5", ".hdf5")

_MAX_CONFIG_BYTES = 1 << 30


@dataclass(frozen=True)
class ModelFile:
    path: Path
    keras_version: str
    config: dict[str, Any]
    """The layers and their arguments."""
    compile_config: Any
    """The loss, the metrics and the optimizer, if the model was compiled."""
    has_pickled_weights: bool = False

    @classmethod
    def open(cls, path: Path) -> "ModelFile":
        try:
            if not path.is_dir() and path.suffix.lower() in SUFFIXES:
                return _open_zip(path) if zipfile.is_zipfile(path) else _open_h5(path)
        except InputError:
            raise
        except (OSError, ValueError, KeyError, TypeError, AttributeError, zipfile.BadZipFile):
            raise InputError(
                f"{path} is damaged, or is not a Keras model. Copy it again, or write it with "
                "model.save()."
            ) from None
        raise InputError(f"{path} is not a run folder, a .keras file or an .h5 file. Give one.")

    @property
    def is_keras_2(self) -> bool:
        return self.keras_version.startswith(("1.", "2."))

    def choose_keras(self) -> None:
        """Make `tf.keras` the Keras that wrote the file. TensorFlow chooses when it is imported."""
        if "tensorflow" not in sys.modules:
            os.environ["TF_USE_LEGACY_KERAS"] = str(int(self.is_keras_2))

    def names(self, *, compiled: bool) -> set[str]:
        """Every word that may name a class or a function of the user's."""
        stored = [self.config, self.compile_config if compiled else None]
        return {value.rpartition(">")[2] for value in walk(stored) if isinstance(value, str)}


def walk(value: Any) -> Iterator[Any]:
    """A JSON value, and all the values inside it."""
    waiting = [value]
    while waiting:
        yield (value := waiting.pop())
        if isinstance(value, dict | list):
            waiting += value.values() if isinstance(value, dict) else value


def _open_zip(path: Path) -> ModelFile:
    with zipfile.ZipFile(path) as archive:
        names = "metadata.json", "config.json"
        if any(archive.getinfo(name).file_size > _MAX_CONFIG_BYTES for name in names):
            raise InputError(f"{path} has a config over the limit of 1 GiB. Save it again.")
        metadata, config = (json.loads(archive.read(name)) for name in names)
        is_pickled = any(name.endswith(".npz") for name in archive.namelist())
    compiled = config.pop("compile_config", None)
    return ModelFile(path, str(metadata["keras_version"]), config, compiled, is_pickled)


def _open_h5(path: Path) -> ModelFile:
    import h5py  # Only here, to keep `samestep --help` quick.

    with h5py.File(path, "r") as file:
        names = "keras_version", "model_config", "training_config"
        version, config, compiled = (file.attrs.get(name) for name in names)
    if config is None:
        raise InputError(
            f"{path} holds weights, but not the model's layers. In Python, build the model, call "
            "its load_weights, and then its save or samestep.export."
        )
    version = version.decode() if isinstance(version, bytes) else str(version or "2.0")
    return ModelFile(path, version, json.loads(config), compiled and json.loads(compiled))
