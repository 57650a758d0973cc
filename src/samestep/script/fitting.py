"""Keras's `fit`, `evaluate` and `predict` keep their own loops. Only each batch's call changes."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from samestep.compat import scripts
from samestep.compat.patching import Patch
from samestep.script import look_ahead, resuming
from samestep.script.calls import Functions
from samestep.script.functions import Function
from samestep.script.session import Session


def patches(session: Session, functions: Functions) -> list[Patch]:
    fits = resuming.Fits(session)

    def make_function(stock: Any, model: Any, step: Any) -> Callable[[Any], Any]:
        kind = "train" if step == model.train_step else "test"
        return _Steps(model, stock(model, step), kind, functions, fits)

    def predict(stock: Any, *args: Any, **kwargs: Any) -> Any:
        with functions.of_keras("predict"):
            return stock(*args, **kwargs)

    return [
        scripts.step_functions(make_function),
        *look_ahead.patches(),
        *((scripts.KerasTrainer, name, predict) for name in ("predict", "predict_on_batch")),
        *(fits.patches() if session.journal is not None else []),
    ]


class _Steps:
    """A model's `train_function` or `test_function`, which takes its batches on the host."""

    def __init__(
        self,
        model: Any,
        stock: Callable[[Any], Any],
        kind: str,
        functions: Functions,
        fits: resuming.Fits,
    ) -> None:
        self._model, self._stock, self._kind = model, stock, kind
        self._functions, self._fits = functions, fits
        # For batches of a shape that has been seen, the function that Keras chose. Choosing it
        # again takes as long as a small model's step.
        self._known: dict[Any, Function] = {}

    def __call__(self, iterator: Iterator[Any]) -> Any:
        if not tf.executing_eagerly():
            return self._stock(iterator)
        logs = self._step(look_ahead.next_batch(iterator))
        with contextlib.suppress(StopIteration):
            for _ in range(self._model.steps_per_execution - 1):
                logs = self._step(look_ahead.next_batch(iterator))
        return logs

    def _step(self, batch: Any) -> Any:
        flat = tf.nest.flatten(batch)
        plain = (
            all(isinstance(x, tf.Tensor) for x in flat) and not tf.config.functions_run_eagerly()
        )
        key = (_structure(batch), *map(scripts.shape_and_type, flat)) if plain else None
        fit = self._fits.of(self._model)
        if fit is not None and fit.skips(self._kind, batch, key):
            return {}
        known = self._known.get(key)
        if known is not None and (outputs := known(flat, known.captured)) is not None:
            logs, used = scripts.pack_outputs(known.concrete, outputs), [known]
        else:
            with self._functions.of_keras(self._kind) as calls:
                logs = self._stock(iter([batch]))
            used = [function for function, _, _ in calls.made]
            if plain and len(used) == 1:
                ((function, arguments, result),) = calls.made
                if (
                    result is logs
                    and list(map(id, arguments)) == list(map(id, flat))
                    and function.is_rewritten
                ):
                    self._known[key] = function
        if fit is not None:
            fit.stepped(self._kind, batch, logs, used)
        return logs


def _structure(batch: Any) -> Any:
    """Keras traces anew if a batch's tensors come under other names."""
    if isinstance(batch, dict):
        return tuple((name, _structure(value)) for name, value in batch.items())
    return tuple(map(_structure, batch)) if isinstance(batch, tuple | list) else None
