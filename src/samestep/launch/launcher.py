"""Start this host's workers, stop them together, and start them again after a failure."""

import contextlib
import math
import selectors
import signal
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from samestep.cluster import progress
from samestep.launch import stalls
from samestep.launch.roster import Roster
from samestep.launch.worker import Worker, write

SAVE_SECONDS = 300
"""How long workers that were asked to stop may take to save."""
FAILURE_SECONDS = 10
"""How long the other workers may take to exit after one has failed."""
_TICK_SECONDS = 0.05

_STOPPED = (128 + signal.SIGINT, 128 + signal.SIGTERM)
_BAD_INPUT = 2


def launch(command: Sequence[str], roster: Roster, max_restarts: int) -> int:
    """Run `command` as every worker until the job ends. Returns the exit code for the whole."""
    with _noting_signals() as signals:
        for restarts in range(max_restarts + 1):
            if restarts:
                _say(f"restart {restarts} of {max_restarts}")
            if signals:
                return 128 + signals[0]
            code = _Attempt(signals).run(command, roster, restarts)
            if code != 1:
                return code
    if max_restarts:
        _say(f"giving up after {max_restarts} restart(s)")
    return 1


class _Attempt:
    """One run of the workers, from their start until the last is gone."""

    def __init__(self, signals: list[int]) -> None:
        self._signals = signals
        self._signals_handled = 0
        self._workers: list[Worker] = []
        self._codes: dict[int, int] = {}
        self._was_told_to_stop = False
        self._has_hung = False
        self._kill_at = math.inf

    def run(self, command: Sequence[str], roster: Roster, restarts: int) -> int:
        with (
            selectors.DefaultSelector() as selector,
            tempfile.TemporaryDirectory(prefix="samestep-launch-") as reports,
        ):
            watch = stalls.Watch(Path(reports))
            try:
                for index, environment in roster.environments().items():
                    environment[progress.FOLDER_VARIABLE] = reports
                    environment["SAMESTEP_RESTARTS"] = str(restarts)
                    self._workers.append(Worker(index, command, environment, selector))
                while True:
                    for key, _ in selector.select(_TICK_SECONDS):
                        key.data.copy()
                    self._forward_signals()
                    left = [worker for worker in self._workers if not worker.is_gone()]
                    self._note_exits()
                    self._note_a_hang(watch, left)
                    if not left or time.monotonic() > self._kill_at:
                        return self._outcome()
            finally:
                for worker in self._workers:
                    worker.end()

    def _forward_signals(self) -> None:
        for number in self._signals[self._signals_handled :]:
            if self._signals_handled and number == signal.SIGINT:
                self._kill_at = 0
            elif not self._was_told_to_stop:
                _say("asking the workers to save and stop; Ctrl-C again kills them")
                self._stop(number, SAVE_SECONDS)
            self._signals_handled += 1

    def _note_exits(self) -> None:
        for worker in self._workers:
            if worker.index in self._codes or (code := worker.exit_code()) is None:
                continue
            self._codes[worker.index] = code
            if code and not self._was_told_to_stop:
                _say(f"worker {worker.index} {_ending(code)}; stopping the others")
            if code:
                self._stop(signal.SIGTERM, SAVE_SECONDS if code in _STOPPED else FAILURE_SECONDS)
            elif len(self._codes) == len(self._workers) and not self._was_told_to_stop:
                # Only children that were left in the background can still be running.
                self._kill_at = time.monotonic() + FAILURE_SECONDS

    def _note_a_hang(self, watch: stalls.Watch, left: list[Worker]) -> None:
        if not self._was_told_to_stop and watch.all_have_hung(worker.pid for worker in left):
            _say(
                f"no worker has taken a step, computed, read or written for {watch.seconds:g} s "
                "(SAMESTEP_TIMEOUT); stopping them"
            )
            self._has_hung = True
            watch.show_stacks()
            self._stop(signal.SIGTERM, FAILURE_SECONDS)

    def _stop(self, number: int, seconds: float) -> None:
        self._kill_at = min(self._kill_at, time.monotonic() + seconds)
        if not self._was_told_to_stop:
            self._was_told_to_stop = True
            for worker in self._workers:
                worker.send(number)

    def _outcome(self) -> int:
        """0 done, 1 failed, 2 refused its input, or 128 plus the signal that stopped it."""
        if running := [str(w.index) for w in self._workers if w.index not in self._codes]:
            _say(f"killing worker {', '.join(running)}")
        codes = [code for code in self._codes.values() if code]
        if not codes and not running and not self._has_hung:
            return 0
        if self._signals:
            return 128 + self._signals[0]
        if self._has_hung:
            return 1
        if codes[0] in _STOPPED:
            return codes[0]
        return _BAD_INPUT if _BAD_INPUT in codes else 1


@contextlib.contextmanager
def _noting_signals() -> Iterator[list[int]]:
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(signal.SIGTERM if number == signal.SIGHUP else number)

    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As nohup leaves it.
        numbers.append(signal.SIGHUP)
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)


def _ending(code: int) -> str:
    with contextlib.suppress(ValueError):
        name = signal.Signals(code - 128).name
        return f"stopped on {name}" if code in _STOPPED else f"was killed by {name}"
    return f"exited with code {code}"


def _say(message: str) -> None:
    write(sys.stderr, f"[launch] {message}\n".encode())
