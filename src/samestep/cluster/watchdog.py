"""Ending a wait for other devices or workers that has gone on for SAMESTEP_TIMEOUT.

One thread watches every wait. A collective's own timeout would park a thread for each collective.
"""

import contextlib
import faulthandler
import functools
import os
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from samestep.cluster import progress, settings
from samestep.compat import coordination

_TICK_SECONDS = 1.0
_SECONDS_TO_ABORT = 20


@dataclass(eq=False)
class Wait:
    only_if_idle: bool
    way_out: str
    seconds: float = 0  # Counted in ticks, so that time in which the job was suspended is left out.
    has_expired: bool = False

    @property
    def reason(self) -> str:
        return f"no answer within {settings.timeout():g} s (SAMESTEP_TIMEOUT)"


_waits: set[Wait] = set()


@contextlib.contextmanager
def watching(*, only_if_idle: bool = False, way_out: str = "") -> Iterator[Wait]:
    """When the time is up, the collectives raise. If even that hangs, the process exits with 1.

    With `only_if_idle`, time counts only while this process neither computes, reads nor writes.
    """
    _start(os.getpid())
    _waits.add(wait := Wait(only_if_idle, way_out))
    try:
        yield wait
    finally:
        _waits.discard(wait)
        if wait.has_expired:
            faulthandler.cancel_dump_traceback_later()


@contextlib.contextmanager
def exiting_after(seconds: float) -> Iterator[None]:
    """Around a call that cannot be interrupted: print where it is, and exit with 1."""
    faulthandler.dump_traceback_later(seconds, exit=True, file=2)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


@functools.cache
def _start(pid: int) -> None:
    settings.timeout()  # A bad value is an error here, and not in the thread.
    threading.Thread(target=_watch, args=[pid], name="samestep-watchdog", daemon=True).start()


def _watch(pid: int) -> None:
    activity = progress.Activity()
    while True:
        time.sleep(_TICK_SECONDS)
        waits = [wait for wait in _waits.copy() if not wait.has_expired]
        # Most waits end within a tick, and looking at processes is not free.
        looks = any(wait.only_if_idle and wait.seconds for wait in waits)
        is_busy = looks and activity.since_last_time(progress.family(pid))
        for wait in waits:
            wait.seconds = _TICK_SECONDS + (0 if wait.only_if_idle and is_busy else wait.seconds)
            if wait.seconds > settings.timeout() + _TICK_SECONDS and wait in _waits:
                _end(wait)


def _end(wait: Wait) -> None:
    wait.has_expired = True
    if wait.way_out:  # Said now, since a call that hangs inside NCCL may never return.
        os.write(2, f"samestep: A step got {wait.reason}. {wait.way_out}\n".encode())
    faulthandler.dump_traceback_later(_SECONDS_TO_ABORT, exit=True, file=2)  # Needs no GIL.
    coordination.abort_collectives(wait.reason)
    if wait not in _waits:
        faulthandler.cancel_dump_traceback_later()
