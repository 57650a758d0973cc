"""Under a real mpirun. MPIRUNS lists the ones to try, as PATH lists folders."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jobs
import numpy as np
import pytest
from worker_scripts import DATA, JOB

from samestep.cluster import topology

MPIRUNS = list(filter(None, os.environ.get("MPIRUNS", shutil.which("mpirun") or "").split(":")))
TRAIN = """
import sys, jobs, numpy as np
from worker_scripts import DATA, JOB
from samestep.cluster import workers
trainer = jobs.trainer(**JOB)
trainer.fit(DATA, epochs=2, verbose=False)
np.save(f"{workers.current().rank}-of-{workers.current().count}", jobs.flat(trainer.model))
"""
# mpirun's variables then say what they would if each rank had a host to itself.
ON_OWN_HOSTS = """
import json, os, pathlib
names = "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"
os.environ.update({name: "1" for name in names if name in os.environ})
from samestep.cluster import topology
layout = topology.from_environment()
assert topology.from_environment() == layout
pathlib.Path(f"{layout.rank}.json").write_text(json.dumps(layout.addresses))
"""


@pytest.fixture(params=MPIRUNS or [pytest.param("", marks=pytest.mark.skip(reason="no mpirun"))])
def mpirun(request, hosts, tmp_path):
    """Runs two ranks of a program in a namespace, where MPI's own ports face nobody."""
    (library,) = sorted(Path(request.param).parents[1].glob("lib/libmpi.so.??"))[:1] or [None]
    path = os.pathsep.join([str(Path(jobs.__file__).parent), os.environ.get("PYTHONPATH", "")])
    variables = {"PYTHONPATH": path} | ({"MPI4PY_LIBMPI": str(library)} if library else {})
    variables |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    variables |= {"PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe"}

    def run(program):
        command = [*hosts.on(1), request.param, "-np", "2", sys.executable, "-c", program]
        subprocess.run(command, env=os.environ | variables, cwd=tmp_path, check=True, timeout=400)

    return run


@pytest.mark.slow
def test_the_ranks_are_the_workers_of_one_job(mpirun, tmp_path):
    mpirun(TRAIN)
    start, expected, _ = jobs.trained(DATA, {"epochs": 2}, **JOB)
    for rank in (0, 1):
        assert jobs.drift(start, expected, np.load(tmp_path / f"{rank}-of-2.npy")) <= 1e-9


@pytest.mark.slow
def test_ranks_on_several_hosts_learn_each_others_addresses(mpirun, tmp_path):
    mpirun(ON_OWN_HOSTS)
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    assert [address.partition(":")[0] for address in set(first)] == [os.uname().nodename] * 2


def test_mpirun_outranks_the_slurm_step_that_started_it_and_srun_is_no_mpirun(monkeypatch):
    monkeypatch.setattr(os, "environ", {})
    slurm = {"SLURM_STEP_NUM_TASKS": "3", "SLURM_STEP_NODELIST": "n[1-3]", "SLURM_JOB_ID": "1"}
    slurm |= {"SLURM_STEP_TASKS_PER_NODE": "1(x3)", "SLURM_PROCID": "2"}
    srun = slurm | {"PMI_RANK": "1", "PMI_SIZE": "2"}
    assert topology.from_environment(srun).rank == 2
    found = topology.from_environment(srun | {"MPI_LOCALRANKID": "1", "MPI_LOCALNRANKS": "2"})
    assert (found.rank, len(found.addresses)) == (1, 2)
