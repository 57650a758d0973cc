"""Arrays that are read one at a time, so that a checkpoint never has to fit in memory."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(eq=False)
class Deferred:
    """A variable's value, or an array in a checkpoint file, that has not been read yet."""

    shape: tuple[int, ...] | None  # None for a variable whose shape may change.
    dtype: str
    read: Callable[[], np.ndarray]
    frozen: bool = False  # It is unlikely to change from one checkpoint to the next.
    needs_all_workers: bool = False  # To read it, since each has a piece.

    def holding(self, array: Any) -> "Deferred":
        """The like of it, for an array or a tensor that is in memory."""
        return Deferred(self.shape, self.dtype, lambda: np.asarray(array), self.frozen)


def read_all(nest: Any) -> Any:
    """A nest of dicts and lists, with arrays in place of its deferred ones."""
    return mapped(lambda value: value.read(), nest)


def held(nest: Any) -> Any:
    """A copy of a nest, whose deferred arrays keep the values that they have now."""
    return mapped(lambda value: value.holding(value.read()), nest)


def all_in(nest: Any) -> list[Deferred]:
    found: list[Deferred] = []
    mapped(found.append, nest)
    return found


def mapped(function: Callable[[Deferred], Any], nest: Any) -> Any:
    """A copy of a nest, with `function` applied to each deferred array in turn."""
    if isinstance(nest, dict):  # `tf.nest` would sort the keys, and so change the order of reading.
        return {key: mapped(function, value) for key, value in nest.items()}
    if isinstance(nest, list | tuple):
        return [mapped(function, value) for value in nest]
    return function(nest) if isinstance(nest, Deferred) else nest
