"""Calling a script's `tf.function`s, and those that Keras makes for it, through the engine."""

import contextlib
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from samestep.cluster import topology
from samestep.compat import scripts
from samestep.script.functions import Function
from samestep.script.overlap import Overlap
from samestep.script.resume.fits import Fits
from samestep.script.resume.keeper import Call
from samestep.script.session import Session

_ATTRIBUTE = "samestep_function"


@dataclasses.dataclass
class Calls:
    """The functions that were called for one batch of Keras's `fit`, `evaluate` or `predict`."""

    kind: str  # "train", "test" or "predict".
    for_any_rows: Callable[[], Any] | None = None  # Traces Keras's step for any batch size.
    made: list[tuple[Function, list[tf.Tensor], Any]] = dataclasses.field(default_factory=list)


class Functions:
    def __init__(self, session: Session, fits: Fits | None) -> None:
        """`fits` is None for a script without a run folder."""
        self._session, self._fits = session, fits
        self._local, self._devices = threading.local(), threading.RLock()
        self.overlap = Overlap(self._devices)
        self._all: weakref.WeakSet[Function] = weakref.WeakSet()
        self.around_a_call: Callable[[], contextlib.AbstractContextManager[None]] = (
            contextlib.nullcontext
        )

    @contextlib.contextmanager
    def of_keras(self, kind: str) -> Iterator[Calls]:
        before, self._local.calls = getattr(self._local, "calls", None), Calls(kind)
        try:
            yield self._local.calls
        finally:
            self._local.calls = before

    @contextlib.contextmanager
    def untouched(self) -> Iterator[None]:
        """TensorFlow runs this thread's calls as they are."""
        before, self._local.is_untouched = getattr(self._local, "is_untouched", False), True
        try:
            yield
        finally:
            self._local.is_untouched = before

    def set_seed(self, stock: Any, *args: Any) -> None:
        """Setting the global seed makes every `tf.random` operation start its stream again."""
        stock(*args)
        for counter in (one for function in self._all for one in function.engine.counters):
            counter.assign(0)
        if self._fits is not None:
            self._fits.keeper.forget_counters()

    def run(
        self,
        function: Function,
        arguments: list[tf.Tensor],
        captured: list[tf.Tensor],
        make_call: Callable[..., Call] = Call,
    ) -> list[tf.Tensor] | None:
        """The flat outputs, or None if TensorFlow is to run the function as it is."""
        # One call at a time has the devices. A step may be waiting for data from this call.
        if not self._devices.acquire(blocking=function.trains):
            function.on_call(False)
            return None
        try:
            self.overlap.wait()
            if self._fits is None:
                return function(arguments, captured)
            return self._fits.call(make_call(function, arguments, captured))
        finally:
            self._devices.release()

    def one_fit_at_a_time(self) -> contextlib.AbstractContextManager[Any]:
        """A run folder keeps one job at a time, so calls of `fit` on other threads wait."""
        return contextlib.nullcontext() if self._fits is None else self._devices

    def _may_spread_on_a_thread(self, function: Function, calls: Calls | None) -> bool:
        """Other calls there are likely to be a data loader's."""
        if len(topology.from_environment().addresses) == 1:
            return function.trains or (calls is not None and calls.kind == "test")
        if function.trains:
            self._session.count(trains=True, spread=False)
            self._session.warn_of_one_device(
                "workers could reach the steps of several threads in different orders",
                "To spread it, train on the main thread.",
            )
        return False

    def call(
        self, stock: Any, concrete: Any, arguments: list[tf.Tensor], captured: list[tf.Tensor]
    ) -> Any:
        # TensorFlow's own threads are a pipeline's, or run the py_function of a step under way.
        thread = threading.current_thread()
        if not tf.executing_eagerly() or thread.name.startswith("Dummy-"):
            return stock(concrete, arguments, captured)
        if getattr(self._local, "is_untouched", False):
            return stock(concrete, arguments, captured)
        calls: Calls | None = getattr(self._local, "calls", None)
        if not hasattr(concrete, _ATTRIBUTE):
            setattr(
                concrete,
                _ATTRIBUTE,
                Function.of(self._session, concrete, arguments, calls.kind if calls else None),
            )
        function: Function | None = getattr(concrete, _ATTRIBUTE)
        if function is None or scripts.is_taped([*arguments, *captured], concrete.variables):
            return stock(concrete, arguments, captured)
        if not (thread is threading.main_thread() or self._may_spread_on_a_thread(function, calls)):
            return stock(concrete, arguments, captured)
        self._all.add(function)
        function.for_any_rows = calls.for_any_rows if calls else None
        try:
            with self.around_a_call():
                outputs = self.run(function, arguments, captured)
        finally:
            function.for_any_rows = None
        result = (
            stock(concrete, arguments, captured)
            if outputs is None
            else scripts.pack_outputs(concrete, outputs)
        )
        if calls is not None:
            calls.made.append((function, arguments, result))
        return result
