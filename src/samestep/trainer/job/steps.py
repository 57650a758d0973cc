"""The Trainer's compiled programs. One call trains or tests on several batches, or predicts one."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from samestep import callers
from samestep.compat import checking, models
from samestep.data.shards import Chunk
from samestep.errors import InputError, SamestepError
from samestep.graph import reading
from samestep.graph.nodes import CannotSplit
from samestep.partition.rewrite import Input
from samestep.runs import environment
from samestep.runtime import spread, tuning
from samestep.runtime.checking import first_call, reports
from samestep.runtime.checking.first_call import Verdict
from samestep.runtime.room import Room
from samestep.runtime.spread import Program, Spread
from samestep.trainer.job import checks
from samestep.trainer.job.batches import call_model
from samestep.trainer.job.job import Job
from samestep.trainer.step import tracing
from samestep.trainer.step.update import Outcome, Update


class Report(NamedTuple):
    """What a call tells the host. Each array has an entry for each step."""

    figures: dict[str, np.ndarray]  # The losses, and whatever else the step returns.
    notes: dict[str, np.ndarray]  # Of the update: "applied", "loss_scale", rates and norms.
    seconds: float
    traced: bool  # Whether the call had to trace and compile first.


_Names = tuple[list[str], list[str]]  # Of the figures, and of the notes.


class _Traced(NamedTuple):
    engine: Spread
    room: Room
    concrete: reading.Concrete
    specs: Any  # Of the rows.
    names: _Names
    verdicts: list[Verdict]  # That of its first call, once it has been checked.


class Steps:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._traced: dict[str, list[_Traced]] = {}  # For "train", "test" and "predict".
        self._traced_for: Any = None
        self._longest: float = 0
        self.expect(0)

    def expect(self, steps: int | None) -> None:
        """Choose the compilers for a run of this length, unless a longer one has come before."""
        options = self._job.options
        self._longest = max(self._longest, math.inf if steps is None else steps)
        self.tuning = tuning.choose(
            self._job.placement,
            jit_compile=options.jit_compile,
            steps=self._longest,
            float64=options.precision == "float64",
        )

    def refresh(self) -> None:
        """Trace anew if the user has frozen a layer, or replaced an optimizer or its schedule."""
        state = self._job.state
        frozen = [layer.trainable for layer in models.layers_of(state.model)]
        optimizers = list(state.optimizers.values())
        rates = [models.learning_rate_source(optimizer) for optimizer in optimizers]
        trained = [id(v) for v in tf.nest.flatten(state.trained)]
        key = frozen, trained, list(map(id, optimizers + rates)), self.tuning
        if self._traced_for is None or key != self._traced_for[0]:
            self._traced_for = key, optimizers, rates  # Held, so that their ids stay theirs.
            self._traced = {}

    def has_traced(self, chunk: Chunk, mode: str) -> bool:
        return self._find(chunk, mode) is not None

    def run(self, chunk: Chunk, first_step: int, mode: str) -> Report:
        """`mode` is "train" or "test"."""
        start, new = time.perf_counter(), not self.has_traced(chunk, mode)
        traced, (table,) = self._call(chunk, first_step, mode)
        columns = iter(table.numpy().T)
        figures, notes = ({name: next(columns) for name in names} for names in traced.names)
        return Report(figures, notes, time.perf_counter() - start, new)

    def predict(self, chunk: Chunk, step: int) -> Any:
        traced, outputs = self._call(chunk, step, "predict")
        return tf.nest.pack_sequence_as(traced.concrete.structured_outputs, outputs, True)

    def _call(self, chunk: Chunk, step: int, mode: str) -> tuple[_Traced, list[tf.Tensor]]:
        traced = self._find(chunk, mode) or self._trace(chunk, mode)
        return traced, self._execute(traced, tf.constant(step, tf.int64), chunk)

    def _execute(self, traced: _Traced, number: tf.Tensor, chunk: Chunk) -> list[tf.Tensor]:
        captured, whole, engine = traced.concrete.captured_inputs, chunk.is_whole, traced.engine
        columns = list(zip(*map(tf.nest.flatten, chunk.parts), strict=True))

        def inputs(*, in_slices: bool) -> tuple[Input, ...]:
            return Input(), *[Input(1, in_slices)] * len(columns), *map(spread.describe, captured)

        def given() -> list[Any]:
            return [number, *(parts[0] if whole else list(parts) for parts in columns), *captured]

        def run(program: Program) -> list[tf.Tensor]:
            if not traced.verdicts and first_call.is_wanted(self._job.options.verify):
                self._check(traced, program, number, columns, chunk)
            if traced.verdicts and traced.verdicts[0].kind == "different":
                rows = checks.joined(columns, engine.placement, whole)
                return checking.call_as_it_is(traced.concrete, [number, *rows, *captured])
            return program(given(), chunk.rows)

        try:
            hows = inputs(in_slices=not whole)
            prepare = functools.partial(engine.program, hows, chunk.rows)
            with _explaining_memory():
                return traced.room.call(prepare, run, given(), chunk.rows)
        except CannotSplit as error:
            message = f"The step cannot be split over devices, because {error}."
            if engine.placement.mesh.workers.count > 1 or engine.placement.parts > 1:
                raise InputError(
                    f"{message} Change that part of the model, or train on one worker, without "
                    "micro_batches and virtual_devices."
                ) from None
            callers.warn(f"{message} It runs on one device.", error.operation)
        program = engine.program(inputs(in_slices=False), chunk.rows, on_one_device=True)
        return program([number, *(tf.concat(parts, 1) for parts in columns), *captured], chunk.rows)

    def _check(
        self, traced: _Traced, program: Program, number: tf.Tensor, columns: Any, chunk: Chunk
    ) -> None:
        verdict = checks.check(
            traced.engine, traced.concrete, number, columns, chunk.rows, chunk.is_whole
        )
        traced.verdicts.append(verdict)
        if verdict.kind == "different":
            versions = environment.arithmetic(on_gpus=program.placement.mesh.on_gpus)
            callers.warn(reports.warning(verdict, program, versions), verdict.operation)

    @property
    def unchecked(self) -> list[str]:
        """Why the steps that could not be checked were not."""
        verdicts = (v for own in self._traced.values() for one in own for v in one.verdicts)
        return list(dict.fromkeys(v.reason for v in verdicts if v.kind == "not checked"))

    def _find(self, chunk: Chunk, mode: str) -> _Traced | None:
        tensors = tf.nest.flatten(chunk.parts[0])
        for traced in self._traced.get(mode, []):
            specs = tf.nest.flatten(traced.specs)
            if len(specs) == len(tensors) and all(
                map(tf.TensorSpec.is_compatible_with, specs, tensors)
            ):
                return traced
        return None

    def _trace(self, chunk: Chunk, mode: str) -> _Traced:
        """The numbers of steps and rows are left open, so uneven batches need no second trace."""
        job, known = self._job, self._traced.setdefault(mode, [])
        specs = tf.nest.map_structure(
            lambda x: tf.TensorSpec([None, None, *x.shape[2:]], x.dtype), chunk.parts[0]
        )
        if known and chunk.batches[0].is_padded:  # Its batches may all have other lengths.
            specs = tf.nest.map_structure(
                lambda a, b: a.most_specific_common_supertype([b]) or a, specs, known[-1].specs
            )
        of_one_step = tf.nest.map_structure(lambda s: tf.TensorSpec(s.shape[1:], s.dtype), specs)
        number, placement = tf.TensorSpec([], tf.int64), job.placement
        names: _Names = [], []
        with job.scope():
            if mode == "predict":
                concrete, placement = (
                    job.tracer.trace(self._predict, number, specs),
                    job.own_placement,
                )
            else:
                step, names = (
                    self._training_step(of_one_step)
                    if mode == "train"
                    else self._test_step(of_one_step)
                )
                concrete = job.tracer.trace(
                    lambda first, rows: _each_step(step, first, rows), number, specs
                )
        engine = Spread(concrete, placement, self.tuning)
        known.append(_Traced(engine, Room(engine, job.budget), concrete, specs, names, []))
        return known[-1]

    def _predict(self, number: tf.Tensor, rows: Any) -> Any:
        job = self._job
        with job.tracer.step(number):
            x = tf.nest.map_structure(lambda steps: steps[0], rows)
            return job.tracer.user_code(call_model)(job.state.first_model, x, False)

    def _user_step(
        self, method: Callable[..., Any], specs: Any, *more: Any, own: Sequence[Any] = ()
    ) -> tuple[reading.Concrete, list[str]]:
        job = self._job

        def step(number: tf.Tensor, batch: Any) -> Any:
            with job.tracer.step(number):
                figures = job.tracer.user_code(method)(batch, *more)
            names[:] = figures
            return tf.stack(list(figures.values())) if figures else tf.zeros([0], job.options.dtype)

        names: list[str] = []
        known = [*tf.nest.flatten(job.state.sections()), *own]
        known += [variable for tracker in job.step.trackers for variable in tracker.variables]
        concrete = job.tracer.trace(step, tf.TensorSpec([], tf.int64), specs)
        tracing.refuse_unknown_variables(concrete, job.state.model, known)
        return concrete, names

    def _test_step(self, specs: Any) -> tuple[Callable[..., tf.Tensor], _Names]:
        concrete, names = self._user_step(self._job.step.test, specs)
        return concrete, (names, [])

    def _training_step(self, specs: Any) -> tuple[Callable[..., tf.Tensor], _Names]:
        """The user's step, and around it what undoes a step that is not finite."""
        state, dtype = self._job.state, self._job.options.dtype
        outcome = Outcome(list(state.trained), dtype)
        update = Update(state.optimizers, state.loss_scale, outcome)
        inner, names = self._user_step(
            self._job.step.train, specs, update, state.trained, own=outcome.variables
        )
        graph = reading.read(inner)
        written, captured = graph.written(), inner.captured_inputs
        changed = {
            id(t)
            for t, v in zip(captured, graph.inputs[-len(captured) :], strict=True)
            if v in written
        }
        trained, sections = {id(v) for v in tf.nest.flatten(state.trained)}, state.sections()
        # As in Keras, metrics also count a step that only overflowed the loss scale.
        guarded = [
            (
                flag,
                [
                    own
                    for v in sections[part]
                    if id(v) not in trained and id((own := models.storage(v)).handle) in changed
                ],
            )
            for flag, part in ((outcome.applied, "model"), (outcome.loss_is_finite, "metrics"))
        ]
        prefixes = {name: f"{name}_" if len(state.trained) > 1 else "" for name in state.trained}
        notes = ["applied", "loss_is_finite", "loss_scale"]
        notes += [
            f"{prefix}{what}"
            for what in ("learning_rate", "gradient_norm")
            for prefix in prefixes.values()
        ]

        def step(number: tf.Tensor, batch: Any) -> tf.Tensor:
            before = [[variable.read_value() for variable in own] for _, own in guarded]
            rates = [
                tf.convert_to_tensor(state.optimizers[name].learning_rate) for name in prefixes
            ]
            scale = tf.convert_to_tensor(state.loss_scale.scale)
            outcome.reset()
            figures = inner(number, batch)
            for (flag, own), old in zip(guarded, before, strict=True):
                for variable, value in zip(own, old, strict=True):
                    variable.assign(tf.where(flag, variable, value), read_value=False)
            state.loss_scale.adjust(outcome.applied.read_value())
            told = [
                outcome.applied,
                outcome.loss_is_finite,
                scale,
                *rates,
                *outcome.gradient_norms.values(),
            ]
            return tf.concat([figures, [tf.cast(value, dtype) for value in told]], 0)

        return step, (names, notes)


def _each_step(step: Callable[..., tf.Tensor], first: tf.Tensor, rows: Any) -> tf.Tensor:
    """Run the step on each batch of `rows`, with no word from the host, and stack its results."""
    count = tf.shape(tf.nest.flatten(rows)[0])[0]
    dtype = keras.config.floatx()

    def body(i: tf.Tensor, results: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
        batch = tf.nest.map_structure(lambda steps: steps[i], rows)
        return i + 1, results.write(i, step(first + tf.cast(i, tf.int64), batch))

    # With parallel_iterations=1, TensorFlow would keep the loop on one device.
    start = 0, tf.TensorArray(dtype, count)
    return tf.while_loop(lambda i, _: i < count, body, start, parallel_iterations=2)[1].stack()


@contextlib.contextmanager
def _explaining_memory() -> Iterator[None]:
    try:
        yield
    except tf.errors.ResourceExhaustedError as error:
        raise SamestepError(getattr(error, "__notes__", [error.message])[-1]) from None
