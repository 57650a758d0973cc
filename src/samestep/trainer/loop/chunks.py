"""Cutting a stream of batches into calls, alike on every worker."""

from collections.abc import Callable, Generator, Iterable, Sequence

import numpy as np
import tensorflow as tf

from samestep.data import shards
from samestep.data.feeds import Batch
from samestep.data.shards import Chunk
from samestep.data.sources import Rows
from samestep.errors import InputError
from samestep.partition.placement import Placement
from samestep.trainer.job.steps import Report

_SECONDS_PER_CALL = 0.25  # Long enough to hide the call's cost, short enough to stop promptly.
_STEPS_PER_CALL = 64
_BYTES_PER_CALL = 64 << 20


class Chunks:
    """It learns how many steps fit in a call, so there is one for training and one for testing."""

    def __init__(self, placement: Placement) -> None:
        self._placement = placement
        self._steps_per_call = 1
        self._seconds_per_step = _SECONDS_PER_CALL

    def of(
        self,
        batches: Iterable[Batch],
        prepare: Callable[[Rows], Rows],
        *,
        has_strings: bool,
        cut_after: Callable[[int], bool] = lambda _: False,
    ) -> Generator[Chunk, None, None]:
        """The next chunk is read on another thread. Strings are never split, so all are read."""

        def make(own: Sequence[Batch]) -> Chunk:
            placement = self._placement.for_rows(len(own[0].indices))
            if has_strings:
                return Chunk(
                    own, [shards.read(own, slice(None), placement.mesh.host, prepare)], True
                )
            bounds, devices = placement.bounds(len(own[0].indices)), placement.mesh.devices
            parts = [
                shards.read(
                    own, slice(bounds[number], bounds[number + length]), devices[device], prepare
                )
                for number, device, length in placement.slices
            ]
            return Chunk(own, parts, False)

        return shards.prefetch(shards.group(batches, lambda: self._steps_per_call, cut_after), make)

    def agree(self, chunk: Chunk, *flags: bool) -> list[bool]:
        """Meet the other workers before a call. Return the flags that any of them has raised."""
        workers = self._placement.mesh.workers
        order = hash(tuple(int(batch.digest or "0", 16) for batch in chunk.batches)) % 2**52
        size = sum(x.shape.num_elements() * x.dtype.size for x in tf.nest.flatten(chunk.parts))
        table = workers.gather_numbers(
            [order, self._seconds_per_step, size / len(chunk.batches), *flags]
        )
        if differing := np.flatnonzero(table[:, 0] != table[0, 0]).tolist():
            raise InputError(
                f"The Dataset gives {workers.name(differing[0])} other rows than the chief, so "
                "rows would be repeated and lost. Give every `shuffle`, `list_files` and random "
                "operation in it a `seed`, and do not shard it: the trainer does."
            )
        _, seconds, size, *raised = table.max(axis=0)
        limits = _STEPS_PER_CALL, _SECONDS_PER_CALL / seconds, _BYTES_PER_CALL / max(size, 1)
        self._steps_per_call = max(1, int(min(limits)))
        return list(map(bool, raised))

    def learn(self, chunk: Chunk, report: Report) -> None:
        if not report.traced:
            self._seconds_per_step = report.seconds / len(chunk.batches)


def has_strings(rows: Rows) -> bool:
    return any(array.dtype == object for array in tf.nest.flatten(rows))
