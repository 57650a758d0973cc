"""Taking the next batch from tf.data while the present step runs, and no device has to wait."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from samestep.compat import datasets
from samestep.compat.patching import Patch

_ATTRIBUTE = "samestep_next_batch"
_pool = ThreadPoolExecutor(4, thread_name_prefix="samestep-batches")


def patches() -> list[Patch]:
    def iterate(stock: Any, dataset: tf.data.Dataset) -> Any:
        iterator = stock(dataset)
        # Only a pipeline that already reads ahead is sure not to mind.
        if datasets.ends_in_prefetch(dataset):
            setattr(iterator, _ATTRIBUTE, None)
        return iterator

    return [(tf.data.Dataset, "__iter__", iterate)]


def reads_ahead(iterator: Iterator[Any]) -> bool:
    return hasattr(iterator, _ATTRIBUTE)


def next_batch(iterator: Iterator[Any], *, goes_on: bool = True) -> Any:
    """As `next`, for an iterator that nobody else reads. If it `goes_on`, it takes one more."""
    if not hasattr(iterator, _ATTRIBUTE):
        return next(iterator)
    coming = getattr(iterator, _ATTRIBUTE)
    setattr(iterator, _ATTRIBUTE, None)
    batch = coming.result() if coming else next(iterator, None)
    if batch is None:
        raise StopIteration
    if goes_on:
        setattr(iterator, _ATTRIBUTE, _pool.submit(next, iterator, None))
    return batch
