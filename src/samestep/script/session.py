"""What samestep keeps while a script runs: the devices, the run folder, and the count of steps."""

import atexit
import contextlib
import functools
import multiprocessing.util
import os
import sys
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from samestep import callers
from samestep.cluster import topology
from samestep.errors import SamestepError
from samestep.partition import placement
from samestep.partition.placement import Placement, Resources
from samestep.runs import signals
from samestep.runs.profile import Profile
from samestep.runs.seeds import Seeds
from samestep.runs.timing import Timing
from samestep.runtime.budget import Budget
from samestep.runtime.checking import first_call
from samestep.script import accounts
from samestep.script.counts import counts

_UNTIMED = contextlib.nullcontext()


@dataclass(frozen=True)
class Telling:
    """What the user wants to hear."""

    verify: bool = True
    explain: bool = False
    quiet: bool = False
    profile: Path | None = None  # The folder for the trace.


class Session:
    def __init__(
        self,
        resources: Resources,
        seeds: Seeds | None,
        telling: Telling,
    ) -> None:
        self._telling, self.verifies = telling, first_call.is_wanted(telling.verify)
        self.accounts: list[accounts.Account] = []
        self._timing, self._profile = Timing(), None
        if telling.profile is not None and topology.is_chief():
            self._profile = Profile(telling.profile)
        self._resources, self._devices, self.seeds = resources, resources.devices, seeds
        self.budget = Budget(resources.memory_per_device, lambda: self.placement, self.say)
        self._warned: set[str] = set()
        self.optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.is_chief, self.is_closing = topology.is_chief(), False
        self.on_close: list[Callable[[], None]] = []  # The last is called first.
        self._process = os.getpid()
        self.settings = {
            "command": [] if "ipykernel" in sys.modules else list(sys.argv),  # A kernel's changes.
            "seed": seeds and seeds.seed,
            "global_seed": seeds and seeds.is_global,
            "virtual_devices": resources.virtual_devices,
        }
        atexit.register(self._close_or_fail)

    @functools.cached_property
    def placement(self) -> Placement:
        """It starts TensorFlow's runtime, so the script may configure that until its first step."""
        self.close_at_exit()
        placed = placement.connect(self._resources)
        if placed.mesh.workers.count > 1:
            signals.take_back()
        return placed

    @property
    def has_a_chosen_layout(self) -> bool:
        return self._resources != Resources()

    @property
    def is_profiled(self) -> bool:
        return self._profile is not None

    def note_optimizer(self, stock_init: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(optimizer, *args, **kwargs)
        self.optimizers.add(optimizer)

    def count(self, *, trains: bool, spread: bool, steps: int = 1) -> None:
        counts.add(trains, spread, steps, self._size if counts.is_child else 0)

    def timing(self, trains: bool, is_new: bool) -> contextlib.AbstractContextManager[None]:
        """Around a call. One that `is_new` has to compile first."""
        is_timed = self._profile is not None and not (is_new and not self._timing.steps)
        return self._timed(trains and not is_new) if is_timed else _UNTIMED

    def waiting_for_input(self, trains: bool) -> contextlib.AbstractContextManager[None]:
        return self._timing.of("input") if self._profile and trains else _UNTIMED

    @contextlib.contextmanager
    def _timed(self, counts_as_step: bool) -> Iterator[None]:
        assert self._profile
        self._timing.begin()
        with self._profile.call(self._timing) if counts_as_step else _UNTIMED:
            start = time.perf_counter()
            yield
            self._timing.add_call(1, time.perf_counter() - start, traced=not counts_as_step)
        if counts_as_step:
            self._timing.end_here()

    def say(self, text: str) -> None:
        if self.is_chief and not self._telling.quiet:
            print(f"samestep: {text}", file=sys.stderr)

    def say_once(self, kind: str, text: str) -> None:
        if kind not in self._warned:
            self.say(text)
        self._warned.add(kind)

    def warn_once(self, message: str, operation: Any = None) -> None:
        """Once for each line of the script."""
        if (place := callers.place(operation)) + message not in self._warned:
            self._warned.add(place + message)
            callers.warn(message, operation)

    def warn_of_one_device(self, reason: str, way_out: str, operation: Any = None) -> None:
        if (self._devices or self.placement.mesh.size) > 1 or len(
            topology.from_environment().addresses
        ) > 1:
            self.warn_once(f"This runs on one device, because {reason}. {way_out}", operation)

    @property
    def _size(self) -> int:
        return self.placement.mesh.size if "placement" in vars(self) else self._devices or 1

    def summary(self) -> str:
        return counts.summary(self._size) + accounts.summary(self.accounts, self._size)

    def close(self) -> None:
        """Raises SamestepError if the last write to the run folder fails."""
        if not self.is_closing:
            self.is_closing = True
            try:
                if self._profile is not None:
                    print(self._profile.summary(self._timing), file=sys.stderr)
                for action in reversed(self.on_close):
                    action()
            finally:
                if self._telling.explain and self.is_chief:
                    print(accounts.text(self.accounts), file=sys.stderr)
                if not counts.is_child:
                    self.say(self.summary())

    def close_at_exit(self) -> None:
        """A child of `multiprocessing` ends without calling what `atexit` has."""
        if self._process != os.getpid():
            self._process = os.getpid()
            multiprocessing.util.Finalize(None, self._close_or_fail, exitpriority=0)

    def _close_or_fail(self) -> None:
        """An error in an exit handler would leave the exit code at 0."""
        try:
            self.close()
        except SamestepError as error:
            print(f"error: {error}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)
