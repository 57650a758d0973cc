"""A `fit`'s training data: noting where it stands, and reading ahead to a checkpoint's place.

Most inputs can be put back to the start of an epoch, so the last whole epoch is enough to show that
the data is the same. The others are read from their start, and their batches are kept meanwhile,
in case they turn out to be another job's.
"""

import collections
import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import rich.console
import rich.progress
import tensorflow as tf

from samestep.compat import pipelines
from samestep.compat.fit_loops import Epochs, Execution
from samestep.errors import InputError
from samestep.runtime import deferred
from samestep.script.resume import digests, objects, python_state, values
from samestep.script.resume.python_state import CannotStore, Watched
from samestep.script.resume.spool import Spool
from samestep.script.resume.variables import Variables

Opening = dict[str, Any]  # The state of the input as an epoch begins.
Epoch = dict[str, Any]  # Its `batches`, their `digest`, the `first` one's, and whether it `ended`.
_MOST_ITERATOR_BYTES = 64 << 20  # A shuffle's buffer is part of an iterator's state.


@dataclass
class _ReadAhead:
    """An epoch that Keras has not come to yet."""

    rest: Iterator[Execution]
    read: list[tuple[Execution, list[Callable[[], Any]]]] = field(default_factory=list)
    digests: list[int] = field(default_factory=list)  # Up to each batch.
    has_ended: bool = False
    ran_out: bool = False  # Keras would have asked for one batch too many.


def kind_of(data: Any) -> str:
    if isinstance(data, tf.data.Dataset):
        return "dataset"
    if objects.is_of_keras(type(data), "PyDataset", "Sequence"):
        return "sequence"
    flat = tf.nest.flatten(data)[:1]
    is_arrays = all(x is None or hasattr(x, "shape") or np.isscalar(x) for x in flat)
    return "arrays" if is_arrays else "generator"


class Feed:
    def __init__(self, epochs: Epochs, data: Any, variables: Variables) -> None:
        self.epochs, self._variables, self.kind = epochs, variables, kind_of(data)
        roots = {} if self.kind == "arrays" else {"data": data}
        found = objects.Objects(roots)
        self.runs_python = self.kind in ("sequence", "generator") or found.calls_python
        generators = python_state.global_generators if self.runs_python else dict
        self.state = Watched(
            lambda: roots | generators() if self.runs_python or found.variables else {}
        )
        self.tallies = found.tallies()
        self.stages = list(pipelines.stages(epochs.dataset))
        self._has_iterator_state = epochs.is_one_pass or any(map(pipelines.is_random, self.stages))
        has_hidden_state = self.runs_python or found.variables or any(map(_draws, self.stages))
        self.can_go_back = not (
            self.kind == "generator"
            or found.has_iterator
            or epochs.has_own_length
            or any(map(pipelines.is_cache, self.stages))
            or (epochs.is_one_pass and has_hidden_state)
        )
        self.openings: dict[int, Opening] = {}  # Of the first epoch, and of the last few.
        self.current: Execution | None = None
        self._ahead: collections.deque[_ReadAhead] = collections.deque()
        self._spool = Spool()
        self._go_back: Callable[[], None] | None = None
        self._fresh: Opening | None = None
        self._is_too_large = False

    @property
    def may_look_ahead(self) -> bool:
        """A batch that was taken early would be missing from the iterator's state."""
        return not (self.can_go_back and self.epochs.is_one_pass)

    def begin(self) -> bool:
        return bool(self._ahead) or self.epochs.begin()

    def executions(self, number: int, meet_the_end: Callable[[], None]) -> Iterator[Execution]:
        """Of the epoch with this number in the job, for Keras's loop."""
        epoch = None
        if not self._ahead:
            self._spool.close()
            opening = self._opening()
            rest = self._open(self._fresh)
            self._fresh = None
            if opening is not None:
                first = next(rest, None)
                self._keep(number, self._with_iterator(opening, first))
                rest = itertools.chain([first] if first else [], rest)
        else:
            epoch, self._fresh = self._ahead.popleft(), None
            again = (
                Execution(one.step, one.count, (batch() for batch in batches))
                for one, batches in epoch.read
            )
            rest = itertools.chain(again, () if epoch.has_ended else epoch.rest)
        for self.current in rest:
            yield self.current
        if epoch is not None and epoch.ran_out:
            meet_the_end()

    def difference(self, stored: Sequence[Epoch], openings: dict[int, Opening]) -> str | None:
        """Read up to the end of the `stored` epochs, and say how the data differs, if it does."""
        if self._can_start_again():
            problem = self._jump(stored, openings)
            if problem:
                self.go_back()
            return problem
        with _progress(sum(epoch["batches"] for epoch in stored)) as advance:
            for number, epoch in enumerate(stored):
                if number == len(self._ahead):
                    if not self.epochs.begin():
                        return "the data runs out sooner"
                    self._ahead.append(_ReadAhead(self._open(None if number else self._fresh)))
                # Keras's own shuffle of arrays is settled by their digest and their first batch.
                keep = self.kind != "arrays" or number == 0
                if problem := self._compare(self._ahead[number], epoch, number, keep, advance):
                    return problem
        return None

    def read_ahead(self, counts: Sequence[int], *, last_ends: bool) -> list[Epoch]:
        """For epochs of which only the lengths are known."""
        found = []
        for number, count in enumerate(counts):
            if number == len(self._ahead) and self.epochs.begin():
                self._ahead.append(_ReadAhead(self._open(None if number else self._fresh)))
            if number < len(self._ahead):
                epoch, ends = self._ahead[number], last_ends or number < len(counts) - 1
                self._read(epoch, count + ends, True, lambda: None)
                own = epoch.digests[: None if ends else count] or [0]
                found.append(
                    {"batches": len(own), "first": own[0], "digest": own[-1], "ended": ends}
                )
        return found

    def batches_read(self) -> Iterator[Any]:
        """All that `difference` has read of an input that `stay` was called on."""
        self._require_whole_spool()
        return (batch() for epoch in self._ahead for _, batches in epoch.read for batch in batches)

    def stay(self) -> None:
        """Keep every batch from now on, as for an input that cannot go back."""
        self.go_back()
        self._go_back, self.can_go_back, self.kind = None, False, "generator"

    def go_on(self, stored: Sequence[Epoch], openings: dict[int, Opening], is_over: bool) -> int:
        """After `difference` found none. Return the step of the last batches that were trained."""
        if self.can_go_back:
            self.openings = deferred.read_all(openings)
        else:
            for _ in stored[1:]:
                self._ahead.popleft()
        self._fresh, epoch, step, left = None, self._ahead[0], 0, stored[-1]["batches"]
        while left > 0:
            one, batches = epoch.read.pop(0)
            step, left = one.step, left - len(batches)
        if is_over:
            self._ahead.popleft()
        return step

    def go_back(self) -> None:
        """So that Keras's loop gets the data from its start."""
        if self._go_back is not None:
            self._abandon()
            self._go_back()
        elif self._ahead:
            self._require_whole_spool()

    def _require_whole_spool(self) -> None:
        if self._spool.has_overflowed:
            raise InputError(
                "This `fit` turns out to differ from the stored job, after more batches were read "
                "than can be kept, from an input that cannot start again. Run the script with "
                "--fresh (in Python, fresh=True). What the run folder holds is kept."
            )

    def _can_start_again(self) -> bool:
        if self.can_go_back and self._go_back is None:
            counters, put_back, first = self.epochs.counters, self.state.remember(), self._values()
            fresh = None
            if self._has_iterator_state and self.epochs.begin():
                rest = self._open(None)
                one = next(rest, None)
                self._ahead.append(_ReadAhead(itertools.chain([one] if one else [], rest)))
                if (fresh := self._with_iterator({}, one)) is None:
                    self.can_go_back = False
                    return False
                del one, rest

            def go_back() -> None:
                put_back()
                self._assign(first)
                self.epochs.set_counters(counters)
                self._fresh = fresh

            self._go_back = go_back
            self.go_back()
        return self.can_go_back

    def _jump(self, stored: Sequence[Epoch], openings: dict[int, Opening]) -> str | None:
        whole = max(len(stored) - (1 if stored[-1]["ended"] else 2), 0)
        start = max((number for number in openings if number <= whole), default=0)
        for opening in openings.values():
            if name := self.state.other_start(opening["python"]):
                return f"`{name}` starts from another value"
        if start:  # The first batch shows whether the shuffle starts where it did.
            first = {**stored[0], "batches": 1, "ended": False, "digest": stored[0]["first"]}
            if problem := self._compare(self._reopen(0, openings.get(0)), first, 0):
                return problem
            self.go_back()
        with _progress(sum(epoch["batches"] for epoch in stored[start:])) as advance:
            for number in range(start, len(stored)):
                own = (
                    openings.get(number) if number == start or not self.epochs.is_one_pass else None
                )
                epoch = self._reopen(number, own)
                if problem := self._compare(epoch, stored[number], number, advance=advance):
                    return problem
        return None

    def _reopen(self, number: int, opening: Opening | None) -> _ReadAhead:
        self._ahead.clear()
        self.epochs.begin()
        if opening is not None:
            self.epochs.set_counters(opening["counters"])
            self.state.restore(opening["python"])
            self._assign(deferred.read_all(opening["variables"]))
        self._ahead.append(_ReadAhead(self._open(opening if number else self._fresh)))
        return self._ahead[0]

    def _open(self, opening: Opening | None) -> Iterator[Execution]:
        rest = self.epochs.executions()
        if opening is None or "iterator" not in opening or (first := next(rest, None)) is None:
            return rest
        state = deferred.read_all(opening["iterator"])
        pipelines.restore_iterator(first.iterator, state.tobytes())
        self.epochs.set_counters(opening["then"])
        return itertools.chain([first], rest)

    def _abandon(self) -> None:
        if self._ahead:
            self._ahead.clear()
            self.epochs.abandon()

    def _compare(
        self,
        epoch: _ReadAhead,
        stored: Epoch,
        number: int,
        keep: bool = False,
        advance: Callable[[], None] = lambda: None,
    ) -> str | None:
        count = stored["batches"]
        for wanted, digest in ((1, stored["first"]), (count, stored["digest"])):
            self._read(epoch, min(wanted, count), keep, advance)
            if count and epoch.digests[wanted - 1 : wanted] != [digest]:
                return f"the data of epoch {number + 1} is not the same, or comes in another order"
        if stored["ended"]:
            self._read(epoch, count + 1, keep, advance)
            if len(epoch.digests) > count:
                return f"epoch {number + 1} has more batches"
        return None

    def _read(self, epoch: _ReadAhead, count: int, keep: bool, advance: Callable[[], None]) -> None:
        if epoch.has_ended:
            return
        epoch.has_ended = True  # Unless the block below comes to its end.
        with self.epochs.ending():
            while len(epoch.digests) < count:
                if (one := next(epoch.rest, None)) is None:
                    return
                batches = list(itertools.islice(one.iterator, one.count))
                if not batches:
                    epoch.ran_out = True
                    raise StopIteration
                for batch in batches:
                    epoch.digests.append(digests.of_batch(batch, sum(epoch.digests[-1:])))
                    advance()
                kept = [self._spool.keep(batch) if keep else _not_kept for batch in batches]
                epoch.read.append((Execution(one.step, one.count, None), kept))
            epoch.has_ended = False

    def _opening(self) -> Opening | None:
        if not self.can_go_back or self._is_too_large:
            return None
        try:
            changes = self.state.changes(self.state.look(), self.tallies)
        except CannotStore:
            return None
        return {"counters": self.epochs.counters, "python": changes, "variables": self._values()}

    def _with_iterator(self, opening: Opening, first: Execution | None) -> Opening | None:
        if not self._has_iterator_state:
            return opening
        state = first and pipelines.iterator_state(first.iterator, self.epochs.dataset)
        self._is_too_large = len(state or b"") > _MOST_ITERATOR_BYTES
        if not state or self._is_too_large:
            return None
        return opening | {"iterator": np.frombuffer(state, np.uint8), "then": self.epochs.counters}

    def _keep(self, number: int, opening: Opening | None) -> None:
        if opening is not None:
            self.openings[number] = opening
            for old in sorted(self.openings.keys() - {0})[:-2]:
                del self.openings[old]

    def _values(self) -> dict[str, Any]:
        own = self.state.first.variables
        return {path: values.encode(self._variables.value(handle)) for path, handle in own.items()}

    def _assign(self, stored: dict[str, Any]) -> None:
        for path, handle in self.state.first.variables.items():
            if path in stored:
                self._variables.assign(handle, values.decode(stored[path]))


def _not_kept() -> Any:
    raise InputError(
        "This `fit` shuffles its arrays otherwise than the stored job did. Run the script with "
        "--fresh (in Python, fresh=True). What the run folder holds is kept."
    )


def _draws(stage: tf.data.Dataset) -> bool:
    """Whether its function has a random operation that keeps its place in its own kernel."""
    found = (op for one in pipelines.functions(stage) for op in digests.operations(one.graph))
    return any(map(digests.draws, found))


@contextlib.contextmanager
def _progress(batches: int) -> Iterator[Callable[[], None]]:
    console = rich.console.Console(stderr=True)
    options = {"transient": True, "redirect_stdout": False, "disable": not sys.stderr.isatty()}
    with rich.progress.Progress(console=console, **options) as bar:  # type: ignore[arg-type]
        task = bar.add_task("samestep: reading the data up to the checkpoint", total=batches)
        yield lambda: bar.advance(task)
