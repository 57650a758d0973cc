"""The files that a `fit`'s callbacks write, as they were at its checkpoint.

A script often loads `best.keras` after `fit`. If that `fit` is left out, the file must be its own,
and not that of the fold which wrote it last.
"""

import contextlib
import glob
import os
import re
import sys
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

from samestep.runtime import deferred
from samestep.runtime.deferred import Deferred
from samestep.storage import files

# A run folder from someone else must not be able to write any other kind of file.
_MODEL_FILE = re.compile(r"\.(keras|h5|hdf5|pb|index|data-\d+-of-\d+)$")


class SavedFiles:
    def __init__(self, callbacks: Mapping[str, Any], loggers: Sequence[Any]) -> None:
        self._callbacks, self._loggers = callbacks, loggers
        self._checksums: dict[str, int] = {}  # Of all that was saved, by path.
        self._last: dict[str, str] = {}  # The path that each callback saved last.

    def note(self, path: Any) -> None:
        """A callback has just saved a model or its weights."""
        if isinstance(path, str | os.PathLike) and not files.url_scheme(path):
            self._checksums[os.fspath(path)] = _checksum(os.fspath(path))
            self._last[self._caller()] = os.fspath(path)

    def snapshot(self) -> dict[str, Any]:
        last = {
            name: {
                "path": path,
                "pattern": _pattern(self._callbacks.get(name)),
                "parts": {ending: _deferred(Path(path + ending)) for ending in _endings(path)},
            }
            for name, path in self._last.items()
        }
        logs = [_text(logger.filename) for logger in self._loggers]
        return {"checksums": dict(self._checksums), "last": last, "logs": logs}

    def overwritten(self, stored: Mapping[str, Any]) -> str | None:
        """A file of which there is no copy, and which now holds something else."""
        kept = {one["path"] for one in stored["last"].values()}
        others = ((path, crc) for path, crc in stored["checksums"].items() if path not in kept)
        return next(
            (path for path, crc in others if _endings(path) and _checksum(path) != crc), None
        )

    def restore(self, stored: Mapping[str, Any], *, is_finished: bool) -> None:
        """Before the CSVLoggers have begun."""
        self._checksums = dict(stored["checksums"])
        for name, one in stored["last"].items():
            path, pattern = one["path"], _pattern(self._callbacks.get(name))
            if pattern and pattern != one["pattern"]:  # As when a folder is named after the time.
                folder = os.path.dirname(pattern)
                path = os.path.join(folder, os.path.basename(path)) if "{" in pattern else pattern
            for ending, content in one["parts"].items():
                data, target = deferred.read_all(content).tobytes(), Path(path + ending)
                is_there = target.is_file() and target.read_bytes() == data
                if _MODEL_FILE.search(target.name) and not is_there:
                    with files.atomically(target) as partial:
                        partial.write_bytes(data)
            self._last[name], self._checksums[path] = path, _checksum(path)
        for logger, text in zip(self._loggers, stored["logs"], strict=False):
            present = _text(logger.filename)
            has_more = not is_finished and present.startswith(text)
            if text != present and (not logger.append or text.startswith(present) or has_more):
                with files.writing(Path(logger.filename)):
                    Path(logger.filename).write_bytes(text.encode(errors="surrogateescape"))

    def _caller(self) -> str:
        frame: FrameType | None = sys._getframe()
        while frame is not None:
            for name, callback in self._callbacks.items():
                if frame.f_locals.get("self") is callback:
                    return name
            frame = frame.f_back
        return ""


def _pattern(callback: Any) -> str | None:
    pattern = getattr(callback, "filepath", None)
    return os.fspath(pattern) if isinstance(pattern, str | os.PathLike) else None


def _endings(path: str) -> list[str]:
    """It may be a file, a folder, or what the names of a TensorFlow checkpoint begin with."""
    start = glob.escape(path)
    found = [path, *glob.glob(f"{start}/**", recursive=True), f"{path}.index"]
    found += glob.glob(f"{start}.data-*")
    return sorted(name[len(path) :] for name in found if os.path.isfile(name))


def _checksum(path: str) -> int:
    total = 0
    for ending in _endings(path):
        total = zlib.crc32(Path(path + ending).read_bytes(), total)
    return total


def _deferred(path: Path) -> Deferred:
    def read() -> np.ndarray:
        return np.frombuffer(path.read_bytes(), np.uint8)

    return Deferred((path.stat().st_size,), "uint8", read, frozen=True)


def _text(name: Any) -> str:
    with contextlib.suppress(OSError):
        return Path(name).read_bytes().decode(errors="surrogateescape")
    return ""
