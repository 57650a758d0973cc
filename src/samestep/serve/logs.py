"""The server's log. An error that keeps recurring is written once, and then only counted."""

import logging
import time

QUIET_SECONDS = 600
_REMEMBERED_MESSAGES = 256


class WithoutRepeats(logging.Filter):
    """Drops a warning or an error if the same one was written in the last `QUIET_SECONDS`."""

    def __init__(self) -> None:
        super().__init__()
        # For each message: when it was last written, and how often it was dropped since.
        self._seen: dict[tuple[str, object], tuple[float, int]] = {}

    def filter(self, record: logging.LogRecord) -> bool:
        if record.levelno < logging.WARNING:
            return True
        message, now = record.getMessage(), time.monotonic()
        # asyncio gives the details of each occurrence on the lines after the first.
        key = (message.partition("\n")[0], record.exc_info and record.exc_info[0])
        written_at, dropped = self._seen.pop(key, (now - 2 * QUIET_SECONDS, 0))
        is_due = now - written_at >= QUIET_SECONDS
        self._seen[key] = (now, 0) if is_due else (written_at, dropped + 1)
        if len(self._seen) > _REMEMBERED_MESSAGES:
            self._seen.pop(next(iter(self._seen)), None)
        if is_due and dropped:
            record.msg, record.args = f"{message} (and {dropped} more times since last logged)", ()
        return is_due


def log_to_stderr(level: int = logging.INFO) -> None:
    handler = logging.StreamHandler()
    handler.addFilter(WithoutRepeats())
    for name in ("samestep.serve", "uvicorn", "asyncio", "grpc"):
        logger = logging.getLogger(name)
        logger.addHandler(handler)
        logger.propagate = False
    logging.getLogger("samestep.serve").setLevel(level)
