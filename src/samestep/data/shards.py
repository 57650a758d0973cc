"""Global batches to what each device gets: its own rows of several steps, and a plan of them."""

import collections
import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from samestep.data.feeds import Batch
from samestep.data.sources import Rows

T = TypeVar("T")


class Piece(NamedTuple):
    """One replica's part of one micro-batch. In the step, each field is a scalar tensor.

    A replica with no row of its own computes on a stand-in, the micro-batch's last row, and counts
    for nothing (`real` is 0). It still takes part in every sum, and no kernel sees an empty batch.
    """

    offset: Any  # Where its rows start among the replica's rows of the chunk.
    rows: Any
    real: Any
    first_row: Any  # The position of its first row in the global batch.
    micro_rows: Any  # The size of the micro-batch, over all replicas.
    global_rows: Any


@dataclass(frozen=True)
class Layout:
    """How global batches are cut. Micro-batches do not depend on the number of replicas."""

    global_batch_size: int
    micro_batches: int
    replicas: int

    def pieces(self, global_rows: int, replica: int, offset: int = 0) -> list[Piece]:
        size = -(-self.global_batch_size // self.micro_batches)
        pieces = []
        for start in range(0, global_rows, size):
            micro_rows = min(size, global_rows - start)
            share, extra = divmod(micro_rows, self.replicas)
            rows = share + (replica < extra)
            first = start + min(replica * share + min(replica, extra), micro_rows - 1)
            pieces.append(Piece(offset, rows or 1, int(rows > 0), first, micro_rows, global_rows))
            offset += rows or 1
        return pieces


@dataclass(frozen=True)
class Chunk:
    """The input of one call into TensorFlow: consecutive steps whose rows have one shape."""

    batches: Sequence[Batch]
    rows: list[Any]  # For each local replica, a nest of tensors on its device.
    plans: list[np.ndarray]  # For each local replica: [steps, micro-batches, fields of Piece].


def make_chunk(
    batches: Sequence[Batch],
    layout: Layout,
    devices: dict[int, str],
    prepare: Callable[[Rows], Rows],
) -> Chunk:
    """Read the rows of the replicas in `devices`, and no others, and copy them there."""
    rows, plans = [], []
    for replica, device in devices.items():
        plan = np.zeros((len(batches), layout.micro_batches, len(Piece._fields)), np.int32)
        wanted, offset = [], 0
        for step, batch in enumerate(batches):
            pieces = layout.pieces(len(batch.indices), replica, offset)
            plan[step, : len(pieces)] = pieces
            offset = pieces[-1].offset + pieces[-1].rows
            wanted += [(batch.source, batch.indices[p.first_row :][: p.rows]) for p in pieces]
        parts = [
            source.take(np.concatenate([indices for _, indices in group]))
            for source, group in itertools.groupby(wanted, key=lambda pair: pair[0])
        ]
        joined = tf.nest.map_structure(_concatenate, *parts)
        with tf.device(device):
            rows.append(tf.nest.map_structure(_on_device, prepare(joined)))
        plans.append(plan)
    return Chunk(batches, rows, plans)


def _on_device(array: np.ndarray) -> tf.Tensor:
    """`tf.identity` would first copy the array, which nothing else holds."""
    return tf.identity(array) if array.dtype == object else tf.raw_ops.Identity(input=array)


def _concatenate(*arrays: np.ndarray) -> np.ndarray:
    return arrays[0] if len(arrays) == 1 else np.concatenate(arrays)


def group(
    batches: Iterable[Batch], limit: Callable[[], int], cut_after: Callable[[int], bool]
) -> Iterator[list[Batch]]:
    """Gather up to `limit()` batches of one shape and epoch; also cut after the n-th if told."""
    pending: list[Batch] = []
    for count, batch in enumerate(batches, 1):
        if pending and batch.shape_key != pending[0].shape_key:
            yield pending
            pending = []
        pending.append(batch)
        if batch.ends_epoch or len(pending) >= limit() or cut_after(count):
            yield pending
            pending = []
    if pending:
        yield pending


def prefetch(
    groups: Iterable[list[Batch]], make: Callable[[list[Batch]], T]
) -> Generator[T, None, None]:
    """Make the next chunk on another thread while the caller runs this one.

    `groups` is advanced on the caller's thread, so every worker cuts its chunks alike.
    """
    pool = ThreadPoolExecutor(1, thread_name_prefix="samestep-feed")
    ahead: collections.deque[Future[T]] = collections.deque()
    try:
        for batches in groups:
            ahead.append(pool.submit(make, batches))
            if len(ahead) > 1:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
