"""A Trainer's job: its models, its step, and the devices that it is placed on."""

import contextlib
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from samestep.compat import patching
from samestep.data.feeds import Feed
from samestep.data.sources import Rows
from samestep.partition.placement import Placement
from samestep.passes import recomputing
from samestep.runtime import tuning
from samestep.runtime.budget import Budget
from samestep.trainer.job import building
from samestep.trainer.job.batches import call_model, cast_floats, unpack
from samestep.trainer.job.labels import Pairings
from samestep.trainer.job.options import Options
from samestep.trainer.job.state import State
from samestep.trainer.step.step import KerasStep, StepFunction
from samestep.trainer.step.tracing import Tracer
from samestep.trainer.step.update import Update


@dataclass
class Job:
    options: Options
    state: State
    step: StepFunction | KerasStep
    placement: Placement
    budget: Budget
    built: bool = False
    example: Rows = None  # A few rows, with their floats in the job's precision.
    example_input: Rows = None  # For the first model, if it is known what that takes.
    _pairings: Pairings = field(default_factory=Pairings)

    def __post_init__(self) -> None:
        self.tracer = Tracer(self.options.seed, self.placement.groups > 1, self.step.tapes)
        self.workers = self.placement.mesh.workers

    @property
    def own_placement(self) -> Placement:
        """On this worker's devices alone, so that any worker may predict without the others."""
        mesh = self.placement.mesh
        return dataclasses.replace(self.placement, mesh=mesh.first(len(mesh.devices)))

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """In which all of the user's code is built and traced."""
        seeded = building.seeded_on_this_thread(self.options.seed, rewind=not self.built)
        precision = building.precision(self.options.precision)
        placing = patching.overriding(self.budget.patches())
        with precision, seeded, placing, recomputing.enabled(), tuning.no_garbage_collection():
            yield

    def build(self, feed: Feed) -> None:
        """Create the variables by one call on a few rows, and refuse what is plainly wrong."""
        self.example = cast_floats(feed.example(), self.options.dtype)
        if isinstance(self.step, KerasStep) and not self.step.gives_running_means:
            self.example_input = unpack(self.example)[0]
        if not self.built:
            with self.scope():
                self.trainable() if self.step.gives_running_means else self._call_eagerly()
            self.state.job_metrics = self.step.metrics
            self.reset_metrics()
            building.refuse_half_weights(self.state.model)
            self._pairings.refuse_logits_as_probabilities()
            self.built = True
        if feed.arrays is not None:
            self.check(feed.arrays)

    def build_to_predict(self, x: Rows) -> None:
        if not self.built:
            self.example_input = cast_floats(x, self.options.dtype)
            with self.scope():
                call_model(
                    self.state.first_model,
                    tf.nest.map_structure(tf.constant, self.example_input),
                    False,
                )

    def check(self, rows: Rows) -> None:
        self._pairings.refuse_labels_out_of_range(rows)

    def trainable(self) -> dict[str, list[keras.Variable]]:
        """The weights that each optimizer is to update now."""
        state = self.state
        if not self.step.gives_running_means:
            return {name: list(state.parts[name].trainable_variables) for name in state.optimizers}
        update = Update(state.optimizers, state.loss_scale, None)  # Only its own step can tell.

        def dry_run(number: tf.Tensor, batch: Any) -> None:
            with self.tracer.step(number):
                self.tracer.user_code(self.step.train)(batch, update, {})

        if state.optimizers:
            specs = tf.nest.map_structure(
                lambda x: tf.TensorSpec([None, *x.shape[1:]], tf.constant(x).dtype), self.example
            )
            self.tracer.trace(dry_run, tf.TensorSpec([], tf.int64), specs)
        return {name: list(weights.values()) for name, weights in update.trained.items()}

    def reset_metrics(self) -> None:
        for metric in (*self.state.metrics, *self.step.trackers):
            metric.reset_state()

    def _call_eagerly(self) -> None:
        rows = tf.nest.map_structure(tf.constant, self.example)
        with keeping(self.state.model.variables), self._pairings.watching(rows):
            try:
                self.step.test(rows)
            except tf.errors.InvalidArgumentError:
                self.check(self.example)  # It has a better message, if a label is the cause.
                raise
            if isinstance(self.step, StepFunction):
                self._pairings = Pairings()  # Its batches need not be (x, y).
            elif self._pairings.found:
                outputs = (
                    call_model(self.step.model, unpack(rows)[0], False)
                    if self.step.has_several_losses
                    else ()
                )
                with_loss = len(self._pairings.found)
                self.step.all_weights_learn &= with_loss >= len(tf.nest.flatten(outputs))


@contextlib.contextmanager
def keeping(variables: list[keras.Variable]) -> Iterator[None]:
    """Put the variables' values back afterwards."""
    values = [tf.identity(variable) for variable in variables]
    try:
        yield
    finally:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)
