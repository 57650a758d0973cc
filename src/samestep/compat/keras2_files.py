"""Load a Keras 2 model without running anything that its file names.

tf_keras's safe mode is not enough. It ignores .h5 files, and it imports and calls any function
that a config names.
"""

import contextlib
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf
import tf_keras
from tensorflow.python.util import tf_export
from tf_keras.src.saving import serialization_lib
from tf_keras.src.utils import generic_utils

from samestep.compat import patching

_IMPORTABLE = re.compile(r"builtins|(tf_keras|keras|tensorflow)(\.[a-zA-Z]\w*)*")
# The modules whose functions only compute on tensors.
_PURE = re.compile(
    r"tf_keras\.src\.(activations|losses|metrics)\b.*|tensorflow\.python\.ops\.(gen_)?"
    r"(array|array_ops_stack|bincount|bitwise|check|clip|embedding|image|linalg|manip|map_fn|math|"
    r"nn|ragged|random|signal|sort|sparse|special_math|spectral|string|tensor_math|"
    r"tensor_getitem)(\b|_).*"
)


def load_model(path: Path, custom_objects: dict[str, Any], *, compiled: bool) -> Any:
    def refuse_code(*_: Any, **__: Any) -> None:
        raise ValueError("Requested the deserialization of a Python lambda.")

    patches: list[patching.Patch] = [
        (generic_utils, "func_load", refuse_code),
        (serialization_lib, "_retrieve_class_or_fn", _retrieve_if_safe),
    ]
    with patching.overriding(patches):
        return tf_keras.models.load_model(path, custom_objects, compile=compiled)


def unsafe_operations(config_values: Iterable[Any]) -> list[str]:
    """The layers made from TensorFlow's functions that may read, write or call something."""
    found = []
    for layer in config_values:
        if not isinstance(layer, dict) or not isinstance(config := layer.get("config"), dict):
            continue
        if layer.get("class_name") == "TensorFlowOpLayer":
            name = str(config.get("node_def", {}).get("op"))
            function = getattr(tf.raw_ops, name, None)
        elif layer.get("class_name") in ("TFOpLambda", "SlicingOpLambda"):
            function = tf_export.get_symbol_from_name(name := str(config.get("function")))
        else:
            continue
        found += [] if _is_pure(function) else [name]
    return found


@contextlib.contextmanager
def as_keras() -> Iterator[None]:
    """Within this block, `import keras` gives Keras 2, as it did for the code's author."""

    def of_package(package: str) -> dict[str, Any]:
        loaded = list(sys.modules.items())
        return {name: module for name, module in loaded if name.partition(".")[0] == package}

    keras_3 = {name: sys.modules.pop(name) for name in of_package("keras")}
    sys.modules.update({name[3:]: module for name, module in of_package("tf_keras").items()})
    try:
        yield
    finally:
        for name in of_package("keras"):
            del sys.modules[name]
        sys.modules.update(keras_3)


def _retrieve_if_safe(
    original: Callable[..., Any], name: str, registered_name: Any, module: Any, **more: Any
) -> Any:
    key = name if more["obj_type"] == "function" else registered_name
    if (custom := tf_keras.saving.get_registered_object(key, more["custom_objects"])) is not None:
        return custom
    if _IMPORTABLE.fullmatch(str(module)):
        found = original(name, registered_name, module, **more)
        if not isinstance(found, type):
            if _is_pure(found):
                return found
        elif issubclass(found, tf.TypeSpec) or (
            found.__module__.startswith("tf_keras.") and hasattr(found, "from_config")
        ):
            return found
    raise TypeError(f"Could not locate {more['obj_type']} '{name}'.")


def _is_pure(function: Any) -> bool:
    return bool(_PURE.fullmatch(str(getattr(function, "__module__", ""))))
