"""What samestep keeps while a script runs: the devices, the run folder, and the count of steps."""

import functools
import sys
import weakref
from collections import Counter
from pathlib import Path
from typing import Any

from samestep import callers
from samestep.cluster import topology
from samestep.partition import placement
from samestep.partition.placement import Placement
from samestep.script.journal import Journal


class Session:
    def __init__(
        self,
        devices: int | None,
        virtual_devices: int | None,
        directory: Path | None,
        seed: int | None,
    ) -> None:
        self._devices, self._virtual_devices = devices, virtual_devices
        self.seed = seed  # If samestep has seeded the script.
        self._counts: Counter[tuple[bool, bool]] = Counter()  # By (trains, was spread).
        self._warned: set[str] = set()
        self.sharded_optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        command = [] if "ipykernel" in sys.modules else sys.argv  # A kernel's changes each time.
        job = {"command": command, "seed": seed, "virtual_devices": virtual_devices}
        self.journal = (
            None if directory is None else Journal(directory, job, lambda: self.placement)
        )

    @functools.cached_property
    def placement(self) -> Placement:
        """It starts TensorFlow's runtime, so the script may configure that until its first step."""
        return placement.connect(self._devices, virtual_devices=self._virtual_devices)

    def note_optimizer(self, stock_init: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        stock_init(optimizer, *args, **kwargs)
        self.sharded_optimizers.add(optimizer)

    def count(self, *, trains: bool, spread: bool, steps: int = 1) -> None:
        self._counts[trains, spread] += steps

    def say_once(self, kind: str, text: str) -> None:
        if kind not in self._warned and topology.is_chief():
            print(f"samestep: {text}", file=sys.stderr)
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

    def summary(self) -> str:
        counts = self._counts
        size = self.placement.mesh.size if "placement" in vars(self) else self._devices or 1
        devices = f"{size} device{'s' * (size > 1)}"
        spread, alone = counts[True, True], counts[True, False]
        text = f"{spread:,} training steps were spread over {devices}, and {alone:,} were not."
        if others := counts[False, True] + counts[False, False]:
            text += (
                f" Of {others:,} batches that were evaluated or predicted, "
                f"{counts[False, True]:,} were spread."
            )
        return text

    def close(self) -> None:
        if self.journal is not None:
            self.journal.close()
