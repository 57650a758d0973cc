"""Which rows make each slice of a batch, and which device runs it."""

import dataclasses
import functools
import itertools
from dataclasses import dataclass

from samestep.cluster import mesh, settings
from samestep.cluster.mesh import Mesh
from samestep.compat import versions
from samestep.errors import InputError
from samestep.graph.nodes import Slice


@dataclass(frozen=True)
class Placement:
    """A batch is cut into `parts`, and those into slices, as `numpy.array_split` would cut them.

    With micro-batches, every replica has one slice of each part, and runs them in turn. With
    virtual devices, the parts are the slices, and each replica has a run of them.
    """

    mesh: Mesh
    parts: int = 1
    virtual: bool = False
    local_statistics: bool = False
    side_by_side: int = 1  # How many slices of a device may run at once.

    @property
    def count(self) -> int:
        return self.parts if self.virtual else self.parts * self.mesh.size

    @property
    def groups(self) -> int:
        return self.count if self.virtual or self.local_statistics else self.parts

    def replica_of(self, number: int) -> int:
        if not self.virtual:
            return number % self.mesh.size
        ends = _cuts(self.count, self.mesh.size)[1:]
        return next(replica for replica, end in enumerate(ends) if number < end)

    @functools.cached_property
    def slices(self) -> list[Slice]:
        """Those of this worker."""
        own: list[Slice] = []
        for number in range(self.count):
            if (replica := self.replica_of(number)) in self.mesh.local:
                device = self.mesh.local.index(replica)
                turn = sum(other.device == device for other in own) // self.side_by_side
                own.append(Slice(number, device, turn, number * self.groups // self.count))
        return own

    def bounds(self, rows: int) -> list[int]:
        """The first row of each slice, and then the number of rows."""
        cuts = itertools.pairwise(_cuts(rows, self.parts))
        each = self.count // self.parts
        return [*(a + cut for a, b in cuts for cut in _cuts(b - a, each)[:-1]), rows]

    def for_rows(self, rows: int) -> "Placement":
        """For a batch with fewer rows than slices, fewer devices work, so that none is empty."""
        if rows >= self.count:
            return self
        parts = max(1, min(self.parts, rows))
        devices = parts if self.virtual else max(1, rows // parts)
        return dataclasses.replace(self, mesh=self.mesh.first(devices), parts=parts)


def connect(
    devices: int | None,
    *,
    micro_batches: int = 1,
    virtual_devices: int | None = None,
    local_statistics: bool = False,
) -> Placement:
    """Set up the devices, join the other workers, and deal out the slices."""
    versions.warn_if_untested()
    if virtual_devices is None:
        return Placement(mesh.connect(devices), micro_batches, local_statistics=local_statistics)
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
    return Placement(replicas, virtual_devices, virtual=True, side_by_side=at_once)


def _cuts(total: int, parts: int) -> list[int]:
    size, longer = divmod(total, parts)
    return [i * size + min(i, longer) for i in range(parts + 1)]
