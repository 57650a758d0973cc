"""How many steps were spread, in this process and in the children that it starts."""

import atexit
import os
import shutil
import struct
import tempfile
from pathlib import Path

from samestep import callers

_RECORD = struct.Struct("5q")  # A child's four counts, and its number of devices.


class Counts:
    def __init__(self) -> None:
        self._own = [0, 0, 0, 0]  # By 2 * trains + was spread.
        self._folder = ""  # Each child keeps a file here, since it may be ended at any moment.
        self._file: int | None = None
        self.is_child = False
        self._unsaved = False  # There is a run folder, which this child does not write to.

    def share(self) -> str:
        """Before a child starts."""
        if not self._folder:
            self._folder = tempfile.mkdtemp(prefix="samestep-counts-")
            atexit.register(self._remove)
        return self._folder

    def begin_as_child(self, folder: str = "", *, unsaved: bool = False) -> None:
        self._own, self._file, self.is_child = [0, 0, 0, 0], None, True
        self._folder, self._unsaved = folder or self._folder, unsaved

    def add(self, trains: bool, spread: bool, steps: int, devices: int) -> None:
        self._own[2 * trains + spread] += steps
        if trains and self._unsaved:
            self._unsaved = False
            callers.warn("A spawned child gets no checkpoints or log, so a rerun trains it again.")
        if self.is_child and os.path.isdir(self._folder):
            self._file = self._file or tempfile.mkstemp(dir=self._folder)[0]
            os.pwrite(self._file, _RECORD.pack(*self._own, devices), 0)

    def _totals(self, devices: int) -> list[int]:
        files = Path(self._folder).glob("*") if self._folder else ()
        records = [_RECORD.unpack(data) for file in files if (data := file.read_bytes())]
        *counts, sizes = zip((*self._own, devices), *records, strict=True)
        return [*map(sum, counts), max(sizes)]

    @property
    def trained(self) -> int:
        return sum(self._totals(1)[2:4])

    def summary(self, devices: int) -> str:
        others_alone, others_spread, alone, spread, size = self._totals(devices)
        text = (
            f"{spread:,} training steps were spread over {size} device{'s' * (size > 1)}, and "
            f"{alone:,} were not."
        )
        if others := others_alone + others_spread:
            text += (
                " Of the batches that were evaluated or predicted, "
                f"{others_spread:,} of {others:,} were spread."
            )
        return text

    def _remove(self) -> None:
        if not self.is_child:
            shutil.rmtree(self._folder, ignore_errors=True)


counts = Counts()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=counts.share, after_in_child=counts.begin_as_child)
