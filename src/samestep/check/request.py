"""What the checker asks of the probe's process, and the files through which its two runs talk."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from samestep.check.evidence import SmallerBatch


@dataclass
class Request:
    script: str = ""  # a file, or "" if `module` is given
    module: str = ""  # what `python -m` would be given
    sources: dict[str, str] = field(default_factory=dict)  # the script, or its cells, by file name
    arguments: list[str] = field(default_factory=list)
    directory: str = ""
    devices: int = 1
    device_memory: int = 0
    deadline: float = 0.0  # by `time.time()`
    dialect: str = ""  # "", "keras2" or "tf1"
    smaller_batch: SmallerBatch | None = None
    full_batch: bool = False  # a smaller batch has been tried, and the script failed with it
    reference: bool = False  # this is the run on one device, which the run on N is compared with
    shared: str = ""  # the folder through which the run on N devices hands steps to the run on one
    scratch: str = ""  # this run's own folder, inside `shared`

    @property
    def result(self) -> Path:
        return Path(self.scratch, "evidence.json")

    @property
    def end_marker(self) -> Path:
        """The file that exists once the run on N devices has ended."""
        return Path(self.shared, "ended")

    def step_file(self, key: str) -> Path:
        return Path(self.shared, f"{key}.npz")

    def steps_to_compare(self) -> set[str]:
        """The keys of the steps that the run on N devices has handed over so far."""
        return {name[:-4] for name in os.listdir(self.shared) if name.endswith(".npz")}
