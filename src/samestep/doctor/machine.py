"""Read the machine's GPUs and driver from /sys, /proc and nvidia-smi. Nothing is changed."""

import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from samestep.cluster import nvidia
from samestep.doctor import nvidia_smi

_NVIDIA_VENDOR = "0x10de"
_DISPLAY_CLASS = "0x03"
_LOAD = "import ctypes, sys\ntry: ctypes.CDLL(sys.argv[1])\nexcept OSError as e: sys.exit(str(e))"


@dataclass
class Machine:
    """This machine, or one laid out under another `root`."""

    root: Path = Path("/")
    environment: Mapping[str, str] = field(default_factory=lambda: dict(os.environ))
    python_path: list[Path] = field(default_factory=lambda: [Path(entry) for entry in sys.path])
    system: str = platform.system()

    @cached_property
    def gpus(self) -> list[nvidia_smi.Gpu]:
        return nvidia_smi.gpus(self.environment)

    @property
    def visible_gpus(self) -> list[nvidia_smi.Gpu]:
        """Those that CUDA_VISIBLE_DEVICES leaves to TensorFlow."""
        if (setting := self.environment.get("CUDA_VISIBLE_DEVICES")) is None:
            return self.gpus
        gpus = self.gpus
        if self.environment.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
            # CUDA numbers the fastest first. The newest is our best guess at that.
            gpus = sorted(gpus, key=lambda gpu: numbers(gpu.capability), reverse=True)
        entries = nvidia.visible(setting)
        return [
            gpu
            for number, gpu in enumerate(gpus)
            if str(number) in entries or gpu.uuid.startswith(tuple(entries))
        ]

    @cached_property
    def cards(self) -> list[str]:
        """For each NVIDIA card on the PCI bus, the kernel module that holds it, or ""."""
        return [
            (device / "driver").resolve().name if (device / "driver").is_symlink() else ""
            for device in sorted(self.root.glob("sys/bus/pci/devices/*"))
            if read(device / "vendor").strip() == _NVIDIA_VENDOR
            and read(device / "class").startswith(_DISPLAY_CLASS)
        ]

    @cached_property
    def driver(self) -> str | None:
        """The version of the running kernel module."""
        text = read(self.root / "proc/driver/nvidia/version")
        match = re.search(r"NVRM version:.*?\s(\d+\.\d+(\.\d+)?)\s", text)
        return match[1] if match else next((gpu.driver for gpu in self.gpus), None)

    @property
    def is_wsl(self) -> bool:
        return (self.root / "dev/dxg").exists()

    @property
    def is_container(self) -> bool:
        marks = (".dockerenv", "run/.containerenv", ".singularity.d")
        return any((self.root / mark).exists() for mark in marks)

    @property
    def has_gpu(self) -> bool:
        return bool(self.cards or self.driver)

    @cached_property
    def loader_cache(self) -> list[Path]:
        """The libraries that `ldconfig` has registered, in its order."""
        folders = [self.environment.get("PATH", ""), str(self.root / "sbin")]
        if not (ldconfig := shutil.which("ldconfig", path=os.pathsep.join(folders))):
            return []
        listing = subprocess.run([ldconfig, "-p"], capture_output=True, text=True, errors="replace")
        return [Path(path) for path in re.findall(r"\(.*64.*\) => (.+)", listing.stdout)]

    def load_error(self, library: Path) -> str:
        """Why a library does not load, or "". It is tried in a child process, as it may crash."""
        command = [sys.executable, "-I", "-S", "-c", _LOAD, str(library)]
        try:
            done = subprocess.run(
                command, env=self.environment, capture_output=True, text=True, timeout=120
            )
        except subprocess.TimeoutExpired:
            return "loading it does not end"
        return (done.stderr.strip() or "loading it crashes") if done.returncode else ""


def read(path: Path) -> str:
    try:
        return path.read_text("utf-8", "replace")
    except OSError:
        return ""


def numbers(version: str) -> tuple[int, ...]:
    """A version in a form that compares: 9.10 is above 9.3."""
    return tuple(map(int, re.findall(r"\d+", version)))
