"""The processes of a job: joining them, and the small messages that they exchange."""

import atexit
import contextlib
import functools
import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from samestep import errors
from samestep.cluster import (
    devices,
    handshake,
    meetings,
    nccl,
    network,
    settings,
    topology,
    watchdog,
)
from samestep.cluster.collectives import Group
from samestep.cluster.topology import Topology
from samestep.compat import coordination, server_socket, startup
from samestep.errors import InputError, SamestepError

SILENCE_SECONDS = 30  # A worker that sends no heartbeat for this long is dead or frozen.
# A collective can end on one worker while its last bytes are still on their way to another. If the
# first then exits at once, the second loses them and takes that for a crash.
_SECONDS_BEFORE_EXIT = 0.5
_LOST = (
    tf.errors.UnavailableError,
    tf.errors.DeadlineExceededError,
    tf.errors.CancelledError,
    tf.errors.AbortedError,
)


class Workers:
    """This process's view of the job. With one worker, every exchange is a plain return."""

    def __init__(self, layout: Topology) -> None:
        self.rank = layout.rank
        self.count = len(layout.addresses)
        self.is_chief = layout.rank == 0
        self.name = layout.name
        self._group = Group(self.count, local=self.count == 1)
        self._sums: dict[tf.TensorSpec, Callable[[np.ndarray], tf.Tensor]] = {}

    def gather_numbers(self, numbers: Sequence[float]) -> np.ndarray:
        """Give every worker the numbers of all, a row for each worker."""
        table = np.zeros((self.count, len(numbers)))
        table[self.rank] = numbers
        return self._sum(table)

    def gather_bytes(self, data: bytes | memoryview) -> list[bytes]:
        message = bytes(data)
        if self.count == 1:
            return [message]
        ends = np.cumsum(self.gather_numbers([len(message)])[:, 0]).astype(int)
        starts = [0, *ends[:-1]]
        words = np.zeros(ends[-1] // 8 + 1, np.int64)  # Workers fill disjoint bytes: no carries.
        words.view(np.uint8)[starts[self.rank] : ends[self.rank]] = np.frombuffer(message, np.uint8)
        joined = self._sum(words).tobytes()
        return [joined[start:end] for start, end in zip(starts, ends, strict=True)]

    def gather(self, value: Any) -> list[Any]:
        """Give every worker the JSON values of all."""
        return [json.loads(text) for text in self.gather_bytes(json.dumps(value).encode())]

    def on_chief(self, action: Callable[[], bytes | None]) -> bytes:
        """Run `action` on the chief alone; every worker gets its result, or its error."""
        if self.count == 1:
            return action() or b""
        result, failure = b"", None
        if self.is_chief:
            try:
                result = action() or b""
            except SamestepError as error:
                failure = ["InputError" if isinstance(error, InputError) else "", str(error)]
        if failure := self.gather(failure)[0]:
            raise getattr(errors, failure[0], SamestepError)(failure[1])
        return self.gather_bytes(result)[0]

    @contextlib.contextmanager
    def meeting(self, way_out: str = "") -> Iterator[None]:
        """Wrap a call that waits for the other workers, so that it ends in an error, not a hang."""
        if self.count == 1:
            yield
            return
        meetings.begun += 1
        try:
            with watchdog.watching(way_out=way_out):
                yield
        except _LOST as error:
            raise SamestepError(
                f"{self.name(self.rank)} lost another worker: {first_line(error)} "
                "Run the same command again to resume from the last checkpoint."
            ) from None
        finally:
            meetings.ended += 1

    def _sum(self, value: np.ndarray) -> np.ndarray:
        if self.count == 1:
            return value
        # A collective has one shape. Padding to a power of two keeps their number small.
        padded = np.zeros(1 << max(value.size - 1, 1).bit_length(), value.dtype)
        padded[: value.size] = value.ravel()
        spec = tf.TensorSpec(padded.shape, padded.dtype)
        if spec not in self._sums:
            function = tf.function(self._group.new_sum(), autograph=False)
            self._sums[spec] = function.get_concrete_function(spec)
        with self.meeting(), tf.device("CPU:0"):
            return self._sums[spec](tf.constant(padded)).numpy()[: value.size].reshape(value.shape)


@functools.cache
def join(layout: Topology) -> Workers:
    """Connect to the other workers, if there are any, and wait until all have arrived."""
    if len(layout.addresses) > 1:
        startup.at_start(functools.partial(start_server, layout))
        tf.config.list_logical_devices()  # Starts the runtime.
        if coordination.own_task() is None:
            raise InputError(
                "With several workers, the Trainer must be created before TensorFlow's runtime "
                "starts: before any tensor, Dataset, model, optimizer or metric."
            )
    return Workers(layout)


def start_server(layout: Topology) -> None:
    """Start TensorFlow's runtime with the server through which the other workers reach it."""
    where, is_open = network.of(layout), settings.network() == "open"
    if not is_open and not server_socket.is_possible():
        raise network.cannot_be_closed()
    answers = handshake.gather([devices.gpu_uuids(), nccl.will_be_used()], layout)
    _refuse_shared_gpus(layout, [uuids for uuids, _ in answers])
    # gRPC would send the workers' traffic to the proxy that $http_proxy names.
    options = [os.environ.get("TF_GRPC_DEFAULT_OPTIONS"), "grpc.enable_http_proxy=0"]
    os.environ["TF_GRPC_DEFAULT_OPTIONS"] = ",".join(filter(None, options))
    addresses = [f"[{h}]:{port}" if ":" in h else f"{h}:{port}" for h, port in where.endpoints]
    with contextlib.ExitStack() as stack:
        if not is_open or (not where.peers and server_socket.is_possible()):
            listener = stack.enter_context(where.bind())
            stack.enter_context(server_socket.instead_of_its_own(listener, where.admits))
        # If a worker dies just now, TensorFlow can wait for ever.
        stack.enter_context(watchdog.exiting_after(settings.timeout() + SILENCE_SECONDS))
        try:
            coordination.start_server(
                addresses,
                layout.rank,
                nccl=all(uses_nccl for _, uses_nccl in answers),
                join_seconds=settings.timeout(),
                silence_seconds=min(SILENCE_SECONDS, settings.timeout()),
            )
        except tf.errors.OpError as error:
            raise SamestepError(
                f"{layout.name(layout.rank)} could not join the others: {first_line(error)} "
                "Check that every worker's port is free and reachable."
            ) from None
    handshake.is_over = True
    atexit.register(time.sleep, _SECONDS_BEFORE_EXIT)


def _refuse_shared_gpus(layout: Topology, uuids: list[list[str]]) -> None:
    owners: dict[str, int] = {}
    for rank, own in enumerate(uuids):
        for uuid in own:
            if owners.setdefault(uuid, rank) != rank:
                raise InputError(
                    f"{layout.name(owners[uuid])} and {layout.name(rank)} would both use {uuid}, "
                    "and workers cannot share a GPU. Give each its own with CUDA_VISIBLE_DEVICES, "
                    "or start them with `samestep launch`."
                )


_alone = threading.local()


def current() -> Workers:
    return join(current_layout())


def current_layout() -> Topology:
    return Topology() if getattr(_alone, "on", False) else topology.from_environment()


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """Trainers made in here run in this process only, whatever the environment says."""
    before, _alone.on = getattr(_alone, "on", False), True
    try:
        yield
    finally:
        _alone.on = before


def first_line(error: tf.errors.OpError) -> str:
    lines = [line.strip() for line in error.message.splitlines() if line.strip()]
    telling = [line for line in lines if "aborted by" in line] or lines or ["no cause given"]
    return telling[0].split("aborted by: ")[-1][:300].rstrip(".") + "."
