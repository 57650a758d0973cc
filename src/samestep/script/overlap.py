"""Letting `fit` go on to its next batches while the devices still work on this one.

Once a step has run as usual, the same call is queued for each further batch of that shape, with
nothing looked up again. That holds until anything else uses one of its variables, which first waits
for the queue. Nothing is queued if a callback listens to batches, or off the main thread.

Short steps are queued in bursts. Python then sleeps until all of them have run, which costs it far
less than to wake up for each.
"""

import collections
import contextlib
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import tensorflow as tf

from samestep.compat import fit_loops, runtime
from samestep.compat.patching import Patch
from samestep.runtime.spread import Repeat
from samestep.script.functions import Function

Outputs = list[tf.Tensor] | None

# The limits of a burst. Its time is how late the progress bar and Ctrl-C can be.
_STEPS, _SECONDS, _BATCH_BYTES = 64, 0.2, 16 << 20


class _Burst:
    """How many steps may be in the queue at once."""

    def __init__(self, batch: list[tf.Tensor]) -> None:
        size = sum(math.prod(x.shape) * x.dtype.size for x in batch)
        self._longest = min(_STEPS, _BATCH_BYTES // max(size, 1))
        self._began = time.perf_counter()
        self.length, self.queued = 1, 0

    def start_the_next(self) -> None:
        began, self._began = self._began, time.perf_counter()
        in_time = _SECONDS * self.queued / max(self._began - began, 1e-6)
        self.length, self.queued = max(1, int(min(in_time, self._longest))), 0


class Overlap:
    def __init__(self, devices: contextlib.AbstractContextManager[Any]) -> None:
        """Whoever holds `devices` may run a step."""
        self._devices = devices
        self._queue: runtime.Queue | None = None
        self._repeat: Repeat | None = None
        self._takes: Any = None  # The function and shapes of `_repeat`, as long as it holds.
        self._error: BaseException | None = None
        self._handles: set[int] = set()  # The ids of those that its step uses.
        self._burst = _Burst([])
        # What the progress bar has yet to be told.
        self._late: collections.deque[Callable[[], None]] = collections.deque()
        self._fits = 0
        self._is_allowed = self._is_watching = self._was_disturbed = False
        self.is_busy = False  # Whether the queue may hold steps.

    @contextlib.contextmanager
    def fit(self) -> Iterator[None]:
        if not _on_the_main_thread():
            yield
            return
        self.wait()
        self._fits, self._is_allowed = self._fits + 1, False
        try:
            yield
        finally:
            self._fits, self._is_allowed = self._fits - 1, False
            try:
                self.wait()
            finally:
                self._queue = self._repeat = self._error = None
                self._handles = set()
                self._late.clear()

    def patches(self, library: ModuleType) -> list[Patch]:
        """A progress bar is shown each queued step a burst later, and so need not wait for it."""
        callbacks, late = library.callbacks, self._late

        def catch_up(behind: int = 0) -> None:
            while len(late) > behind:
                with contextlib.suppress(tf.errors.OpError):  # The queue raises it too.
                    late.popleft()()

        def on_batch_end(stock: Any, own: Any, *args: Any, **kwargs: Any) -> None:
            if not (self._fits and _on_the_main_thread() and type(own) is callbacks.CallbackList):
                stock(own, *args, **kwargs)
                return
            kinds = set(map(type, fit_loops.listeners(own)))
            self._is_allowed = kinds <= {callbacks.ProgbarLogger}
            if kinds and self.is_busy and self._is_allowed:
                late.append(functools.partial(stock, own, *args, **kwargs))
                catch_up(behind=self._burst.length)
            elif kinds:  # Else Keras 3 would fetch the logs for nobody.
                catch_up()
                stock(own, *args, **kwargs)

        def on_epoch_end(stock: Any, *args: Any, **kwargs: Any) -> None:
            if _on_the_main_thread():
                self.wait()
                catch_up()
            stock(*args, **kwargs)

        return [
            (callbacks.CallbackList, "on_train_batch_end", on_batch_end),
            (callbacks.CallbackList, "on_epoch_end", on_epoch_end),
        ]

    @property
    def is_allowed(self) -> bool:
        return self._is_allowed and _on_the_main_thread()

    def uses(self, handle: tf.Tensor) -> bool:
        """Whether the step that is queued, or was last, has this variable."""
        return id(handle) in self._handles

    def step(
        self, function: Function, shapes: Any, batch: list[tf.Tensor], usual: Callable[[], Outputs]
    ) -> Outputs:
        """The values of a queued step's outputs come later."""
        with self._devices:
            if self._takes == (function, shapes):
                return self._enqueue(batch)
        self.wait()
        self._watch_variables()
        counters = (counter.handle for counter in function.engine.counters)
        self._handles, self._was_disturbed = {*map(id, (*function.captured, *counters))}, False
        outputs = usual()
        with self._devices:
            if outputs is not None and not self._was_disturbed:
                self._repeat = function.repeat(batch)
                self._takes, self._burst = self._repeat and (function, shapes), _Burst(batch)
        return outputs

    def wait(self) -> None:
        """Until the queue is empty. A step's error is raised in `fit`, and not on other threads."""
        if self._takes or self.is_busy:
            with self._devices:
                self._takes = None
                self._finish()
        if self._error is not None and _on_the_main_thread():
            raise self._error

    def _enqueue(self, batch: list[tf.Tensor]) -> Outputs:
        assert self._repeat
        self._queue, self.is_busy = self._queue or runtime.Queue(), True
        try:
            with self._repeat.guard():
                if self._burst.queued >= self._burst.length:
                    self._queue.wait()
                    self._burst.start_the_next()
                self._burst.queued += 1
                with self._queue.taking_calls():
                    return self._repeat.call(batch)
        except BaseException as error:
            self._takes, self._error = None, error
            raise

    def _finish(self) -> None:
        if self.is_busy and self._queue and self._repeat:
            try:
                with self._repeat.guard():
                    self._queue.wait()
            except Exception as error:
                self._error = self._error or error
            self.is_busy = False

    def _watch_variables(self) -> None:
        def heard(_op: str, handle: tf.Tensor) -> None:
            if self.uses(handle):
                self._was_disturbed = True
                self.wait()

        if not self._is_watching:
            self._is_watching = True
            runtime.watch_resources(heard)
            if hasattr(os, "register_at_fork"):
                os.register_at_fork(after_in_child=self._forget)

    def _forget(self) -> None:
        """A forked data loader does not have the queue's thread."""
        self._takes, self.is_busy = None, False


def _on_the_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
