"""Stateless stand-ins for the generated functions behind `tf.random`."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from samestep.compat.patching import Override


def stateless(seed_for: Callable[[dict[str, Any]], tf.Tensor]) -> dict[str, Override]:
    """`seed_for` gives each draw its pair of integers, from the operation's keyword arguments."""

    def by_shape(draw: Callable[..., tf.Tensor]) -> Override:
        return lambda _, shape, dtype, **own: draw(shape, seed_for(own), dtype=dtype)

    def with_parameter(shape: tf.Tensor, parameter: tf.Tensor) -> tf.Tensor:
        return tf.concat([shape, tf.shape(parameter, shape.dtype)], 0)

    random = tf.random
    return {
        "random_uniform": by_shape(random.stateless_uniform),
        "random_standard_normal": by_shape(random.stateless_normal),
        "truncated_normal": by_shape(random.stateless_truncated_normal),
        "random_uniform_int": lambda _, shape, low, high, **own: random.stateless_uniform(
            shape, seed_for(own), low, high, low.dtype
        ),
        "random_shuffle": lambda _, x, **own: random.experimental.stateless_shuffle(
            x, seed_for(own)
        ),
        "multinomial": lambda _, logits, count, output_dtype=tf.int64, **own: (
            random.stateless_categorical(logits, count, seed_for(own), output_dtype)
        ),
        "random_gamma": lambda _, shape, alpha, **own: random.stateless_gamma(
            with_parameter(shape, alpha), seed_for(own), alpha, dtype=alpha.dtype
        ),
        "random_poisson_v2": lambda _, shape, rate, dtype, **own: random.stateless_poisson(
            with_parameter(shape, tf.convert_to_tensor(rate)), seed_for(own), rate, dtype
        ),
    }
