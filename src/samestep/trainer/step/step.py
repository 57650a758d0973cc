"""The Trainer's two kinds of step. Each is plain one-device code on the global batch."""

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from samestep.compat import models, patching
from samestep.errors import InputError
from samestep.trainer.job.batches import call_model, unpack
from samestep.trainer.job.building import LOSS, overrides
from samestep.trainer.step.update import Update

Figures = dict[str, tf.Tensor]  # Scalars, by the names under which they are logged.


class StepFunction:
    """The user's `step(model, batch, training)`, which returns losses."""

    tapes = 0
    metrics = None
    trackers: tuple[()] = ()
    gives_running_means = False

    def __init__(
        self, step: Callable[..., Any], model: Any, parts: Mapping[str, keras.Model]
    ) -> None:
        self._step, self._model, self._parts = step, model, parts

    def test(self, batch: Any, training: bool = False) -> Figures:
        result = self._step(self._model, batch, training)
        losses = {}
        for name, loss in (result if isinstance(result, Mapping) else {LOSS: result}).items():
            terms = [_mean(name, part) for part in (loss if isinstance(loss, list) else [loss])]
            added = self._parts[name].losses if name in self._parts else []
            losses[name] = sum([*terms, *(tf.reduce_sum(_float(x)) for x in added)], _float(0.0))
        return losses

    def train(self, batch: Any, update: Update, trained: Mapping[str, list[Any]]) -> Figures:
        losses, gradients = self.test(batch, training=True), {}
        for name, weights in trained.items():
            if name not in losses:
                raise InputError(
                    f"The step returned {list(losses)}, but must return a loss named {name!r} for "
                    "the optimizer to lower."
                )
            found = tf.gradients(update.scale(losses[name]), list(map(models.storage, weights)))
            gradients[name] = list(zip(found, weights, strict=True))
        update.apply(gradients, all_needed=True)
        return losses

    def compiled(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()


class KerasStep:
    """The model's `train_step` and `test_step`, so that Keras pairs outputs, targets and losses."""

    tapes = 1

    def __init__(
        self, model: keras.Model, optimizers: Mapping[str, Any], **compile_arguments: Any
    ) -> None:
        self.model, self._optimizers = model, optimizers
        given = any(value is not None for value in compile_arguments.values())
        self._compilation = models.Compilation(
            model, **compile_arguments if given or not model.compiled else {}
        )
        self.metrics = self._compilation.metrics
        self.needs_targets = compile_arguments["loss"] is not None and not overrides(
            model, "compute_loss"
        )
        # A model's own `train_step` returns its own logs, which are usually running means.
        self.gives_running_means = overrides(model, "train_step")
        self.has_several_losses = keras.tree.is_nested(compile_arguments["loss"]) or not given
        # Not so if an output has no loss, or in a KerasHub task, which may use part of a backbone.
        is_hub_task = hasattr(model, "preprocess_samples")
        self.all_weights_learn = not (self.gives_running_means or is_hub_task)

    @property
    def trackers(self) -> list[keras.Metric]:
        return self._compilation.loss_trackers

    def compiled(self) -> contextlib.AbstractContextManager[None]:
        """In here the model is compiled, and has the Trainer's optimizers."""
        named = {
            "optimizer" if name == LOSS else name: one for name, one in self._optimizers.items()
        }
        return self._compilation.applied(**named)

    def test(self, batch: Any) -> Figures:
        return self._figures(self.model.test_step, batch)

    def train(self, batch: Any, update: Update, _trained: Any) -> Figures:
        with patching.overriding(update.patches(all_needed=self.all_weights_learn)):
            return self._figures(self.model.train_step, batch)

    def _figures(self, step: Callable[[Any], Any], batch: Any) -> Figures:
        if self.needs_targets and not self.gives_running_means and unpack(batch)[1] is None:
            raise InputError("The data has no targets. Pass (x, y) or (x, y, sample_weight).")
        with self.compiled(), patching.overriding([models.weights_along_the_batch_axis()]):
            if self.gives_running_means:
                logs = {name: tf.convert_to_tensor(value) for name, value in step(batch).items()}
                return {name: _float(value) for name, value in logs.items() if value.shape == ()}
            for tracker in self.trackers:  # So that each holds this batch's loss alone.
                tracker.reset_state()
            step(batch)
        return {tracker.name: _float(tracker.result()) for tracker in self.trackers}


def no_loss(model: keras.Model, batch: Any, training: bool) -> list[Any]:
    """The step of a Trainer that has neither `loss` nor `step`: only layers add to its loss."""
    call_model(model, unpack(batch)[0], training)
    return []


def _mean(name: str, part: Any) -> tf.Tensor:
    values, weights = part if isinstance(part, tuple) and len(part) == 2 else (part, None)
    if not tf.is_tensor(values):
        raise InputError(
            f"The step's {name!r} is a {type(values).__name__}. Return a tensor, a (values, "
            "weights) tuple, or a list of these to be added."
        )
    values = _float(values)
    if weights is None:
        return tf.reduce_mean(values)
    weights = _aligned(tf.stop_gradient(_float(weights)), values)
    total = tf.reduce_sum(tf.math.multiply_no_nan(values, weights))
    return tf.math.divide_no_nan(total, tf.reduce_sum(weights * tf.ones_like(values)))


def _aligned(weights: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """Give weights the rank of the values, matching axes from the batch axis on."""
    if values.shape.rank is None or not weights.shape.rank:
        return weights
    if weights.shape.rank == values.shape.rank + 1 and weights.shape[-1] == 1:
        return weights[..., 0]
    if weights.shape.rank > values.shape.rank:
        raise InputError(
            f"The weights or mask have shape {weights.shape} but the losses {values.shape}. Give "
            "at most one weight for each loss."
        )
    return weights[(..., *[None] * (values.shape.rank - weights.shape.rank))]


def _float(value: Any) -> tf.Tensor:
    return tf.cast(tf.convert_to_tensor(value), keras.config.floatx())
