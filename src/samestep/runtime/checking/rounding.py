"""Telling rounding from a fault: by how far a change in the last digits moves the same result."""

import math
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from samestep.runtime.checking.surveying import epsilon_of

# As `nudges`, in units of the error that a batch norm's kernel makes on this batch.
MOVES_OF_NORMS = (4.0, 3.0), (-4.0, 3.0)


def nudged(array: np.ndarray, size: float, seed: int) -> np.ndarray:
    """Each entry is changed by this share, up or down. Whole numbers may be labels, and stay."""
    dtype = tf.as_dtype(array.dtype) if array.dtype.kind not in "OSU" else tf.string
    if not dtype.is_floating or epsilon_of(dtype) > abs(size):
        return array
    signs = np.random.default_rng(seed).integers(0, 2, array.shape, np.int8) * 2 - 1
    wide = _numbers(array)
    with np.errstate(all="ignore"):
        moved = np.where(wide == np.rint(wide), wide, wide * (1 + wide.dtype.type(size) * signs))
    return moved.astype(array.dtype)


def distance(a: np.ndarray, b: np.ndarray) -> float:
    """Entries that are not finite are alike. It is infinite if only one of the two has such."""
    if a.shape != b.shape:
        return math.inf
    if a.dtype.kind in "OSU":
        return 0.0 if np.array_equal(a, b) else math.inf
    a, b = _numbers(a), _numbers(b)
    is_finite = np.isfinite(a)
    if not np.array_equal(is_finite, np.isfinite(b)):
        return math.inf
    return size_of(np.subtract(a, b, out=np.zeros_like(a), where=is_finite))


def size_of(array: np.ndarray) -> float:
    if array.dtype.kind in "OSU":
        return 0.0
    magnitudes = np.abs(_numbers(array)).ravel()
    magnitudes = np.where(np.isfinite(magnitudes), magnitudes, 0)
    return math.sqrt(np.einsum("i,i", magnitudes, magnitudes, dtype=np.float64))


def change(after: np.ndarray, before: np.ndarray | None) -> np.ndarray:
    """What a step has added to a variable, which for most optimizers holds the gradient."""
    if before is None or after.shape != before.shape or after.dtype.kind in "OSU":
        return after
    with np.errstate(all="ignore"):
        return _numbers(after) - np.nan_to_num(_numbers(before), posinf=0, neginf=0)


def allowance(after: np.ndarray, changed: np.ndarray, epsilon: float) -> float:
    """What passes unmeasured: half of the change's digits, and the last one of the result."""
    own = 0.0 if after.dtype.kind in "OSU" else epsilon_of(tf.as_dtype(after.dtype))
    return own and math.sqrt(max(own, epsilon)) * size_of(changed) + 2 * own * size_of(after)


def nudges(epsilon: float) -> Sequence[tuple[float, float]]:
    """The sizes to try in turn, each with how many times its effect passes as rounding.

    A value that lies on the edge of a ReLU or an argmax crosses it in one of the two directions.
    """
    small, large = (1, 2) if epsilon > 1e-4 else (4, 64)
    tries = [(small, 8.0), (-small, 8.0), (large, 3.0), (-large, 3.0)]
    return [(units * epsilon, times) for units, times in tries]


def _numbers(array: np.ndarray) -> np.ndarray:
    if array.dtype in (np.float32, np.float64, np.complex64, np.complex128):
        return array
    return array.astype(np.float64 if array.dtype.kind in "iu" else np.float32)
