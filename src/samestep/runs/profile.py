"""A TensorBoard trace of a few steps, and from it the share of the all-reduces."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import tensorflow as tf

from samestep.compat import tracing
from samestep.errors import SamestepError
from samestep.runs.timing import Timing

_SECONDS = 2.0  # Traces are large, and tracing slows the steps.


class Profile:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._traced = 0.0  # Seconds of calls.
        self._running = False

    @contextlib.contextmanager
    def call(self, timing: Timing) -> Iterator[None]:
        """Wrap each call into TensorFlow that has nothing left to trace or compile."""
        if not self._running and not self._traced:
            try:
                with timing.of("aside"):
                    tf.profiler.experimental.start(str(self._folder))
            except tf.errors.OpError as error:
                raise SamestepError(f"Cannot profile: {error.message}") from None
            self._running = True
        start = time.perf_counter()
        yield
        if self._running:
            self._traced += time.perf_counter() - start
            if self._traced > _SECONDS:
                with timing.of("aside"):
                    self.close()

    def close(self) -> None:
        if self._running:
            self._running = False
            tf.profiler.experimental.stop()

    def summary(self, timing: Timing) -> str:
        total = timing.total()
        self.close()
        if not (self._traced and timing.steps):
            return "The run was too short to profile: its first steps go to tracing. Train longer."
        path = max(self._folder.rglob("*.xplane.pb"), key=lambda path: path.stat().st_mtime)
        share = min(1.0, covered(_all_reduces(path)) / self._traced)
        calls = timing.seconds["call"]
        seconds = {
            "input": timing.seconds["input"],
            "compute": calls * (1 - share),
            "all-reduce": calls * share + timing.seconds["workers"],
        }
        seconds["host"] = total - sum(seconds.values())
        lines = [f"A step takes {1000 * total / timing.steps:.1f} ms:"]
        for cause, own in seconds.items():
            lines.append(f"  {cause:10} {1000 * own / timing.steps:9.2f} ms {own / total:6.1%}")
        return "\n".join([*lines, f"The trace is in {path.parent}."])


def _all_reduces(path: Path) -> Iterator[tuple[float, float]]:
    """When each sum began and ended: NCCL's kernels on a GPU, the op itself on a CPU."""
    for name, start, end in tracing.trace_events(path.read_bytes()):
        if name.startswith("nccl") or name.endswith((":CollectiveReduceV2", ":CollectiveGatherV2")):
            yield start, end


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of their union."""
    total, reached = 0.0, -float("inf")
    for start, end in sorted(spans):
        total += max(0.0, end - max(start, reached))
        reached = max(reached, end)
    return total
