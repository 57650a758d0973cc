"""One worker's process, and the relaying of its output."""

import contextlib
import ctypes
import os
import selectors
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import IO

from samestep.errors import InputError

_PR_SET_PDEATHSIG = 1
_LONGEST_LINE = 1 << 16


class Worker:
    """Runs in a session of its own, so that a Ctrl-C reaches it once, from the launcher."""

    def __init__(
        self,
        index: int,
        command: Sequence[str],
        environment: Mapping[str, str],
        selector: selectors.BaseSelector,
    ) -> None:
        self.index = index
        try:
            self._process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,
                preexec_fn=_dying_with_parent(),
            )
        except OSError as error:
            raise InputError(
                f"Cannot run {command[0]!r}: {error.strerror}. Put a whole command after --, "
                "such as `-- python train.py`."
            ) from error
        self.pid = self._process.pid
        assert self._process.stdout and self._process.stderr
        prefix = f"[worker {index}] ".encode()
        # The chief's stdout is the job's result, so whatever reads it gets it untouched.
        results = (sys.stdout, prefix if sys.stdout.isatty() else b"")
        out = results if index == 0 else (sys.stderr, prefix)
        self._relays = [
            Relay(self._process.stdout, *out, selector),
            Relay(self._process.stderr, sys.stderr, prefix, selector),
        ]
        self._is_gone = False

    def exit_code(self) -> int | None:
        """As a shell gives it: 128 plus the number of a signal that ended the process."""
        code = self._process.poll()
        return 128 - code if code is not None and code < 0 else code

    def is_gone(self) -> bool:
        """Whether the process has ended, and so have any children that shared its output."""
        if self.exit_code() is not None and all(relay.is_closed for relay in self._relays):
            self.end()
        return self._is_gone

    def send(self, number: int) -> None:
        # Once the group is gone, its number may be someone else's.
        if not self._is_gone:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)

    def end(self) -> None:
        self.send(signal.SIGKILL)
        self._is_gone = True
        self._process.wait()
        for relay in self._relays:
            relay.close()


class Relay:
    """Copies a pipe a whole line at a time, so that the lines of two workers never mix."""

    def __init__(
        self, pipe: IO[bytes], target: IO[str], prefix: bytes, selector: selectors.BaseSelector
    ) -> None:
        self._pipe, self._target, self._prefix, self._selector = pipe, target, prefix, selector
        self._held = b""
        selector.register(pipe, selectors.EVENT_READ, self)

    @property
    def is_closed(self) -> bool:
        return self._pipe.closed

    def copy(self) -> None:
        if not (data := os.read(self._pipe.fileno(), _LONGEST_LINE)):
            self.close()
        elif not self._prefix:
            write(self._target, data)
        else:
            # A progress bar ends its lines with a carriage return alone.
            lines = (self._held + data).splitlines(keepends=True)
            is_whole = lines[-1].endswith(b"\n") or len(lines[-1]) > _LONGEST_LINE
            self._held = b"" if is_whole else lines.pop()
            self._write_lines(lines)

    def close(self) -> None:
        if not self.is_closed:
            self._write_lines([self._held] if self._held else [])
            self._selector.unregister(self._pipe)
            self._pipe.close()

    def _write_lines(self, lines: list[bytes]) -> None:
        prefixed = (self._prefix + line.rstrip(b"\r\n") + b"\n" for line in lines if line != b"\r")
        write(self._target, b"".join(prefixed))


def write(target: IO[str], data: bytes) -> None:
    """Write what can be written. A closed terminal or pipe is no reason to end the training."""
    with contextlib.suppress(OSError):
        while data:
            data = data[os.write(target.fileno(), data) :]


def _dying_with_parent() -> Callable[[], None] | None:
    """On Linux, a launcher that is killed outright leaves no worker behind to hold the GPUs."""
    if sys.platform != "linux":
        return None
    prctl, parent = ctypes.CDLL(None).prctl, os.getpid()

    def arrange() -> None:
        prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)

    return arrange
