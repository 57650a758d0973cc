"""The jobs in a script's run folder. A job is one call of `fit`, or one training loop.

Each has a folder below `checkpoints`, with its description, its log and its checkpoints. The file
`jobs.json` lists those that make up the script's run, in order, and `metrics.jsonl` joins their
logs. No TensorFlow is imported.
"""

import contextlib
import fcntl
import itertools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from samestep.errors import InputError
from samestep.runs import log
from samestep.runs.checkpoints import Checkpoints
from samestep.runs.log import Record
from samestep.storage import files


@dataclass(frozen=True)
class StoredJob:
    run: Path
    number: int

    @property
    def name(self) -> str:
        return f"job-{self.number}"

    @property
    def path(self) -> Path:
        return self.run / "checkpoints" / self.name

    @property
    def log(self) -> Path:
        return self.path / "steps.jsonl"

    @property
    def checkpoints(self) -> Checkpoints:
        return Checkpoints(self.run / "checkpoints", part=self.name)

    @property
    def recordings(self) -> Checkpoints:
        """What the script's own code was given between steps. They are numbered from 0."""
        return Checkpoints(self.run / "checkpoints", part=f"{self.name}/recordings")

    def describe(self) -> dict[str, Any] | None:
        """None if the job was killed before it was described, or the file is damaged."""
        with contextlib.suppress(OSError, ValueError):
            found = json.loads((self.path / "job.json").read_text(encoding="utf-8-sig"))
            return found if isinstance(found, dict) else None
        return None


@dataclass
class Entry:
    """A job's place in the script's run."""

    number: int
    attempt: str  # Tells apart the times that the script was started.
    steps: int | None = None  # How many of its logged steps count, if not all do.


def stored(run: Path) -> list[StoredJob]:
    names = (re.fullmatch(r"job-(\d+)", path.name) for path in run.glob("checkpoints/job-*"))
    return [StoredJob(run, number) for number in sorted(int(m[1]) for m in names if m)]


def create(run: Path, description: dict[str, Any], records: Iterable[Record] = ()) -> StoredJob:
    """A job with the next number. A script's child processes may be making others."""
    for number in itertools.count(max((job.number for job in stored(run)), default=0) + 1):
        job = StoredJob(run, number)
        with files.writing(job.path), contextlib.suppress(FileExistsError):
            job.path.mkdir(parents=True)
            break
    log.append(job.log, records)
    files.write_text(job.path / "job.json", json.dumps(description, indent=2) + "\n")
    return job


def entries(run: Path) -> list[Entry]:
    path = run / "jobs.json"
    try:
        return [Entry(**one) for one in json.loads(path.read_text(encoding="utf-8-sig"))]
    except FileNotFoundError:
        return []
    except (OSError, ValueError, TypeError) as error:
        raise InputError(
            f"{path} is damaged ({error}). Delete it: only the order of the log is lost."
        ) from None


@contextlib.contextmanager
def changing_entries(run: Path) -> Iterator[list[Entry]]:
    """One process at a time."""
    with files.writing(run / "jobs.json"), (run / ".jobs.lock").open("w") as lock:
        with contextlib.suppress(OSError):  # The run folder has warned if it has no locks.
            fcntl.flock(lock, fcntl.LOCK_EX)
        listed = entries(run)
        yield listed
        with files.atomically(run / "jobs.json", wait_for_disk=False) as partial:
            partial.write_text(json.dumps(list(map(asdict, listed))) + "\n")


def records_of(run: Path, entry: Entry) -> list[Record]:
    return log.read(StoredJob(run, entry.number).log)[: entry.steps]


def in_the_run(records: Iterable[Record], number: int, offset: int) -> list[Record]:
    """A job's lines as `metrics.jsonl` has them, after `offset` steps of earlier jobs."""
    return [record | {"step": offset + record["step"], "job": number} for record in records]


def join_logs(run: Path, listed: Sequence[Entry]) -> int:
    """Write `metrics.jsonl` anew, and return its number of steps."""
    steps = 0
    with files.atomically(run / "metrics.jsonl", wait_for_disk=False) as partial:
        partial.write_bytes(b"")
        for entry in listed:
            records = records_of(run, entry)
            log.append(partial, in_the_run(records, entry.number, steps))
            steps += len(records)
    return steps


def checkpoints_by_step(run: Path) -> dict[int, tuple[Checkpoints, int]]:
    """For a run folder of either door, by the steps of `metrics.jsonl`."""
    found: dict[int, tuple[Checkpoints, int]] = {}

    def add(checkpoints: Checkpoints, in_run: Callable[[int], int | None]) -> None:
        for step in checkpoints.steps():
            if (place := in_run(step)) is not None:
                found[place] = checkpoints, step

    offset = 0
    for entry in entries(run):
        places = range(offset, offset + len(records_of(run, entry)) + 1)
        add(StoredJob(run, entry.number).checkpoints, dict(enumerate(places)).get)
        offset = places[-1]
    if not found:
        for part in ["", *(path.name for path in run.glob("checkpoints/fit-*"))]:
            add(Checkpoints(run / "checkpoints", part=part), int)
    return found
