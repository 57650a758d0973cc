"""Batches that have gone by and may yet have to be trained on: in memory, and then on disk."""

import shutil
import tempfile
import weakref
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from samestep.script.resume import digests

_MOST_IN_MEMORY = 256 << 20
_MOST_ON_DISK = 16 << 30


class Spool:
    def __init__(self) -> None:
        self.has_overflowed = False
        self._size = 0
        self._file = tempfile.SpooledTemporaryFile(_MOST_IN_MEMORY)  # noqa: SIM115
        self.close = weakref.finalize(self, self._file.close)
        self._room: int | None = None

    def keep(self, batch: Any) -> Callable[[], Any]:
        """Return what gives the batch back, as long as the spool has not overflowed."""
        flat, own = tf.nest.flatten(batch, expand_composites=True), digests.tensors(batch)
        places = {}
        for tensor in () if self.has_overflowed else own:
            places[id(tensor)] = self._write(tf.io.serialize_tensor(tensor).numpy()), tensor.dtype
        parts = [places.get(id(x)) or (None, x) for x in flat]
        if self.has_overflowed:
            parts = []
        structure = tf.nest.map_structure(_spec, batch)

        def give_back() -> Any:
            tensors = [
                x if at is None else tf.io.parse_tensor(self._read(*at), x) for at, x in parts
            ]
            return tf.nest.pack_sequence_as(structure, tensors, expand_composites=True)

        return give_back

    def _write(self, data: bytes) -> tuple[int, int]:
        if self._room is None:
            free = shutil.disk_usage(tempfile.gettempdir()).free
            self._room = max(min(_MOST_ON_DISK, free // 2), _MOST_IN_MEMORY)
        start, self._size = self._size, self._size + len(data)
        if self._size > self._room:
            self.has_overflowed = True
            self.close()
        else:
            self._file.seek(start)
            self._file.write(data)
        return start, len(data)

    def _read(self, start: int, length: int) -> bytes:
        self._file.seek(start)
        return self._file.read(length)


def _spec(value: Any) -> Any:
    is_composite = (
        value is not None and tf.nest.flatten(value, expand_composites=True)[0] is not value
    )
    return tf.type_spec_from_value(value) if is_composite else 0
