"""Load a Keras 3 file, also one that a newer Keras wrote if it uses none of the newer features."""

import contextlib
import inspect
import json
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import keras

Config = dict[str, Any]

COMMON_ARGUMENTS = {"name", "trainable", "dtype"}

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


def reload(model: keras.Model, path: Path) -> keras.Model:
    """Load the file of a live model as `samestep export` will, when it is given the user's code."""
    layers = model._flatten_layers()
    parts = [*layers, *(value for layer in layers for value in vars(layer).values())]
    named = (part if inspect.isfunction(part) else type(part) for part in parts)
    custom = {
        one.__name__: one
        for one in named
        if (inspect.isfunction(one) or hasattr(one, "from_config"))
        and not str(one.__module__).startswith("keras.")
    }
    with mending_configs(custom.values()):
        return load_model(path, custom)


@contextlib.contextmanager
def mending_configs(
    custom_objects: Iterable[Any], mend: Callable[[Any, Config], Config] = lambda _, config: config
) -> Iterator[None]:
    """Let layers whose __init__ has no **kwargs be loaded, in either Keras.

    Keras stores `name`, `trainable` and `dtype` for them too, and then cannot pass these back.
    `mend` is given each layer's class and config, and may change more.
    """

    def from_config_of(kind: Any) -> Any:
        parameters = inspect.signature(kind.__init__).parameters
        takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
        unwanted = set() if takes_any else COMMON_ARGUMENTS - parameters.keys()

        def from_config(cls: Any, config: Config) -> Any:
            if cls is kind:
                config = mend(kind, {k: v for k, v in config.items() if k not in unwanted})
            return super(kind, cls).from_config(config)

        return classmethod(from_config)

    with contextlib.ExitStack() as undo:
        for kind in filter(inspect.isclass, custom_objects):
            if hasattr(kind, "trainable_weights") and "from_config" not in vars(kind):
                setattr(kind, "from_config", from_config_of(kind))  # noqa: B010
                undo.callback(delattr, kind, "from_config")
        yield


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
