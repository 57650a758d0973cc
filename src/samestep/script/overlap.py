"""Letting `fit` go on to its next batches while the devices still work on this one.

Once a step has run as usual, the same call is queued for each further batch of that shape, with
nothing looked up again. That holds until anything else uses one of its variables, which first waits
for the queue. Nothing is queued if a callback listens to batches, or off the main thread.
"""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import tensorflow as tf

from samestep.compat import fit_loops, runtime
from samestep.compat.patching import Patch
from samestep.runtime.spread import Repeat
from samestep.script.functions import Function

Outputs = list[tf.Tensor] | None

_LENGTH = 2  # So a call returns when the one before it has ended.


class Overlap:
    def __init__(self, devices: contextlib.AbstractContextManager[Any]) -> None:
        """Whoever holds `devices` may run a step."""
        self._devices = devices
        self._queue: runtime.Queue | None = None
        self._repeat: Repeat | None = None
        self._takes: Any = None  # The function and shapes of `_repeat`, as long as it holds.
        self._error: BaseException | None = None
        self._handles: set[int] = set()  # The ids of those that its step uses.
        self._late: list[Callable[[], None]] = []  # What the progress bar has yet to be told.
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
        """A progress bar is shown each queued step when the next has begun, and need not wait."""
        callbacks, late = library.callbacks, self._late

        def catch_up() -> None:
            while late:
                with contextlib.suppress(tf.errors.OpError):  # The queue raises it too.
                    late.pop()()

        def on_batch_end(stock: Any, own: Any, *args: Any, **kwargs: Any) -> None:
            if not (self._fits and _on_the_main_thread() and type(own) is callbacks.CallbackList):
                stock(own, *args, **kwargs)
                return
            catch_up()
            kinds = set(map(type, fit_loops.listeners(own)))
            self._is_allowed = kinds <= {callbacks.ProgbarLogger}
            if kinds and self.is_busy and self._is_allowed:
                late.append(functools.partial(stock, own, *args, **kwargs))
            elif kinds:  # Else Keras 3 would fetch the logs for nobody.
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
                self._takes = self._repeat and (function, shapes)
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
        self._queue, self.is_busy = self._queue or runtime.Queue(_LENGTH), True
        try:
            with self._repeat.guard(), self._queue.taking_calls():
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
            if id(handle) in self._handles:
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
