"""SIGTERM and Ctrl-C ask for a stop at the next step; a second Ctrl-C does not wait."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, NoReturn

_DEFAULTS: dict[int, Any] = {
    signal.SIGINT: signal.default_int_handler,
    signal.SIGTERM: signal.SIG_DFL,
}
_SECONDS_FOR_A_STEP = 20


class Interruption:
    def __init__(self) -> None:
        self.number: int | None = None
        self._held_back = 0
        self._step_expected_until = 0.0
        self._process = os.getpid()

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        """For the Trainer's loop, which looks at `number` before each step."""
        with contextlib.ExitStack() as undo:
            for number in _DEFAULTS if _is_main_thread() else ():
                before = signal.signal(number, self._note)
                undo.callback(signal.signal, number, signal.SIG_DFL if before is None else before)
            self._held_back += 1
            yield

    def catch_for_good(self) -> None:
        """For a script, unless it has handlers of its own. Outside `held_back`, it ends at once."""
        self._process = os.getpid()
        for number, default in _DEFAULTS.items() if _is_main_thread() else ():
            if signal.getsignal(number) == default:
                signal.signal(number, self._note)

    @contextlib.contextmanager
    def held_back(self) -> Iterator[None]:
        self._held_back += 1
        try:
            yield
        finally:
            self._held_back -= 1
        if self.number and not self._held_back and time.monotonic() > self._step_expected_until:
            self.end_process()

    def expect_a_step(self) -> None:
        """Hold signals back for a while, so that all workers can stop at the same step."""
        self._step_expected_until = time.monotonic() + _SECONDS_FOR_A_STEP

    def end_process(self) -> NoReturn:
        """End as the signal would have, also on a worker that only heard of it from another."""
        number, self.number = self.number, None
        if number == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + signal.SIGTERM)

    def _send_again(self) -> None:
        if self.number:
            os.kill(os.getpid(), self.number)

    def _note(self, number: int, _frame: Any) -> None:
        if os.getpid() != self._process and number == signal.SIGTERM:  # A forked reader of data.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        is_second, self.number = self.number == number == signal.SIGINT, number
        wait = self._step_expected_until - time.monotonic()
        if is_second or not (self._held_back or wait > 0):
            self.end_process()
        if not self._held_back:
            timer = threading.Timer(wait + 0.1, self._send_again)
            timer.daemon = True
            timer.start()


def take_back() -> None:
    """Joining other workers starts TensorFlow's preemption notifier, which swallows SIGTERM."""
    if _is_main_thread():
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGTERM) or signal.SIG_DFL)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
