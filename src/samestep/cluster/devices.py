"""The devices of this process: its GPUs, or logical CPU devices that stand in for them."""

import contextlib
import functools
import os
import secrets
import warnings

import numpy as np
import tensorflow as tf

from samestep.cluster import gpus, nvidia, settings
from samestep.cluster.topology import Topology
from samestep.compat import coordination, determinism, startup
from samestep.errors import InputError, SamestepWarning

# Logical devices cost nothing while idle, and cannot be added once the runtime has started.
# Making spares lets one process train on 1 device and then on 4.
_SPARE_CPUS = 8
_THREADS = "TF_NUM_INTRAOP_THREADS"

_asked: list[tuple[int | None, Topology]] = []  # Of each `prepare`, until the devices are made.


def prepare(count: int | None, layout: Topology | None = None) -> None:
    """Arrange for the runtime to start with `count` devices, by default every free GPU.

    Nothing starts yet, so the program can still set CUDA_VISIBLE_DEVICES, memory growth or limits.
    Workers of the `layout` that see the same GPUs will share them out.
    """
    if startup.has_started():
        if not tf.config.get_visible_devices("GPU"):
            settings.warn_if_too_late()
        return
    _asked.append((count, layout or Topology()))
    startup.before_cuda_starts(gpus.insist)
    startup.before_devices_are_made(_hide_other_gpus)
    startup.before_devices_are_made(functools.partial(_split_the_cpu, count or 1))


def _hide_other_gpus() -> None:
    """TensorFlow puts a context on every GPU that it sees, and takes all of its memory."""
    if not _asked:
        return
    counts, layouts = zip(*_asked, strict=True)
    count = None if None in counts else max(counts)
    layout = max(layouts, key=lambda one: len(one.addresses))
    every, visible = tf.config.list_physical_devices("GPU"), tf.config.get_visible_devices("GPU")
    ordinals = [every.index(gpu) for gpu in visible]
    is_chosen = visible != every or gpus.VISIBLE in os.environ
    busy = {
        ordinal: gpu
        for ordinal in ([] if is_chosen else ordinals)
        if (gpu := nvidia.of_cuda_device(ordinal))
        and gpu.is_busy
        # A memory limit on a GPU shows that the program means to use it.
        and not tf.config.get_logical_device_configuration(every[ordinal])
    }
    own = [every[ordinal] for ordinal in gpus.share(ordinals, busy, count, layout)]
    if own != visible:
        tf.config.set_visible_devices(own, "GPU")
    _asked.clear()


def gpu_uuids() -> list[str]:
    """Of the GPUs that this process will use, as far as the driver tells."""
    every = tf.config.list_physical_devices("GPU")
    found = (nvidia.of_cuda_device(every.index(g)) for g in tf.config.get_visible_devices("GPU"))
    is_sliced = "MIG-" in os.environ.get(gpus.VISIBLE, "")  # Slices have their GPU's UUID here.
    return [gpu.uuid for gpu in found if gpu and not is_sliced]


def _split_the_cpu(count: int) -> None:
    if tf.config.get_visible_devices("GPU"):
        return
    settings.warn_if_too_late()
    cpu = tf.config.list_physical_devices("CPU")[0]
    if len(tf.config.get_logical_device_configuration(cpu) or []) < count:
        wanted = [tf.config.LogicalDeviceConfiguration()] * max(count, _SPARE_CPUS)
        tf.config.set_logical_device_configuration(cpu, wanted)
    chosen = tf.config.threading.get_intra_op_parallelism_threads() or os.environ.get(_THREADS)
    if count >= settings.cores() and not chosen:
        # The devices keep every core busy, so spreading a kernel over threads only adds waiting.
        tf.config.threading.set_intra_op_parallelism_threads(1)


def make_kernels_repeatable() -> None:
    """Make a kernel's bits depend on its inputs alone, and not on threads or timing."""
    if startup.has_started():
        _make_kernels_repeatable()
    else:
        startup.before_devices_are_made(_make_kernels_repeatable)


def _make_kernels_repeatable() -> None:
    if tf.config.get_visible_devices("GPU"):
        tf.config.experimental.enable_op_determinism()
        determinism.use_the_cpu_where_gpus_refuse()
        if not determinism.has_seed():  # Without one, every random operation would now raise.
            tf.random.set_seed(secrets.randbelow(2**31))
        return
    with contextlib.suppress(RuntimeError):  # Already started: the next line sees if it matters.
        tf.config.threading.set_intra_op_parallelism_threads(1)
    if not _claim_one_thread():
        warnings.warn(
            "TensorFlow has already started with several threads for each kernel, so the last bits "
            "of this run depend on the number of cores. Set up samestep before any tensor, "
            f"Dataset, tokenizer or model is made, or set {_THREADS}=1.",
            SamestepWarning,
            stacklevel=2,
        )


@functools.cache
def _claim_one_thread() -> bool:
    """Give kernels one thread if there is still time, and return whether they have just one.

    All kernels share a pool of threads. Whatever first makes a device decides its size for good,
    even `tf.test.gpu_device_name`, and `tf.config` does not know of that. So a sum is tried: one
    thread loses each 1 against the large first row, while a second thread adds them up apart.
    """
    rows = np.ones((1 << 18, 2), np.float32)  # Enough to be worth a second thread.
    rows[0] = 2**24
    config = tf.compat.v1.ConfigProto(intra_op_parallelism_threads=1, device_count={"GPU": 0})
    with tf.Graph().as_default(), tf.compat.v1.Session(config=config) as session:
        given = tf.compat.v1.placeholder(tf.float32)
        total = session.run(tf.raw_ops.BiasAddGrad(out_backprop=given), {given: rows})
    return bool(total[0] == rows[0, 0])


def local(kind: str) -> list[str]:
    """This process's devices of a kind. TensorFlow also lists the other workers'. Starts it."""
    names = [device.name for device in tf.config.list_logical_devices(kind)]
    return [n for n in names if tf.DeviceSpec.from_string(n).task == coordination.own_task()]


def choose(count: int | None) -> list[str]:
    """Name `count` devices; by default every GPU, else one CPU. Starts TensorFlow's runtime."""
    if own := local("GPU"):
        if count is not None and count > len(own):
            there = len(tf.config.list_physical_devices("GPU"))
            way_out = (
                f"It started without the other {there - len(own)}, and cannot add them. Ask for "
                "the largest number of devices first."
                if there > len(own)
                else f"Ask for at most {len(own)}, or run `samestep doctor` to see why some are "
                "missing."
            )
            raise InputError(
                f"{count} devices were asked for, but TensorFlow sees {len(own)} GPU(s). {way_out}"
            )
        return own[:count]
    cpus = local("CPU")
    if count is not None and count > len(cpus):
        raise InputError(
            f"{count} devices were asked for, but TensorFlow's runtime has already started with "
            f"{len(cpus)}. Create the Trainer before any tensor, Dataset, model, optimizer or "
            "metric, or begin the program with\n"
            "    tf.config.set_logical_device_configuration(\n"
            '        tf.config.list_physical_devices("CPU")[0],\n'
            f"        [tf.config.LogicalDeviceConfiguration()] * {count})"
        )
    return cpus[: count or 1]
