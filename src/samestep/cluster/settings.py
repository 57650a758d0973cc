"""The settings that TensorFlow reads once, when it is imported."""

import os
import sys
import warnings

from samestep.errors import SamestepWarning

_ONEDNN = "TF_ENABLE_ONEDNN_OPTS"
_too_late = False
_ours = False  # Whether the setting is ours, not the user's.


def apply() -> None:
    """Turn oneDNN on, unless the user has chosen. TensorFlow leaves it off on some CPUs."""
    global _too_late, _ours
    if "tensorflow" in sys.modules:
        _too_late = _ONEDNN not in os.environ
    elif _ONEDNN not in os.environ:
        os.environ[_ONEDNN], _ours = "1", True


def cores() -> int:
    """That this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def prepare_to_serve() -> None:
    """Turn oneDNN off, unless the user has chosen: it can be very slow on a batch of one row."""
    if _ours and "tensorflow" not in sys.modules:
        os.environ[_ONEDNN] = "0"


def warn_if_too_late() -> None:
    """Say, once, that training on the CPU may be slower than it could be."""
    global _too_late
    if _too_late:
        _too_late = False
        warnings.warn(
            "TensorFlow was imported before samestep, too late to turn oneDNN on; on some CPUs "
            f"that is several times slower. Put `import samestep` first, or set {_ONEDNN}=1.",
            SamestepWarning,
            stacklevel=2,
        )
