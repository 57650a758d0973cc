"""The training steps of TensorFlow 1 code: the calls of a session that need gradients."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.compat import older_apis, patching
from samestep.graph.nodes import names_a_gradient
from samestep.script.tf1 import cutting
from samestep.verification.recorder import Recorder


class SessionWatcher:
    """It follows the weights, and the losses that a step fetches. Gradients stay in the graph."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._trains = recorder, functools.cache(_needs_gradients)
        self._known: set[tuple[Any, str]] = set()
        self._in_a_step = False

    def install(self) -> None:
        patching.wrap(tf.compat.v1.Session, "run", self._run)
        older_apis.around_keras_steps_in_a_session(self._keras_function)

    def _run(self, stock: Any, session: Any, fetches: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(stock, session, fetches, *args, **kwargs)
        return self._step(call, fetches, lambda: session)

    def _keras_function(self, stock: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        call = functools.partial(stock, function, *args, **kwargs)
        fetches = [function.outputs, function.updates_op]
        return self._step(call, fetches, tf.compat.v1.keras.backend.get_session)

    def _step(self, call: Callable[[], Any], fetches: Any, session: Callable[[], Any]) -> Any:
        flat = _flat(fetches)
        own = [getattr(x, "op", x) for x in flat if isinstance(x, tf.Operation | tf.Tensor)]
        if self._in_a_step or not any(map(self._trains, own)):
            return call()
        self._in_a_step = True
        try:
            self._follow_variables(session())
            self._recorder.begin()
            result = call()
            for fetch, value in zip(flat, _flat(result), strict=False):
                is_number = isinstance(value, np.floating) and isinstance(fetch, tf.Tensor)
                if is_number and self._trains_on(fetch, session().graph):
                    self._recorder.note("loss", {fetch.name: value})
            self._recorder.finish()
        finally:
            self._in_a_step = False
        return result

    def _follow_variables(self, session: Any) -> None:
        for variable in session.graph.get_collection(tf.compat.v1.GraphKeys.TRAINABLE_VARIABLES):
            if variable.dtype.is_floating and (session, variable.name) not in self._known:
                self._known.add((session, variable.name))
                self._recorder.add(
                    variable,
                    functools.partial(_read, session, variable),
                    functools.partial(_assign, session, variable),
                )

    @staticmethod
    def _trains_on(fetch: tf.Tensor, graph: tf.Graph) -> bool:
        """Whether the graph has a gradient of it, which it has not of an accuracy."""
        scope = f"/{fetch.op.name}_grad/"
        return any(scope in operation.name for operation in graph.get_operations())


def _flat(fetches: Any) -> list[Any]:
    """`tf.nest` sorts a dict's keys, and those of a MonitoredSession are its hooks."""
    if not isinstance(fetches, Mapping | list | tuple):
        return list(tf.nest.flatten(fetches))
    parts = fetches.values() if isinstance(fetches, Mapping) else fetches
    return [x for part in parts for x in _flat(part)]


def _needs_gradients(operation: tf.Operation) -> bool:
    return any(names_a_gradient(op.name) for op in cutting.needed([operation], ()))


def _read(session: Any, variable: Any) -> np.ndarray:
    return np.asarray(session.run(variable))


def _assign(session: Any, variable: Any, value: np.ndarray) -> None:
    """Through its initializer, since the graph may be closed to new operations."""
    session.run(variable.initializer, {variable.initializer.inputs[1]: value})
