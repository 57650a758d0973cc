"""Read a job's layout from the variables that Slurm's `srun` sets. No TensorFlow is imported."""

import itertools
import os
import re
from collections.abc import Mapping
from pathlib import Path

from samestep.errors import InputError

_SHELLS = ("sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish")


def task_count(environment: Mapping[str, str]) -> int:
    """Only `srun` sets the STEP variables, so a plain command in a batch script is one task."""
    return int(environment.get("SLURM_STEP_NUM_TASKS", "1"))


def is_interactive(environment: Mapping[str, str]) -> bool:
    """Whether this process was started from the shell of `srun --pty bash`.

    That shell is task 0 of its step, and the shells of the other tasks exit at once. A further
    `srun` from it inherits SLURM_PTY_PORT, but its task is a command and not a shell.
    """
    if "SLURM_PTY_PORT" not in environment or environment.get("SLURM_PROCID", "0") != "0":
        return False
    try:
        command = Path(f"/proc/{int(environment['SLURM_TASK_PID'])}/cmdline").read_bytes()
    except (KeyError, ValueError, OSError):
        return True
    program, *arguments = os.fsdecode(command).rstrip("\0").split("\0")
    return Path(program).name.lstrip("-") in _SHELLS and all(a.startswith("-") for a in arguments)


def addresses_and_rank(environment: Mapping[str, str]) -> tuple[tuple[str, ...], int]:
    """Every task's host and port, node by node, and this task's place among them.

    That place is SLURM_PROCID only in the default distribution, and not with `-m cyclic`.
    """
    try:
        hosts, tasks = _expand_hosts(environment["SLURM_STEP_NODELIST"]), _tasks(environment)
        # Jobs that share a host, and steps of one job, get different ports.
        job, step = int(environment["SLURM_JOB_ID"]), int(environment.get("SLURM_STEP_ID", "0"))
        port = 20000 + (job + 37 * step) % 600 * 16
        addresses = tuple(
            f"{host}:{port + task}"
            for host, count in zip(hosts, tasks, strict=True)
            for task in range(count)
        )
        node, task = _place(environment)
        return addresses, sum(tasks[:node]) + task
    except (KeyError, ValueError, IndexError) as error:
        raise InputError(
            f"Slurm's variables do not describe a cluster ({error}). Start the job with `srun`, "
            "or set TF_CONFIG."
        ) from None


def _tasks(environment: Mapping[str, str]) -> list[int]:
    """The number of tasks on each node. Slurm writes 2, 2, 2, 1 as "2(x3),1"."""
    groups = re.findall(r"(\d+)(?:\(x(\d+)\))?", environment["SLURM_STEP_TASKS_PER_NODE"])
    return [int(count) for count, times in groups for _ in range(int(times or 1))]


def _place(environment: Mapping[str, str]) -> tuple[int, int]:
    """The number of this task's node in the step, and of the task on that node."""
    places = [(node, task) for node, n in enumerate(_tasks(environment)) for task in range(n)]
    if "SLURM_NODEID" not in environment or "SLURM_LOCALID" not in environment:
        return places[int(environment["SLURM_PROCID"])]
    if (place := (int(environment["SLURM_NODEID"]), int(environment["SLURM_LOCALID"]))) in places:
        return place
    raise ValueError("node {} has no task {}".format(*place))


def _expand_hosts(hosts: str) -> list[str]:
    """Spell out a Slurm host list: `gpu[08-10],login` is gpu08, gpu09, gpu10 and login."""

    def numbers(ranges: str) -> list[str]:
        bounds = [part.split("-") for part in ranges.split(",")]
        return [str(n).zfill(len(b[0])) for b in bounds for n in range(int(b[0]), int(b[-1]) + 1)]

    names: list[str] = []
    for pattern in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", hosts):
        pieces = re.split(r"\[([^\]]*)\]", pattern)
        choices = [numbers(piece) if i % 2 else [piece] for i, piece in enumerate(pieces)]
        names += map("".join, itertools.product(*choices))
    return names
