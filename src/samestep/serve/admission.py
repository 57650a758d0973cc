"""The limits on the requests, and the bytes of requests and replies, that the server holds."""

import contextlib
from collections.abc import Iterator

from samestep.serve.config import Settings
from samestep.serve.status import Code, RequestError

HELD_BODIES = 8
"""All requests together may hold this many times `max_body_bytes`, and their replies this many
times `max_reply_bytes`."""

SMALL_BYTES = 1 << 16
"""A request or a reply up to this size is admitted even while large ones use up those bytes."""


class Admission:
    """Counts for both protocols together. Only the event loop's thread may use it."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._requests = 0
        self._bytes = 0
        self._reply_bytes = 0

    @contextlib.contextmanager
    def request(self, size: int) -> Iterator[None]:
        """Count a request that has arrived whole, of `size` bytes, until the block ends.

        A request that is still arriving counts only by its bytes, so that clients which send
        slowly cannot take the places of the others.
        """
        if self._requests >= self._settings.max_queued_requests:
            raise _busy(f"{self._requests} requests (--max_queued_requests)")
        self._requests += 1
        self.add_bytes(size)
        try:
            self.check_bytes(size)
            yield
        finally:
            self._requests -= 1
            self.add_bytes(-size)

    @contextlib.contextmanager
    def reply(self, size: int) -> Iterator[None]:
        """Count a reply of `size` bytes that waits to be encoded or read, until the block ends."""
        room = HELD_BODIES * self._settings.max_reply_bytes - self._reply_bytes
        if size > max(room, SMALL_BYTES):
            raise _busy(f"{HELD_BODIES} times --max_reply_bytes")
        self._reply_bytes += size
        try:
            yield
        finally:
            self._reply_bytes -= size

    def add_bytes(self, count: int) -> None:
        self._bytes += count

    def check_bytes(self, size: int) -> None:
        """Refuse a request whose `size` bytes, already added, do not fit."""
        if size > SMALL_BYTES and self._bytes > HELD_BODIES * self._settings.max_body_bytes:
            raise _busy(f"{HELD_BODIES} times --max_body_bytes")


def _busy(held: str) -> RequestError:
    return RequestError(
        f"The server already holds its limit of {held}. Try again.", Code.UNAVAILABLE
    )
