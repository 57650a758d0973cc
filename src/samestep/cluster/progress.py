"""Signs that a process is getting on with its work. No TensorFlow is imported.

A worker under `samestep launch` keeps a report in a file: whether it is training, and how many
steps it has taken. The launcher reads it, to tell a hang from work that has no steps.
"""

import contextlib
import faulthandler
import functools
import os
import signal
import struct
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

FOLDER_VARIABLE = "SAMESTEP_LAUNCH_REPORTS"
_FORMAT = struct.Struct("qq")
# TensorFlow's heartbeats and thread pools stay well below these when there is nothing to do.
_BUSY_CORES = 0.05
_BUSY_BYTES_PER_SECOND = 4096


class Report(NamedTuple):
    depth: int = 0  # How many calls of `training` are under way.
    steps: int = 0


_report, _lock = Report(), threading.RLock()


@contextlib.contextmanager
def training() -> Iterator[None]:
    """Around a `fit` or a step: code that has hung if it does nothing at all for long."""
    _count(+1)
    try:
        yield
    finally:
        _count(-1)


def step() -> None:
    _count(0)


def _count(change: int) -> None:
    global _report
    if (descriptor := _file(os.getpid())) is not None:
        with _lock, contextlib.suppress(OSError):
            _report = Report(_report.depth + change, _report.steps + 1)
            os.pwrite(descriptor, _FORMAT.pack(*_report), 0)


@functools.cache
def _file(pid: int) -> int | None:
    with contextlib.suppress(KeyError, OSError):
        descriptor = os.open(Path(os.environ[FOLDER_VARIABLE], str(pid)), os.O_WRONLY | os.O_CREAT)
        faulthandler.register(signal.SIGURG, 2, chain=True)  # Others ignore this signal.
        return descriptor
    return None


def read(folder: Path, process: psutil.Process) -> Report:
    with contextlib.suppress(OSError, struct.error):
        return Report(*_FORMAT.unpack((folder / str(process.pid)).read_bytes()))
    return Report()


def show_stack(process: psutil.Process) -> None:
    """Make a process that has a report print the line that each of its threads is on."""
    with contextlib.suppress(psutil.Error):
        process.send_signal(signal.SIGURG)


def family(pid: int) -> list[psutil.Process]:
    """A process and all that it has started."""
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        return [root, *root.children(recursive=True)]
    return []


class Activity:
    """Whether some processes compute, read or write."""

    def __init__(self) -> None:
        self._used: dict[int, tuple[float, int]] = {}
        self._at = time.monotonic()

    def since_last_time(self, processes: Iterable[psutil.Process]) -> bool:
        before, self._used = self._used, {process.pid: _used(process) for process in processes}
        then, self._at = self._at, time.monotonic()
        if before.keys() != self._used.keys():
            return True
        seconds, size = (
            sum(self._used[pid][i] - before[pid][i] for pid in before) / (self._at - then)
            for i in (0, 1)
        )
        return seconds > _BUSY_CORES or size > _BUSY_BYTES_PER_SECOND


def _used(process: psutil.Process) -> tuple[float, int]:
    seconds, size = 0.0, 0
    with contextlib.suppress(psutil.Error, AttributeError):  # Only Linux counts the bytes.
        seconds = sum(process.cpu_times()[:4])
        counters = process.io_counters()
        size = counters.read_chars + counters.write_chars
    if process.pid == os.getpid():  # Looking at processes is itself work, and a lot of reading.
        seconds -= time.thread_time()
        with contextlib.suppress(OSError):
            read, written = Path("/proc/thread-self/io").read_text().split()[1:4:2]
            size -= int(read) + int(written)
    return seconds, size
