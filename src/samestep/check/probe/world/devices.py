"""Lets logical CPUs play the GPUs that a script asks for."""

from typing import Any

import tensorflow as tf

from samestep.check.probe import hooks, places, state
from samestep.compat import channels_first, probe_names, probe_ops

_SPARE = 16  # a script may name more devices than it was given
_IGNORED = [
    "experimental.set_memory_growth",
    "experimental.reset_memory_stats",
    "set_visible_devices",
    "threading.set_inter_op_parallelism_threads",
    "threading.set_intra_op_parallelism_threads",
]

_count = 0  # how many devices the script sees


def install() -> None:
    global _count
    _count = state.job.devices
    logical = [tf.config.LogicalDeviceConfiguration()] * max(_count, _SPARE)
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], logical)
    for module in (tf.distribute, tf.distribute.experimental):
        module.MultiWorkerMirroredStrategy = _OneWorker
    _hook()


class _OneWorker(tf.distribute.MirroredStrategy):
    """A cluster's replicas behave, for the rules' purposes, like one machine's."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    @property
    def cluster_resolver(self) -> Any:
        return tf.distribute.cluster_resolver.SimpleClusterResolver(tf.train.ClusterSpec({}))


def _as_cpu(device: Any) -> str:
    name = getattr(device, "name", device).replace("physical_device", "device")
    return f"/device:CPU:{tf.DeviceSpec.from_string(name).device_index or 0}"


@hooks.on("mirror")
def _mirror(
    original: Any, extended: Any, strategy: Any, devices: Any = None, cross_device_ops: Any = None
) -> None:
    evidence = state.evidence
    evidence.named_devices |= bool(devices) and not evidence.listed_devices
    devices = [_as_cpu(d) for d in devices or (f"/cpu:{index}" for index in range(_count))]
    if state.job.reference:
        devices = devices[:1]
    # A plain sum on one device gives what NCCL or a ring would, and its ops can be traced.
    with state.unobserved():  # it makes variables for itself
        original(extended, strategy, devices, tf.distribute.ReductionToOneDevice())
    if len(devices) == 1 < _count:
        evidence.lone_strategy = places.here()
    if len(devices) > evidence.replicas:
        evidence.replicas, evidence.strategy = len(devices), places.here()


@hooks.on("one device")
def _one_device(original: Any, extended: Any, strategy: Any, device: Any) -> None:
    original(extended, strategy, _as_cpu(device))


@hooks.on("nccl")
def _all_reduce(original: Any, reduction: str, tensors: list[Any]) -> list[Any]:
    reduce = getattr(tf, f"reduce_{reduction}")
    total = tf.add_n(tensors) if reduction == "sum" else reduce(tf.stack(tensors), 0)
    return [tf.identity(total) for _ in tensors]


def _list(original: Any, device_type: str | None = None) -> list[Any]:
    """Only the script is shown GPUs. A library that saw them would pick kernels for them."""
    if places.caller() is None:
        return original(device_type)
    state.evidence.listed_devices = True
    physical = "physical" in original.__name__ or "visible" in original.__name__
    make = tf.config.PhysicalDevice if physical else tf.config.LogicalDevice
    prefix = "/physical_device" if physical else "/device"
    return [
        make(f"{prefix}:{kind}:{index}", kind)
        for kind in ("CPU", "GPU")
        if (device_type or kind).upper() == kind
        for index in range(1 if physical and kind == "CPU" else _count)
    ]


@hooks.on("local devices")
def _list_local(original: Any, *args: Any, **kwargs: Any) -> list[Any]:
    if places.caller() is None:
        return original(*args, **kwargs)
    state.evidence.listed_devices = True
    gpus = [probe_ops.device_attributes(f"/device:GPU:{index}", "GPU") for index in range(_count)]
    return [probe_ops.device_attributes("/device:CPU:0", "CPU"), *gpus]


def _split(original: Any, device: Any, logical_devices: list[Any]) -> None:
    global _count
    if len(logical_devices) > 1 and not state.job.reference:
        _count = min(len(logical_devices), max(_count, _SPARE))
        state.evidence.named_devices = True


def _hook() -> None:
    for name in _IGNORED:
        hooks.at(f"tensorflow:config.{name}", lambda original, *args, **kwargs: None)
    for name in ("list_physical_devices", "list_logical_devices", "get_visible_devices"):
        hooks.at(f"tensorflow:config.{name}", _list)
    hooks.at("tensorflow:config.set_logical_device_configuration", _split)
    hooks.at("tensorflow:config.experimental.get_memory_growth", lambda *_: True)
    hooks.at("tensorflow:config.experimental.get_device_details", lambda *_: {})
    hooks.at("tensorflow:config.experimental.get_memory_info", lambda *_: {"current": 0, "peak": 0})
    hooks.at("tensorflow:test.gpu_device_name", lambda _: "/device:GPU:0" * bool(places.caller()))
    hooks.at("tensorflow:test.is_gpu_available", lambda *_, **__: bool(places.caller()))
    for target in probe_names.IMAGE_OPS:
        hooks.at(target, channels_first.between_transposes)
