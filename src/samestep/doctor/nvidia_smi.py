"""What `nvidia-smi` says of the GPUs. A child process can be given up on if the driver hangs."""

import subprocess
from collections.abc import Mapping
from typing import NamedTuple

_QUERY = ["nvidia-smi", "--query-gpu=uuid,compute_cap,driver_version,name", "--format=csv,noheader"]


class Gpu(NamedTuple):
    uuid: str
    capability: str
    driver: str
    name: str


def gpus(environment: Mapping[str, str]) -> list[Gpu]:
    """The GPUs that `nvidia-smi` lists. The list is empty if it is missing, fails or hangs."""
    try:
        done = subprocess.run(
            _QUERY, env=environment, capture_output=True, text=True, errors="replace", timeout=30
        )
    except (OSError, subprocess.TimeoutExpired):
        return []
    rows = (line.split(", ", 3) for line in done.stdout.splitlines() if line.startswith("GPU-"))
    return [Gpu(*row) for row in rows if len(row) == len(Gpu._fields)]
