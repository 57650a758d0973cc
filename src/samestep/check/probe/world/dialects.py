"""Runs a script as Keras 2 or TensorFlow 1 code, and says when that is worth trying."""

import os
from typing import Any

from samestep.check.probe import hooks, places, state
from samestep.compat import older_apis, older_errors, optional_imports, patching, probe_ops

_LEGACY = "TF_USE_LEGACY_KERAS"


def install() -> None:
    if not (dialect := state.job.dialect):
        patching.wrap(os, "putenv", _on_putenv)
        return
    with optional_imports.hidden():
        older_apis.restore_removed_names(dialect)
    for keras in older_apis.keras_modules(dialect):
        keras.utils.plot_model = lambda *args, **kwargs: None  # it needs Graphviz
    older_apis.redirect_imports(dialect, places.is_user_file)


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
    """A try is cheap, so any error of a script that uses Keras earns one.

    The checker keeps that run only if the script gets further in it.
    """
    in_keras = older_errors.involves_keras(error)
    maybe = in_keras or (state.evidence.uses_keras and not isinstance(error, ImportError))
    dialect = older_errors.dialect_after(error, state.job.dialect, or_maybe=maybe)
    if dialect == "keras2" and older_apis.keras2_package() is None:
        renamed = getattr(error, "name", None) in older_apis.RENAMED_STRATEGY_METHODS
        state.evidence.lacks_keras2 = in_keras and not renamed
        return dialect if renamed else ""
    return dialect
