"""Job layouts, from the variables that the manual of `srun` says each task is given."""

import itertools
import os
import subprocess
import time
from pathlib import Path

import pytest

from samestep import SamestepWarning
from samestep.cluster import topology


def srun(nodes, **more):
    """The environment of each task, given the number of the node that it runs on."""
    counts = [nodes.count(node) for node in range(max(nodes) + 1)]
    runs = [(count, len(list(same))) for count, same in itertools.groupby(counts)]
    step = {
        "JOB_ID": 600,
        "STEP_ID": 0,
        "STEP_NUM_TASKS": len(nodes),
        "STEP_NODELIST": f"gpu[0-{max(nodes)}]",
        "STEP_TASKS_PER_NODE": ",".join(f"{c}(x{n})" if n > 1 else str(c) for c, n in runs),
    }
    tasks = [
        step | {"PROCID": task, "NODEID": node, "LOCALID": nodes[:task].count(node)} | more
        for task, node in enumerate(nodes)
    ]
    return [{f"SLURM_{name}": str(value) for name, value in task.items()} for task in tasks]


LAYOUTS = {
    "one task a node": [0, 1, 2],
    "one node": [0, 0, 0, 0],
    "block": [0, 0, 1, 1],
    "cyclic": [0, 1, 0, 1],
    "uneven block": [0, 0, 1, 1, 2],
    "uneven cyclic": [0, 1, 2, 0, 1],
    "plane": [0, 0, 1, 1, 0, 0, 1, 1],
    "arbitrary": [1, 0, 0, 1, 1, 1],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_task_listens_on_its_own_node(layout):
    found = [topology.from_environment(task) for task in srun(LAYOUTS[layout])]
    (addresses,) = {each.addresses for each in found}
    own = [addresses[each.rank] for each in found]
    assert sorted(own) == sorted(set(addresses))
    assert [address.split(":")[0] for address in own] == [f"gpu{n}" for n in LAYOUTS[layout]]


def test_two_steps_of_a_job_use_different_ports():
    first, second = (topology.from_environment(srun([0, 0], STEP_ID=n)[0]) for n in (0, 1))
    assert not set(first.addresses) & set(second.addresses)


@pytest.mark.skipif(not os.path.isdir("/proc/self"), reason="needs Linux")
@pytest.mark.parametrize(
    ("command", "workers"),
    [(["bash"], 1), (["/bin/sh", "-s"], 1), (["sh", "-c", "read line"], 4), (["cat"], 4)],
)
def test_a_command_typed_into_an_interactive_shell_does_not_wait_for_others(command, workers):
    with subprocess.Popen(command, stdin=subprocess.PIPE) as task:
        while not Path(f"/proc/{task.pid}/cmdline").read_bytes():  # Empty until it has started.
            time.sleep(0.01)
        first = srun([0, 0, 1, 1], PTY_PORT=40000, TASK_PID=task.pid)[0]
        if workers > 1:
            assert len(topology.from_environment(first).addresses) == workers
        else:
            with pytest.warns(SamestepWarning, match="interactive Slurm shell with 4 tasks"):
                assert topology.from_environment(first) == topology.Topology()
