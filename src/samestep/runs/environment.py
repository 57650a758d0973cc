"""What a run ran on, and the part of that which decides its last bits."""

import os
import platform
import re
import warnings
from importlib import metadata
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from samestep.errors import SamestepWarning
from samestep.partition.placement import Placement
from samestep.runs import identity


def describe(placement: Placement) -> dict[str, Any]:
    """For `run.json`. None of it changes the result beyond rounding."""
    mesh = placement.mesh
    return {
        "workers": mesh.workers.count,
        "replicas": mesh.size,
        "device": "GPU" if mesh.on_gpus else "CPU",
        "arithmetic": arithmetic(on_gpus=mesh.on_gpus),
    }


def arithmetic(*, on_gpus: bool) -> dict[str, Any]:
    """With virtual devices, runs for which this is equal give equal bits."""
    versions = {
        "samestep": metadata.version("samestep"),
        "tensorflow": tf.__version__,
        "keras": keras.__version__,
    }
    if on_gpus:
        gpu = tf.config.experimental.get_device_details(tf.config.get_visible_devices("GPU")[0])
        tf32 = tf.config.experimental.tensor_float_32_execution_enabled()
        return versions | {"processor": gpu.get("device_name"), "tf32": tf32}
    return versions | {"processor": _cpu_name(), "onednn": os.environ.get("TF_ENABLE_ONEDNN_OPTS")}


def warn_if_other(stored: dict[str, Any], placement: Placement) -> None:
    """`stored` is the `run.json` of a run that is being resumed."""
    before = stored.get("engine", {}).get("arithmetic")
    now = arithmetic(on_gpus=placement.mesh.on_gpus)
    if placement.virtual and before and (differing := identity.differences(before, now)):
        warnings.warn(
            "This run goes on with other software or on another kind of processor, so its weights "
            f"will differ in their last bits from an unbroken run's:\n"
            f"{identity.listing(differing, 'before', 'now')}",
            SamestepWarning,
            stacklevel=2,
        )


def _cpu_name() -> str:
    """On Linux, `platform.processor` gives no more than the architecture."""
    path = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", path.read_text()) if path.exists() else None
    return found[1] if found else platform.processor()
