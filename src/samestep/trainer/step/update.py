"""What the Trainer does with a step's gradients: unscale, check, and let Keras clip and apply."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from samestep import callers
from samestep.compat import models
from samestep.compat.patching import Patch
from samestep.errors import InputError
from samestep.trainer.job.loss_scale import LossScale
from samestep.trainer.step.tracing import late_variables

Gradients = Sequence[tuple[Any, keras.Variable]]


class Outcome:
    """Variables that tell how a step's updates went, wherever in the step they were made."""

    def __init__(self, optimizers: Sequence[str], dtype: str) -> None:
        def flag() -> tf.Variable:
            return tf.Variable(True, trainable=False)

        self.applied, self.loss_is_finite = flag(), flag()
        self.gradient_norms = {name: tf.Variable(0, False, dtype=dtype) for name in optimizers}
        self.variables = [self.applied, self.loss_is_finite, *self.gradient_norms.values()]

    def reset(self) -> None:
        for flag in (self.applied, self.loss_is_finite):
            flag.assign(True, read_value=False)


class Update:
    """For one trace of a step. Without an `outcome`, it only notes which weights are trained."""

    def __init__(
        self,
        optimizers: Mapping[str, keras.Optimizer],
        loss_scale: LossScale,
        outcome: Outcome | None,
    ) -> None:
        self._optimizers, self._loss_scale, self._outcome = optimizers, loss_scale, outcome
        self._scaled = False  # Whether the gradients that come next are of a scaled loss.
        self._applying = False
        self.trained: dict[str, dict[int, keras.Variable]] = {}

    def scale(self, loss: tf.Tensor) -> tf.Tensor:
        if self._outcome is not None:
            flag = self._outcome.loss_is_finite
            flag.assign(flag & tf.math.is_finite(tf.reduce_sum(loss)), read_value=False)
        self._scaled = self._loss_scale.in_use
        return loss * tf.cast(self._loss_scale.scale, loss.dtype) if self._scaled else loss

    def apply(self, gradients: Mapping[str, Gradients], *, all_needed: bool) -> None:
        """Update with every optimizer or, if a loss or any gradient is not finite, with none."""
        for name, pairs in gradients.items():
            self.trained.setdefault(name, {}).update((id(v), v) for _, v in pairs)
            _require_gradients(name, pairs, all_needed)
        if (outcome := self._outcome) is None:
            return
        for name, pairs in gradients.items():
            known = set(map(id, models.weights_of(self._optimizers[name])))
            if late := [weight.path for _, weight in pairs if id(weight) not in known]:
                raise late_variables(", ".join(late[:5]))
        unscaled = {
            name: [(self._unscaled(g), v) for g, v in pairs if g is not None]
            for name, pairs in gradients.items()
        }
        finite = outcome.loss_is_finite.read_value()
        for name, pairs in unscaled.items():
            norm = outcome.gradient_norms[name]
            squares = tf.add_n([tf.cast(tf.nn.l2_loss(g), norm.dtype) for g, _ in pairs])
            norm.assign(tf.sqrt(2 * squares), read_value=False)
            finite &= tf.math.is_finite(squares)
        outcome.applied.assign(outcome.applied & finite, read_value=False)

        def update() -> None:
            for name, pairs in unscaled.items():
                self._optimizers[name].apply(*map(list, zip(*pairs, strict=True)))

        self._applying = True
        try:
            tf.cond(finite, update, lambda: None)
        finally:
            self._applying = False

    def patches(self, *, all_needed: bool) -> list[Patch]:
        """Send a `train_step`'s calls of the optimizers here."""

        def apply(name: str, stock: Any, grads: Any, trainable_variables: Any = None) -> None:
            if self._applying:
                stock(grads, trainable_variables)
                return
            weights = trainable_variables or models.weights_of(self._optimizers[name])
            self.apply({name: list(zip(grads, weights, strict=True))}, all_needed=all_needed)

        return [
            patch
            for name, optimizer in self._optimizers.items()
            for patch in (
                (optimizer, "apply", functools.partial(apply, name)),
                (optimizer, "scale_loss", lambda _stock, loss: self.scale(loss)),
            )
        ]

    def _unscaled(self, gradient: Any) -> tf.Tensor:
        """Made dense, so that a sparse gradient's duplicates are summed before it is clipped."""
        dense = tf.convert_to_tensor(gradient)
        return dense / tf.cast(self._loss_scale.scale, dense.dtype) if self._scaled else dense


def _require_gradients(name: str, pairs: Gradients, all_needed: bool) -> None:
    missing = [weight.path for gradient, weight in pairs if gradient is None]
    if not missing:
        return
    more = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
    message = (
        f"{name!r} has no gradient for {', '.join(missing[:5])}{more}, which would never be "
        "trained. Use the layer in the loss, look for an `argmax`, `round` or `stop_gradient` on "
        "the way there, or freeze it with `trainable = False`."
    )
    if all_needed or len(missing) == len(pairs):
        raise InputError(message)
    callers.warn(message)
