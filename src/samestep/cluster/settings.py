"""Settings in the environment: samestep's own, and those that TensorFlow reads on import."""

import contextlib
import os
import sys
import warnings

from samestep.errors import InputError, SamestepWarning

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


def hide_gpus() -> None:
    """For a command that works on the CPU. TensorFlow would still take every GPU's memory."""
    if "tensorflow" not in sys.modules:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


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


def timeout() -> float:
    """Seconds to wait for a worker or a device that does not arrive."""
    text = os.environ.get("SAMESTEP_TIMEOUT", "600")
    with contextlib.suppress(ValueError):
        if 0 < float(text) < 1e6:
            return float(text)
    raise InputError(f"SAMESTEP_TIMEOUT is {text!r}; set it to a number of seconds, such as 600.")


def allows_nccl() -> bool:
    return _one_of("SAMESTEP_NCCL", "1", "0") == "1"


def network() -> str:
    """Whether a worker may listen on a "public" address, or be "open" to every host."""
    return _one_of("SAMESTEP_NETWORK", "private", "public", "open")


def _one_of(name: str, default: str, *others: str) -> str:
    value = os.environ.get(name, "").strip().lower() or default
    if value not in (default, *others):
        raise InputError(
            f"{name} is {os.environ[name]!r}; set it to {', '.join(others)} or {default}."
        )
    return value
