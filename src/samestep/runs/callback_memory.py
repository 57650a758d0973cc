"""What callbacks have learnt during a run, as plain values that a checkpoint can hold."""

import copy
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

Memories = dict[str, dict[str, Any]]  # By the callback's name, and then by the attribute's.

# Their attributes describe open files and the screen.
DISPLAYS = (keras.callbacks.CSVLogger, keras.callbacks.TensorBoard, keras.callbacks.ProgbarLogger)


def named(callbacks: Any) -> dict[str, Any]:
    """Each under its class's name and its number among those of that class."""
    kinds = [type(callback).__name__ for callback in callbacks]
    names = [f"{kind} {kinds[: i + 1].count(kind)}" for i, kind in enumerate(kinds)]
    return dict(zip(names, callbacks, strict=True))


def attributes(callbacks: Mapping[str, Any]) -> Memories:
    return {
        key: {
            name: copy.deepcopy(value) for name, value in vars(callback).items() if _storable(value)
        }
        for key, callback in callbacks.items()
        if not isinstance(callback, DISPLAYS)
    }


def learnt(callbacks: Mapping[str, Any], initial: Memories, earlier: Memories) -> Memories:
    """The attributes that have changed since training began, here or in an `earlier` process."""
    return {
        key: {
            name: value
            for name, value in own.items()
            if not _same(value, initial[key].get(name, ...)) or name in earlier.get(key, {})
        }
        for key, own in attributes(callbacks).items()
    }


def restore(callbacks: Mapping[str, Any], memories: Memories) -> None:
    for key, memory in memories.items():
        if key in callbacks:
            vars(callbacks[key]).update(copy.deepcopy(memory))


def _storable(value: Any) -> bool:
    if type(value) is list:
        return all(map(_storable, value))
    if type(value) is dict:
        return all(isinstance(key, str) and _storable(item) for key, item in value.items())
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind in "biuf"
    return value is None or isinstance(value, bool | int | float | str)


def _same(a: Any, b: Any) -> bool:
    try:
        np.testing.assert_equal(a, b)
    except (AssertionError, ValueError):
        return False
    return True
