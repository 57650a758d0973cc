"""Runs a script as Keras 2 or TensorFlow 1 code, and says when that is worth trying."""

import builtins
import os
import traceback
from typing import Any

import tensorflow as tf

from samestep.check.probe import hooks, places, state
from samestep.compat import older_apis, optional_imports, patching, probe_ops

_LEGACY = "TF_USE_LEGACY_KERAS"
_NEVER_FROM_A_VERSION = (SyntaxError, NameError, SystemExit, FileNotFoundError, MemoryError)


def install() -> None:
    if not state.job.dialect:
        patching.wrap(os, "putenv", _on_putenv)
        return
    if state.job.dialect == "tf1":
        tf.compat.v1.disable_v2_behavior()
    with optional_imports.hidden():
        older_apis.restore_removed_names(tf1=state.job.dialect == "tf1")
    patching.wrap(builtins, "__import__", _import)


def _import(
    original: Any,
    name: str,
    globals: Any = None,
    locals: Any = None,
    fromlist: Any = (),
    level: int = 0,
) -> Any:
    """Only the user's own imports are redirected."""
    if level or not name.startswith(("keras", "tensorflow")) or not places.caller():
        return original(name, globals, locals, fromlist, level)
    module = older_apis.import_keras2(name, fromlist)
    module = module or original(name, globals, locals, fromlist, level)
    return tf.compat.v1 if module is tf and state.job.dialect == "tf1" else module


def _on_putenv(original: Any, name: Any, value: Any) -> None:
    """The script asks for Keras 2, but TensorFlow is already imported. Start again."""
    original(name, value)
    asked = os.fsdecode(name) == _LEGACY and os.fsdecode(value).lower() in ("1", "true")
    if asked and older_apis.keras2_package():
        state.evidence.retry = "keras2"
        state.stop()


@hooks.on("graph mode")
def _on_graph_mode(original: Any) -> None:
    """The probe has set up devices already, which the script would not have done by this line."""
    original()
    probe_ops.forget_eager_mode()


def needed_after(error: BaseException) -> str:
    """The dialect in which the script might get past this error, if there is one left to try.

    Keras 3 rejects Keras 2 code in too many ways to list. So any error of a script that uses Keras
    earns a try, and the checker keeps that run only if the script gets further in it.
    """
    if state.job.dialect == "tf1" or isinstance(error, _NEVER_FROM_A_VERSION):
        return ""
    if older_apis.needs_tf1(error):
        return "tf1"
    if state.job.dialect:
        return ""
    if older_apis.needs_early_tf2(error):
        return "keras2"
    in_keras = "keras" in "".join(traceback.format_exception(error)).lower()
    if not (in_keras or (state.evidence.uses_keras and not isinstance(error, ImportError))):
        return ""
    if older_apis.keras2_package() is None:
        state.evidence.lacks_keras2 = in_keras
        return ""
    return "keras2"
