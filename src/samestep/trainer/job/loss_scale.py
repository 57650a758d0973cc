"""The loss scale, which keeps small float16 gradients from rounding to zero."""

from collections.abc import Iterable

import keras
import tensorflow as tf

from samestep.trainer.job.options import Options

SMALLEST = 1.0


class LossScale:
    """Fixed, or halved at each overflow and doubled after `growth_steps` steps without one."""

    def __init__(self, initial: float, growth_steps: int | None, dtype: str) -> None:
        self.growth_steps = growth_steps
        self.in_use = growth_steps is not None or initial != 1
        self.scale = keras.Variable(initial, dtype=dtype, trainable=False, name="loss_scale")
        self.good_steps = keras.Variable(0, dtype="int64", trainable=False, name="good_steps")
        self.variables = [self.scale, self.good_steps]

    def adjust(self, finite: tf.Tensor) -> None:
        if self.growth_steps is not None:
            scale = tf.convert_to_tensor(self.scale)
            good_steps = tf.where(finite, self.good_steps + 1, 0)
            grow = (good_steps >= self.growth_steps) & tf.math.is_finite(scale * 2)
            kept = tf.where(grow, scale * 2, scale)
            self.scale.assign(tf.where(finite, kept, tf.maximum(scale / 2, SMALLEST)))
            self.good_steps.assign(good_steps % self.growth_steps)

    def can_fall(self, scale: float) -> bool:
        return self.growth_steps is not None and scale > SMALLEST


def choose(options: Options, optimizers: Iterable[keras.Optimizer]) -> LossScale:
    """Follow `loss_scale`; on "auto", what an optimizer asks for, else what the precision needs."""
    scale = options.loss_scale
    if scale == "auto":
        for optimizer in optimizers:
            if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
                steps = optimizer.dynamic_growth_steps
                return LossScale(optimizer.initial_scale, steps, options.dtype)
            scale = optimizer.loss_scale_factor or scale
    if scale == "dynamic" or (scale == "auto" and options.precision == "mixed_float16"):
        return LossScale(2.0**15, 2000, options.dtype)
    return LossScale(1.0 if scale == "auto" else float(scale), None, options.dtype)


def unwrapped(optimizer: keras.Optimizer) -> keras.Optimizer:
    """The optimizer without scaling of its own, which would undo the scale a second time."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        optimizer = optimizer.inner_optimizer
    optimizer.loss_scale_factor = None
    return optimizer
