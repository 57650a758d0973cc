"""A KerasHub task's preprocessor, which its `fit`, `evaluate` and `predict` apply to the data."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from samestep.compat import patching
from samestep.data.feeds import Batch, Feed
from samestep.data.sources import Arrays, Rows
from samestep.errors import SamestepWarning
from samestep.trainer.job.batches import unpack
from samestep.trainer.job.building import overrides
from samestep.trainer.step.randomness import Randomness

Preprocess = Callable[[Rows, int], Rows]  # Its random numbers follow from the batch's number.


def of(model: keras.Model, seed: int) -> Preprocess | None:
    if not hasattr(model, "preprocess_samples"):
        if overrides(model, "fit"):
            warnings.warn(
                f"{type(model).__name__} has its own `fit`, which the Trainer does not call. If "
                "that preprocesses the data, pass preprocessed data, or use `samestep run`.",
                SamestepWarning,
                stacklevel=3,
            )
        return None
    if getattr(model, "preprocessor", True) is None:
        return None

    def in_graph(rows: Any, number: tf.Tensor) -> Any:
        with tf.device("CPU:0"), patching.overriding(Randomness(seed, number).patches()):
            return model.preprocess_samples(*unpack(rows))

    # As a graph, which is how `fit` runs it in tf.data. Eagerly, KerasHub rounds resized pixels.
    function = tf.function(in_graph)

    def preprocess(rows: Rows, number: int) -> Rows:
        with tf.device("CPU:0"):
            tensors = tf.nest.map_structure(tf.constant, rows)
            specs = tf.nest.map_structure(
                lambda x: tf.TensorSpec([None, *x.shape[1:]], x.dtype), tensors
            )
            traced = function.get_concrete_function(specs, tf.TensorSpec([], tf.int64))
            outputs = traced(tensors, tf.constant(~number, tf.int64))  # No step's is negative.
        return tf.nest.map_structure(np.asarray, outputs)

    return preprocess


def applied(preprocess: Preprocess | None, feed: Feed) -> Feed:
    return feed if preprocess is None else _PreprocessedFeed(feed, preprocess)


class _PreprocessedFeed:
    arrays = None

    def __init__(self, feed: Feed, preprocess: Preprocess) -> None:
        self._feed, self._preprocess = feed, preprocess
        self.batches_per_epoch, self.endless = feed.batches_per_epoch, feed.endless

    def example(self) -> Rows:
        return self._preprocess(self._feed.example(), 0)

    def batches(self, epoch: int, start: int = 0) -> Iterator[Batch]:
        for number, batch in enumerate(self._feed.batches(epoch, start), (epoch << 32) + start):
            source = _PreprocessedBatch(batch, self._preprocess, number)
            # Its shapes are not known before it is read, so it shares a call with no other.
            yield dataclasses.replace(batch, source=source, shape_key=number, is_padded=True)

    def describe(self) -> dict[str, Any]:
        return self._feed.describe()


class _PreprocessedBatch:
    """A global batch is preprocessed whole, so its padding is the same on any number of devices."""

    buckets: np.ndarray | None = None

    def __init__(self, batch: Batch, preprocess: Preprocess, number: int) -> None:
        self._batch, self._preprocess, self._number = batch, preprocess, number
        self.fingerprint = batch.source.fingerprint

    def __len__(self) -> int:
        return len(self._batch.source)

    @functools.cached_property
    def _rows(self) -> Arrays:
        return Arrays(self._preprocess(self._batch.source.take(self._batch.indices), self._number))

    def take(self, indices: np.ndarray) -> Rows:
        order = np.argsort(self._batch.indices)
        return self._rows.take(order[np.searchsorted(self._batch.indices, indices, sorter=order)])
