"""Taking tf.data's next batch, and closing its last iterator, while the present step runs."""

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from samestep.compat import datasets
from samestep.compat.patching import Patch

_ATTRIBUTE = "samestep_reader"
_pool = ThreadPoolExecutor(4, thread_name_prefix="samestep-batches")


@dataclass
class _Reader:
    may_close_late: bool  # Until that has been arranged.
    captured: list[tf.Tensor]
    coming: Future[Any] | None = None


def patches() -> list[Patch]:
    def iterate(stock: Any, dataset: tf.data.Dataset) -> Any:
        iterator = stock(dataset)
        # Only a pipeline that already reads ahead is sure not to mind.
        if tf.executing_eagerly() and datasets.ends_in_prefetch(dataset):
            reader = _Reader(not datasets.caches_in_a_file(dataset), datasets.captured(dataset))
            setattr(iterator, _ATTRIBUTE, reader)
        return iterator

    return [(tf.data.Dataset, "__iter__", iterate)]


def may_run_far_ahead(iterator: Iterator[Any], of: Callable[[tf.Tensor], bool]) -> bool:
    """Not if the pipeline reads a variable `of` the step, since it would see old values."""
    reader = getattr(iterator, _ATTRIBUTE, None)
    return reader is not None and not any(map(of, reader.captured))


def next_batch(iterator: Iterator[Any], *, goes_on: bool = True) -> Any:
    """As `next`, for an iterator that nobody else reads. If it `goes_on`, it takes one more."""
    if (reader := getattr(iterator, _ATTRIBUTE, None)) is None:
        return next(iterator)
    # Closing an iterator can wait for its autotuner to wake, which sleeps for up to an epoch. A
    # cache's file is locked until then.
    if reader.may_close_late:
        weakref.finalize(reader, _on_a_thread, datasets.hold(iterator)).atexit = False
    coming, reader.coming, reader.may_close_late = reader.coming, None, False
    batch = coming.result() if coming else datasets.next_or_none(iterator)
    if batch is None:
        raise StopIteration
    if goes_on:
        reader.coming = _pool.submit(datasets.next_or_none, iterator)
    return batch


def _on_a_thread(action: Callable[[], None]) -> None:
    with contextlib.suppress(RuntimeError):  # Python is exiting.
        threading.Thread(target=action, name="samestep-closing").start()
