"""Which of a machine's GPUs a job takes. No TensorFlow is imported."""

import os
import re
import socket
import sys
from collections.abc import Iterable, Mapping, Sequence

from samestep.cluster import handshake, nvidia
from samestep.cluster.topology import Topology
from samestep.errors import InputError

VISIBLE = "CUDA_VISIBLE_DEVICES"
_chosen: dict[str, str] = {}


def choose(gpus: str | int | Iterable[int] | None) -> None:
    """Let this process, and those it starts, see only these GPUs. Call it before CUDA starts."""
    if gpus is None or (variables := environment_for(gpus, os.environ)) == _chosen:
        return
    if "tensorflow" in sys.modules:
        from samestep.compat import startup

        if startup.has_listed_devices():
            raise InputError(
                "TensorFlow has already looked for GPUs, so it is too late to choose them. Choose "
                "them first: before any tensor or model is made, and any call of `tf.config`."
            )
    _chosen.update(variables)
    os.environ.update(variables)


def insist() -> None:
    """Just before CUDA starts: the user's choice outranks one that is written into the script."""
    if _chosen and (other := os.environ.get(VISIBLE)) != _chosen[VISIBLE]:
        _say(f"Using GPU {_chosen[VISIBLE]} as asked, though the script set {VISIBLE}={other}.")
    os.environ.update(_chosen)


def environment_for(gpus: str | int | Iterable[int], base: Mapping[str, str]) -> dict[str, str]:
    """The variables that show CUDA these GPUs, numbered as `nvidia-smi` numbers them."""
    text = str(gpus) if isinstance(gpus, str | int) else ",".join(map(str, gpus))
    if not re.fullmatch(r" *[0-9]{1,4}( *, *[0-9]{1,4})* *", text):
        raise InputError(
            f"--gpus is {text!r}. List the GPUs' numbers from `nvidia-smi`, as in 2,3."
        )
    numbers = [int(number) for number in text.split(",")]
    if len(set(numbers)) < len(numbers):
        raise InputError(f"--gpus is {text!r}, which names a GPU twice. Name each once.")
    there = {gpu.number: gpu.uuid for gpu in nvidia.gpus()}
    for number in numbers:
        if number not in there and (there or nvidia.driver() is None):
            has = f"has only GPU {_listed(there)}" if there else "has no NVIDIA GPU that works"
            raise InputError(
                f"--gpus names GPU {number}, but this machine {has}. Leave it out, or run "
                "`samestep doctor`."
            )
        # Slurm, or `samestep launch`, has given the others to someone else.
        if VISIBLE in base and not any(
            entry == str(number) or there.get(number, "").startswith(entry)
            for entry in nvidia.visible(base[VISIBLE])
        ):
            raise InputError(
                f"--gpus names GPU {number}, but {VISIBLE}={base[VISIBLE]} leaves it out. Choose "
                "among those, or unset the variable. With `samestep launch`, put --gpus before --."
            )
    return {VISIBLE: ",".join(map(str, numbers)), "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}


def share(
    ordinals: list[int], busy: Mapping[int, nvidia.Gpu], count: int | None, layout: Topology
) -> list[int]:
    """This worker's GPUs, among those with these numbers in CUDA: at most `count` free ones.

    Workers that see the same GPUs, as Slurm's tasks and MPI's ranks do, take equal parts.
    """
    buses = [nvidia.bus_of_cuda_device(ordinal) for ordinal in ordinals]
    view = [socket.gethostname(), os.environ.get(VISIBLE), buses] if any(buses) else None
    views = handshake.gather([view, [n for n in ordinals if n not in busy]], layout)
    sharers = [rank for rank, (seen, _) in enumerate(views) if seen == view] if view else []
    sharers = sharers or [layout.rank]
    free, place = views[sharers[0]][1], sharers.index(layout.rank)
    if busy:
        leave_out(list(busy.values()), free=len(free), needed=(count or 1) * len(sharers))
    if 0 < len(free) < len(sharers):
        raise InputError(
            f"{len(sharers)} workers were started on a host where they have {len(free)} GPU(s), "
            f"and workers cannot share a GPU. Start at most {len(free)} there; one can use all."
        )
    each = len(free) // len(sharers)
    return free[place * each : (place + 1) * each][:count]


def leave_out(busy: Sequence[nvidia.Gpu], *, free: int, needed: int) -> None:
    """Say which GPUs other processes have largely filled, or raise if too few are left."""
    if not busy:
        return
    listed = ", ".join(
        f"GPU {gpu.number} ({gpu.used_bytes / 2**30:.1f} of {gpu.total_bytes / 2**30:.1f} GiB)"
        for gpu in busy
    )
    way_out = f"To use a GPU all the same, name it with --gpus or {VISIBLE}."
    if free < needed:
        raise InputError(
            f"The job needs {needed} GPU(s), and {free} are free: other processes have largely "
            f"filled {listed}. {way_out}"
        )
    _say(f"Leaving out {listed}, which other processes have largely filled. {way_out}")


def _listed(numbers: Iterable[int]) -> str:
    return ", ".join(map(str, numbers))


def _say(text: str) -> None:
    print(f"samestep: {text}", file=sys.stderr)
