"""The state of the run in this process: the job, and the evidence gathered so far."""

import contextlib
import itertools
import sys
import traceback
from collections.abc import Callable, Iterator

from samestep.check.evidence import Evidence
from samestep.check.request import Request
from samestep.compat import probe_names, versions
from samestep.errors import SamestepError

evidence = Evidence()
job = Request()
roles: list[str] = []  # the Keras calls in progress: fit, evaluate, predict
busy = False  # the probe itself is running ops
step_closers: list[Callable[[], None]] = []
finishers: list[Callable[[], None]] = []

_clock = itertools.count(1)


def now() -> int:
    """A logical time, to order steps, saves and restores."""
    return next(_clock)


def role() -> str:
    if roles[-2:] == ["fit", "evaluate"]:
        return "validation"
    return roles[-1] if roles else ""


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    global busy
    before, busy = busy, True
    try:
        yield
    finally:
        busy = before


@contextlib.contextmanager
def measuring(*codes: str) -> Iterator[None]:
    """A measurement that fails must not disturb the script. The report lists its rules instead."""
    try:
        with unobserved():
            yield
    except Exception as error:
        traceback.print_exc(file=sys.__stderr__)
        reason = f"it could not be measured ({type(error).__name__}: {str(error)[:200]})"
        for code in codes:
            evidence.gaps.setdefault(code, " ".join(reason.split()))


@contextlib.contextmanager
def needing_private_names() -> Iterator[None]:
    """Ends the run, saying which versions work, if a name that the probe needs is missing."""
    try:
        with versions.private_names(probe_names.WORKING_VERSIONS):
            yield
    except SamestepError as error:
        evidence.failure = str(error)
        stop()


def close_step() -> None:
    """Have the step in progress measured now, before its variables are saved or replaced."""
    for close in step_closers:
        close()


def stop() -> None:
    """End the run here and hand in the evidence. An exception could be caught by the script."""
    for finish in finishers:
        finish()
