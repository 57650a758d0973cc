"""All the replicas of a job: the devices of this worker, times the workers."""

import contextlib
import functools
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import tensorflow as tf

from samestep.cluster import devices, nccl, network, progress, settings, topology, watchdog, workers
from samestep.cluster.collectives import Group
from samestep.cluster.topology import Topology
from samestep.compat import startup
from samestep.errors import InputError, SamestepError, SamestepWarning


class Mesh:
    """Replicas are numbered worker by worker; `local` are the numbers of this worker's."""

    def __init__(self, members: workers.Workers, names: tuple[str, ...]) -> None:
        self.on_gpus = "GPU" in names[0]
        # NCCL needs a whole GPU for each member; a GPU split into logical devices uses the ring.
        whole = len(devices.local("GPU")) == len(tf.config.get_visible_devices("GPU"))
        wanted = self.on_gpus and whole and settings.allows_nccl()
        wanted = wanted and len(names) * members.count > 1
        table = members.gather_numbers([len(names), wanted, wanted and nccl.is_missing()])
        counts = [int(count) for count in table[:, 0]]
        if len(set(counts)) > 1:
            listed = ", ".join(f"{members.name(r)} has {n}" for r, n in enumerate(counts))
            raise InputError(f"Workers need equal numbers of devices, but {listed}. Set `devices`.")
        self.workers = members
        self.devices = names
        self.size = sum(counts)
        self.local = range(members.rank * len(names), (members.rank + 1) * len(names))
        if table[members.rank, 2]:
            warnings.warn(nccl.MISSING, SamestepWarning, stacklevel=1)
        if use_nccl := bool(table[:, 1].all() and not table[:, 2].any()):
            nccl.keep_sockets_on(network.of(topology.from_environment()))
        local = members.count == 1
        self.group = Group(self.size, nccl=use_nccl, local=local)
        self.first_devices = Group(members.count, nccl=use_nccl, local=local)  # One of each worker.
        self._runtime = startup.runtime_id()
        self.host = (
            tf.DeviceSpec.from_string(names[0])
            .replace(device_type="CPU", device_index=0)
            .to_string()
        )

    @functools.cached_property
    def ranks(self) -> list[int]:
        """Each replica's place in a gather. TensorFlow orders a host's GPUs by their links."""
        key = self.group.new_keys(1)

        def gather(device: str, replica: int) -> tf.Tensor:
            with tf.device(device):
                return self.group.gather(tf.constant([float(replica)]), key)

        with self.meeting(), ThreadPoolExecutor(len(self.devices)) as pool:
            order, *_ = pool.map(gather, self.devices, self.local)
        return [int(rank) for rank in order.numpy().argsort()]

    @contextlib.contextmanager
    def meeting(self) -> Iterator[None]:
        """Wrap a call in which replicas wait for each other: it ends in an error, not a hang."""
        if self._runtime != startup.runtime_id():
            self._require_devices()
        way_out = nccl.WAY_OUT if self.group.nccl else ""
        watch = self.workers.meeting if self.workers.count > 1 else self._meeting_on_one_worker
        try:
            with progress.training(), watch(way_out):
                yield
        except tf.errors.OpError as error:
            if not (way_out and "NCCL" in error.message):
                raise
            raise SamestepError(f"NCCL failed: {workers.first_line(error)} {way_out}") from None

    @contextlib.contextmanager
    def _meeting_on_one_worker(self, way_out: str) -> Iterator[None]:
        if self.size == 1:
            yield
            return
        # A long call that computes is no hang. But a process that waits for a GPU never looks idle.
        with watchdog.watching(only_if_idle=not self.group.nccl, way_out=way_out) as wait:
            try:
                yield
            except tf.errors.OpError:
                if not wait.has_expired:
                    raise
                raise SamestepError(
                    f"A step waited for one of its {self.size} devices, and got {wait.reason}. "
                    f"{way_out or 'If one call can rightly wait that long, raise the limit.'}"
                ) from None

    def _require_devices(self) -> None:
        """TensorFlow would run a lost device's work on another, and wait for it for ever."""
        there = devices.local("GPU" if self.on_gpus else "CPU")
        if lost := [name for name in self.devices if name not in there]:
            raise SamestepError(
                f"samestep was set up with {len(self.devices)} devices, but TensorFlow's context "
                f"has been reset since, and no longer has {', '.join(lost)}. Restart Python."
            )
        self._runtime = startup.runtime_id()

    def first(self, count: int) -> "Mesh":
        """At most `count` of this worker's devices, without the other workers."""
        return _mesh(workers.join(Topology()), self.devices[:count])


def prepare(device_count: int | None, *, repeatable: bool = False) -> None:
    """Set up the devices and join the other workers, but only when the program starts the runtime.

    Until then, it can choose its GPUs and their memory as it could under plain Python.
    """
    if repeatable:
        devices.make_kernels_repeatable()
    devices.prepare(device_count, layout := workers.current_layout())
    if len(layout.addresses) > 1:
        startup.at_start(functools.partial(workers.start_server, layout))


def connect(device_count: int | None, *, repeatable: bool = False) -> Mesh:
    prepare(device_count, repeatable=repeatable)
    return _mesh(workers.current(), tuple(devices.choose(device_count)))


_mesh = functools.cache(Mesh)
