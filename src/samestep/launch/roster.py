"""The workers that this host starts: their addresses, GPUs and TF_CONFIG."""

import contextlib
import json
import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass

from samestep.cluster import gpus, nvidia
from samestep.errors import InputError

DEFAULT_PORT = 2222
MAX_WORKERS = 256

_HOST = re.compile(r"(?P<name>[\w.-]+|\[[0-9A-Fa-f:.]+\])(:(?P<port>[0-9]{1,5}))?")


@dataclass(frozen=True)
class Roster:
    workers: int
    """On each host."""
    hosts: tuple[tuple[str, int], ...] = ()
    """The name and first port of each host. With none, all workers are on this one."""
    rank: int = 0

    @classmethod
    def from_options(cls, workers: int, hosts: str | None, rank: int | None) -> "Roster":
        if not 1 <= workers <= MAX_WORKERS:
            raise InputError(f"--workers is {workers}, and must be from 1 to {MAX_WORKERS}.")
        if hosts is None and rank is None:
            return cls(workers)
        if hosts is None or rank is None:
            raise InputError(
                "--hosts and --rank go together: give every host the same list, and its own place "
                "in it, from 0."
            )
        parsed = tuple(_host(text, workers) for text in hosts.replace(",", " ").split())
        if not 0 <= rank < len(parsed):
            raise InputError(f"--rank is {rank}, but --hosts names {len(parsed)}, counted from 0.")
        roster = cls(workers, parsed, rank)
        if len(set(roster.addresses())) < len(parsed) * workers:
            raise InputError(
                f"--hosts gives two workers one address. Name each host once, or give it ports "
                f"at least {workers} apart, as host:port."
            )
        return roster

    def addresses(self) -> list[str]:
        """Of every worker. On a single host, each call finds free ports anew."""
        if not self.hosts:
            return [f"127.0.0.1:{port}" for port in _free_ports(self.workers)]
        return [f"{name}:{port + n}" for name, port in self.hosts for n in range(self.workers)]

    def environments(self, base: Mapping[str, str] = os.environ) -> dict[int, dict[str, str]]:
        """The environment of each of this host's workers, by its number in the whole job."""
        cluster = {"worker": self.addresses()}
        first = self.rank * self.workers
        return {
            index: {
                "PYTHONUNBUFFERED": "1",
                **base,
                **share,
                "TF_CONFIG": json.dumps(
                    {"cluster": cluster, "task": {"type": "worker", "index": index}}
                ),
            }
            for index, share in enumerate(_gpu_shares(self.workers, base), first)
        }


def _host(text: str, workers: int) -> tuple[str, int]:
    match = _HOST.fullmatch(text)
    port = int(match["port"] or DEFAULT_PORT) if match else 0
    if not match or not 0 < port <= 65536 - workers:
        raise InputError(f"{text!r} in --hosts is not a host or host:port. Write, say, a,b:2300.")
    return match["name"], port


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind(("127.0.0.1", 0))
        return [probe.getsockname()[1] for probe in probes]


def _gpu_shares(workers: int, base: Mapping[str, str]) -> list[dict[str, str]]:
    """Give each worker its own GPUs, as TensorFlow takes all the memory of every visible one."""
    if workers == 1:
        return [{}]
    visible = nvidia.visible(base[gpus.VISIBLE]) if gpus.VISIBLE in base else _free_gpus(workers)
    each, left_over = divmod(len(visible), workers)
    if left_over:
        raise InputError(
            f"{len(visible)} GPU(s) cannot be shared evenly among {workers} workers. Change "
            "--workers, or choose GPUs with --gpus (or CUDA_VISIBLE_DEVICES, empty for none)."
        )
    shares = (",".join(visible[n * each : (n + 1) * each]) for n in range(workers))
    return [{gpus.VISIBLE: share} if visible else {} for share in shares]


def _free_gpus(workers: int) -> list[str]:
    every = nvidia.gpus()
    free = [gpu.uuid for gpu in every if not gpu.is_busy]
    gpus.leave_out([gpu for gpu in every if gpu.is_busy], free=len(free), needed=workers)
    # That the free ones do not divide evenly is no mistake of the user's.
    return free if len(free) == len(every) else free[: len(free) // workers * workers]
