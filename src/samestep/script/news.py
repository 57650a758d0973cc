"""The chief's messages to the other workers, who get them whatever their scripts are doing."""

import contextlib
import json
import socket
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

from samestep.cluster.handshake import Lines

Message = dict[str, Any]


class Sender:
    def __init__(self, lines: Lines) -> None:
        self._lines = lines
        self._unanswered: Counter[int] = Counter()  # Ctrl-C may have ended an earlier wait.

    def send(self, message: Message) -> None:
        """Return when every worker that is still there has acted on it. Call one at a time."""
        text = json.dumps(message).encode() + b"\n"
        for rank, line in self._lines.items():
            self._unanswered[rank] += 1
            with contextlib.suppress(OSError):
                line.sendall(text)
        for rank, line in list(self._lines.items()):
            with contextlib.suppress(OSError):
                while self._unanswered[rank] and line.recv(1):
                    self._unanswered[rank] -= 1
            if self._unanswered[rank]:
                hang_up(self._lines.pop(rank))

    def close(self) -> None:
        while self._lines:
            hang_up(self._lines.popitem()[1])


def listen(line: socket.socket, act: Callable[[Message], None], end: Callable[[], None]) -> None:
    """Act on each message, on a thread of its own, and call `end` when the chief has hung up."""

    def each() -> None:
        try:
            with contextlib.suppress(OSError, json.JSONDecodeError), line.makefile("rb") as stream:
                for text in stream:
                    act(json.loads(text))
                    line.sendall(b".")
        finally:
            hang_up(line)
            end()

    line.settimeout(None)
    threading.Thread(target=each, name="samestep-news", daemon=True).start()


def hang_up(line: socket.socket) -> None:
    """Closing would not do, since a forked child may hold the socket too."""
    with contextlib.suppress(OSError):
        line.shutdown(socket.SHUT_RDWR)
    line.close()
