"""The run folder of a script. Only the chief reads or writes it, and tells the other workers."""

import contextlib
import json
import os
import secrets
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.cluster import topology
from samestep.cluster.workers import Workers
from samestep.errors import InputError
from samestep.partition.placement import Placement
from samestep.runs import environment, identity, jobs, log, sharing
from samestep.runs.checkpoints import Snapshot
from samestep.runs.description import FORMAT
from samestep.runs.events import Events
from samestep.runs.jobs import Entry, StoredJob
from samestep.runs.log import Log, Record
from samestep.runs.run_folder import RunFolder
from samestep.script import accounts
from samestep.storage import files

_SECONDS_BETWEEN_WRITES = 1
Description = dict[str, Any]


class Journal:
    def __init__(
        self,
        path: Path,
        settings: dict[str, Any],
        fresh: bool,
        placement: Callable[[], Placement],
        functions: Sequence[accounts.Account],
    ) -> None:
        self._functions = functions
        self._folder, self._placement = RunFolder(path), placement
        self.path, self._settings = self._folder.path, identity.plain(settings)
        self._is_chief, self._lock = topology.is_chief(), contextlib.ExitStack()
        self._attempt, self._process = secrets.token_hex(4), os.getpid()
        self._before: dict[str, Any] = {}  # The `run.json` that an earlier process wrote.
        self._first_job, self._is_described = 1, False
        self.format_1: dict[str, Any] | None = None  # The settings of the folder's `fit-N` parts.
        self.earlier: dict[int, Description] = {}  # The jobs that earlier processes stored.
        self._descriptions: dict[int, Description] = {}
        self.job: StoredJob | None = None  # The one that is being trained.
        self.steps = 0  # Of that job.
        self._log: Log | None = None
        self._events: dict[int, Events] = {}  # By process.
        self._joined: tuple[list[Entry], int] | None = None  # What `metrics.jsonl` holds.
        self._stepped_at = self._written_at = time.monotonic()
        if self._is_chief:
            self._open(fresh)

    def _open(self, fresh: bool) -> None:
        self._lock.enter_context(self._folder.locked())
        self._before = before = self._folder.description() or {}
        if before and "command" not in before["job"]:
            raise InputError(
                f"{self.path} holds a run of the Trainer or of `samestep train`, and was left as "
                "it is. Use another folder."
            )
        stored = jobs.stored(self.path)
        self._first_job = before.get("first_job", 1)
        self.format_1 = before["job"] if before.get("format") == 1 else before.get("format_1")
        if fresh:
            self._first_job, self.format_1 = (stored[-1].number + 1 if stored else 1), None
        for job in stored:
            if job.number >= self._first_job and (description := job.describe()):
                self.earlier[job.number] = description
        self._descriptions = dict(self.earlier)

    @property
    def workers(self) -> Workers:
        return self._placement().mesh.workers

    @property
    def number(self) -> int | None:
        return None if self.job is None else self.job.number

    @property
    def format_1_log(self) -> Path:
        kept = self.path / "checkpoints" / "format-1.jsonl"
        return kept if kept.exists() else self.path / "metrics.jsonl"

    def from_chief(self, find: Callable[[], Snapshot | None]) -> Any:
        return sharing.from_chief(self.workers, find)

    def unused(self, kind: str) -> list[tuple[int, Description]]:
        """The earlier jobs that this run has not come to yet, the likeliest first."""

        def find() -> Snapshot:
            listed = jobs.entries(self.path) if self.earlier else []
            used = {entry.number for entry in listed if entry.attempt == self._attempt}
            order = dict.fromkeys([*(entry.number for entry in listed), *reversed(self.earlier)])
            own = [
                n for n in order if n not in used and self.earlier.get(n, {}).get("kind") == kind
            ]
            return {"jobs": [[number, self.earlier[number]] for number in own]}

        return [(number, description) for number, description in self.from_chief(find)["jobs"]]

    def begin(
        self,
        description: Description,
        *,
        first_lines: Callable[[], Sequence[Record]] = list,
        steps: int = 0,
        replacing: int | None = None,
        goes_on_after: Callable[[list[Record]], int | None] = lambda _: None,
    ) -> None:
        """Start a new job, whose first `steps` are another's.

        If the script resumes by itself, `goes_on_after` tells from an earlier log how many of its
        steps are kept.
        """
        self.steps, self._stepped_at = steps, time.monotonic()
        if not self._is_chief:
            return
        self._describe_run()
        job = jobs.create(self.path, description | {"seed": self._settings["seed"]}, first_lines())
        self._descriptions[job.number] = description
        with jobs.changing_entries(self.path) as listed:
            replaced = (
                e for e in listed if e.number == replacing or self._replaces(description, e)
            )
            self._drop_from(listed, next(replaced, None))
            if listed and listed[-1].attempt != self._attempt:
                listed[-1].steps = goes_on_after(
                    log.read(StoredJob(self.path, listed[-1].number).log)
                )
            self._train(job, listed)

    def resume(self, number: int, steps: int) -> None:
        self.steps, self._stepped_at = steps, time.monotonic()
        if self._is_chief:
            environment.warn_if_other(self._before, self._placement())
            self._describe_run()
            with jobs.changing_entries(self.path) as listed:
                self._drop_from(listed, next((e for e in listed if e.number == number), None))
                self._train(StoredJob(self.path, number), listed)

    def skip(self, number: int, steps: int) -> None:
        """A job that is finished is part of this run all the same."""
        if self._is_chief:
            self._describe_run()
            with jobs.changing_entries(self.path) as listed:
                own = Entry(number, self._attempt, steps)
                if number not in [entry.number for entry in listed]:
                    replaced = (e for e in listed if self._replaces(self.earlier[number], e))
                    self._drop_from(listed, next(replaced, None))
                    listed.append(own)
                listed[:] = [own if entry.number == number else entry for entry in listed]

    def step(self, result: Any, rows: int | None = None, **facts: Any) -> None:
        """Log the scalars that a step has returned."""
        self.steps, before, self._stepped_at = self.steps + 1, self._stepped_at, time.monotonic()
        if self._log is not None:
            pace = rows and rows / (self._stepped_at - before)
            self._log.step({"step": self.steps, **facts}, _scalars(result), pace)
            if self._stepped_at - self._written_at > _SECONDS_BETWEEN_WRITES or self.steps == 1:
                self.write_log()

    def epoch(self, figures: Mapping[str, Any]) -> None:
        if self._log is not None:
            self._log.epoch(_scalars(figures))

    def write_log(self) -> None:
        if self._log is not None:
            self._log.write()
            self._written_at = time.monotonic()

    def flush_log(self, **more: Any) -> None:
        if self._log is not None:
            self._log.flush(**more)

    def checkpoint(
        self, snapshot: Snapshot, recorded: Snapshot | None, *, alone: bool = False, **facts: Any
    ) -> None:
        """The `facts` join the last step's line. Unless it is `alone`, all workers take part."""

        def save(values: Snapshot) -> None:
            assert self.job
            self.write_log()
            self.flush_log(**facts)
            self._folder.wait()
            if recorded is not None:
                parts = self.job.recordings
                parts.write(max(parts.steps(), default=-1) + 1, recorded)
            self._folder.save(self.job.checkpoints, self.steps, values, self._log)

        if not alone:
            sharing.to_chief(self.workers, snapshot, save)
        elif self._is_chief:
            save(snapshot)

    def end_job(self) -> None:
        """Return once its last checkpoint is safe."""
        try:
            self.write_log()
            self.flush_log()
        finally:
            self.job = self._log = None
        self._folder.wait()

    def write_report(self) -> None:
        from samestep.report import curves, page, runs  # Matplotlib takes a second to import.

        if not self._is_chief or not (listed := jobs.entries(self.path)):
            return
        if not any(entry.attempt == self._attempt for entry in listed):
            return
        self._joined = listed, jobs.join_logs(self.path, listed)
        stored = self._folder.description() or {}
        rows = [[name, str(x)] for part in ("job", "engine") for name, x in stored[part].items()]
        explained = self.path / "explain.json"
        if self._functions:
            files.write_text(
                explained, json.dumps(accounts.as_json(self._functions), indent=2) + "\n"
            )
        lines = [[line.strip()] for line in accounts.text(self._functions).splitlines()]
        page.write(
            self.path / "report.html",
            title=self.path.name,
            subtitle=" ".join(["samestep run", *self._settings["command"]]),
            headline={"steps": self._joined[1]},
            sections=[
                curves.section(runs.read_metrics(self.path)),
                page.Section("Functions", table=page.Table(["what samestep did"], lines)),
                page.Section("Settings", table=page.Table(["setting", "value"], rows)),
            ],
        )

    def close(self, last_write: Callable[[], None]) -> None:
        """A child process leaves the folder to its parent."""
        with self._lock if os.getpid() == self._process else contextlib.ExitStack() as stack:
            if (events := self._events.pop(os.getpid(), None)) is not None:
                events.close()
            self.end_job()
            if self._is_chief and stack is self._lock:
                last_write()
                self.write_report()

    def _describe_run(self) -> None:
        """Not before a job begins, so that a script that fails at once leaves nothing behind."""
        if self._is_described:
            return
        old, kept = self.path / "metrics.jsonl", self.path / "checkpoints" / "format-1.jsonl"
        if self._before.get("format") == 1 and old.exists() and not kept.exists():
            with files.atomically(kept) as partial:
                shutil.copyfile(old, partial)
        described = {
            "format": FORMAT,
            "job": self._settings,
            "engine": environment.describe(self._placement()),
            "first_job": self._first_job,
            "format_1": self.format_1,
        }
        with jobs.changing_entries(self.path) as listed:
            self._folder.describe(described)
            listed[:] = [entry for entry in listed if entry.number >= self._first_job]
        self._is_described = True

    def _replaces(self, description: Description, entry: Entry) -> bool:
        """Whether a job takes the place of an earlier one in the log, or comes after it."""
        other = self._descriptions.get(entry.number, {})
        if entry.attempt == self._attempt or other.get("place") != description["place"]:
            return False
        return other.get("weights") == description["weights"] or not description["goes_on"]

    def _drop_from(self, listed: list[Entry], first: Entry | None) -> None:
        """What followed it in an earlier run may be void. Its jobs keep their own files."""
        if first is not None:
            i = listed.index(first)
            listed[i:] = [entry for entry in listed[i + 1 :] if entry.attempt == self._attempt]

    def _train(self, job: StoredJob, listed: list[Entry]) -> None:
        is_first_process = os.getpid() == self._process
        if is_first_process and (self._joined is None or self._joined[0] != listed):
            self._joined = list(listed), jobs.join_logs(self.path, listed)
        offset = self._joined[1] if self._joined and is_first_process else 0
        listed.append(Entry(job.number, self._attempt))

        def written(records: Sequence[Record]) -> None:
            if is_first_process and records:
                log.append(
                    self.path / "metrics.jsonl", jobs.in_the_run(records, job.number, offset)
                )
                self._joined = list(listed), offset + records[-1]["step"]

        if os.getpid() not in self._events:
            part = "" if is_first_process else job.name
            self._events[os.getpid()] = Events(self.path / "tensorboard" / part)
        self.job, self._log = (
            job,
            Log(job.log, self.steps, self._events[os.getpid()], offset, written),
        )
        written(log.read(job.log))


def _scalars(result: Any) -> dict[str, float]:
    """Those of a dict keep their names. Of others, the first is taken for the loss."""
    if not isinstance(result, Mapping):
        values = [x for x in tf.nest.flatten(result) if getattr(x, "shape", None) == ()]
        result = {f"output_{i}" if i else "loss": value for i, value in enumerate(values)}
    arrays = {
        str(k): np.asarray(v)
        for k, v in result.items()
        if np.isscalar(v) or getattr(v, "shape", None) == ()
    }
    return {name: float(array) for name, array in arrays.items() if array.dtype.kind not in "OSU"}
