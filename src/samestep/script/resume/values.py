"""Python's plain values: their digests, and storing them in a checkpoint without pickle."""

import collections
import datetime
import os
import pathlib
import time
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.runtime.deferred import Deferred
from samestep.script.resume import digests

_ATOMS = (type(None), bool, int, float, str)
_COLLECTIONS: dict[str, Any] = {
    "list": list,
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "deque": collections.deque,
}
_AS_TEXT: dict[str, tuple[Any, Any, Any]] = {
    "bytes": (bytes, bytes.hex, bytes.fromhex),
    "path": (pathlib.PurePath, str, pathlib.Path),
    "datetime": (datetime.datetime, datetime.datetime.isoformat, datetime.datetime.fromisoformat),
    "timedelta": (
        datetime.timedelta,
        datetime.timedelta.total_seconds,
        lambda seconds: datetime.timedelta(seconds=seconds),
    ),
}
_DEEPEST = 12
_ATTRIBUTE = "samestep_digest"


def digest(value: Any, depth: int = 0) -> str | None:
    """None, unless the value is plain all the way down."""
    if isinstance(value, (*_ATOMS, np.generic, *(kind for kind, *_ in _AS_TEXT.values()))):
        return repr(value)
    if isinstance(value, np.memmap) and value.filename:
        return digests.of(value.shape, os.path.getsize(value.filename))
    if isinstance(value, np.ndarray) and value.dtype.kind != "O":
        return digests.of_array(value)
    if is_tensor(value):
        if not hasattr(value, _ATTRIBUTE):
            setattr(value, _ATTRIBUTE, digests.of_array(np.asarray(value)))
        return getattr(value, _ATTRIBUTE)
    if isinstance(value, dict):
        items = list(value.items())
    elif isinstance(value, np.ndarray):
        items = value.ravel().tolist()
    elif isinstance(value, list | tuple | set | frozenset | collections.deque):
        items = list(value)
    else:
        return None
    parts = []
    for item in items:
        part = repr(item) if type(item) in _ATOMS else depth < _DEEPEST and digest(item, depth + 1)
        if not part:
            return None
        parts.append(part)
    return digests.of(sorted(parts) if isinstance(value, set | frozenset) else parts)


def is_tensor(value: Any) -> bool:
    is_eager = isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value)
    return is_eager and value.dtype not in (tf.resource, tf.variant)


def is_clock(value: Any) -> bool:
    """A time that was just taken, and so is another in each run."""
    if isinstance(value, datetime.datetime):
        value = value.timestamp()
    return isinstance(value, float) and (
        abs(value - time.time()) < 86400 or (value > 100 and abs(value - time.monotonic()) < 60)
    )


def encode(value: Any) -> Any:
    """A copy of a plain value, as JSON with arrays in it."""
    if type(value) in _ATOMS:
        return value
    if is_tensor(value):
        return {"kind": "tensor", "of": encode(np.asarray(value))}
    if isinstance(value, np.generic):
        return {"kind": "scalar", "type": value.dtype.str, "of": encode(value.item())}
    if isinstance(value, np.ndarray) and value.dtype.kind in "OSUMm":
        items = encode(value.ravel().tolist())
        return {"kind": "items", "type": value.dtype.str, "shape": list(value.shape), "of": items}
    if isinstance(value, np.ndarray):
        return {"kind": "array", "of": np.array(value)}
    if isinstance(value, dict):
        return {"kind": "dict", "of": [[encode(k), encode(v)] for k, v in value.items()]}
    for name, kind in _COLLECTIONS.items():
        if isinstance(value, kind):
            return {"kind": name, "of": list(map(encode, value))}
    for name, (kind, to_text, _) in _AS_TEXT.items():
        if isinstance(value, kind):
            return {"kind": name, "of": to_text(value)}
    return next(kind(value) for kind in _ATOMS[2:] if isinstance(value, kind))


def decode(stored: Any) -> Any:
    if not isinstance(stored, dict):
        return stored
    kind, inner = stored["kind"], stored["of"]
    if kind == "tensor":
        return tf.constant(decode(inner))
    if kind == "scalar":
        return np.array(decode(inner), stored["type"])[()]
    if kind == "items":
        items = decode(inner)
        return np.fromiter(items, stored["type"], len(items)).reshape(stored["shape"])
    if kind == "array":
        return np.array(inner.read() if isinstance(inner, Deferred) else inner)
    if kind == "dict":
        return {decode(key): decode(value) for key, value in inner}
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](map(decode, inner))
    return _AS_TEXT[kind][2](inner)


def fill(present: Any, value: Any) -> bool:
    """Change a container in place, so that all who share it see the change. False if it cannot."""
    if isinstance(present, np.ndarray) and isinstance(value, np.ndarray):
        fits = (present.shape, present.dtype) == (value.shape, value.dtype)
        if fits := fits and present.flags.writeable:
            present[...] = value
        return fits
    if isinstance(present, dict) and isinstance(value, dict):
        for key in present.keys() - value.keys():
            del present[key]
        for key, item in value.items():
            if key not in present or not fill(present[key], item):
                present[key] = item
        return True
    if isinstance(present, list | set | collections.deque) and isinstance(present, type(value)):
        present.clear()
        (present.update if isinstance(present, set) else present.extend)(value)
        return True
    return False
