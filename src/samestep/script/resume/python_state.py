"""What has changed among some Python objects since a moment, for a checkpoint to bring back."""

import copy
import random
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from samestep.compat import fit_loops, pipelines
from samestep.script.resume import objects, values
from samestep.script.resume.objects import MISSING, Objects, Slot

Changes = dict[str, dict[str, Any]]  # By path: the digest of the first value, and the present one.
SlotId = tuple[int, Any]


class CannotStore(Exception):
    """The message says what changed that a checkpoint cannot hold."""


class Watched:
    def __init__(self, roots: Callable[[], Mapping[str, Any]]) -> None:
        self._roots = roots
        self.first = self.look()
        slots = self.first.slots
        self._first = {slot.id: _mark(self.first, path) for path, slot in slots.items()}
        self._clocks = {slot.id for slot in slots.values() if values.is_clock(slot.get())}
        self._changed: set[SlotId] = set()  # At any time, also if it has changed back.

    def look(self) -> Objects:
        return Objects(self._roots())

    def changes(self, now: Objects, leaving_out: Collection[SlotId] = ()) -> Changes:
        found = {}
        for path, slot in now.slots.items():
            if slot.id in leaving_out:
                continue
            if _mark(now, path) == self._first.get(slot.id) and slot.id not in self._changed:
                continue
            if slot.id not in self._first and not self.first.slot(path):  # Part of a new object.
                continue
            if now.digests[path] is not None:
                self._changed.add(slot.id)
                found[path] = {"first": self._began(slot), "value": values.encode(slot.get())}
            elif slot.is_users and not objects.is_harmless(slot.get()):
                kind = type(slot.get()).__name__
                raise CannotStore(f"`{slot.key}` now holds a {kind}, which cannot be stored")
        return found

    def other_start(self, changes: Changes) -> str | None:
        """The name of a value that the changes were made to, and that began otherwise this time."""
        for path, change in changes.items():
            if (slot := self.first.slots.get(path)) and self._began(slot) != change["first"]:
                return path.removesuffix("/state").rpartition("/")[2]
        return None

    def restore(self, changes: Changes, leaving_out: Collection[SlotId] = ()) -> None:
        """What the script no longer has, such as a callback that was taken out, is passed over."""
        now = self.look()
        for path, change in changes.items():
            value = values.decode(change["value"])  # On all workers, since the chief sends it.
            if (slot := now.slot(path)) and slot.id not in leaving_out:
                self._changed.add(slot.id)
                _put(slot, value)

    def remember(self) -> Callable[[], None]:
        """Return what puts everything back as it is now."""
        now, changed = self.look(), set(self._changed)
        held = [(slot, slot.get(), now.digests[path]) for path, slot in now.slots.items()]
        copies = [(*one, one[2] and copy.deepcopy(one[1])) for one in held]

        def put_back() -> None:
            known = {slot.id for slot, *_ in copies}
            for slot in self.look().slots.values():
                if slot.id not in known and slot.is_users and isinstance(slot.owner, dict):
                    del slot.owner[slot.key]
            for slot, value, digest, copied in copies:
                if digest is None or values.digest(slot.get()) != digest:
                    is_state = digest is not None and not values.fill(value, copy.deepcopy(copied))
                    if slot.get() is not value:
                        slot.set(copied if is_state else value)
            self._changed = set(changed)

        return put_back

    def _began(self, slot: Slot) -> str | None:
        first = self._first.get(slot.id)
        return first if isinstance(first, str) and slot.id not in self._clocks else None


def marks(found: Objects) -> dict[SlotId, Any]:
    return {slot.id: _mark(found, path) for path, slot in found.slots.items()}


def global_generators() -> dict[str, Any]:
    return {
        "random": random.random.__self__,  # type: ignore[attr-defined]
        "np.random": np.random.rand.__self__,  # type: ignore[attr-defined]
        "tf.random": pipelines.eager_seed_source(),
        "tf_keras's random": fit_loops.keras_2_random(),
    }


def _mark(found: Objects, path: str) -> Any:
    """Equal as long as the slot holds the same."""
    if (digest := found.digests[path]) is not None:
        return digest
    value = found.slots[path].get()
    return id(value), list(map(id, value)) if isinstance(value, list) else None


def _put(slot: Slot, value: Any) -> None:
    present = slot.get()
    is_shared = present is not MISSING and present is slot.get()  # A generator's state is a copy.
    if not (is_shared and values.fill(present, value)):
        slot.set(value)
