"""SGD and Adam by TensorFlow's kernels, which update a weight and its slots in place, in one pass.

They compute what Keras's `update_step` does, down to the settings that it rounds to float32.
Clipping, schedules, accumulation, moving averages and constraints remain Keras's.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from samestep.compat import models
from samestep.compat.patching import Override, Patch

_SETTINGS = {
    keras.optimizers.SGD: ("momentum",),
    keras.optimizers.Adam: ("beta_1", "beta_2", "epsilon"),
    keras.optimizers.AdamW: ("beta_1", "beta_2", "epsilon"),
}


def patches(eagerly: Callable[[], bool] = bool) -> list[Patch]:
    """Outside a traced function, the kernels are used only when `eagerly` says so."""

    def where_it_fits(own: Override) -> Override:
        def call(stock: Any, optimizer: Any, *args: Any) -> None:
            if (tf.inside_function() or eagerly()) and _fits(optimizer):
                own(stock, optimizer, *args)
            else:
                stock(optimizer, *args)

        return call

    return models.optimizer_steps(update=where_it_fits(_update), weight_decay=where_it_fits(_decay))


def _fits(optimizer: Any) -> bool:
    """Whether the kernels do all that the optimizer would."""
    if type(optimizer) not in _SETTINGS or "update_step" in vars(optimizer):
        return False
    settings = [getattr(optimizer, name) for name in _SETTINGS[type(optimizer)]]
    return (
        not tf.distribute.has_strategy()
        and all(isinstance(value, int | float) for value in settings)
        and not getattr(optimizer, "amsgrad", False)
    )


def _update(
    stock: Any, optimizer: Any, gradients: Sequence[Any], weights: Sequence[Any], rate: Any
) -> None:
    make = _sgd if isinstance(optimizer, keras.optimizers.SGD) else _adam
    kernel = functools.cache(lambda dtype: make(optimizer, keras.ops.cast(rate, dtype.name)))
    for gradient, weight in zip(gradients, weights, strict=True):
        own = models.storage(weight)
        if isinstance(gradient, tf.Tensor) and gradient.dtype == own.dtype in (
            tf.float32,
            tf.float64,
        ):
            kernel(own.dtype)(
                gradient, own.handle, *(s.handle for s in models.slots(optimizer, weight))
            )
        else:
            stock(optimizer, [gradient], [weight], rate)


def _decay(_stock: Any, optimizer: Any, weights: Sequence[Any]) -> None:
    """As in Keras, which works out a learning-rate schedule again for each weight."""
    if optimizer.weight_decay is None:
        return
    rate = optimizer.learning_rate
    share = functools.cache(lambda t: tf.cast(optimizer.weight_decay, t) * tf.cast(rate, t))
    for weight in weights:
        if models.decays(optimizer, weight):
            own = models.storage(weight)
            own.assign_sub(own * share(own.dtype), read_value=False)


def _sgd(optimizer: Any, rate: tf.Tensor) -> Callable[..., tf.Operation]:
    if not optimizer.momentum:
        return lambda gradient, weight: tf.raw_ops.ResourceApplyGradientDescent(
            var=weight, alpha=rate, delta=gradient
        )
    momentum = keras.ops.cast(optimizer.momentum, rate.dtype.name)
    return lambda gradient, weight, velocity: tf.raw_ops.ResourceApplyKerasMomentum(
        var=weight,
        accum=velocity,
        lr=rate,
        grad=gradient,
        momentum=momentum,
        use_nesterov=bool(optimizer.nesterov),
    )


def _adam(optimizer: Any, rate: tf.Tensor) -> Callable[..., tf.Operation]:
    beta_1, beta_2, epsilon = (
        tf.constant(getattr(optimizer, name), rate.dtype) for name in _SETTINGS[type(optimizer)]
    )
    iteration = tf.cast(optimizer.iterations + 1, rate.dtype)
    power_1, power_2 = (
        keras.ops.cast(beta, rate.dtype.name) ** iteration
        for beta in (optimizer.beta_1, optimizer.beta_2)
    )
    return lambda gradient, weight, mean, square: tf.raw_ops.ResourceApplyAdam(
        var=weight,
        m=mean,
        v=square,
        beta1_power=power_1,
        beta2_power=power_2,
        lr=rate,
        beta1=beta_1,
        beta2=beta_2,
        epsilon=epsilon,
        grad=gradient,
    )
