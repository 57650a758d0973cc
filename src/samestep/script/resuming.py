"""Checkpoints of a script's calls of `fit`, and going on from them when the script runs again.

The script runs from its first line. In a `fit` that has a checkpoint, Keras's loop reads the
batches as it did before, so that shuffles and generators come to the same state, but the steps and
the callbacks are left out. At the checkpoint's place, the variables and what the callbacks had
learnt are restored, and training goes on.
"""

import functools
import inspect
import time
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from samestep import callers
from samestep.compat import models, runtime, scripts
from samestep.compat.patching import Patch
from samestep.errors import InputError
from samestep.runs import callback_memory
from samestep.runtime import copies, deferred, shards
from samestep.runtime.deferred import Deferred
from samestep.script.functions import Function, checksum
from samestep.script.session import Session

_SECONDS_BETWEEN_CHECKPOINTS = 600  # One is also written at the end of each epoch.
_STEPS_BETWEEN_LOOKS = 20  # At the clock, about which workers have to agree.
_HOOKS = [
    f"on_{what}_{when}"
    for what in ("train", "epoch", "train_batch", "test", "test_batch")
    for when in ("begin", "end")
]


class Fits:
    """Knows the `fit` that is under way. One that a callback starts is no part of the run."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._current: Fit | None = None

    def of(self, model: Any) -> "Fit | None":
        return (
            self._current
            if self._current and self._current.model is model and not self._current.in_a_callback
            else None
        )

    def patches(self) -> list[Patch]:
        hooks = [
            (keras.callbacks.CallbackList, h, functools.partial(self._hook, h)) for h in _HOOKS
        ]
        return [(scripts.KerasTrainer, "fit", self._fit), *hooks]

    def _fit(self, stock: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if self._current is not None:
            return stock(model, *args, **kwargs)
        epochs = inspect.signature(stock).bind(model, *args, **kwargs).arguments.get("epochs", 1)
        self._current = Fit(self._session, model, epochs)
        try:
            return stock(model, *args, **kwargs)
        finally:
            self._current = None

    def _hook(self, name: str, stock: Any, callbacks: Any, *args: Any, **kwargs: Any) -> None:
        call = functools.partial(stock, callbacks, *args, **kwargs)
        if (fit := self.of(callbacks.model)) is None:
            call()
        else:
            fit.hook(name, call, callbacks.callbacks, [*args, *kwargs.values()])


class Fit:
    def __init__(self, session: Session, model: keras.Model, epochs: int) -> None:
        assert session.journal
        self._session, self._journal, self.model = session, session.journal, model
        self._epochs, self._epoch = epochs, 0
        self._stored = self._journal.begin_fit()  # None once the loop has caught up with it.
        self._callbacks: dict[str, Any] = {}
        self._initial: callback_memory.Memories = {}
        self._memories: callback_memory.Memories = {}
        self._functions: dict[Function, None] = {}  # Of its steps, in the order of their first use.
        self._shapes: set[Any] = set()
        self._place = [0, 0]  # Steps done in this `fit`, and epochs that have ended.
        self._last_batch: Any = None
        self._saved_step = 0  # Of the newest checkpoint, counted within this `fit`.
        self._final: Any = None  # The variables with which an earlier process ended this `fit`.
        self._saved_at = time.monotonic()
        self.in_a_callback = False
        if self._stored is None:
            self._journal.go_on_from_here()

    def skips(self, kind: str, batch: Any, shape: Any) -> bool:
        """The first batch of each shape is run even so, since that builds and traces the model."""
        if self._stored is None or (kind, shape) not in self._shapes:
            self._shapes.add((kind, shape))
            return False
        if kind == "train":
            self._count(batch, {})
        return True

    def stepped(self, kind: str, batch: Any, logs: Any, functions: Sequence[Function]) -> None:
        self._functions |= dict.fromkeys(functions)
        if kind == "train":
            self._count(batch, logs)

    def hook(self, name: str, call: Any, callbacks: Sequence[Any], arguments: list[Any]) -> None:
        replaying = self._stored is not None
        if name == "on_train_begin":
            self._callbacks = callback_memory.named(callbacks)
            for callback in callbacks if replaying else ():
                if isinstance(callback, keras.callbacks.CSVLogger):
                    callback.append = True
        elif name == "on_epoch_begin":
            self._epoch = arguments[0]
        elif name == "on_train_end" and replaying:
            raise self._changed("this `fit` ends before the step that was saved")
        if not replaying or name == "on_train_begin":
            self.in_a_callback = True
            try:
                call()
            finally:
                self.in_a_callback = False

        if name == "on_train_begin":
            self._initial = callback_memory.attributes(self._callbacks)
        elif name in ("on_epoch_end", "on_train_batch_end"):
            self._place[1] += name == "on_epoch_end"
            if self._stored is not None:
                self._catch_up(self._stored)
            elif name == "on_epoch_end":
                self._journal.add_to_step(arguments[-1] if len(arguments) > 1 else {})
                self._save()
            elif self._is_overdue():
                self._save()
        elif name == "on_train_end":
            self._end()

    def _count(self, batch: Any, logs: Any) -> None:
        self._place[0] += 1
        self._last_batch = batch
        facts: dict[str, float] = {"epoch": self._epoch + 1}
        if self._stored is None and (optimizer := getattr(self.model, "optimizer", None)):
            facts["learning_rate"] = float(optimizer.learning_rate)
        shape = tf.nest.flatten(batch)[0].shape
        self._journal.step(logs, shape[0] if len(shape) else None, **facts)

    def _is_overdue(self) -> bool:
        if self._place[0] % _STEPS_BETWEEN_LOOKS:
            return False
        late = time.monotonic() - self._saved_at > _SECONDS_BETWEEN_CHECKPOINTS
        return bool(self._session.placement.mesh.workers.gather_numbers([late]).any())

    def _variables(self) -> list[tf.Tensor]:
        """The handles of the model's and optimizers' variables, and of all that steps change."""
        model = self.model
        optimizers = [x for x in vars(model).values() if isinstance(x, keras.Optimizer)]
        own = [
            *model.variables,
            *model.metrics_variables,
            *(v for x in optimizers for v in x.variables),
        ]
        handles = [
            *(models.storage(v).handle for v in own),
            *(h for f in self._functions for h in f.handles),
        ]
        return list({id(handle): handle for handle in handles}.values())

    def _values(self) -> list[Deferred]:
        frozen = {id(models.storage(v).handle) for v in self.model.non_trainable_weights}
        return [shards.deferred_value(one, frozen=id(one) in frozen) for one in self._variables()]

    def _snapshot(self) -> dict[str, Any]:
        self._memories = callback_memory.learnt(self._callbacks, self._initial, self._memories)
        return {
            "place": list(self._place),
            "batch": checksum(self._last_batch),
            "stopped": bool(self.model.stop_training),
            "variables": self._values(),
            "callbacks": self._memories,
        }

    def _save(self) -> None:
        self._write(self._snapshot())
        self._saved_step = self._place[0]

    def _write(self, snapshot: dict[str, Any], *, adding: bool = False) -> None:
        weights = list(map(models.storage, self.model.weights))
        digest = copies.common_digest(self._session.placement.mesh, weights, self._journal.steps)
        self._journal.checkpoint(snapshot, digest, adding=adding)
        self._saved_at = time.monotonic()

    def _catch_up(self, stored: dict[str, Any]) -> None:
        if self._place[0] > stored["place"][0]:
            raise self._changed("its epochs have another length")
        if self._place != stored["place"]:
            return
        self._assign(stored["variables"])
        for callback in self._callbacks.values():  # Keras would, at the first epoch's end.
            models.settle_direction(callback, self.model.metrics)
        self._memories = deferred.read_all(stored["callbacks"])
        callback_memory.restore(self._callbacks, self._memories)
        self.model.stop_training = stored["stopped"]
        self._stored, self._saved_step = None, self._place[0]
        if stored.get("final") is not None and (
            stored["stopped"] or stored["epochs"] == self._epochs
        ):
            self._final = stored["final"]
            return
        self._journal.go_on_from_here()
        self._session.say_once("resuming", f"resuming from step {self._journal.steps:,}.")
        if checksum(self._last_batch) != stored["batch"]:
            callers.warn(
                "The data does not come in the order that it had before, so this run will differ "
                "from one that was never stopped. Seed what shuffles or augments it."
            )

    def _end(self) -> None:
        """Keep what the optimizer's moving average and the callbacks have made of the weights."""
        if self._final is not None:
            self._assign(self._final)
        elif self._place[0]:
            if self._saved_step != self._place[0]:
                self._save()
            self._write({"final": self._values(), "epochs": self._epochs}, adding=True)
            self._journal.write_report()

    def _assign(self, values: Sequence[Deferred]) -> None:
        handles = self._variables()
        specs = list(map(runtime.variable_spec, handles))
        if len(values) != len(specs) or not all(
            spec.is_compatible_with(tf.TensorSpec(v.shape, v.dtype))
            for spec, v in zip(specs, values, strict=True)
            if spec
        ):
            raise self._changed("its model or optimizer has other variables")
        for handle, value in zip(handles, values, strict=True):
            tf.raw_ops.AssignVariableOp(resource=handle, value=value.read())

    def _changed(self, how: str) -> InputError:
        return InputError(
            f"The run folder holds a checkpoint of another script: {how}. Put the script back as "
            "it was to resume it, or use another folder."
        )
