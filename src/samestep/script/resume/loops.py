"""Resuming a loop of the script's own, over `train_on_batch` or a `@tf.function`.

The loop itself runs again. A call whose graph, arguments and variables are those of a recorded call
is left out, and returns what it returned then.
"""

import functools
import time
import weakref
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from samestep.compat import checking, runtime, scripts
from samestep.graph.operations import TABLE
from samestep.runs import jobs, log
from samestep.runs.checkpoints import Snapshot
from samestep.runs.run_folder import SECONDS_BETWEEN_CHECKPOINTS
from samestep.runtime import copies, deferred, shards
from samestep.script.functions import Function
from samestep.script.resume import digests, recordings, variables
from samestep.script.resume.keeper import Call, Keeper
from samestep.script.resume.recordings import Recorded

_TIME_FOR_CHECKPOINTS = 0.02  # As a share of the loop's.
_LEAST_SECONDS = 5
_MOST_ENTRIES_OF_A_COUNTER = 4096  # Or of a metric's variable.
_OWN_CHECKPOINTS = "Save and restore it with a tf.train.CheckpointManager."
_TABLE_WRITES = ("LookupTableInsertV2", "LookupTableRemoveV2")


@dataclass(frozen=True)
class _Facts:
    """Of a function."""

    digest: str
    obstacle: str | None  # Why its result does not follow from its arguments and variables.


class Loops:
    """Knows the loop that is under way. One on other variables is another job."""

    def __init__(self, keeper: Keeper) -> None:
        self._keeper = keeper
        self._facts: weakref.WeakKeyDictionary[Function, _Facts] = weakref.WeakKeyDictionary()
        self._current: Loop | None = None
        self._eager_losses: list[float | None] = []  # Of the steps that no log has yet.
        self._between_jobs: dict[int, tf.Tensor] = {}  # What calls outside any loop have written.

    def call(self, call: Call) -> list[tf.Tensor] | None:
        keeper, function = self._keeper, call.function
        if not (function.trains or any(variables.of(h).is_trained for h in call.read)):
            return keeper.execute(call)
        with keeper.interruption.held_back():
            if (facts := self._facts.get(function)) is None:
                facts = _Facts(digests.of(call.graph, call.constants()), _obstacle(call))
                self._facts[function] = facts
                if function.trains and self._current and not self._current.shares_with(call):
                    self.end()
            if function.trains and self._current is None:
                keeper.recordings.load()
                self._current = Loop(keeper, call)
            return self._call(call, facts, self._current)

    def note_eager_step(self, loss: tf.Tensor | None) -> None:
        """Such a step is computed in every run. It is logged with the next one that is replayed."""
        self._eager_losses.append(None if loss is None else float(loss))

    def _log_eager_steps(self) -> None:
        losses, self._eager_losses = self._eager_losses, []
        for loss in losses:
            self._keeper.journal.step({} if loss is None else {"loss": loss})

    def close(self) -> None:
        if self._current and self._current.is_training:
            self._log_eager_steps()
        self.end()

    def end(self) -> None:
        loop, self._current = self._current, None
        if loop is not None:
            loop.end()
        self._record_counters()

    def _record_counters(self) -> None:
        """No checkpoint has those that only `evaluate` changes. Without them, a rerun would have
        to repeat every `fit` whose weights were dropped.
        """
        written, self._between_jobs = self._between_jobs.values(), {}
        self._keeper.variables.read(
            handle
            for handle in written
            if not variables.of(handle).is_stale
            and (copies.read(handle).shape.num_elements() or 0) <= _MOST_ENTRIES_OF_A_COUNTER
        )

    def _call(self, call: Call, facts: _Facts, loop: "Loop | None") -> list[tf.Tensor] | None:
        keeper, function, key = self._keeper, call.function, None
        trained = loop if function.trains else None
        if trained and facts.obstacle:
            trained.give_up(
                f"A rerun will train this loop again, because {facts.obstacle}. {_OWN_CHECKPOINTS}"
            )
        if not facts.obstacle and not (loop and loop.has_given_up):
            versions = list(map(keeper.variables.version, call.read))
            key = digests.of(facts.digest, digests.of_batch(call.arguments), versions)
        found = keeper.recordings.find(key) if key else None
        if function.engine.placement.mesh.workers.count > 1 and keeper.agree(not found)[0]:
            found = None
        if loop is not None:
            loop.owns(call)
        if key and found:
            keeper.variables.leave_out(call.run, call.arguments, call.read, call.written, key)
            call.arguments = []  # They have been put by, and are not to stay in memory.
            if trained:
                self._eager_losses.clear()
                trained.follow(found)
            return found.tensors()
        if trained:
            trained.train()
            self._log_eager_steps()
        if trained or any(variables.of(handle).is_stale for handle in call.read):
            keeper.variables.catch_up()
        if key is None:
            keeper.variables.read(call.read)
        outputs = keeper.execute(call, key)
        if key and outputs is not None:
            step = keeper.journal.steps + function.trains
            keeper.recordings.record(key, step, functools.partial(call.to_record, outputs))
            if loop is None:
                self._between_jobs.update((id(handle), handle) for handle in call.written)
        if trained:
            trained.stepped(call, outputs)
        return outputs


class Loop:
    has_given_up = False

    def __init__(self, keeper: Keeper, first: Call) -> None:
        self._keeper, self._journal = keeper, keeper.journal
        self._handles: dict[int, tf.Tensor] = {}  # Of all that its calls write.
        self._known: set[int] = set()  # The functions of those calls.
        self._weights = _weights(first)
        # Any checkpoint of the script's own holds this one, and so shows where it was taken.
        self._largest = max(
            self._weights, key=lambda h: copies.read(h).shape.num_elements() or 0, default=None
        )
        self._start = self._largest is not None and keeper.variables.version(self._largest)
        self._description = {
            "kind": "loop",
            "graph": first.graph,
            "weights": digests.of(list(map(keeper.variables.version, self._weights))),
            "captured": digests.of(
                first.constants(), list(map(keeper.variables.version, first.read))
            ),
            "data": digests.of(digests.of_batch(first.arguments)),
            **keeper.place(self._weights),
        }
        self._followed: Recorded | None = None  # The last step that was left out.
        self._saved_step, self._read_at = 0, 0
        self.is_training = False
        self._saved_at, self._seconds = time.monotonic(), float(_LEAST_SECONDS)

    def shares_with(self, call: Call) -> bool:
        return any(id(handle) in self._handles for handle in call.read)

    def owns(self, call: Call) -> None:
        self._handles.update((id(handle), handle) for handle in call.written)

    def follow(self, recorded: Recorded) -> None:
        if self.is_training:  # It has come back to what is stored, as after a changed evaluation.
            self._journal.end_job()
            self.is_training, self._followed = False, None
        if self._followed is None or self._followed.job != recorded.job:
            job = jobs.StoredJob(self._journal.path, recorded.job)
            stored = self._journal.from_chief(job.checkpoints.newest)
            if self._journal.workers.count > 1:  # From now on, one may read without the others.
                stored = deferred.held(stored)
            values = [*stored["variables"]["model"], *stored["variables"]["other"]]
            self._keeper.values = dict(zip(stored["versions"], values, strict=True))
            self._saved_step = stored["step"]
        self._followed = recorded
        self._journal.steps = recorded.step

    def train(self) -> None:
        """Before a step that is really computed."""
        if self.is_training:
            return
        keeper, journal, last = self._keeper, self._journal, self._followed
        self.is_training, keeper.on_read = True, self._on_read
        if last is None:
            keeper.say_why_anew("this loop", self._description, journal.unused("loop"))
            journal.begin(self._description, goes_on_after=self._steps_before_start)
        elif last.step == self._saved_step:
            keeper.session.say(f"job {last.job}, a loop, is resuming from step {last.step:,}.")
            journal.resume(last.job, last.step)
        else:
            keeper.session.say(
                f"this loop trains anew from step {last.step + 1:,}, where its batch or its "
                f"settings differ from those of job {last.job}."
            )
            earlier = jobs.StoredJob(journal.path, last.job).log
            journal.begin(
                self._description,
                first_lines=lambda: log.read(earlier)[: last.step],
                steps=last.step,
                replacing=last.job,
            )
            self._saved_step = 0
        keeper.variables.catch_up()
        keeper.values = {}

    def stepped(self, call: Call, outputs: list[tf.Tensor] | None) -> None:
        keeper, journal = self._keeper, self._journal
        if outputs is None:
            self.give_up(f"A rerun will train this loop again from here on. {_OWN_CHECKPOINTS}")
        result = scripts.pack_outputs(call.function.concrete, outputs) if outputs else {}
        with keeper.variables.unwatched():
            journal.step(result, None, **keeper.norms.of(call.captured))
        is_due = (
            journal.steps.bit_count() == 1
            or time.monotonic() - self._saved_at > self._seconds
            or keeper.recordings.should_be_saved
        )
        is_due, is_interrupted, is_full = keeper.agree(
            is_due, bool(keeper.interruption.number), not keeper.recordings.are_whole
        )
        if is_full:
            self.give_up(
                f"A rerun will train this loop again from step {self._saved_step + 1:,}, because "
                f"the weights and results that it reads between steps have passed the "
                f"{recordings.MOST_BYTES >> 30} GiB that are kept of them. {_OWN_CHECKPOINTS}"
            )
        if (is_due or is_interrupted) and not self.has_given_up:
            self._save()
        if is_interrupted:
            keeper.interruption.end_process()
        if journal.workers.count > 1:  # They must all stop at the same step.
            keeper.interruption.expect_a_step()

    def give_up(self, why: str) -> None:
        if not self.has_given_up:
            self.has_given_up = True
            self._keeper.session.warn_once(why)

    def end(self) -> None:
        keeper, last = self._keeper, self._followed
        keeper.on_read = None
        if self.is_training:
            is_shared = any(map(shards.spans_workers, self._handles.values()))
            if self._journal.steps > self._saved_step and not (self.has_given_up or is_shared):
                self._save(alone=True)
            self._journal.end_job()
        elif last is not None:
            keeper.session.say(f"job {last.job}, a loop, had done these {last.step:,} steps.")
            self._journal.skip(last.job, last.step)
        keeper.recordings.take_new(0)  # No checkpoint of this loop follows them.
        if not keeper.session.is_closing:
            keeper.variables.catch_up()
        keeper.values = {}
        for handle in self._handles.values():  # The next job knows them by their values.
            state = variables.of(handle)
            state.version, state.is_trained, state.before_call = None, False, None

    def _save(self, *, alone: bool = False) -> None:
        keeper, start = self._keeper, time.monotonic()
        weights = {id(handle) for handle in self._weights}
        own = [h for h in self._handles.values() if variables.of(h).is_trained]
        model, other = ([h for h in own if (id(h) in weights) == is_it] for is_it in (True, False))
        snapshot: Snapshot = {
            "step": self._journal.steps,
            "versions": list(map(keeper.variables.version, [*model, *other])),
            "variables": {
                "model": list(map(shards.deferred_value, model)),
                "other": list(map(shards.deferred_value, other)),
            },
        }
        with keeper.variables.unwatched():
            self._journal.checkpoint(
                snapshot, keeper.recordings.take_new(snapshot["step"]), alone=alone
            )
        self._saved_step, self._saved_at = self._journal.steps, time.monotonic()
        seconds = (self._saved_at - start) / _TIME_FOR_CHECKPOINTS
        self._seconds = min(max(seconds, _LEAST_SECONDS), SECONDS_BETWEEN_CHECKPOINTS)

    def _on_read(self, handle: tf.Tensor) -> None:
        if handle is self._largest and self._read_at != self._journal.steps:
            self._read_at = self._journal.steps
            self._journal.flush_log(
                read_sha256=digests.of_array(self._keeper.variables.value(handle))
            )

    def _steps_before_start(self, records: list[dict[str, Any]]) -> int | None:
        saved = [record["step"] for record in records if record.get("read_sha256") == self._start]
        return max(saved, default=None)


def _weights(call: Call) -> list[tf.Tensor]:
    """The trainable variables that it writes, in the order in which they were made."""
    known = checking.variables(call.function.concrete)
    trainable = {id(getattr(v, "handle", None)) for v in known if v.trainable}
    own = [handle for handle in call.written if id(handle) in trainable]
    return sorted(own, key=lambda handle: variables.of(handle).serial)


def _obstacle(call: Call) -> str | None:
    for operation in digests.operations(call.function.concrete.graph):
        entry = TABLE.get(operation.type)
        if (entry and entry.role == "iterator") or runtime.makes_a_dataset(operation.type):
            return "it reads its batches from an iterator"
        if digests.calls_python(operation):
            return "it calls Python"
        if operation.type in _TABLE_WRITES:
            return "it changes a lookup table"
    if any(x.dtype in (tf.resource, tf.variant) for x in call.arguments):
        return "it is passed a variable or an iterator"
    if any(copies.of(handle).volatile for handle in call.written):
        return "its input pipeline uses a variable that it changes"
    return None
