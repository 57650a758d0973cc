"""Whether GPUs can sum through NCCL, and where its sockets listen."""

import contextlib
import ctypes
import os
from pathlib import Path

import tensorflow as tf

from samestep.cluster import nvidia, settings
from samestep.cluster.network import Network

WAY_OUT = (
    "If NCCL hangs or fails on this machine, set SAMESTEP_NCCL=0 to sum without it, which is "
    "slower. NCCL_P2P_DISABLE=1 may be enough, and NCCL_DEBUG=INFO shows what it does."
)
MISSING = (
    "NCCL (libnccl.so.2) is not installed, so the GPUs sum their gradients with TensorFlow's own "
    "ring, which is slower. Install it with: pip install 'tensorflow[and-cuda]'"
)
_INTERFACE = "NCCL_SOCKET_IFNAME"
_LOOPBACK = "=lo"  # Without the "=", a name is a prefix.


def will_be_used() -> bool:
    """By this worker, if the others can use it too. The runtime need not have started."""
    if nvidia.driver() is None or not (visible := tf.config.get_visible_devices("GPU")):
        return False
    whole = all(len(tf.config.get_logical_device_configuration(gpu) or []) < 2 for gpu in visible)
    return whole and settings.allows_nccl() and not is_missing()


def is_missing() -> bool:
    """TensorFlow loads it at the first collective, which is too late to choose another way."""
    if nvidia.driver() is None:  # GPUs of other makers bring their own library.
        return False
    from_pip = Path(tf.__file__).parents[1] / "nvidia/nccl/lib/libnccl.so.2"
    for name in ("libnccl.so.2", str(from_pip), "libnccl.so"):
        with contextlib.suppress(OSError):
            ctypes.CDLL(name)
            return False
    return True


def keep_sockets_on(network: Network) -> None:
    """NCCL listens even within one process, by default on an interface that faces outward.

    Across hosts, the interface that a user or an administrator has chosen is kept.
    """
    if not network.peers:
        os.environ[_INTERFACE] = _LOOPBACK
    elif settings.network() != "open" and not _is_chosen():
        os.environ[_INTERFACE] = f"={network.interface}"


def _is_chosen() -> bool:
    for path in (os.environ.get("NCCL_CONF_FILE", "~/.nccl.conf"), "/etc/nccl.conf"):
        with contextlib.suppress(OSError):
            lines = Path(os.path.expanduser(path)).read_text(errors="replace").splitlines()
            if any(line.startswith(f"{_INTERFACE}=") for line in lines):
                return True
    return bool(os.environ.get(_INTERFACE))
