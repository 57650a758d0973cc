"""On every worker but the chief, Keras logs nothing, and what is saved goes to a scratch folder.

A script may load what it has just saved. Each worker then reads its own copy, so that none has to
wait for the chief, or to share its disk.
"""

import atexit
import functools
import glob
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from samestep.compat import scripts
from samestep.compat.patching import Override, Patch
from samestep.runs.callback_memory import DISPLAYS


def patches() -> list[Patch]:
    savers = [
        (module, "save_model", 1) for module in (scripts.saving_api, keras.saving, keras.models)
    ]
    savers += [(keras.Model, name, 1) for name in ("save_weights", "export")]
    savers += [(tf.train.Checkpoint, name, 1) for name in ("save", "write")]
    savers += [(tf.saved_model, "save", 1), (tf.summary, "create_file_writer", 0)]
    loaders = [(module, "load_model", 0) for module in (keras.saving, keras.models)]
    loaders += [(keras.Model, "load_weights", 1), (tf.saved_model, "load", 0)]
    loaders += [(tf.train.Checkpoint, name, 1) for name in ("restore", "read")]
    loaders += [(tf.train, "latest_checkpoint", 0)]
    return [
        *((owner, name, _with_path(position, _to_write)) for owner, name, position in savers),
        *((owner, name, _with_path(position, _to_read)) for owner, name, position in loaders),
        (tf.train.CheckpointManager, "__init__", _with_path(2, _copied)),
        (keras.callbacks.BackupAndRestore, "__init__", _with_path(1, _copied)),
        (keras.callbacks.CallbackList, "__init__", _without_displays),
    ]


def _with_path(position: int, change: Any) -> Override:
    names = (
        "filepath",
        "file_prefix",
        "save_path",
        "export_dir",
        "logdir",
        "checkpoint_dir",
        "directory",
        "backup_dir",
    )

    def override(stock: Any, *args: Any, **kwargs: Any) -> Any:
        given = [change(x) if i == position and _is_path(x) else x for i, x in enumerate(args)]
        named = {k: change(x) if k in names and _is_path(x) else x for k, x in kwargs.items()}
        return stock(*given, **named)

    return override


def _without_displays(
    stock: Any, self: Any, callbacks: Any = None, *args: Any, **kwargs: Any
) -> None:
    kept = [one for one in keras.tree.flatten(callbacks or []) if not isinstance(one, DISPLAYS)]
    stock(self, kept, *args, **kwargs | ({"add_progbar": False} if "add_progbar" in kwargs else {}))


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


@functools.cache
def _scratch() -> Path:
    folder = tempfile.mkdtemp(prefix="samestep-worker-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


def _in_scratch(path: Any) -> Path:
    absolute = Path(os.path.abspath(path))
    return (
        absolute
        if absolute.is_relative_to(_scratch())
        else _scratch().joinpath(*absolute.parts[1:])
    )


def _to_write(path: Any) -> str:
    own = _in_scratch(path)
    own.parent.mkdir(parents=True, exist_ok=True)
    return str(own)


def _to_read(path: Any) -> Any:
    """A TensorFlow checkpoint's path is what the names of its files begin with."""
    own = str(_in_scratch(path))
    return own if os.path.exists(own) or glob.glob(glob.escape(own) + ".index") else path


def _copied(folder: Any) -> str:
    """For a folder of checkpoints, which may hold those of an earlier run."""
    if os.path.isdir(folder) and not _in_scratch(folder).exists():
        shutil.copytree(folder, _to_write(folder))
    return _to_write(folder)
