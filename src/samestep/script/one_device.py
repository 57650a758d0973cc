"""Noticing the training that the engine never sees, which runs on one device as it was written."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from samestep.compat import older_apis
from samestep.compat.patching import Patch
from samestep.script.session import Session


def patches(session: Session, is_unsaved: Callable[[], bool]) -> list[Patch]:
    """`is_unsaved` says that there is a run folder, and no `fit` that would write to it."""
    differentiated: set[int] = set()  # The first weight of each gradient in the present step.
    updates: dict[Any, bool] = {}  # Whether a session's fetch changes weights.

    def gradient(
        stock: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
    ) -> Any:
        weights = [
            x for x in tf.nest.flatten(sources) if isinstance(x, keras.Variable | tf.Variable)
        ]
        if weights and tf.executing_eagerly():
            if id(weights[0]) in differentiated or not differentiated:
                differentiated.clear()
                session.count(trains=True, spread=False)
            if not differentiated:
                session.warn_of_one_device(
                    "the step runs eagerly",
                    "To spread it, put the whole step, with its GradientTape, in a function with "
                    "@tf.function, and do not ask for `run_eagerly`.",
                )
                if is_unsaved():
                    session.warn_once(
                        "An eager loop gets no checkpoints, so a rerun trains it again."
                    )
            differentiated.add(id(weights[0]))
        return stock(tape, target, sources, *args, **kwargs)

    def note_fetches(fetches: Any) -> None:
        own = [x for x in tf.nest.flatten(fetches) if isinstance(x, tf.Operation | tf.Tensor)]
        for operation in (getattr(x, "op", x) for x in own):
            if operation not in updates:
                updates[operation] = needs_gradients(operation)
            if updates[operation]:
                session.count(trains=True, spread=False)
                session.warn_of_one_device(
                    "it trains in a TensorFlow 1 session",
                    "To spread it, write the step as a @tf.function, or use Keras's `fit`.",
                )
                break

    def session_run(stock: Any, self: Any, fetches: Any, *args: Any, **kwargs: Any) -> Any:
        note_fetches(fetches)
        return stock(self, fetches, *args, **kwargs)

    def graph_function(stock: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        note_fetches(function.updates_op)
        return stock(function, *args, **kwargs)

    older_apis.around_keras_steps_in_a_session(graph_function)
    return [(tf.GradientTape, "gradient", gradient), (tf.compat.v1.Session, "run", session_run)]


def needs_gradients(operation: tf.Operation) -> bool:
    seen, pending = set(), [operation]
    while pending:
        if (current := pending.pop()) not in seen:
            if "gradients" in current.name.rpartition("/")[0]:
                return True
            seen.add(current)
            pending += [*(tensor.op for tensor in current.inputs), *current.control_inputs]
    return False
