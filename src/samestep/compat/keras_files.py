"""Load a Keras 3 file, also one that a newer Keras wrote if it uses none of the newer features."""

import inspect
import json
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import keras

_MODULES = {"keras.layers": keras.layers, "keras.initializers": keras.initializers}


def load_model(
    path: Path, custom_objects: dict[str, Any] | None = None, *, compiled: bool = False
) -> keras.Model:
    """Load in safe mode. Keras stores every argument, even those that older versions refuse."""
    # Keras writes these names into an .h5 file, and then fails to find them.
    known = {name: keras.losses.get(name) for name in ("mse", "mae", "mape", "msle")}
    custom = (custom_objects or {}) if zipfile.is_zipfile(path) else known | (custom_objects or {})
    try:
        return keras.saving.load_model(path, custom, compile=compiled, safe_mode=True)
    except TypeError:
        if not zipfile.is_zipfile(path):
            raise
    with tempfile.TemporaryDirectory() as folder:
        older = Path(folder, "model.keras")
        with zipfile.ZipFile(path) as source, zipfile.ZipFile(older, "w") as copy:
            config = json.loads(source.read("config.json"), object_hook=_without_unknown_arguments)
            copy.writestr("config.json", json.dumps(config))
            for name in set(source.namelist()) - {"config.json"}:
                with source.open(name) as old, copy.open(name, "w", force_zip64=True) as new:
                    shutil.copyfileobj(old, new)
        return keras.saving.load_model(older, custom, compile=compiled, safe_mode=True)


def _without_unknown_arguments(stored: dict[str, Any]) -> dict[str, Any]:
    """Drop the arguments that this Keras's class lacks, if they are None or switched off."""
    kind = getattr(_MODULES.get(str(stored.get("module"))), str(stored.get("class_name")), None)
    if not inspect.isclass(kind) or not isinstance(stored.get("config"), dict):
        return stored
    constructors = (vars(base)["__init__"] for base in kind.__mro__ if "__init__" in vars(base))
    known = {name for function in constructors for name in inspect.signature(function).parameters}
    unused = {name for name, value in stored["config"].items() if value is None}
    if stored["config"].get("renorm") is False:
        unused |= {"renorm", "renorm_momentum"}
    config = {k: value for k, value in stored["config"].items() if k not in unused - known}
    return stored | {"config": config}
