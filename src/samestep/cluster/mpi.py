"""Read a job's layout from the `mpirun` of Open MPI or MPICH. No TensorFlow is imported."""

import importlib.util
import json
import os
import subprocess
import sys
from collections.abc import Mapping
from typing import NamedTuple

import psutil

from samestep.cluster import settings
from samestep.errors import InputError, SamestepError

_VARIABLES = (
    tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
_ADDRESSES = "SAMESTEP_MPI_ADDRESSES"  # For child processes too: a rank can start MPI only once.
_EXCHANGE = """
import json, socket, sys
from mpi4py import MPI
size, world = 512, MPI.COMM_WORLD
own, every = f"{socket.gethostname()}:{sys.argv[1]}".encode(), bytearray(size * world.size)
world.Allgather(own.ljust(size), every)
print("\\n" + json.dumps(every.decode().split()))
"""


class Place(NamedTuple):
    rank: int
    size: int
    local_rank: int  # Among the ranks on this host.
    local_size: int


def place(environment: Mapping[str, str]) -> Place | None:
    for names in _VARIABLES:
        if all(environment.get(name, "").isdecimal() for name in names):
            return Place(*(int(environment[name]) for name in names))
    return None


def addresses(own: Place) -> tuple[str, ...]:
    """MPI's variables name no hosts, so ranks on several hosts ask each other through MPI."""
    if _ADDRESSES not in os.environ:
        # Jobs that share a host get different ports.
        first = 10000 + _launcher_pid() % 601 * 16
        os.environ[_ADDRESSES] = ",".join(
            [f"127.0.0.1:{first + rank}" for rank in range(own.size)]
            if own.local_size == own.size
            else _exchange(first + own.local_rank)
        )
    return tuple(os.environ[_ADDRESSES].split(","))


def _launcher_pid() -> int:
    """Of the process that started this host's ranks: the nearest ancestor that is not in one."""
    for process in psutil.Process().parents():
        try:
            if place(process.environ()) is None:
                return process.pid
        except psutil.Error:
            return process.pid
    return 0


def _exchange(port: int) -> list[str]:
    """In a child process, so that MPI's own ports are closed again before training starts."""
    if importlib.util.find_spec("mpi4py") is None:
        raise InputError(
            "mpirun started ranks on several hosts, and they need mpi4py to find each other. "
            "Install it with: pip install mpi4py"
        )
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", _EXCHANGE, str(port)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            close_fds=False,  # MPICH's ranks reach mpirun through an inherited socket.
            timeout=settings.timeout(),
        )
        return json.loads(done.stdout.splitlines()[-1])
    except subprocess.TimeoutExpired:
        cause = f"no answer within {settings.timeout():g} s (SAMESTEP_TIMEOUT)"
    except (IndexError, ValueError):
        cause = (done.stderr.strip().splitlines() or ["no cause given"])[-1]
    raise SamestepError(
        f"mpirun's ranks could not find each other through mpi4py: {cause}. Check that mpi4py "
        "loads the library of this mpirun, or start the workers with `samestep launch`."
    )
