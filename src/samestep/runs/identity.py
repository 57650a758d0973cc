"""What makes a job this job: the settings that a run folder and the workers must agree on."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import keras

from samestep.compat import models

# Keras numbers names as it goes, and freezing is allowed between one `fit` and the next.
_INCIDENTAL = {"name", "trainable", "module", "registered_name", "shared_object_id", "dtype"}
_SHOWN = 8


def plain(value: Any) -> Any:
    """Keras objects, functions and their containers as JSON, alike in every process."""
    if value is None or isinstance(value, bool | int | str):
        return value
    if isinstance(value, float):
        return value if abs(value) < float("inf") else str(value)
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if hasattr(value, "get_config"):
        return {"class": type(value).__name__, **_essential(plain(_config(value)))}
    return getattr(value, "__name__", type(value).__name__)


def of_model(model: keras.Model) -> dict[str, Any]:
    layers = models.layers_of(model)
    configs = [
        {"class": type(layer).__name__}
        if isinstance(layer, keras.Model | keras.layers.Lambda)
        else plain(layer)
        for layer in layers
    ]
    shapes = [list(weight.shape) for weight in model.weights]
    text = json.dumps([configs, shapes], sort_keys=True)
    return {
        "layers": len(layers),
        "weights": sum(weight.shape.num_elements() for weight in model.weights),
        "architecture": hashlib.sha256(text.encode()).hexdigest()[:16],
    }


def differences(ours: Any, theirs: Any, path: str = "") -> list[tuple[str, Any, Any]]:
    """The dotted path and the two values of each setting that differs."""
    if isinstance(ours, dict) and isinstance(theirs, dict):
        return [
            found
            for key in {**ours, **theirs}
            for found in differences(ours.get(key), theirs.get(key), f"{path}.{key}".lstrip("."))
        ]
    if (
        isinstance(ours, list)
        and isinstance(theirs, list)
        and len(ours) == len(theirs)
        and any(isinstance(item, dict) for item in ours)
    ):
        return differences(dict(enumerate(ours)), dict(enumerate(theirs)), path)
    return [] if ours == theirs else [(path, ours, theirs)]


def listing(found: list[tuple[str, Any, Any]], first: str, second: str) -> str:
    def short(value: Any) -> str:
        text = json.dumps(value, ensure_ascii=False)
        return text if len(text) <= 60 else text[:57] + "..."

    lines = [f"  {path}: {short(a)} {first}, {short(b)} {second}" for path, a, b in found[:_SHOWN]]
    return "\n".join(lines + [f"  and {len(found) - _SHOWN} more"] * (len(found) > _SHOWN))


def _config(value: Any) -> dict[str, Any]:
    try:
        return dict(value.get_config())
    except (NotImplementedError, TypeError, ValueError):  # Custom objects need not have one.
        return {}


def _essential(config: Any) -> Any:
    if isinstance(config, dict):
        return {key: _essential(item) for key, item in config.items() if key not in _INCIDENTAL}
    return [_essential(item) for item in config] if isinstance(config, list) else config
