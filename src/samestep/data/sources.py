"""Rows that can be fetched by index: arrays, or anything with `__len__` and `__getitem__`."""

import functools
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol, TypeVar

import numpy as np
import tensorflow as tf

from samestep.cluster import settings
from samestep.errors import InputError

T = TypeVar("T")
Rows = Any  # A nest of NumPy arrays that share their first axis.

ALIGNMENT = 64  # Bytes. TensorFlow uses memory that starts at a multiple of this without a copy.
_HASHED_BYTES = 64 << 20  # A larger array is fingerprinted by evenly spaced rows.
_HASHED_ROWS = 16


class Source(Protocol):
    buckets: np.ndarray | None  # For each row, a key that it shares with rows of the same shape.

    def __len__(self) -> int: ...

    def take(self, indices: np.ndarray) -> Rows: ...

    def fingerprint(self) -> str: ...


class Arrays:
    """A nest of arrays. They are not copied, so a memory-mapped array stays on disk."""

    buckets: np.ndarray | None = None

    def __init__(self, nest: Any) -> None:
        self.arrays = as_arrays(nest)
        shapes = [array.shape for array in tf.nest.flatten(self.arrays)]
        if not shapes or not all(shapes) or len({shape[0] for shape in shapes}) > 1:
            raise InputError(
                f"The data's arrays must have the same number of rows, but their shapes are "
                f"{shapes}. Pass (x, y) or (x, y, sample_weight), with rows on the first axis."
            )
        self._length = int(shapes[0][0])

    def __len__(self) -> int:
        return self._length

    def take(self, indices: np.ndarray) -> Rows:
        def rows_of(array: np.ndarray) -> np.ndarray:
            if array.dtype == object:
                return array.take(indices, axis=0)
            rows = aligned((len(indices), *array.shape[1:]), array.dtype)
            return array.take(indices, axis=0, out=rows, mode="clip")  # "raise" would buffer.

        return tf.nest.map_structure(rows_of, self.arrays)

    def fingerprint(self) -> str:
        arrays = tf.nest.flatten(self.arrays)
        return digest([array[:: 1 + array.nbytes // _HASHED_BYTES] for array in arrays])


class Items:
    """An object with `__len__` and `__getitem__`. Its rows are fetched on several threads."""

    def __init__(self, items: Any) -> None:
        self._items = items
        buckets = getattr(items, "buckets", None)
        self.buckets = None if buckets is None else np.asarray(buckets)
        if self.buckets is not None and self.buckets.shape != (len(items),):
            raise InputError(
                f"`buckets` has shape {self.buckets.shape}; give one key for each of the "
                f"{len(items)} rows."
            )

    def __len__(self) -> int:
        return len(self._items)

    def take(self, indices: np.ndarray) -> Rows:
        if at_once := getattr(self._items, "rows_at", None):  # The recipes' own sources have it.
            return at_once(indices)
        rows = in_parallel(self._fetch, indices.tolist())
        columns = zip(*map(tf.nest.flatten, rows), strict=True)
        try:
            return tf.nest.pack_sequence_as(rows[0], [np.stack(column) for column in columns])
        except ValueError:
            shapes = [tf.nest.map_structure(np.shape, row) for row in rows]
            odd = next(i for i, shape in enumerate(shapes) if shape != shapes[0])
            raise InputError(
                f"Row {indices[0]} has shapes {shapes[0]} but row {indices[odd]} has "
                f"{shapes[odd]}. Pad the rows to one shape, or give the source `buckets`."
            ) from None

    def _fetch(self, index: int) -> Rows:
        return as_arrays(self._items[index])

    def fingerprint(self) -> str:
        if own := getattr(self._items, "fingerprint", None):
            return str(own() if callable(own) else own)
        sample = np.unique(np.linspace(0, len(self) - 1, _HASHED_ROWS).astype(int)).tolist()
        first, second = (digest(in_parallel(self._fetch, sample)) for _ in range(2))
        return first if first == second else "rows that change at each reading"


def as_arrays(nest: Any) -> Rows:
    """Convert the leaves. A list of numbers or strings is one leaf; a list of arrays is a nest."""
    if isinstance(nest, Mapping):
        return {key: as_arrays(value) for key, value in nest.items()}
    if isinstance(nest, tuple):
        return tuple(map(as_arrays, nest))
    if isinstance(nest, list) and nest and (is_array(nest[0]) or isinstance(nest[0], Mapping)):
        return [as_arrays(value) for value in nest]
    try:
        array = np.asarray(nest)
    except ValueError as error:
        raise InputError(f"The data cannot be read as an array: {error}") from None
    if array.dtype == object and array.size and not isinstance(array.flat[0], str | bytes):
        raise InputError(
            f"The data holds a {type(array.flat[0]).__name__} where numbers or strings should be. "
            "Pass dense arrays, with rows padded to one length."
        )
    return array.astype(object) if array.dtype.kind in "US" else array


def aligned(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """An empty array that TensorFlow can take without copying it."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    return memory[start : start + size].view(dtype).reshape(shape)


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and not np.isscalar(value)


def digest(nest: Rows) -> str:
    hashed = hashlib.sha256()
    for array in tf.nest.flatten(nest):
        hashed.update(f"{array.dtype}{array.shape}".encode())
        hashed.update(repr(array.tolist()).encode() if array.dtype == object else array.tobytes())
    return hashed.hexdigest()[:16]


def in_parallel(function: Callable[[int], T], indices: Sequence[int]) -> list[T]:
    """`map` on a thread for each core. Work goes out in blocks, as a row may take microseconds."""
    size = min(-(-len(indices) // _threads()), 256) or 1
    blocks = (indices[start : start + size] for start in range(0, len(indices), size))
    done = _pool().map(lambda block: [function(index) for index in block], blocks)
    return [result for block in done for result in block]


def _threads() -> int:
    return min(settings.cores(), 32)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_threads(), thread_name_prefix="samestep-rows")
