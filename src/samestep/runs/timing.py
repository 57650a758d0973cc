"""Where the time of a `fit` goes."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import TypeVar

from samestep.cluster.workers import Workers

T = TypeVar("T")


class Timing:
    """Seconds by cause, after the first call. Tracing, validating and profiling are set aside."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)
        self.steps = 0
        self._start: float | None = None
        self._total: float | None = None

    def begin(self) -> None:
        self._start = self._start or time.perf_counter()

    def end_here(self) -> None:
        """Unless more steps follow. A script goes on to other work after its last."""
        self._total = self._so_far()

    @contextlib.contextmanager
    def of(self, cause: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if self._start is not None:
            self.seconds[cause] += time.perf_counter() - start

    def waiting_for(self, chunks: Iterator[T]) -> Iterator[T]:
        """The clock starts when the second chunk is asked for."""
        while True:
            with self.of("input"):
                chunk = next(chunks, None)
            if chunk is None:
                return
            yield chunk
            self.begin()

    def add_call(self, steps: int, seconds: float, *, traced: bool) -> None:
        if self._start is not None:
            self.steps += 0 if traced else steps
            self.seconds["aside" if traced else "call"] += seconds

    def total(self) -> float:
        return self._total or self._so_far()

    def _so_far(self) -> float:
        return time.perf_counter() - (self._start or 0) - self.seconds["aside"]

    def summary(self, workers: Workers) -> str:
        """Workers move in step, so the slowest is the one that waits least for the others."""
        waits = self.seconds["input"], self.seconds["workers"]
        table = workers.gather_numbers([seconds / self.total() for seconds in waits])
        text = f"Waiting for input took {table[:, 0].max():.1%} of the training time."
        if workers.count > 1:
            slowest, fastest = table[:, 1].argmin(), table[:, 1].argmax()
            text += (
                f" The slowest was {workers.name(int(slowest))}: it waited for the others "
                f"{table[slowest, 1]:.1%} of the time, worker {fastest} {table[fastest, 1]:.1%}."
            )
        return text
