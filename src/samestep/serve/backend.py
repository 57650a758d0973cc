"""What REST and gRPC share: the models, the batching queue, the limits and the metrics."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from samestep.serve import replies
from samestep.serve.admission import Admission
from samestep.serve.batching import Runner, count_rows
from samestep.serve.codec import Arrays
from samestep.serve.config import Settings
from samestep.serve.metrics import Metrics
from samestep.serve.servable import Signature
from samestep.serve.status import Code, RequestError
from samestep.serve.versions import Models

log = logging.getLogger(__name__)
T = TypeVar("T")

_INLINE_COST = 1 << 16
_HIGH_COST = 1 << 22
_DEADLINE_SLACK_SECONDS = 0.05
_TRIAL_ROWS = 3


@dataclass
class Call:
    """The labels under which one request is counted. Its handler fills them in."""

    entrypoint: str
    api: str = ""
    model_name: str = ""
    held: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    """What counts against the server's limits until the call ends."""


class Backend:
    """Creating one loads the models."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.metrics = Metrics()
        self.admission = Admission(settings)
        self.models = Models(settings.read_models(), settings, self.metrics)
        self.is_stopping = False
        self._runner = Runner(settings.read_batching(), settings.rest_api_num_threads, self.metrics)
        self._converters = ThreadPoolExecutor(2, "convert")
        self._slow_converter = ThreadPoolExecutor(1, "convert-large")

    def why_not_ready(self) -> str:
        """Empty if every configured model has a version that is loaded and warmed up."""
        if self.is_stopping:
            return "The server is shutting down."
        waiting = [name for name, model in self.models.by_name.items() if not model.is_available]
        return f"No version is available of: {', '.join(waiting)}" if waiting else ""

    @contextlib.asynccontextmanager
    async def call(
        self, entrypoint: str, api: str = "", seconds_left: float | None = None
    ) -> AsyncIterator[Call]:
        """Limit a request's time, count it, and turn any failure into a `RequestError`.

        `seconds_left` is the time until the client's own deadline, if it set one.
        """
        call, code, start = Call(entrypoint, api), Code.OK, time.perf_counter()
        limit_ms = self.settings.rest_api_timeout_in_ms
        seconds_left = math.inf if seconds_left is None else seconds_left
        try:
            async with asyncio.timeout(min(limit_ms / 1000, seconds_left)):
                with call.held:
                    yield call
        except RequestError as error:
            code = error.code
            raise
        except TimeoutError:
            code = Code.DEADLINE_EXCEEDED
            if seconds_left < limit_ms / 1000:
                raise RequestError("Deadline Exceeded", code) from None
            message = f"Timed out after {limit_ms} ms (--rest_api_timeout_in_ms)"
            raise RequestError(message, code) from None
        except asyncio.CancelledError:
            # A client cancels its call at its deadline, a moment before we would.
            is_late = time.perf_counter() - start > seconds_left - _DEADLINE_SLACK_SECONDS
            code = Code.DEADLINE_EXCEEDED if is_late else Code.CANCELLED
            raise
        except Exception:
            code = Code.INTERNAL
            log.exception("a %s %s request failed", entrypoint, call.api)
            raise RequestError("Internal error. The server's log has the cause.", code) from None
        finally:
            # Names that clients make up all count under the empty name.
            name = call.model_name if call.model_name in self.models.by_name else ""
            self.metrics.requests.labels(name, code.name).inc()
            if code is Code.OK:
                latency = self.metrics.request_latency.labels(name, call.api, entrypoint)
                latency.observe(1e6 * (time.perf_counter() - start))

    async def run(self, call: Call, signature: Signature, inputs: Arrays) -> Arrays:
        start = time.perf_counter()
        await self._refuse_large_reply(signature, inputs)
        outputs = await self._runner.run(signature, inputs)
        size = replies.size_of(outputs)
        replies.require_size(size, self.settings.max_reply_bytes)
        call.held.enter_context(self.admission.reply(size))
        # TensorFlow Serving calls its runtime of sessions TF1, whatever version saved the model.
        latency = self.metrics.runtime_latency.labels(call.model_name, call.api.title(), "TF1")
        latency.observe(1e6 * (time.perf_counter() - start))
        return outputs

    async def _refuse_large_reply(self, signature: Signature, inputs: Arrays) -> None:
        """Refuse a request of too many rows before the model takes the memory for its outputs.

        A signature does not say whether an output has a row for each input row. So if the outputs
        might be too large, the first rows are run alone to find out.
        """
        limit, rows = self.settings.max_reply_bytes, count_rows(inputs)
        if rows <= 2 * _TRIAL_ROWS or signature.largest_likely_reply(inputs) <= limit:
            return
        first = {name: array[:_TRIAL_ROWS] for name, array in inputs.items()}
        try:
            outputs = await self._runner.run(signature, first)
        except RequestError:  # The first axis may be something else, such as a sound's samples.
            return
        by_row = {
            name: array for name, array in outputs.items() if array.shape[:1] == (_TRIAL_ROWS,)
        }
        replies.require_size(sum(a.nbytes for a in by_row.values()) * rows // _TRIAL_ROWS, limit)

    async def convert(self, cost: int, function: Callable[..., T], *arguments: Any) -> T:
        """Decode a request or encode a reply, without keeping other requests waiting.

        `cost` is the number of bytes of JSON that would take as long. Small jobs run at once.
        The largest run one at a time, because each further thread that competes for Python's
        interpreter lock delays the event loop.
        """
        if cost <= _INLINE_COST:
            return function(*arguments)
        threads = self._slow_converter if cost > _HIGH_COST else self._converters
        return await asyncio.get_running_loop().run_in_executor(threads, function, *arguments)

    def close(self) -> None:
        self._converters.shutdown(cancel_futures=True)
        self._slow_converter.shutdown(cancel_futures=True)
        self._runner.close()
