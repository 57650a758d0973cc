"""The seed of a script that must draw alike in several processes: its workers, or its reruns.

It only fills in for the seeds that the script leaves out. TensorFlow's global seed is not set,
since that would make `Dataset.map` repeat itself in every epoch, and all functions draw the same
noise. No TensorFlow is imported.
"""

import collections
import contextlib
import functools
import hashlib
import os
import random
import secrets
import sys
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np

from samestep import callers
from samestep.cluster import handshake, topology
from samestep.compat import patching
from samestep.runs import loops
from samestep.runs.description import read_description
from samestep.storage import working_copy

VARIABLE = "SAMESTEP_SEED"


class Seeds:
    """Hands out seeds by their place in the script's `for` loops.

    A script that skips the folds it has finished therefore builds the next fold's model as an
    unbroken run would have, and not as a copy of the first fold's.
    """

    def __init__(self, seed: int, *, is_global: bool = False) -> None:
        """A run folder of the first format was trained under TensorFlow's global seed."""
        self.seed, self.is_global = seed, is_global
        self._counts: collections.ChainMap[str, int] = collections.ChainMap()
        self._local = threading.local()
        self._script_seeded_python = is_global
        self._forks, self._is_installed = 0, False

    def install(self, *, is_seeded: bool = False) -> None:
        """`is_seeded` says that the script has already set its own seeds."""
        if self._is_installed:
            return
        self._is_installed = True
        self._script_seeded_python |= is_seeded
        if not is_seeded:
            random.seed(self.seed)
            np.random.seed(self.seed)
        patching.install(
            [
                (random, "seed", self._python_seed),
                (random, "randint", self._randint),
                (np.random.bit_generator, "randbits", self._entropy),
            ]
        )
        loops.watch_temporary_names()
        os.register_at_fork(before=self._before_fork, after_in_child=self._after_fork)

    def draw(self) -> int:
        """A new seed, from 1 to a billion."""
        counts, place = getattr(self._local, "own", None) or (self._counts, repr(loops.values()))
        counts[place] = count = counts.get(place, 0) + 1
        return hashed(self.seed, place, count) % 10**9 + 1

    @contextlib.contextmanager
    def apart(self, counts: dict[str, int], name: str) -> Iterator[None]:
        """For code that is traced sooner or later, depending on whether the run was resumed."""
        before, self._local.own = getattr(self._local, "own", None), (counts, name)
        try:
            yield
        finally:
            self._local.own = before

    def counts_from_now(self) -> dict[str, int]:
        """A dict that later draws write to, for a checkpoint to keep."""
        self._counts = collections.ChainMap({}, dict(self._counts))
        return self._counts.maps[0]  # type: ignore[return-value]

    def _python_seed(self, stock: Any, *args: Any, **kwargs: Any) -> None:
        self._script_seeded_python = True
        stock(*args, **kwargs)

    def _randint(self, stock: Any, a: int, b: int) -> int:
        """Both Kerases get their seeds from `random.randint(1, 10**9)`."""
        is_seed = (a, b) == (1, 10**9) and not self._script_seeded_python
        if is_seed and _caller().f_globals.get("__name__", "").startswith(("keras.", "tf_keras.")):
            return self.draw() if loops.values() else stock(a, b)
        return stock(a, b)

    def _entropy(self, stock: Any, bits: int) -> int:
        """For the script's own `default_rng()`. A library's search must not repeat its trials."""
        is_scripts = callers.is_users(_caller().f_code.co_filename) and not self.is_global
        return hashed(self.draw(), self.draw()) % 2**bits if is_scripts else stock(bits)

    def _before_fork(self) -> None:
        self._forks = self.draw()

    def _after_fork(self) -> None:
        """Python gives each child a stream of its own, from the system."""
        self.seed = hashed(self.seed, self._forks)
        random.setstate(random.Random(self.seed).getstate())


@functools.cache
def choose(directory: Path | None, given: int | None, fresh: bool) -> Seeds | None:
    """None for a script that runs once and alone, which is left as it is.

    The seed is the one given, or `SAMESTEP_SEED`, or the run folder's, or else a new one.
    """
    if given is None and (text := os.environ.get(VARIABLE, "").strip()):
        given = int(text) if text.isdecimal() else zlib.crc32(text.encode())
    several = len(topology.from_environment().addresses) > 1
    if given is None and directory is None and not several:
        return None
    stored: dict[str, Any] = {}
    if directory is not None and topology.is_chief():
        working_copy.fetch(directory)
        if not fresh and (directory / "run.json").exists():
            stored = read_description(directory)
    seed = stored.get("job", {}).get("seed") if given is None else given
    is_global = (
        "command" in stored.get("job", {})
        and seed == stored["job"].get("seed")
        and _had_global_seed(stored)
    )
    own = secrets.randbelow(10**9) if seed is None else seed % 2**32
    chosen, is_global = handshake.gather([own, is_global])[0]
    return Seeds(chosen, is_global=is_global)


def hashed(*parts: Any) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:16], "little")


def _had_global_seed(description: dict[str, Any]) -> bool:
    return bool(description["job"].get("global_seed", description["format"] == 1))


def _caller() -> FrameType:
    """Of the patched function from which this is called."""
    return sys._getframe(3)
