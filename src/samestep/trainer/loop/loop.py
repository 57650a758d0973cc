"""The outer loop of `fit`: plain Python between calls into TensorFlow."""

import contextlib
import itertools
import math
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from samestep.data.feeds import Batch
from samestep.data.shards import Chunk
from samestep.data.sources import Rows
from samestep.errors import SamestepError, SamestepWarning
from samestep.runs.log import unused_name
from samestep.runs.profile import Profile
from samestep.runs.signals import Interruption
from samestep.runs.timing import Timing
from samestep.trainer.job.batches import cast_floats, weigh_classes
from samestep.trainer.job.building import LOSS
from samestep.trainer.job.job import Job
from samestep.trainer.job.steps import Report, Steps
from samestep.trainer.loop import diagnosis
from samestep.trainer.loop.callbacks import Callbacks
from samestep.trainer.loop.chunks import Chunks, has_strings
from samestep.trainer.loop.display import Display, format_figures
from samestep.trainer.loop.figures import with_metrics
from samestep.trainer.loop.goal import Goal, has_reached
from samestep.trainer.loop.inference import Inference
from samestep.trainer.loop.recorder import Recorder

_STUCK_STEPS = 10  # This many skipped in a row, with no smaller loss scale to try, end the run.


@dataclass(kw_only=True)
class Loop:
    job: Job
    goal: Goal
    steps: Steps
    chunks: Chunks
    inference: Inference
    callbacks: Callbacks
    recorder: Recorder
    profile: Profile | None
    verbose: bool

    def __post_init__(self) -> None:
        self._state, self._progress = self.job.state, self.job.state.progress
        self._display = Display(self.goal.total_steps, enabled=self.verbose)
        self._timing, self._interruption = Timing(), Interruption()
        self._last_batch: Batch | None = None
        self.passed_over = False  # The run was already beyond this `fit`.

    def run(self) -> list[dict[str, Any]]:
        """Train up to the target, and return each epoch's figures since the run began."""
        progress, goal = self._progress, self.goal
        ended_at = next((at for *target, at in progress.finished if target == goal.target), None)
        to_do = (
            ended_at is None
            and not has_reached(progress, goal.target)
            and not goal.pauses_at(progress)
        )
        if to_do:
            self._prepare()
        # A `fit` that an earlier process finished and went on from must not end a second time.
        elif ended_at != progress.step and not has_reached(progress, goal.target, exactly=True):
            self.passed_over = True
            return self._history()
        params = {"epochs": goal.epochs, "steps": goal.feed.batches_per_epoch, "verbose": 0}
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._display)
            stack.enter_context(self.recorder.opened())
            if self.profile:
                stack.callback(self.profile.close)
            stack.enter_context(self.job.step.compiled())
            stack.enter_context(self.callbacks.attached(params))
            if self.recorder.keeps_checkpoints:
                stack.enter_context(self._interruption.caught())
            self.steps.refresh()
            if to_do:
                self._train()
            elif progress.step:
                self._display.say(f"This run is already at step {progress.step}.")
            if to_do and goal.pauses_at(progress) and not self._over():
                self._display.say(f"Paused at step {progress.step}.")
                return self._history()
            history = self._history(validate=True)
            self._finish(history[-1] if history else {})
        return history

    def _prepare(self) -> None:
        progress, state = self._progress, self._state
        with self.job.scope():
            unfrozen = state.train_only(self.job.trainable())
        ended = [target for *target, at in progress.finished if at == progress.step]
        if unfrozen or any(not has_reached(progress, target) for target in ended):
            progress.callbacks = {}  # A new phase: after unfreezing, or after an early stop.
        state.final = None
        # The whole length, and not what is left of it, so that a resumed run chooses alike.
        self.steps.expect(self.goal.total_steps)
        if progress.step:
            self._display.say(f"Resuming from step {progress.step}.")

    def _finish(self, logs: dict[str, Any]) -> None:
        """Let the optimizers and callbacks set the final weights, and keep those with the run."""
        state, step = self._state, self._progress.step
        before = state.model_digest() if self.recorder.keeps_checkpoints and step else None
        for name, variables in state.trained.items() if step else ():
            state.optimizers[name].finalize_variable_values(variables)
        self.callbacks.call("on_train_end", logs)
        if state.final is not None:  # This `fit` has ended before, and its result stands.
            state.assign_final()
        elif before and any(self.job.workers.gather(state.model_digest() != before)):
            state.hold_final()
            self.recorder.add_final_weights()

    def _train(self) -> None:
        progress, job, start = self._progress, self.job, self._progress.step
        every, skipped = job.options.checkpoint_every, progress.skipped_steps
        if progress.position and self.callbacks:
            self.callbacks.reenter_epoch(progress.epoch)

        def due(step: int) -> bool:
            return every is not None and step % every == 0

        def prepare(rows: Rows) -> Rows:
            job.check(rows)
            rows = weigh_classes(rows, self.goal.class_weight) if self.goal.class_weight else rows
            return cast_floats(rows, job.options.dtype)

        chunks = self.chunks.of(
            self._batches(),
            prepare,
            has_strings=has_strings(job.example),
            cut_after=lambda count: self.callbacks.watch_batches or due(start + count),
        )
        interrupted = False
        with contextlib.closing(chunks):
            for chunk in self._timing.waiting_for(chunks):
                wishes = self._interruption.number, self._state.model.stop_training
                with self._timing.of("workers"):
                    interrupted, stopped, overdue = self.chunks.agree(
                        chunk, *map(bool, wishes), self.recorder.overdue()
                    )
                if stopped:
                    self._state.model.stop_training = True
                    if progress.position:  # As in Keras, the epoch that is cut short still ends.
                        self._end_epoch()
                if interrupted or stopped:
                    break
                if overdue:
                    self._checkpoint()
                self._run(chunk)
                if chunk.batches[-1].ends_epoch:
                    self._end_epoch()
                elif due(progress.step):
                    self._checkpoint()

        if progress.stuck_steps and progress.stuck_steps >= progress.step:
            raise self._not_finite()  # Too short a run to reach the limit, but it never trained.
        if progress.step > start:
            self._checkpoint(last=True)
        if progress.skipped_steps > skipped:
            self._display.say(f"{progress.skipped_steps} step(s) were skipped as not finite.")
        for reason in self.steps.unchecked:
            self._display.say(f"The step was not checked against one device, because {reason}.")
        self._display.say(self._timing.summary(job.workers))
        if self.profile:
            print(self.profile.summary(self._timing), file=sys.stderr)
        if interrupted or (self._interruption.number and job.workers.count == 1):
            self._display.say(f"Saved step {progress.step}. Run the same command again to resume.")
            self._interruption.end_process()

    def _batches(self) -> Iterator[Batch]:
        progress = self._progress
        epochs = itertools.count(progress.epoch)
        start, expected = progress.position, progress.last_batch

        def remaining() -> Iterator[Batch]:
            nonlocal start
            for epoch in itertools.takewhile(lambda e: e != self.goal.epochs, epochs):
                batches = self.goal.feed.batches(epoch, max(start - 1, 0))
                if start and getattr(next(batches, None), "digest", "") != expected:
                    warnings.warn(
                        "The Dataset does not repeat the order that it had, so the rest of this "
                        "epoch may repeat or miss rows. Give its `shuffle` a `seed`.",
                        SamestepWarning,
                        stacklevel=2,
                    )
                yield from batches
                start = 0

        ends = [
            end - progress.step
            for end in (self.goal.steps, self.goal.stop_after)
            if end is not None
        ]
        return itertools.islice(remaining(), min(ends, default=None))

    def _run(self, chunk: Chunk) -> None:
        progress, watched = self._progress, self.callbacks.watch_batches
        if progress.position == 0:
            self.job.reset_metrics()
            self.callbacks.call("on_epoch_begin", progress.epoch, {})
        if watched:
            self.callbacks.call("on_train_batch_begin", progress.position, {})

        profile = self.profile if self.profile and self.steps.has_traced(chunk, "train") else None
        with profile.call(self._timing) if profile else contextlib.nullcontext():
            report = self.steps.run(chunk, progress.step, "train")
        self.chunks.learn(chunk, report)
        self._timing.add_call(len(chunk.batches), report.seconds, traced=report.traced)
        lines = [self._count(batch, report, i) for i, batch in enumerate(chunk.batches)]
        self.recorder.steps(chunk, lines, report.seconds)
        self._display.advance(progress.step, chunk.rows * len(chunk.batches), self._running())
        if progress.stuck_steps >= _STUCK_STEPS:
            raise self._not_finite()
        if watched:
            logs = with_metrics(self.job, self._running())
            if not report.notes["loss_is_finite"][-1]:  # So that TerminateOnNaN sees it.
                logs[LOSS] = math.nan
            self.callbacks.call("on_train_batch_end", progress.position - 1, logs)

    def _count(self, batch: Batch, report: Report, i: int) -> tuple[dict[str, Any], dict[str, Any]]:
        """Take one step into the progress. Return what the log says of it: facts, and losses."""
        progress, rows, state = self._progress, len(batch.indices), self._state
        losses = {name: float(values[i]) for name, values in report.figures.items()}
        notes = {name: float(values[i]) for name, values in report.notes.items()}
        applied, finite, scale = map(notes.pop, ("applied", "loss_is_finite", "loss_scale"))
        if LOSS not in losses and not self.job.step.gives_running_means:
            losses = {LOSS: sum(losses[name] for name in state.optimizers), **losses}
        progress.step, progress.position = progress.step + 1, progress.position + 1
        progress.last_batch = batch.digest
        facts: dict[str, Any] = {"step": progress.step, "epoch": progress.epoch + 1, **notes}
        if state.loss_scale.growth_steps:
            facts["loss_scale"] = scale
        if finite:  # As in Keras, a loss counts even if its scaled gradients have overflowed.
            progress.rows += rows
            for name, loss in losses.items():
                total = progress.totals.get(name, 0.0) + loss * rows
                running = self.job.step.gives_running_means
                progress.totals[name] = loss * progress.rows if running else total
        if applied:
            progress.stuck_steps = 0
            return facts, losses
        progress.skipped_steps += 1
        progress.stuck_steps += not (finite and state.loss_scale.can_fall(scale))
        self._last_batch = batch
        return facts | {"skipped": True}, losses

    def _running(self) -> dict[str, Any]:
        progress = self._progress
        means = {name: total / progress.rows for name, total in progress.totals.items()}
        figures: dict[str, Any] = means or {LOSS: math.nan}
        if progress.skipped_steps or self._state.loss_scale.growth_steps:
            figures["skipped_steps"] = progress.skipped_steps
        return figures

    def _figures(self, *, validate: bool) -> dict[str, Any]:
        figures, goal = with_metrics(self.job, self._running()), self.goal
        if validate and goal.validation is not None:
            with self._timing.of("aside"):
                self.callbacks.call("on_test_begin", {})
                results = self.inference.evaluate(
                    goal.validation, goal.validation_steps, self.callbacks
                )
                self.callbacks.call("on_test_end", results)
            for name, value in results.items():
                if (key := f"val_{name}") in figures:  # A figure of the user's has that name.
                    figures[unused_name(key, figures)] = figures[key]
                figures[key] = value
        return figures

    def _end_epoch(self) -> None:
        progress = self._progress
        if self.recorder.keeps_checkpoints and self.callbacks:
            self._state.digest()  # Now, before a callback's assignment hides a replica's fault.
        figures = self._figures(validate=True)
        self.callbacks.call("on_epoch_end", progress.epoch, figures)
        figures = {name: np.asarray(value).tolist() for name, value in figures.items()}
        progress.history.append(figures)
        progress.epoch += 1
        progress.position, progress.rows, progress.totals = 0, 0, {}
        self.recorder.epoch(figures)
        of = f"/{self.goal.epochs}" if self.goal.epochs else ""
        line = f"epoch {progress.epoch}{of}  {format_figures(figures)}  {self._display.pace()}"
        self._display.say(line.rstrip())
        self._checkpoint()

    def _checkpoint(self, *, last: bool = False) -> None:
        progress = self._progress
        if self._over() and [*self.goal.target, progress.step] not in progress.finished:
            progress.finished.append([*self.goal.target, progress.step])
        self.callbacks.remember()
        if last or (self.recorder.keeps_checkpoints and not progress.stuck_steps):
            self.recorder.checkpoint(last=last)

    def _history(self, *, validate: bool = False) -> list[dict[str, Any]]:
        """An epoch that is only partly done is reported too, but is not yet part of the state."""
        partial = [self._figures(validate=validate)] if self._progress.position else []
        return [*self._progress.history, *partial]

    def _over(self) -> bool:
        return has_reached(self._progress, self.goal.target) or bool(
            self._state.model.stop_training
        )

    def _not_finite(self) -> SamestepError:
        progress = self._progress
        place = diagnosis.first_bad_place(self.job, self._last_batch) if self._last_batch else ""
        kept = " and the last checkpoint is kept" if self.recorder.keeps_checkpoints else ""
        return SamestepError(
            f"The loss or its gradients have not been finite since step "
            f"{progress.step - progress.stuck_steps + 1}; stopped at step {progress.step}. {place} "
            f"Those steps were not applied{kept}. Check the data, or lower the learning rate."
        )
