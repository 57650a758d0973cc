"""The Trainer's random numbers: a function of the seed and the step, so nothing has to be stored.

Philox turns a key and a 128-bit counter into four 32-bit words. A draw's key is a hash of the
seeds and of how many draws its generator has made in this step. The counter's upper half is the
step. Each row starts a new block of the lower half, so a replica can skip to its own rows.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from samestep.compat import models, tracing
from samestep.compat.patching import Patch
from samestep.passes import samplers
from samestep.passes.stateless import hashed

_WORDS_PER_BLOCK = 4
_PHILOX = 1
_ODD = 0x2545F4914F6CDD1D  # Mixes loop counters into a key.


class Randomness:
    """Stands in for the samplers of `keras.random` while one step is traced."""

    def __init__(self, seed: int, step: tf.Tensor) -> None:
        self._seed, self._step = seed, step
        self._graph = tf.compat.v1.get_default_graph()
        self._draws: Counter[Any] = Counter()

    def patches(self) -> list[Patch]:
        by_row = ("uniform", "normal", "truncated_normal", "randint", "categorical", "dropout")
        of_keras = {name: getattr(self, name) for name in by_row}
        of_keras["draw_seed"] = lambda _stock, seed: tf.stack(self._key(seed))
        of_tensorflow = samplers.stateless(lambda _: tf.stack(self._key_of("tf.random", None)))
        return [*models.keras_samplers(of_keras), *tracing.stateful_samplers(of_tensorflow)]

    def uniform(
        self,
        _stock: Any,
        shape: Any,
        minval: Any = 0.0,
        maxval: Any = 1.0,
        dtype: Any = None,
        seed: Any = None,
    ) -> tf.Tensor:
        return self._scaled(shape, dtype, seed, lambda u: u, minval, maxval, between=True)

    def normal(
        self,
        _stock: Any,
        shape: Any,
        mean: Any = 0.0,
        stddev: Any = 1.0,
        dtype: Any = None,
        seed: Any = None,
    ) -> tf.Tensor:
        return self._scaled(shape, dtype, seed, tf.math.ndtri, mean, stddev)

    def truncated_normal(
        self,
        _stock: Any,
        shape: Any,
        mean: Any = 0.0,
        stddev: Any = 1.0,
        dtype: Any = None,
        seed: Any = None,
    ) -> tf.Tensor:
        tail = 0.5 * math.erfc(math.sqrt(2))  # The mass below two standard deviations.
        return self._scaled(
            shape, dtype, seed, lambda u: tf.math.ndtri(tail + u * (1 - 2 * tail)), mean, stddev
        )

    def randint(
        self,
        _stock: Any,
        shape: Any,
        minval: Any,
        maxval: Any,
        dtype: Any = "int32",
        seed: Any = None,
    ) -> tf.Tensor:
        words = tf.cast(self._words([*_dimensions(shape), 2], seed), tf.int64)
        wide = words[..., 0] // 2 * (1 << 32) + words[..., 1]  # 63 bits: the modulo is unbiased.
        low, high = tf.cast(minval, tf.int64), tf.cast(maxval, tf.int64)
        return tf.cast(low + wide % (high - low), dtype)

    def categorical(
        self, _stock: Any, logits: Any, num_samples: Any, dtype: Any = "int64", seed: Any = None
    ) -> tf.Tensor:
        logits = tf.cast(logits, _wide(tf.convert_to_tensor(logits).dtype))
        rows, classes = keras.ops.shape(logits)
        gumbel = -tf.math.log(
            -tf.math.log(self._unit([rows, num_samples, classes], seed, logits.dtype))
        )
        return tf.cast(tf.argmax(logits[:, None] + gumbel, axis=-1), dtype)

    def dropout(
        self, _stock: Any, inputs: Any, rate: Any, noise_shape: Any = None, seed: Any = None
    ) -> tf.Tensor:
        inputs = tf.convert_to_tensor(inputs)
        if not tf.is_tensor(rate) and rate in (0, 1):
            return tf.zeros_like(inputs) if rate else inputs
        shape = list(keras.ops.shape(inputs))
        if noise_shape is not None:
            shape = [shape[i] if n is None else n for i, n in enumerate(_dimensions(noise_shape))]
        if tf.is_tensor(rate):
            kept = self._unit(shape, seed, tf.float32) >= tf.cast(rate, tf.float32)
        else:  # The same mask, without making floats.
            least = min(math.ceil(float(np.float32(rate)) * 2**23 - 0.5), 2**23 - 1)
            kept = self._words(shape, seed) >= tf.constant(least << 9, tf.uint32)
        return inputs * (tf.cast(kept, inputs.dtype) * _as(1 / (1 - rate), inputs.dtype))

    def _scaled(
        self,
        shape: Any,
        dtype: Any,
        seed: Any,
        quantile: Callable[[tf.Tensor], tf.Tensor],
        shift: Any,
        scale: Any,
        between: bool = False,
    ) -> tf.Tensor:
        dtype = tf.as_dtype(dtype or keras.config.floatx())
        shift, scale = _as(shift, _wide(dtype)), _as(scale, _wide(dtype))
        values = quantile(self._unit(_dimensions(shape), seed, _wide(dtype)))
        return tf.cast(shift + values * (scale - shift if between else scale), dtype)

    def _unit(self, shape: Sequence[Any], seed: Any, dtype: tf.DType) -> tf.Tensor:
        """Uniform in (0, 1), on a grid of 2**23 points that float32 and float64 both hold."""
        top = tf.bitcast(tf.bitwise.right_shift(self._words(shape, seed), 9), tf.int32)
        return (tf.cast(top, dtype) + 0.5) * 2.0**-23

    def _words(self, shape: Sequence[Any], seed: Any) -> tf.Tensor:
        """Random uint32s. Only the batch size is unknown in a trace, which shows the batch axis."""
        axis = next((i for i, size in enumerate(shape) if tf.is_tensor(size)), None)
        key, step = self._key(seed)
        if axis is None:
            return _philox(list(shape), key, step)
        front = [shape[axis], *shape[:axis], *shape[axis + 1 :]]
        per_row = math.prod(front[1:])
        blocks = (per_row + _WORDS_PER_BLOCK - 1) // _WORDS_PER_BLOCK
        words = _philox([front[0], blocks * _WORDS_PER_BLOCK], key, step)[:, :per_row]
        order = [*range(1, axis + 1), 0, *range(axis + 1, len(shape))]
        words = tf.reshape(words, front)
        return tf.transpose(words, order) if axis else words

    def _key(self, seed: Any) -> tuple[tf.Tensor, tf.Tensor]:
        if isinstance(seed, int | np.integer):  # In Keras, a plain seed always draws the same.
            return tf.constant(hashed("fixed", int(seed)), tf.int64), tf.constant(0, tf.int64)
        own = None
        if seed is not None:
            with tf.init_scope():
                own = int(models.storage(seed.state).numpy()[0])
        return self._key_of(id(seed), own)

    def _key_of(self, generator: Any, own_seed: int | None) -> tuple[tf.Tensor, tf.Tensor]:
        self._draws[generator] += 1
        named = [generator] if isinstance(generator, str) else []
        key = tf.constant(hashed(self._seed, own_seed, self._draws[generator], *named), tf.int64)
        for counter in tracing.loop_counters(self._graph):
            key = key * _ODD + tf.cast(counter, tf.int64)
        return key, self._step


def _philox(shape: list[Any], key: tf.Tensor, step: tf.Tensor) -> tf.Tensor:
    # Integers, because XLA turns the same bits into floats in another way than the plain kernels.
    return tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=tf.convert_to_tensor(shape, tf.int32),
        key=tf.bitcast(tf.stack([key]), tf.uint64),
        counter=tf.bitcast(tf.stack([tf.zeros_like(step), step]), tf.uint64),
        alg=_PHILOX,
        dtype=tf.uint32,
    )


def _dimensions(shape: Any) -> list[Any]:
    """A shape as a list of ints, with int32 tensors only for the sizes that are not known."""
    if tf.is_tensor(shape):
        known = tf.zeros(shape).shape  # Never run; shape inference sees through stack and concat.
        return [tf.cast(shape[i], tf.int32) if n is None else n for i, n in enumerate(known)]

    def size(value: Any) -> Any:
        if not tf.is_tensor(value):
            return None if value is None else int(value)
        return _dimensions(tf.reshape(value, [1]))[0]

    return [size(value) for value in ([shape] if isinstance(shape, int) else shape)]


def _wide(dtype: tf.DType) -> tf.DType:
    return tf.float64 if dtype == tf.float64 else tf.float32


def _as(value: Any, dtype: tf.DType) -> tf.Tensor:
    """Unlike `tf.cast`, does not round a Python number to float32 on the way."""
    return tf.cast(value, dtype) if tf.is_tensor(value) else tf.constant(value, dtype)
