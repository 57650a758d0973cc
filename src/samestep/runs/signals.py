"""SIGTERM and Ctrl-C ask for a stop at the next step; a second Ctrl-C does not wait."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from typing import Any, NoReturn


class Interruption:
    def __init__(self) -> None:
        self.number: int | None = None

    @contextlib.contextmanager
    def caught(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():
                for number in (signal.SIGINT, signal.SIGTERM):
                    before = signal.signal(number, self._note)
                    undo.callback(
                        signal.signal, number, signal.SIG_DFL if before is None else before
                    )
            yield

    def _note(self, number: int, _frame: Any) -> None:
        if self.number == number == signal.SIGINT:
            raise KeyboardInterrupt
        self.number = number

    def end_process(self) -> NoReturn:
        """End as the signal would have, also on a worker that only heard of it from another."""
        if self.number == signal.SIGINT:
            raise KeyboardInterrupt
        raise SystemExit(128 + signal.SIGTERM)
