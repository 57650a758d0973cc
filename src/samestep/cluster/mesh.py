"""All the replicas of a job: the devices of this worker, times the workers."""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from samestep.cluster import devices, workers
from samestep.cluster.collectives import Group
from samestep.errors import InputError


class Mesh:
    """Replicas are numbered worker by worker; `local` are the numbers of this worker's."""

    def __init__(self, members: workers.Workers, names: tuple[str, ...]) -> None:
        counts = [int(count) for count in members.gather_numbers([len(names)])[:, 0]]
        if len(set(counts)) > 1:
            listed = ", ".join(f"{members.name(r)} has {n}" for r, n in enumerate(counts))
            raise InputError(f"Workers need equal numbers of devices, but {listed}. Set `devices`.")
        self.workers = members
        self.devices = names
        self.on_gpus = "GPU" in names[0]
        self.size = sum(counts)
        self.local = range(members.rank * len(names), (members.rank + 1) * len(names))
        # NCCL needs a whole GPU for each member; a GPU split into logical devices uses the ring.
        whole = len(tf.config.list_logical_devices("GPU")) == len(
            tf.config.get_visible_devices("GPU")
        )
        self.group = Group(self.size, nccl=self.on_gpus and whole, spans_hosts=members.count > 1)
        self._strategy = tf.distribute.MirroredStrategy(list(names))

    def each(self, function: Callable[[int], Any]) -> list[Any]:
        """Call `function(i)` on this worker's i-th device, for each i."""
        results: list[Any] = [None] * len(self.devices)

        def on_replica() -> None:
            replica = tf.distribute.get_replica_context().replica_id_in_sync_group
            index = int(tf.get_static_value(replica))
            results[index] = function(index)

        self._strategy.run(on_replica)
        return results


def connect(device_count: int | None) -> Mesh:
    devices.prepare(device_count)
    return _mesh(workers.current(), tuple(devices.choose(device_count)))


_mesh = functools.cache(Mesh)
