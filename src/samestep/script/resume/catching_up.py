"""Finding the stored job that a `fit` is, and going on from its checkpoint.

All of it happens before Keras's first epoch. Nothing is restored until the step's graph and the
data have been compared, so a `fit` that turns out to be another job starts as if nothing had been.
"""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from samestep.compat import fit_loops, models, pipelines, runtime
from samestep.compat.fit_loops import Execution
from samestep.errors import InputError, SamestepWarning
from samestep.runs import jobs
from samestep.runs.checkpoints import DAMAGE, Snapshot
from samestep.runtime import copies, deferred
from samestep.script.journal import Description
from samestep.script.resume import digests, keeper, python_state, values, variables
from samestep.script.resume.fit import Fit, Progress, learning_rate
from samestep.script.resume.keeper import Call

# A script that loads its own checkpoint and passes `initial_epoch` changes these.
_OF_OWN_RESUMING = ("weights", "optimizer_state", "initial_epoch", "optimizer.learning_rate")


class Differs(Exception):
    """The message says how this `fit` differs from the stored job."""


class CatchingUp:
    def __init__(self, fit: Fit) -> None:
        self._fit, self._keeper, self._journal = fit, fit.keeper, fit.journal
        self.on_call: Any = None  # While the step is only to be traced, it hears of its calls.
        self.was_begun = False  # An earlier process began this job, and left no checkpoint.

    def try_stored_jobs(self) -> bool:
        fit, others = self._fit, self._journal.unused("fit")
        fit.why_anew = lambda: self._keeper.say_why_anew("this `fit`", fit.description, others)
        for number, theirs in others:
            differing = [path for path, *_ in keeper.differences(theirs, fit.description)]
            is_own = fit.description["initial_epoch"] > theirs["initial_epoch"]
            is_own &= fit.description["epochs"] == theirs["epochs"]
            if differing and not (is_own and set(differing) <= set(_OF_OWN_RESUMING)):
                continue
            stored = self._journal.from_chief(functools.partial(self._checkpoint, number, theirs))
            if not differing and not stored:
                self.was_begun |= stored is not None
                text = (
                    f"job {number} has no checkpoint for this `fit`, which trains from its start."
                )
                fit.why_anew = functools.partial(self._keeper.session.say, text)
            if not stored or (differing and not self._is_own_resuming(theirs, stored)):
                continue
            try:
                with self.undone_if_it_differs():
                    self._require_same(theirs, stored, whole=not differing)
            except Differs as problem:
                if problem.args:
                    text = f"this `fit` trains anew. It is like job {number}, but {problem}."
                    fit.why_anew = functools.partial(self._keeper.session.say, text)
                continue
            self._go_on(number, theirs, stored)
            return True
        return False

    @contextlib.contextmanager
    def undone_if_it_differs(self) -> Iterator[None]:
        """All workers come to the same verdict."""
        fit, problem = self._fit, None
        try:
            yield
        except Differs as found:
            problem = found
        if self._keeper.agree(problem is not None)[0]:
            fit.feed.go_back()
            fit.calls = []
            if fit.is_untraced:  # The first epoch's callbacks may change what is traced.
                fit.model.make_train_function(force=True)
            raise problem or Differs("another worker's data or step is not the same")

    def trace(self, shapes: Sequence[Any]) -> Call:
        """Have Keras trace the step for a batch of these shapes, without running it."""
        fit = self._fit
        assert fit.epochs
        calls: list[Call] = []
        try:
            self.on_call = calls.append
            fit.model.train_function.step(self._blank(shapes), fit.epochs.dataset.element_spec)
        except Exception as error:  # The step is traced again in earnest, and may fail then.
            raise Differs("its step does not take the same batches") from error
        finally:
            self.on_call = None
        if not calls:
            raise Differs("its step is not traced")
        return calls[-1]

    def _blank(self, shapes: Sequence[Any]) -> Any:
        assert self._fit.epochs
        spec = self._fit.epochs.dataset.element_spec
        parts = [
            tf.constant(shape["values"], part.dtype)
            if isinstance(shape, dict)
            else tf.zeros(shape, part.dtype)
            for part, shape in zip(
                tf.nest.flatten(spec, expand_composites=True), shapes, strict=True
            )
        ]
        return tf.nest.pack_sequence_as(spec, parts, expand_composites=True)

    def _checkpoint(self, number: int, theirs: Description) -> Snapshot | None:
        """The newest, unless that is past this `fit`'s end. Empty, if the job has none."""
        checkpoints = jobs.StoredJob(self._journal.path, number).checkpoints
        epochs = self._fit.arguments["epochs"] - theirs["initial_epoch"]
        try:
            newest = checkpoints.newest()
        except InputError as damage:
            warnings.warn(
                f"{damage}".partition(". Restore")[0] + ".", SamestepWarning, stacklevel=1
            )
            return None
        if newest is None:
            return {}
        if len(newest["epochs"]) <= epochs:
            return newest if newest["variables"] or _is_finished(newest, epochs) else None
        for step in checkpoints.steps()[:-1]:
            with contextlib.suppress(*DAMAGE):
                if len((one := checkpoints.open(step))["epochs"]) == epochs and one["is_over"]:
                    return one
        return None

    def _is_own_resuming(self, theirs: Description, stored: Snapshot) -> bool:
        """Whether the script has loaded the weights that this job had at that epoch.

        Then the job's checkpoint is used, which also has the state that the script's own lacks.
        """
        fit = self._fit
        done = stored["epochs"][: len(stored["epochs"]) - (not stored["is_over"])]
        at = fit.description["initial_epoch"] - theirs["initial_epoch"]
        if at > len(done) or not stored["variables"] or fit.feed.epochs.has_own_length:
            return False
        weights = [v for v in map(models.storage, fit.model.weights) if hasattr(v, "handle")]
        rates = done[at - 1]["rate"], (theirs["optimizer"] or {}).get("learning_rate")
        return (
            done[at - 1]["weights"] == copies.digest(weights) and learning_rate(fit.model) in rates
        )

    def _require_same(self, theirs: Description, stored: Snapshot, *, whole: bool) -> None:
        fit, traces = self._fit, stored["traces"]
        if any("should_prune" in code.read for code, _ in fit.state.first.code):
            raise Differs("a callback reports each epoch to a search, which must hear of them all")
        if whole and (name := fit.state.other_start(stored["python"])):
            raise Differs(f"`{name}`, which its callbacks change, starts from another value")
        if path := fit.files.overwritten(stored["files"]):
            raise Differs(f"{path}, which it saved, has been overwritten")
        if not stored["variables"]:
            fit.feed.stay()
        if stored["steers_input"] and not fit.feed.can_go_back:
            raise Differs("its callbacks change an input that cannot be put back")
        if not traces:
            with contextlib.suppress(ValueError, TypeError):  # What is not built is found missing.
                fit_loops.build(fit.model, self._blank(theirs["shapes"]))
        step = fit.describe_step(self.trace(theirs["shapes"]) if traces else None)
        if any(step[name] != theirs[name] for name in (["graph", "captured"][: 1 + whole])):
            raise Differs  # The difference is named at the first step.
        if stored["is_remade"]:
            put_back = fit.state.remember()
            fit.state.restore({k: v for k, v in stored["python"].items() if k.startswith("model/")})
            fit.model.make_train_function(force=True)
        try:
            fit.calls = [self.trace(one["shapes"]) for one in traces]
        finally:
            if stored["is_remade"]:
                put_back()
                fit.is_untraced = True
        if [call.graph for call in fit.calls] != [one["graph"] for one in traces]:
            raise Differs("its step is traced otherwise for later batches")
        self._handles(stored)
        self._before_reading = python_state.marks(fit.state.look())
        if problem := fit.feed.difference(stored["epochs"], dict(stored["openings"])):
            raise Differs(problem)

    def _handles(self, stored: Snapshot) -> list[tf.Tensor | None]:
        """None for a variable of a callback that has been taken out."""
        fit = self._fit
        if "keras.random" in stored["names"]:
            models.global_seed_generator()
        named = fit.names(fit.state.look())
        handles = [named.get(name) for name in stored["names"]]
        arrays = [x for part in (stored["variables"] or {}).values() for x in part]
        for name, handle, array in zip(stored["names"], handles, arrays, strict=False):
            root = name.partition("/")[0]
            if handle is None and root in stored["callbacks"] and root not in fit.callbacks:
                continue
            spec = handle is not None and runtime.variable_spec(handle)
            if not (spec and spec.is_compatible_with(tf.TensorSpec(array.shape, array.dtype))):
                raise Differs(f"its variable {name} was made while it trained, or is another")
        return handles

    def _go_on(self, number: int, theirs: Description, stored: Snapshot) -> None:
        fit, handles, epochs = self._fit, self._handles(stored), stored["epochs"]
        is_finished = _is_finished(stored, fit.arguments["epochs"] - theirs["initial_epoch"])
        steps, named = sum(epoch["batches"] for epoch in epochs), fit.names(fit.state.look())
        if stored["variables"]:
            arrays = [*stored["variables"]["model"], *stored["variables"]["other"]]
            for handle, array in zip(handles, arrays, strict=True):
                value = array.read()
                if handle is not None:
                    self._keeper.variables.assign(handle, value)
        else:
            self._leave_out_steps(stored, handles, named)
        for one in stored["counters"]:
            if one["variable"] in named:
                self._keeper.restore_counters(one["graph"], named[one["variable"]], one["values"])
        self._restore_python(stored)
        fit.files.restore(stored["files"], is_finished=is_finished)
        own = {f.name: deferred.read_all(stored[f.name]) for f in dataclasses.fields(Progress)}
        fit.progress = Progress(**own)
        fit.progress.assignments = stored["assignments"] and [
            [step, named[name], deferred.read_all(value)]
            for step, name, value in stored["assignments"]
            if name in named
        ]
        last = fit.feed.go_on(epochs, dict(stored["openings"]), stored["is_over"])
        fit.description, fit.number = theirs, number
        go_on_at(fit, theirs["initial_epoch"] + len(epochs), last, stored["stopped"])
        if is_finished:
            self._keeper.session.say(
                f"job {number}, a `fit` of {len(epochs):,} epoch{'s' * (len(epochs) > 1)}, is "
                "finished, and is not trained again."
            )
            self._journal.skip(number, steps)
        else:
            self._keeper.session.say(f"job {number}, a `fit`, is resuming from step {steps:,}.")
            self._journal.resume(number, steps)
            fit.is_logging = True

    def _restore_python(self, stored: Snapshot) -> None:
        fit, found = self._fit, self._fit.state.look()
        # An input that reads ahead was further on than the checkpoint. Reading it has set it right.
        is_still = stored["is_over"] and stored["epochs"][-1]["ended"]
        is_still &= not fit.feed.epochs.is_one_pass and fit.feed.can_go_back
        now = {} if is_still else python_state.marks(found)
        of_input = {slot for slot, mark in now.items() if self._before_reading.get(slot) != mark}
        for callback in fit.callbacks.values():  # Keras would, at the first epoch's end.
            models.settle_direction(callback, fit.model.metrics)
        fit.state.restore(stored["python"], of_input)
        shuffles = {id(stage) for stage in fit.feed.stages if pipelines.is_random(stage)}
        for path, (count, in_last_epoch) in stored["iterators"].items():
            if (dataset := found.datasets.get(path)) is not None:
                own = {id(one) for one in pipelines.stages(dataset) if pipelines.is_random(one)}
                for _ in range((in_last_epoch if own & shuffles else count) if own else 0):
                    iter(dataset)
                fit.iterators[id(dataset)] = count

    def _leave_out_steps(
        self, stored: Snapshot, handles: Sequence[tf.Tensor | None], named: dict[str, tf.Tensor]
    ) -> None:
        """For a `fit` whose weights were dropped, since later ones went on from them."""
        fit, own = self._fit, self._keeper.variables
        assert fit.epochs
        pending = list(stored["assignments"])

        def assign_before(step: float) -> None:
            while pending and pending[0][0] <= step:
                _, name, value = pending.pop(0)
                own.assign(named[name], values.decode(value))

        def leave_out(call: Call) -> None:
            own.leave_out(call.run, call.arguments, call.read, call.written, digests.of(id(call)))

        self.on_call = leave_out
        try:
            for step, batch in enumerate(fit.feed.batches_read()):
                assign_before(step)
                fit.model.train_function.step(batch, fit.epochs.dataset.element_spec)
        finally:
            self.on_call = None
        assign_before(float("inf"))
        for handle, digest in zip(handles, stored["digests"], strict=True):
            if handle is not None:
                variables.of(handle).version = digest


def go_on_at(fit: Fit, next_epoch: int, last_step: int, is_stopped: bool) -> None:
    """Steer Keras's loop to the place that `fit.progress` has reached."""
    fit.model.stop_training = is_stopped
    if fit.progress.is_over:
        fit.first_epoch = max(next_epoch, fit.arguments["epochs"]) if is_stopped else next_epoch
    else:
        fit.first_epoch = next_epoch - 1
        fit.repeat = Execution(last_step, 1, None)
        metrics = [models.storage(v) for metric in fit.model.metrics for v in metric.variables]
        fit.after_repeat = [(v.handle, v.read_value()) for v in metrics]
    fit_loops.start_at(fit.model, fit.first_epoch)


def _is_finished(stored: Snapshot, epochs: int) -> bool:
    return bool(stored["is_over"] and (stored["stopped"] or len(stored["epochs"]) == epochs))
