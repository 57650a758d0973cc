"""What is known of each variable's value, while calls that an earlier run has made are left out.

A variable's version names its value. It is a digest of the value, or of the call that wrote it. A
call that is left out only gives its variables their versions, and they are stale. Whoever then
touches one gets its value first: from the run folder, or else by making the calls after all.
"""

import contextlib
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.compat import runtime
from samestep.errors import InputError
from samestep.runtime import copies, shards
from samestep.script.resume import digests
from samestep.script.resume.spool import Spool

_ATTRIBUTE = "samestep_state"
_NO_USE = {"DestroyResourceOp", "DisableCopyOnRead", "VarIsInitializedOp", "VariableShape"}
_serials = itertools.count()


@dataclass(eq=False)
class State:
    serial: int = field(default_factory=_serials.__next__)  # The order in which they were made.
    version: str | None = None  # None until someone asks for it.
    writes: int = 0
    is_stale: bool = False
    is_trained: bool = False  # A rerun may leave out what made its value, so reads are recorded.
    is_ours: bool = False  # Only samestep reads it.
    is_followed: bool = False  # The calls that were left out know how it came by its value.
    before_call: tuple[str, str] | None = None  # Its digest and version, which may still hold.


def of(handle: tf.Tensor) -> State:
    if (state := getattr(handle, _ATTRIBUTE, None)) is None:
        setattr(handle, _ATTRIBUTE, state := State())
    return state


def among(tensors: Iterable[tf.Tensor]) -> list[tf.Tensor]:
    """The handles of the script's variables."""
    handles = (x for x in tensors if x.dtype is tf.resource)
    return [
        x
        for x in handles
        if (hasattr(x, _ATTRIBUTE) or runtime.variable_spec(x)) and not of(x).is_ours
    ]


@dataclass
class _LeftOut:
    call: Callable[[list[tf.Tensor]], Any]
    arguments: Callable[[], list[tf.Tensor]]
    values: list[tuple[tf.Tensor, tf.Tensor]]  # What others gave its variables before it.


class Variables:
    def __init__(
        self,
        stored: Callable[[str], Any],
        on_read: Callable[[tf.Tensor], None],
        say: Callable[[str], None],
    ) -> None:
        """`stored(version)` is a value or None. `on_read` hears of reads of trained variables."""
        self._stored, self._on_read, self._say = stored, on_read, say
        self.on_change: Callable[[tf.Tensor, bool], None] | None = None  # And whether it is sure.
        self._stale: dict[int, tf.Tensor] = {}
        self._followed: dict[int, tf.Tensor] = {}
        self._left_out: list[_LeftOut] = []
        self._spool = Spool()
        self._local, self._lock = threading.local(), threading.RLock()
        runtime.watch_resources(self._heard)

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        before, self._local.is_ours = getattr(self._local, "is_ours", False), True
        try:
            yield
        finally:
            self._local.is_ours = before

    def value(self, handle: tf.Tensor) -> np.ndarray:
        with self.unwatched():
            return shards.value(handle)

    def version(self, handle: tf.Tensor) -> str:
        state = of(handle)
        if state.version is None or (copies.of(handle).volatile and not state.is_stale):
            digest, before = digests.of_array(self.value(handle)), state.before_call
            state.version = before[1] if before and before[0] == digest else digest
        return state.version

    def assign(self, handle: tf.Tensor, value: Any) -> None:
        self._set(handle, value)
        self.written([handle])

    def written(self, handles: Sequence[tf.Tensor], key: str | None = None) -> None:
        """By the call that has this `key`, if it has one."""
        for i, handle in enumerate(handles):
            state = of(handle)
            state.version, state.is_trained = key and f"{key}:{i}", key is not None
            state.is_stale, state.is_followed, state.before_call = False, False, None
            state.writes += 1
            if self._stale:
                self._stale.pop(id(handle), None)
            if self.on_change is not None:
                self.on_change(handle, True)

    def leave_out(
        self,
        call: Callable[[list[tf.Tensor]], Any],
        arguments: list[tf.Tensor],
        read: Sequence[tf.Tensor],
        written: Sequence[tf.Tensor],
        key: str,
    ) -> None:
        with self._lock, self.unwatched():
            new = [handle for handle in read if not of(handle).is_followed]
            kept = self._spool.keep(arguments)
            if not self._spool.has_overflowed:
                self._left_out.append(_LeftOut(call, kept, [(h, copies.read(h)) for h in new]))
            self.written(written, key)
            for handle in written:
                of(handle).is_stale, self._stale[id(handle)] = True, handle
            for handle in (*new, *written):
                of(handle).is_followed, self._followed[id(handle)] = True, handle

    def read(self, handles: Iterable[tf.Tensor]) -> None:
        """Before someone uses the values."""
        for handle in handles:
            state = of(handle)
            if state.is_stale:
                with self._lock:
                    if state.is_stale and not self._fetch(handle):
                        self._make_the_calls()
            if state.is_trained:
                self._on_read(handle)

    def catch_up(self) -> None:
        """Give every stale variable its value."""
        with self._lock:
            if not all(map(self._fetch, list(self._stale.values()))):
                self._make_the_calls()
            self._forget_the_calls()

    def make_the_calls(self) -> bool:
        """Those that were left out. Return whether there were any."""
        with self._lock:
            if were_any := bool(self._followed):
                self._make_the_calls()
            return were_any

    def _fetch(self, handle: tf.Tensor) -> bool:
        if (value := self._stored(self.version(handle))) is not None:
            self._set(handle, value)
            of(handle).is_stale = False
            del self._stale[id(handle)]
        return value is not None

    def _make_the_calls(self) -> None:
        if self._spool.has_overflowed:
            raise InputError(
                "The script now takes another way than the stored run did, and too many of its "
                "batches have gone by to train on them after all. Run it again with --fresh (in "
                "Python, fresh=True). What the run folder holds is kept."
            )
        self._say(
            f"the run folder lacks weights that the script now needs, so {len(self._left_out):,} "
            "steps that were left out are computed after all."
        )
        with self.unwatched():
            present = [(h, copies.read(h)) for h in self._followed.values() if not of(h).is_stale]
            for one in self._left_out:
                for handle, value in one.values:
                    self._set(handle, value)
                one.call(one.arguments())
            for handle, value in present:
                self._set(handle, value)
        for handle in self._stale.values():
            of(handle).is_stale = False
        self._stale.clear()
        self._forget_the_calls()

    def _forget_the_calls(self) -> None:
        if self._followed:
            for handle in self._followed.values():
                of(handle).is_followed = False
            self._spool.close()
            self._followed, self._left_out, self._spool = {}, [], Spool()

    def _set(self, handle: tf.Tensor, value: Any) -> None:
        with self.unwatched():
            tf.raw_ops.AssignVariableOp(resource=handle, value=value)

    def _heard(self, op: str, handle: tf.Tensor) -> None:
        if op in _NO_USE or not among([handle]) or getattr(self._local, "is_ours", False):
            return
        if op != "AssignVariableOp":
            self.read([handle])
        if digests.is_read(op) or runtime.makes_a_dataset(op):
            return
        if runtime.op_definition(op) is not None:
            self.written([handle])
            return
        # A function, such as one that saves a checkpoint, need not change what it is given.
        state = of(handle)
        if state.is_trained:
            state.before_call = digests.of_array(self.value(handle)), self.version(handle)
        state.version, state.is_followed, state.writes = None, False, state.writes + 1
        if self.on_change is not None:
            self.on_change(handle, False)
