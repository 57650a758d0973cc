"""Keras callbacks, called as `fit` calls them, with a memory that survives a resume."""

import contextlib
import types
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

from samestep.compat import models
from samestep.errors import InputError
from samestep.runs import callback_memory
from samestep.trainer.job.building import LOSS
from samestep.trainer.job.job import keeping
from samestep.trainer.job.state import State

_WRITERS = (keras.callbacks.ModelCheckpoint, *callback_memory.DISPLAYS)
_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")
_TEST_BATCH_HOOKS = ("on_test_batch_begin", "on_test_batch_end")


class Callbacks:
    """Every worker runs them, as they may change the state; only the chief's write files."""

    def __init__(self, callbacks: Sequence[Any], state: State, *, is_chief: bool) -> None:
        self._state = state
        self._initial: callback_memory.Memories = {}
        for callback in callbacks:
            if not isinstance(callback, keras.callbacks.Callback):
                raise InputError(f"{callback!r} is not a keras.callbacks.Callback.")
            if isinstance(callback, keras.callbacks.BackupAndRestore):
                raise InputError("Pass `directory=` to the Trainer in place of BackupAndRestore.")
        self._all = {
            name: callback
            for name, callback in callback_memory.named(callbacks).items()
            if is_chief or not isinstance(callback, _WRITERS)
        }
        self.watch_batches = any(map(_watches_batches, callbacks))
        self.watch_test_batches = any(_has_hook(one, _TEST_BATCH_HOOKS) for one in callbacks)
        self._history = keras.callbacks.History()

    def __bool__(self) -> bool:
        return bool(self._all)

    def call(self, hook: str, *args: Any) -> None:
        for callback in (*self._all.values(), self._history):
            getattr(callback, hook)(*args)

    @contextlib.contextmanager
    def attached(self, params: dict[str, Any]) -> Iterator[None]:
        """Callbacks look for the optimizer and the history on the model. Neither stays there."""
        model, optimizers = self._state.model, list(self._state.optimizers.values())
        one = (
            optimizers[0] if len(optimizers) == 1 else types.SimpleNamespace(optimizers=optimizers)
        )
        own = self._state.optimizers.get(LOSS, one)
        model.stop_training = False
        with models.attributes_set(model, optimizer=own, history=self._history):
            self.call("set_model", model)
            self.call("set_params", params)
            for callback in self._all.values():
                models.settle_direction(callback, self._state.metrics)
            self.call("on_train_begin", {})
            for epoch, figures in enumerate(self._state.progress.history):
                self._history.on_epoch_end(epoch, figures)
            self._initial = callback_memory.attributes(self._all)
            callback_memory.restore(self._all, self._state.progress.callbacks)
            yield

    def reenter_epoch(self, epoch: int) -> None:
        """Tell the callbacks which epoch has been resumed, without letting them act on it twice."""
        attributes = callback_memory.attributes(self._all)
        with keeping(tf.nest.flatten(self._state.sections())):
            self.call("on_epoch_begin", epoch, {})
        callback_memory.restore(self._all, attributes)

    def remember(self) -> None:
        """Put into the state what the callbacks have learnt since training began."""
        progress = self._state.progress
        progress.callbacks = callback_memory.learnt(self._all, self._initial, progress.callbacks)


def _watches_batches(callback: Any) -> bool:
    if type(callback) is keras.callbacks.ModelCheckpoint:
        return bool(callback.save_freq != "epoch")
    return _has_hook(callback, _BATCH_HOOKS)


def _has_hook(callback: Any, hooks: Sequence[str]) -> bool:
    return any(
        getattr(getattr(callback, hook), "__func__", None)
        is not getattr(keras.callbacks.Callback, hook)
        for hook in hooks
    )
