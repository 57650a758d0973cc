"""The GPUs as NVIDIA's driver sees them. Asking makes no context, and needs no TensorFlow."""

import contextlib
import ctypes
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import pynvml

_BUSY_SHARE = 0.5


class Gpu(NamedTuple):
    number: int  # As `nvidia-smi` shows it.
    uuid: str
    used_bytes: int
    total_bytes: int

    @property
    def is_busy(self) -> bool:
        return self.used_bytes > _BUSY_SHARE * self.total_bytes


def gpus() -> list[Gpu]:
    """Those that answer, whatever CUDA_VISIBLE_DEVICES says. Without a driver there are none."""
    found = []
    with _nvml():
        for number in range(pynvml.nvmlDeviceGetCount()):
            with contextlib.suppress(pynvml.NVMLError):
                found.append(_describe(pynvml.nvmlDeviceGetHandleByIndex(number)))
    return found


def of_cuda_device(ordinal: int) -> Gpu | None:
    with _nvml():
        return _describe(pynvml.nvmlDeviceGetHandleByPciBusId(bus_of_cuda_device(ordinal)))
    return None


def bus_of_cuda_device(ordinal: int) -> str:
    """CUDA numbers only the visible GPUs, and the fastest first. It must have been started."""
    cuda, device, bus = driver(), ctypes.c_int(), ctypes.create_string_buffer(32)
    if cuda is not None and not cuda.cuDeviceGet(ctypes.byref(device), ordinal):
        cuda.cuDeviceGetPCIBusId(bus, len(bus), device)
    return bus.value.decode()


def driver() -> ctypes.CDLL | None:
    with contextlib.suppress(OSError):
        return ctypes.CDLL("libcuda.so.1")
    return None


def visible(setting: str) -> list[str]:
    """The entries of CUDA_VISIBLE_DEVICES that count: CUDA stops at the first that is not valid."""
    entries = (entry.strip() for entry in setting.split(","))
    return list(itertools.takewhile(re.compile(r"[0-9]+|(GPU|MIG)-\S+").fullmatch, entries))


def _describe(handle: Any) -> Gpu:
    used, total = 0, 0
    with contextlib.suppress(pynvml.NVMLError):  # Not told of a GPU that shares the host's memory.
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        used, total = memory.used, memory.total
    return Gpu(pynvml.nvmlDeviceGetIndex(handle), pynvml.nvmlDeviceGetUUID(handle), used, total)


@contextlib.contextmanager
def _nvml() -> Iterator[None]:
    """The body ends at the first error, which is its first call if there is no driver."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.suppress(pynvml.NVMLError))
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            stack.callback(pynvml.nvmlShutdown)
        yield
