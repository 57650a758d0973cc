"""Which rows make each slice of a batch, and which device runs it."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from samestep.cluster import mesh, settings
from samestep.cluster.mesh import Mesh
from samestep.compat import versions
from samestep.errors import InputError
from samestep.graph.nodes import Slice
from samestep.validation import byte_count, whole

Shards = Literal["nothing", "optimizer", "weights"]  # With the weights goes the optimizer's state.


@dataclass(frozen=True)
class Resources:
    """What the user has asked for, under `samestep run` or of a Trainer."""

    devices: int | None = None
    micro_batches: int = 1
    virtual_devices: int | None = None
    shard_optimizer: bool = False
    shard_weights: bool = False
    memory_per_device: int | None = None  # In bytes.

    @classmethod
    def checked(
        cls,
        devices: int | None,
        micro_batches: int,
        virtual_devices: int | None,
        shard_optimizer: bool,
        shard_weights: bool,
        memory_per_device: int | str | None,
    ) -> "Resources":
        for name, value in (("shard_optimizer", shard_optimizer), ("shard_weights", shard_weights)):
            if value not in (True, False):
                raise InputError(f"{name} is {value!r}; choose True, False.")
        own = cls(
            whole("devices", devices, least=1, optional=True),
            whole("micro_batches", micro_batches, least=1) or 1,
            whole("virtual_devices", virtual_devices, least=1, optional=True),
            shard_optimizer,
            shard_weights,
            None if memory_per_device is None else byte_count(memory_per_device),
        )
        if own.virtual_devices and own.micro_batches > 1:
            raise InputError(
                "virtual_devices already makes each device run its rows in parts. To save more "
                "memory, raise it, and leave out micro_batches."
            )
        return own


@dataclass(frozen=True)
class Placement:
    """A batch is cut as `numpy.array_split` would cut it.

    With micro-batches, it is cut for the replicas, and each one's rows into `parts` slices. With
    virtual devices, it is cut into `parts` slices, and each replica has a run of them.
    """

    mesh: Mesh
    parts: int = 1
    virtual: bool = False
    local_statistics: bool = False
    side_by_side: int = 1  # How many slices of a device may run at once.
    shards: Shards = "nothing"  # Of which each replica keeps only a piece.

    @property
    def count(self) -> int:
        return self.parts if self.virtual else self.parts * self.mesh.size

    @property
    def loops(self) -> bool:
        """Whether a device runs several slices, one after the other."""
        return self.count > self.mesh.size

    @property
    def groups(self) -> int:
        """Of slices that share their batch statistics."""
        return self.count if self.virtual else self.mesh.size if self.local_statistics else 1

    @property
    def divisions(self) -> tuple[int, int]:
        """Into how many runs the rows are cut, and into how many slices each run."""
        return (self.parts, 1) if self.virtual else (self.mesh.size, self.parts)

    def slices_of(self, replica: int) -> range:
        return range(*_cuts(self.count, self.mesh.size)[replica : replica + 2])

    def rows_of_each_replica(self, rows: int) -> list[int]:
        bounds, spans = self.bounds(rows), map(self.slices_of, range(self.mesh.size))
        return [bounds[span.stop] - bounds[span.start] for span in spans]

    @functools.cached_property
    def slices(self) -> list[Slice]:
        """Those of this worker. The ones that run one after the other stand as one."""
        own: list[Slice] = []
        for device, span in enumerate(map(self.slices_of, self.mesh.local)):
            cuts = itertools.pairwise(_cuts(len(span), min(len(span), self.side_by_side)))
            own += (Slice(span[a], device, b - a) for a, b in cuts)
        return own

    def subtrees(self, own: range, within: range | None = None) -> Iterator[range]:
        """Virtual devices add their slices in pairs, then pairs of those, and so on.

        These are the largest of those sums that need only the slices in `own`.
        """
        span = range(self.count) if within is None else within
        if span[0] in own and span[-1] in own:
            yield span
        elif span.start < own.stop and own.start < span.stop:
            for half in halves(span):
                yield from self.subtrees(own, half)

    def bounds(self, rows: int) -> list[int]:
        """The first row of each slice, and then the number of rows."""
        runs, each = self.divisions
        cuts = itertools.pairwise(_cuts(rows, runs))
        return [*(a + cut for a, b in cuts for cut in _cuts(b - a, each)[:-1]), rows]

    def for_rows(self, rows: int) -> "Placement":
        """A batch with fewer rows than slices gets fewer slices, so that none is empty."""
        if rows >= self.count:
            return self
        rows = max(1, rows)
        own = self.mesh if rows >= self.mesh.size else self.mesh.first(rows)
        return dataclasses.replace(self, mesh=own, parts=rows if self.virtual else rows // own.size)


def connect(resources: Resources, *, local_statistics: bool = False) -> Placement:
    """Set up the devices, join the other workers, and deal out the slices."""
    versions.warn_if_untested()
    devices, virtual_devices = resources.devices, resources.virtual_devices
    shards: Shards = "optimizer" if resources.shard_optimizer else "nothing"
    shards = "weights" if resources.shard_weights else shards
    if virtual_devices is None:
        replicas, parts = mesh.connect(devices), resources.micro_batches
        return Placement(replicas, parts, local_statistics=local_statistics, shards=shards)
    replicas = mesh.connect(devices, repeatable=True)
    if replicas.size > virtual_devices and devices is None and replicas.workers.count == 1:
        replicas = replicas.first(virtual_devices)
    if replicas.size > virtual_devices:
        raise InputError(
            f"There are {replicas.size} devices but only {virtual_devices} virtual devices to deal "
            f"out. Use at most {virtual_devices} devices, or start a run with more virtual devices."
        )
    # Each kernel has one thread, so a CPU runs as many slices at once as it has cores.
    at_once = 1 if replicas.on_gpus else -(-settings.cores() // len(replicas.devices))
    return Placement(replicas, virtual_devices, virtual=True, side_by_side=at_once, shards=shards)


def halves(span: range) -> tuple[range, range]:
    middle = (len(span) + 1) // 2
    return span[:middle], span[middle:]


def _cuts(total: int, parts: int) -> list[int]:
    size, longer = divmod(total, parts)
    return [i * size + min(i, longer) for i in range(parts + 1)]
