"""Run signatures on threads, joining requests that wait together into one call."""

import asyncio
import time
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from samestep.serve.codec import Arrays
from samestep.serve.config import Batching
from samestep.serve.metrics import Metrics
from samestep.serve.servable import Signature, is_bulky
from samestep.serve.status import Code, RequestError


class _Request(NamedTuple):
    inputs: Arrays
    answer: asyncio.Future[Arrays]
    queued_at: float


@dataclass(eq=False)
class _Batch:
    signature: Signature
    kind: Hashable
    """Requests can share a batch if their signature and the shapes of their rows agree."""
    timer: asyncio.TimerHandle
    is_due: bool = False
    rows: int = 0
    requests: list[_Request] = field(default_factory=list)


class Runner:
    """Runs each request on a pool of threads, through a queue of batches if batching is on.

    Requests can join a batch until it is full or a thread takes it, so batches grow with the load
    even when their timeout is zero. Only `_run_alone` and `_run_together` run on the pool's
    threads. Everything else runs on the event loop.
    """

    def __init__(self, batching: Batching | None, threads: int, metrics: Metrics) -> None:
        self._metrics = metrics
        self._batching = batching
        self._idle_threads = batching.num_batch_threads if batching else 0
        self._pool = ThreadPoolExecutor(threads + self._idle_threads, "model")
        self._queue: list[_Batch] = []

    async def run(self, signature: Signature, inputs: Arrays) -> Arrays:
        loop = asyncio.get_running_loop()
        rows, now = count_rows(inputs), time.perf_counter()
        if not (self._batching and signature.is_batchable and rows) or is_bulky(inputs):
            return await loop.run_in_executor(self._pool, self._run_alone, signature, inputs, now)
        batch = self._batch_with_room(signature, inputs, rows, self._batching)
        answer: asyncio.Future[Arrays] = loop.create_future()
        batch.requests.append(_Request(inputs, answer, now))
        batch.rows += rows
        if batch.rows >= self._batching.max_batch_size:
            self._release(batch)
        return await answer

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _batch_with_room(
        self, signature: Signature, inputs: Arrays, rows: int, limits: Batching
    ) -> _Batch:
        kind = (signature, *(array.shape[1:] for array in inputs.values()))
        alike = [batch for batch in self._queue if batch.kind == kind]
        if alike and alike[-1].rows + rows <= limits.max_batch_size:
            return alike[-1]
        if len(alike) >= limits.max_enqueued_batches:
            raise RequestError(
                f"The batch queue is full (max_enqueued_batches is {limits.max_enqueued_batches})",
                Code.UNAVAILABLE,
            )
        if alike:
            self._release(alike[-1])
        wait = limits.batch_timeout_micros / 1e6
        timer = asyncio.get_running_loop().call_later(wait, lambda: self._release(batch))
        batch: _Batch = _Batch(signature, kind, timer)
        self._queue.append(batch)
        return batch

    def _release(self, batch: _Batch) -> None:
        batch.timer.cancel()
        batch.is_due = True
        self._dispatch()

    def _dispatch(self) -> None:
        while self._idle_threads and (batch := next((b for b in self._queue if b.is_due), None)):
            self._queue.remove(batch)
            # A request that timed out in the queue is not worth computing.
            if requests := [request for request in batch.requests if not request.answer.done()]:
                self._start(batch.signature, requests)

    def _start(self, signature: Signature, requests: list[_Request]) -> None:
        def deliver(finished: asyncio.Future[list[Arrays | Exception]]) -> None:
            self._idle_threads += 1
            for (_, answer, _), result in zip(requests, finished.result(), strict=True):
                if answer.done():
                    continue
                if isinstance(result, Exception):
                    answer.set_exception(result)
                else:
                    answer.set_result(result)
            self._dispatch()

        for request in requests:
            self._record_wait(request.queued_at)
        self._idle_threads -= 1
        asyncio.get_running_loop().run_in_executor(
            self._pool, self._run_together, signature, [r.inputs for r in requests]
        ).add_done_callback(deliver)

    def _record_wait(self, queued_at: float) -> None:
        self._metrics.queuing_latency.observe(1e6 * (time.perf_counter() - queued_at))

    def _run_alone(self, signature: Signature, inputs: Arrays, queued_at: float) -> Arrays:
        self._record_wait(queued_at)
        return signature(inputs)

    def _run_together(
        self, signature: Signature, requests: list[Arrays]
    ) -> list[Arrays | Exception]:
        """Each request's outputs or error. A failed batch is split in two and run again."""
        assert self._batching
        sizes = [count_rows(inputs) for inputs in requests]
        total = next((n for n in self._batching.allowed_batch_sizes if n >= sum(sizes)), sum(sizes))
        self._metrics.batches.inc()
        self._metrics.input_batch_size.observe(sum(sizes))
        self._metrics.processed_batch_size.observe(total)
        try:
            outputs = signature({name: _join(requests, name, total) for name in requests[0]})
            if count_rows(outputs) == total:
                ends = np.cumsum(sizes)
                return [
                    {name: array[end - size : end] for name, array in outputs.items()}
                    for size, end in zip(sizes, ends, strict=True)
                ]
            if len(requests) == 1:
                return [outputs if total == sizes[0] else signature(requests[0])]
        except Exception as error:
            timed_out = isinstance(error, RequestError) and error.code is Code.DEADLINE_EXCEEDED
            if len(requests) == 1 or timed_out:
                return [error] * len(requests)
        middle = len(requests) // 2
        halves = requests[:middle], requests[middle:]
        return [result for half in halves for result in self._run_together(signature, half)]


def count_rows(arrays: Arrays) -> int:
    """The first dimension that the arrays share, or 0."""
    firsts = {len(array) if array.ndim else 0 for array in arrays.values()}
    return firsts.pop() if len(firsts) == 1 else 0


def _join(requests: list[Arrays], name: str, total: int) -> np.ndarray:
    """One input of all the requests, padded to `total` rows with copies of the first."""
    parts = [inputs[name] for inputs in requests]
    if len(parts) == 1 and len(parts[0]) == total:
        return parts[0]
    filler = np.repeat(parts[0][:1], total - sum(map(len, parts)), axis=0)
    return np.concatenate([*parts, filler])
