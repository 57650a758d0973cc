"""Passing a state between the chief and the other workers, a tensor at a time."""

import collections
import json
from collections.abc import Callable
from typing import Any

import numpy as np

from samestep.cluster.workers import Workers
from samestep.runs.checkpoints import Snapshot
from samestep.runtime.deferred import Deferred, mapped


def from_chief(workers: Workers, find: Callable[[], Snapshot | None]) -> Snapshot | None:
    """Give every worker what `find` returns on the chief. All must then read the same arrays."""
    if workers.count == 1:
        return find()
    on_chief: list[Callable[[], np.ndarray]] = []

    def described(value: Any) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        is_deferred = isinstance(value, Deferred)
        on_chief.append(value.read if is_deferred else lambda: value)
        frozen = is_deferred and value.frozen
        return {"on_chief": [len(on_chief) - 1, value.shape, str(value.dtype), frozen]}

    def deferred(value: dict[str, Any]) -> Any:
        if list(value) != ["on_chief"]:
            return value
        number, shape, dtype, frozen = value["on_chief"]

        def read() -> np.ndarray:
            data = workers.on_chief(lambda: on_chief[number]().tobytes())
            return np.frombuffer(data, dtype).reshape(shape).copy()

        return Deferred(tuple(shape), dtype, read, frozen)

    text = workers.on_chief(lambda: json.dumps(find(), default=described).encode())
    snapshot: Snapshot | None = json.loads(text, object_hook=deferred)
    return snapshot


def to_chief(workers: Workers, snapshot: Snapshot, write: Callable[[Snapshot], None]) -> None:
    """Call `write` on the chief. The others send their pieces of sharded variables as it reads."""
    unread: collections.deque[Callable[[], np.ndarray]] = collections.deque()

    def in_turn(value: Deferred) -> Deferred:
        if not value.needs_all_workers:
            return value
        unread.append(value.read)
        return Deferred(value.shape, value.dtype, lambda: unread.popleft()())

    def read_the_rest() -> None:
        while unread:
            unread.popleft()()

    def write_on_chief() -> None:
        try:
            write(ordered)
        finally:  # If the disk is full, the others must not be left waiting.
            read_the_rest()

    ordered = mapped(in_turn, snapshot) if workers.count > 1 else snapshot
    if not workers.is_chief:
        read_the_rest()
    workers.on_chief(write_on_chief)
