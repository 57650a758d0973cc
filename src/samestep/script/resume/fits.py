"""Following a script's calls of `fit`, in either Keras, from their start to their end."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from samestep.compat import fit_loops, models
from samestep.compat.fit_loops import Epochs
from samestep.compat.patching import Patch
from samestep.errors import SamestepError
from samestep.runs import jobs, saving
from samestep.runtime import deferred, shards
from samestep.script.resume import describing, digests, format_1, values, variables
from samestep.script.resume.catching_up import CatchingUp
from samestep.script.resume.fit import SHORT_EPOCHS, Fit
from samestep.script.resume.keeper import Call, Keeper
from samestep.script.resume.loops import Loops
from samestep.storage import files

_HOOKS = [
    f"on_{what}_{when}"
    for what in ("train", "epoch", "train_batch", "test", "test_batch")
    for when in ("begin", "end")
]
_FITS_KEPT = 3  # Of short ones, each of which goes on from the one before.


class Fits:
    """Knows the `fit` that is under way. One that a callback starts is a part of it."""

    def __init__(self, keeper: Keeper) -> None:
        self.keeper, self._loops = keeper, Loops(keeper)
        self._current: Fit | None = None
        self._catching_up: CatchingUp | None = None
        self._chain: list[int | None] = []  # The jobs; None for one whose weights must stay.
        self._last_model: Any = None

    def patches(self, library: Any, trainer: type) -> list[Patch]:
        """For one Keras, and the class that has its `fit`."""
        callback_list = library.callbacks.CallbackList
        savers = [(library.Model, "save"), (library.Model, "save_weights")]
        savers += [(module, "save_model") for module in (library.models, library.saving)]
        return [
            (trainer, "fit", self._fit),
            *((callback_list, name, functools.partial(self._hook, name)) for name in _HOOKS),
            *((owner, name, self._save) for owner, name in savers),
        ]

    def of(self, model: Any) -> Fit | None:
        fit = self._current
        is_its = fit and fit.model is model and fit.callback_list and not fit.in_a_callback
        return fit if is_its else None

    @property
    def is_under_way(self) -> bool:
        return self._current is not None

    def steer(self, make: Callable[[], Epochs]) -> Fit | None:
        """The first data that a `fit` opens is its training data."""
        if (fit := self._current) is None or fit.epochs is not None:
            return None
        fit.epochs = make()
        return fit

    def iterate(self, stock: Any, dataset: tf.data.Dataset) -> Any:
        if self._current is not None:
            self._current.iterators[id(dataset)] += 1
        return stock(dataset)

    def call(self, call: Call) -> list[tf.Tensor] | None:
        """Every call of a function that runs a model."""
        self.keeper.meet(call.function)
        if self._catching_up and self._catching_up.on_call:
            self._catching_up.on_call(call)
            return call.blank_outputs()
        return self._current.call(call) if self._current else self._loops.call(call)

    def note_eager_step(self, loss: tf.Tensor | None) -> None:
        if self._current is None:
            self._loops.note_eager_step(loss)

    def close(self) -> None:
        try:
            self._loops.close()
        finally:
            self.keeper.journal.close(self._write_model)

    def _fit(self, stock: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if self._current is not None or not tf.executing_eagerly():
            return stock(model, *args, **kwargs)
        keeper, bound = self.keeper, inspect.signature(stock).bind(model, *args, **kwargs)
        bound.apply_defaults()
        self._loops.end()
        keeper.recordings.load()
        keeper.interruption.catch_for_good()
        keeper.session.close_at_exit()
        weights = describing.weights_of(model)
        if model is not self._last_model or not any(variables.of(h).is_trained for h in weights):
            self._chain = []
        self._last_model, start = None, fit_loops.starts_at(model)
        self._current = fit = Fit(keeper, model, dict(bound.arguments))
        try:
            with fit.scope:
                history = stock(model, *args, **kwargs)
        finally:
            self._current = self._catching_up = keeper.variables.on_change = None
            if fit.first_epoch is not None:
                fit_loops.start_at(model, start)
            keeper.journal.end_job()
        self._last_model = model
        self._shorten_the_chain(fit)
        if "ipykernel" in sys.modules:  # A notebook has no end to wait for.
            self._write_model()
            keeper.journal.write_report()
        if keeper.interruption.number and keeper.journal.workers.count == 1:
            keeper.interruption.end_process()
        return history

    def _hook(self, name: str, stock: Any, callbacks: Any, *args: Any, **kwargs: Any) -> None:
        fit, call = self._current, functools.partial(stock, callbacks, *args, **kwargs)
        is_first = fit and fit.callback_list is None and fit.epochs and name == "on_train_begin"
        if fit and is_first and not fit.in_a_callback:
            self._begin(fit, callbacks, call)
        elif fit is None or callbacks is not fit.callback_list:
            call()
        elif name == "on_train_end":
            self._end(fit, functools.partial(stock, callbacks), *args, *kwargs.values())
        else:
            fit.hook(name, call, [*args, *kwargs.values()])

    def _begin(self, fit: Fit, callbacks: Any, call: Callable[[], None]) -> None:
        """BackupAndRestore and CSVLogger begin last, when it is known whether the `fit` resumes."""
        fit.callback_list, everyone = callbacks, callbacks.callbacks
        backups, loggers = fit.of_kind("BackupAndRestore"), fit.of_kind("CSVLogger")
        callbacks.callbacks = [one for one in everyone if one not in (*backups, *loggers)]
        try:
            with fit.calling_back():
                call()
        finally:
            callbacks.callbacks = everyone
        fit.prepare(callbacks)
        self._catching_up = catching_up = CatchingUp(fit)
        is_resumed = fit_loops.starts_at(fit.model) is None and (
            catching_up.try_stored_jobs() or format_1.try_stored_fits(fit, catching_up)
        )
        if not is_resumed or fit.is_logging:
            self.keeper.variables.catch_up()
        with fit.calling_back():
            for backup in backups:
                if is_resumed or catching_up.was_begun:
                    fit_loops.begin_without_restoring(backup)
                else:
                    backup.on_train_begin()
            for logger in loggers:
                with models.attributes_set(logger, append=logger.append or is_resumed):
                    logger.on_train_begin()
        if backups and not is_resumed and fit.has_other_weights():
            fit.describe()
        fit.scope.enter_context(self.keeper.interruption.held_back())

    def _end(self, fit: Fit, call: Callable[[Any], None], logs: Any = None) -> None:
        is_short = len(fit.progress.epochs) <= SHORT_EPOCHS and fit.progress.assignments is not None
        fit.can_be_dropped = is_short and fit.progress.is_over
        for handle in fit.changed.values():
            variables.of(handle).is_trained = fit.can_be_dropped
        self.keeper.variables.on_change = None
        with fit.calling_back():
            call(logs or values.decode(fit.progress.logs))

    def _save(self, stock: Any, model: Any, filepath: Any = None, *args: Any, **kwargs: Any) -> Any:
        result = stock(model, filepath, *args, **kwargs)
        if (fit := self._current) and fit.is_logging:
            fit.files.note(filepath)
        return result

    def _shorten_the_chain(self, fit: Fit) -> None:
        """In a loop of short calls of `fit`, only the last few keep their weights."""
        self._chain.append(fit.number if fit.can_be_dropped else None)
        if not (
            fit.is_logging and self.keeper.recordings.are_whole and self.keeper.session.is_chief
        ):
            return
        old, self._chain = self._chain[:-_FITS_KEPT], self._chain[-_FITS_KEPT:]
        for number in filter(None, [*old, *self._chain[-2:-1]]):
            checkpoints = jobs.StoredJob(self.keeper.journal.path, number).checkpoints
            *earlier, last = checkpoints.steps()
            stored = checkpoints.open(last) if number in old else None
            if stored and stored["variables"]:
                arrays = deferred.all_in(stored["variables"])
                own = [digests.of_array(array.read()) for array in arrays]
                checkpoints.write(last, stored | {"variables": None, "digests": own})
            for step in earlier:
                checkpoints.path(step).unlink()

    def _write_model(self) -> None:
        """The model of the last `fit`, as it is now, for `samestep export`."""
        model, path = self._last_model, self.keeper.journal.path / "model.keras"
        if model is None or not self.keeper.session.is_chief:
            return
        state = getattr(getattr(model, "optimizer", None), "variables", [])
        state = state() if callable(state) else state
        is_sharded = any(shards.spans_workers(models.storage(v).handle) for v in state)
        without = models.attributes_set(model, optimizer=None)
        try:
            with without if is_sharded else contextlib.nullcontext(), tf.device("CPU:0"):
                if isinstance(model, models.Keras3Model):
                    saving.save(model, path, for_export=True)
                else:
                    with files.atomically(path) as partial:
                        model.save(partial)
        except Exception as problem:  # A model that cannot be saved is no fault of the script's.
            if type(problem) is SamestepError:  # The disk is full.
                raise
            path.unlink(missing_ok=True)  # It would be another job's.
            cause = str(problem).strip().partition("\n")[0]
            self.keeper.session.say(f"the model was not saved: {cause}")
