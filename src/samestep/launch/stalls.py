"""Noticing that all of a host's workers have hung. If only one hangs, the others notice."""

import contextlib
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

from samestep.cluster import progress, settings

_TICK_SECONDS = 1.0
# Workers that wait for another host give up first, and can say more about why.
_EXTRA_SECONDS = 5


class Watch:
    """A worker has hung if it is stopped, or is training and neither steps, computes nor does I/O.

    Outside training, a script may rightly do nothing for any length of time.
    """

    def __init__(self, reports: Path) -> None:
        self.seconds = settings.timeout()
        self._folder = reports
        self._activity = progress.Activity()
        self._reports: dict[psutil.Process, progress.Report] = {}
        self._ticks = 0  # Not the clock, which also runs while the whole job is suspended.
        self._look_at = 0.0

    def all_have_hung(self, pids: Iterable[int]) -> bool:
        if time.monotonic() < self._look_at:
            return False
        self._look_at = time.monotonic() + _TICK_SECONDS
        families = [family for family in map(progress.family, pids) if family]
        processes = [process for family in families for process in family]
        before, self._reports = (
            self._reports,
            {p: progress.read(self._folder, p) for p in processes},
        )
        is_busy = self._activity.since_last_time(processes) or before != self._reports
        should_be = all(any(map(self._should_be_busy, family)) for family in families)
        self._ticks = self._ticks + 1 if families and should_be and not is_busy else 0
        return self._ticks * _TICK_SECONDS > self.seconds + _EXTRA_SECONDS

    def show_stacks(self) -> None:
        for process, report in self._reports.items():
            if report.depth:
                progress.show_stack(process)

    def _should_be_busy(self, process: psutil.Process) -> bool:
        with contextlib.suppress(psutil.Error):
            return self._reports[process].depth > 0 or process.status() == psutil.STATUS_STOPPED
        return False
