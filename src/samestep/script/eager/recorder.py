"""Taking over the eager operations of a training step, from its first tape to its last update.

Python runs the step as ever, but operations on the weights are only written down. They run when the
step ends, or earlier if the script reads one of their results, so it always gets its own meaning.
"""

import contextlib
import functools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from samestep.compat import eager, models, patching, pending, runtime, scripts
from samestep.compat.pending import Pending
from samestep.graph import operations
from samestep.graph.operations import Operation
from samestep.script.eager import forms
from samestep.script.eager.forms import Form
from samestep.script.eager.replays import Replays, Step
from samestep.script.eager.trace import Trace

_MOST_ENTRIES = 100_000


class Recorder:
    def __init__(self, replays: Replays) -> None:
        self._replays, self._forms = replays, forms.Forms()
        self._step: Step | None = None  # The one that is under way.
        self._trace = Trace(self.flush)
        self._thread: int | None = None  # Whose operations are taken over at this moment.
        self._lock = threading.RLock()
        self._depth = 0  # Of the tapes, gradients and optimizers that the step is inside.
        self._in_gradient = self._intercepts = False

    def install(self) -> None:
        patching.install(
            [
                (tf.GradientTape, "__enter__", self._enter_tape),
                (tf.GradientTape, "__exit__", self._leave_tape),
                (tf.GradientTape, "gradient", self._gradient),
                eager.constants_of_pending_tensors(),
                eager.lengths_of_pending_tensors(),
            ]
        )
        models.patch_optimizers(("apply", self._update), ("apply_gradients", self._update))

    def is_recording(self) -> bool:
        return self._thread == threading.get_ident() and tf.executing_eagerly()

    def may_fuse_norms(self) -> bool:
        return self.is_recording() and self._replays.may_fuse_norms

    def flush(self) -> None:
        """Run what has been put off."""
        with self._lock:
            trace, thread = self._trace, self._thread
            if not trace.entries:
                return
            assert self._step
            self._trace, self._thread = Trace(self.flush), None
            try:
                with tf.init_scope(), eager.unseen_by_tapes():
                    self._replays.run(trace, self._step)
            finally:
                self._thread = thread

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Around a traced function that the engine runs, whose own operations are not recorded."""
        if (thread := self._thread) != threading.get_ident():
            yield
            return
        self.flush()
        self._thread = None
        try:
            yield
        finally:
            self._thread = thread

    def end_step(self) -> None:
        try:
            self.flush()
        finally:
            step, self._step, self._thread = self._step, None, None
        if step is not None:
            self._replays.finish(step)

    # Where a step begins and ends.

    def _enter_tape(self, stock: Any, tape: tf.GradientTape) -> Any:
        if _is_eager_on_the_main_thread():
            if not self._depth:
                self.end_step()
                self._step = self._replays.begin()
                if self._step.is_recorded:
                    self._intercept()
                    self._thread = threading.get_ident()
            self._depth += 1
        return stock(tape)

    def _leave_tape(self, stock: Any, tape: tf.GradientTape, *error: Any) -> None:
        stock(tape, *error)
        if _is_eager_on_the_main_thread():
            self._depth = max(0, self._depth - 1)
            self._end_if_updated()

    def _gradient(
        self, stock: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not tf.executing_eagerly():
            return stock(tape, target, sources, *args, **kwargs)
        given = list(map(models.storage, tf.nest.flatten(sources)))
        if threading.current_thread() is not threading.main_thread():
            if any(isinstance(x, tf.Variable) for x in given):
                self._replays.note_step_on_a_thread()
            return stock(tape, target, sources, *args, **kwargs)
        before, self._in_gradient = self._in_gradient, True
        try:
            with self._inside():
                result = stock(tape, target, sources, *args, **kwargs)
        finally:
            self._in_gradient = before
        if step := self._step:
            pairs = zip(given, tf.nest.flatten(result), strict=False)
            weights = [x for x, found in pairs if isinstance(x, tf.Variable) and found is not None]
            step.note_gradient(target, weights)
            self._end_if_updated()
        return result

    def _update(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        if not _is_eager_on_the_main_thread():
            return stock(*args, **kwargs)
        with self._inside():
            result = stock(*args, **kwargs)
        self._end_if_updated()
        return result

    @contextlib.contextmanager
    def _inside(self) -> Iterator[None]:
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def _end_if_updated(self) -> None:
        step = self._step
        if step and step.is_recorded and step.weights and not (self._depth or step.to_update):
            self.end_step()

    # Each operation.

    def _intercept(self) -> None:
        if not self._intercepts:
            self._intercepts = True
            runtime.intercept(self._quick, self._slow, first=True)

    def _quick(self, stock: Any, context: Any, op: str, name: Any, *arguments: Any) -> Any:
        if self._thread is None or self._thread != threading.get_ident():
            return stock(context, op, name, *arguments)
        types, matters = _inputs_of(op)
        given = arguments[: len(types)]
        if any(isinstance(x, eager.BaseResourceVariable) for x in given):
            if _takes_its_type_from_a_variable(types, given):  # The slow way would not convert it.
                self.flush()
                return stock(context, op, name, *arguments)
            matters = True
        if matters:
            raise eager.TakeTheSlowWay
        return stock(context, op, name, *arguments)  # Given a pending tensor, it raises the same.

    def _slow(
        self, stock: Any, context: Any, device: str, op: Any, inputs: Any, attrs: Any, count: int
    ) -> Any:
        if self._thread is None or self._thread != threading.get_ident():
            return stock(context, device, op, pending.computed(inputs), attrs, count)
        name, step, trace = tf.compat.as_str(op), self._step, self._trace
        assert step
        entry = operations.of(name) if runtime.op_definition(name) else None
        if entry and entry.cost and not self._depth:  # The script has gone on to something else.
            self.end_step()
            return stock(context, device, op, pending.computed(inputs), attrs, count)
        handles = [x for x in inputs if x.dtype is tf.resource]
        follows = Pending in map(type, inputs)
        if follows and entry and entry.role == "shape":
            return _of_shapes(name, inputs, attrs)
        inputs = [x.computed() if type(x) is Pending and not trace.has(x) else x for x in inputs]
        must_wait = Pending in map(type, inputs) or any(map(trace.uses, handles))
        form = None
        if follows or must_wait or (entry and _begins_work(entry, handles)):
            form = self._forms.of(name, device, inputs, attrs)
            step.is_new |= form is not None and form.results is None
        if form and not step.is_new and forms.may_wait(form, inputs):
            outputs = trace.add(form, inputs, self._in_gradient)
        else:
            if must_wait or _may_use_any_variable(entry, handles):
                self.flush()
            if self._depth and (not entry or entry.cost):
                step.note_whole(name if entry else None)
            outputs = stock(context, device, op, pending.computed(inputs), attrs, count)
            if form and step.is_new:
                outputs = _learn(form, outputs or [])
        if step.to_update and handles and not count:
            step.to_update.difference_update(map(id, handles))
            self._end_if_updated()
        if len(trace.entries) > _MOST_ENTRIES:
            self.flush()
        return outputs


def _is_eager_on_the_main_thread() -> bool:
    return tf.executing_eagerly() and threading.current_thread() is threading.main_thread()


@functools.cache
def _inputs_of(op: str) -> tuple[list[str], bool]:
    """The name of each input's type, and whether it matters even with no pending input."""
    arguments, entry = runtime.op_definition(op).input_arg, operations.of(op)
    takes_a_resource = any(argument.type == forms.RESOURCE for argument in arguments)
    matters = takes_a_resource or entry.effect == "python" or _begins_work(entry, [])
    return [argument.type_attr for argument in arguments], matters


def _takes_its_type_from_a_variable(types: Sequence[str], given: Sequence[Any]) -> bool:
    """As the 2 does in `tf.multiply(2, variable)`."""
    pairs = list(zip(types, given, strict=True))
    of_variables = {kind for kind, x in pairs if isinstance(x, eager.BaseResourceVariable)}
    return any(kind in of_variables and not tf.is_tensor(x) for kind, x in pairs)


def _begins_work(entry: Operation, handles: Sequence[tf.Tensor]) -> bool:
    """Counters and seeds are left out, so that Python can read them in the middle of a step."""
    if handles:
        return entry.effect == "reads" and eager.holds_floats(handles[0])
    return bool(entry.cost or entry.axes == "skipping_random")


def _may_use_any_variable(entry: Operation | None, handles: Sequence[tf.Tensor]) -> bool:
    """As a function may, or an iterator's pipeline."""
    return not entry or entry.effect == "python" or not all(map(eager.is_variable, handles))


def _learn(form: Form, outputs: list[tf.Tensor]) -> list[tf.Tensor]:
    """The outputs pass for pending ones, so that the operations which follow are seen too."""
    form.results = list(map(scripts.shape_and_type, outputs))
    if not all(x.dtype.is_numeric or x.dtype.is_bool for x in outputs):
        return outputs
    known = [Pending(kind, 0, lambda: None) for kind in form.results]
    for tensor, value in zip(known, outputs, strict=True):
        tensor.value = value
    return known


def _of_shapes(op: str, inputs: Sequence[tf.Tensor], attrs: Sequence[Any]) -> list[tf.Tensor]:
    dtype = tf.as_dtype(dict(zip(attrs[::2], attrs[1::2], strict=True)).get("out_type", tf.int32))
    measure: Any = {"Size": math.prod, "Rank": len}.get(op, list)
    return [tf.constant(measure(scripts.shape_and_type(x)[0]), dtype) for x in inputs]
