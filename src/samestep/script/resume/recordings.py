"""What the script's own code was given between steps: the results of calls, and variables' values.

A rerun can leave a step out only if the code around it sees all that it saw the first time.
"""

import contextlib
import functools
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.runs import jobs
from samestep.runs.checkpoints import Snapshot
from samestep.runtime import deferred
from samestep.runtime.deferred import Deferred
from samestep.script.journal import Journal

MOST_BYTES = 2 << 30  # In one run of a script.
_MOST_UNSAVED_BYTES = 64 << 20
_BYTES_OF_AN_ENTRY = 100


@dataclass(frozen=True)
class Recorded:
    job: int
    step: int  # Of that job.
    size: int
    tensors: Callable[[], list[tf.Tensor]]


class Recordings:
    """Entries are found by a call's key or a variable's version, whichever job recorded them."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._stored: dict[str, Recorded] | None = None
        self._known: set[str] = set()  # What this run has used or recorded.
        self._new: dict[str, tuple[int, list[tuple[str, bytes]]]] = {}
        self._bytes = self._unsaved_bytes = 0

    @property
    def are_whole(self) -> bool:
        return self._bytes <= MOST_BYTES

    @property
    def should_be_saved(self) -> bool:
        return self._unsaved_bytes > _MOST_UNSAVED_BYTES

    def load(self) -> None:
        """On all workers together."""
        if self._stored is None:
            self._stored = {}
            for part in self._journal.from_chief(self._parts)["parts"]:
                if self._journal.workers.count > 1:  # From now on, one may read without the others.
                    part = deferred.held(part)
                for key, (step, places) in part["entries"].items():
                    read = functools.partial(_tensors, part["bytes"], places)
                    size = sum(length for *_, length in places)
                    self._stored[key] = Recorded(part["job"], step, size, read)

    def find(self, key: str) -> Recorded | None:
        found = (self._stored or {}).get(key)
        if found is not None and key not in self._known:
            self._known.add(key)
            self._bytes += found.size + _BYTES_OF_AN_ENTRY
        return found

    def record(self, key: str, step: int, tensors: Callable[[], Sequence[Any]]) -> None:
        if not self.are_whole or key in self._known or self.find(key):
            return
        self._known.add(key)
        given = list(map(tf.convert_to_tensor, tensors()))
        size = sum(x.shape.num_elements() * (x.dtype.size or 1) for x in given) + _BYTES_OF_AN_ENTRY
        self._bytes += size
        if self.are_whole:
            self._unsaved_bytes += size
            parts = [(x.dtype.name, tf.io.serialize_tensor(x).numpy()) for x in given]
            self._new[key] = step, parts

    def take_new(self, step: int) -> Snapshot | None:
        """For the checkpoint of `step`, which is the first that needs them."""
        new, self._new, self._unsaved_bytes = self._new, {}, 0
        data, entries = bytearray(), {}
        for key, (at, parts) in new.items():
            places = []
            for dtype, part in parts:
                places.append([dtype, len(data), len(part)])
                data += part
            entries[key] = [at, places]
        array = np.frombuffer(data, np.uint8)
        return {"step": step, "entries": entries, "bytes": array} if new else None

    def _parts(self) -> Snapshot:
        """Those that lead to a checkpoint. Without a damaged one, steps are computed again."""
        parts = []
        for job in map(
            functools.partial(jobs.StoredJob, self._journal.path), self._journal.earlier
        ):
            last = max(job.checkpoints.steps(), default=0)
            for number in job.recordings.steps():
                with contextlib.suppress(OSError, ValueError, KeyError, zipfile.BadZipFile):
                    part = job.recordings.open(number, keep_open=False)
                    parts += [part | {"job": job.number}] * (part["step"] <= last)
        return {"parts": parts}


@functools.lru_cache(maxsize=2)
def _bytes(data: Deferred) -> np.ndarray:
    return data.read()


def _tensors(data: Deferred, places: list[Any]) -> list[tf.Tensor]:
    whole = _bytes(data)
    return [
        tf.io.parse_tensor(whole[start : start + length].tobytes(), tf.as_dtype(dtype))
        for dtype, start, length in places
    ]
