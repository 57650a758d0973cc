"""Who the workers of a job are, from `TF_CONFIG`, `mpirun` or Slurm, without TensorFlow."""

import json
import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass

from samestep.cluster import mpi, slurm
from samestep.errors import InputError, SamestepWarning


@dataclass(frozen=True)
class Topology:
    """The `host:port` of every worker, and this process's place among them. 0 is the chief."""

    addresses: tuple[str, ...] = ("localhost",)
    rank: int = 0

    def name(self, rank: int) -> str:
        return f"worker {rank} ({self.addresses[rank]})"


def from_environment(environment: Mapping[str, str] = os.environ) -> Topology:
    if environment.get("TF_CONFIG", "").strip():
        return _from_tf_config(environment["TF_CONFIG"])
    # Before Slurm, since in a Slurm job the ranks inherit the variables of mpirun's own step.
    if place := mpi.place(environment):
        return Topology(mpi.addresses(place), place.rank) if place.size > 1 else Topology()
    if slurm.task_count(environment) == 1:
        return Topology()
    if slurm.is_interactive(environment):
        warnings.warn(
            f"This is an interactive Slurm shell with {slurm.task_count(environment)} tasks, but "
            "only one of them runs this command, so it trains as one worker. To use them all, get "
            "the allocation with `salloc` and start the command with `srun`.",
            SamestepWarning,
            stacklevel=1,  # So that it is shown once, whoever asks.
        )
        return Topology()
    return Topology(*slurm.addresses_and_rank(environment))


def is_chief() -> bool:
    return from_environment().rank == 0


def _from_tf_config(text: str) -> Topology:
    try:
        config = json.loads(text)
        cluster = config.get("cluster")
        if not cluster:
            return Topology()
        if others := sorted(set(cluster) - {"chief", "worker"}):
            raise ValueError(f"it has {others[0]!r} tasks, and only chief and worker are used")
        chief, workers = list(cluster.get("chief", [])), list(cluster.get("worker", []))
        kind, index = config["task"]["type"], int(config["task"]["index"])
        if not 0 <= index < len(cluster[kind]):
            raise ValueError(f"there is no {kind} {index}")
        addresses = tuple(chief + workers)
        if odd := [a for a in addresses if not re.fullmatch(r".+:\d+", a)]:
            raise ValueError(f"{odd[0]!r} is not host:port")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise InputError(
            f"TF_CONFIG cannot be used: {cause}. It should look like "
            '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}'
        ) from None
    return Topology(addresses, index + (len(chief) if kind == "worker" else 0))
