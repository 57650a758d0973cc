"""The run folder of a script: `run.json`, `metrics.jsonl`, checkpoints and the report."""

import contextlib
import shutil
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.cluster import topology
from samestep.partition.placement import Placement
from samestep.runs import environment, identity, sharing
from samestep.runs.checkpoints import Checkpoints, Snapshot
from samestep.runs.description import read_description
from samestep.runs.names import unused_name
from samestep.runs.run_folder import RunFolder

_SECONDS_BETWEEN_WRITES = 1


class Journal:
    """Steps are numbered through the whole script. Only the chief reads or writes the folder."""

    def __init__(self, path: Path, job: dict[str, Any], placement: Callable[[], Placement]) -> None:
        self._folder, self._job, self._placement = RunFolder(path), identity.plain(job), placement
        self._is_chief, self._lock = topology.is_chief(), contextlib.ExitStack()
        self.steps = self.fits = 0
        self._pending: list[dict[str, Any]] = []  # The last may still gain its epoch's figures.
        self._begun, self._logged_up_to = False, 0
        self._stepped_at = self._written_at = time.monotonic()
        if self._is_chief:
            self._lock.enter_context(self._folder.locked())
            self._folder.require_same(self._job)
            stored = (self._of_fit(number).steps() for number in self._stored_fits())
            self._logged_up_to = max((step for own in stored for step in own), default=0)

    def begin_fit(self) -> Snapshot | None:
        """The newest checkpoint of the script's next `fit`, on every worker."""
        self.fits += 1
        self._folder.wait()
        stored = sharing.from_chief(self._placement().mesh.workers, self._of_fit(self.fits).newest)
        if stored and self._is_chief:
            environment.warn_if_other(read_description(self._folder.path), self._placement())
        return stored

    def go_on_from_here(self) -> None:
        """A `fit` trains again, so whatever an earlier process did after this step is void."""
        if self._is_chief and self._logged_up_to > self.steps:
            for number in self._stored_fits():
                if number > self.fits:
                    shutil.rmtree(self._folder.path / "checkpoints" / f"fit-{number}")
            self._logged_up_to = self.steps

    def step(self, result: Any, rows: int | None = None, **facts: Any) -> None:
        """Log the scalars that a step has returned."""
        self.steps, before, self._stepped_at = self.steps + 1, self._stepped_at, time.monotonic()
        if not self._is_chief or self.steps <= self._logged_up_to:
            return
        record = {"step": self.steps, **facts}
        if rows:
            record["examples_per_second"] = rows / (self._stepped_at - before)
        for name, value in _scalars(result).items():
            record[unused_name(name, record)] = value
        if self._stepped_at - self._written_at > _SECONDS_BETWEEN_WRITES:
            self._write()
        self._pending.append(record)

    def add_to_step(self, figures: Mapping[str, Any]) -> None:
        for name, value in _scalars(figures).items() if self._pending else ():
            self._pending[-1][f"epoch_{name}" if name in self._pending[-1] else name] = value

    def checkpoint(self, snapshot: Snapshot, digest: str, *, adding: bool = False) -> None:
        """With `adding`, the snapshot's entries join those of the newest checkpoint."""
        own = self._of_fit(self.fits)

        def save(entries: Snapshot) -> None:
            if self._pending:
                self._pending[-1]["weights_sha256"] = digest
            self._write()
            self._folder.wait()
            step = own.steps()[-1] if adding else self.steps
            self._folder.save(own, step, own.open(step) | entries if adding else entries)

        sharing.to_chief(self._placement().mesh.workers, snapshot, save)

    def write_report(self) -> None:
        from samestep.report import curves, page, runs  # Matplotlib takes a second to import.

        if self._is_chief and self.steps:
            self._write()
            path, settings = self._folder.path, read_description(self._folder.path)
            rows = [
                [name, str(value)]
                for part in ("job", "engine")
                for name, value in settings[part].items()
            ]
            page.write(
                path / "report.html",
                title=path.name,
                subtitle=" ".join(["samestep run", *self._job["command"]]),
                headline={"steps": self.steps},
                sections=[
                    curves.section(runs.read_metrics(path)),
                    page.Section("Settings", table=page.Table(["setting", "value"], rows)),
                ],
            )

    def close(self) -> None:
        with self._lock:
            self.write_report()

    def _write(self) -> None:
        if not self._begun:
            engine = environment.describe(self._placement())
            self._folder.begin({"job": self._job, "engine": engine}, self._logged_up_to)
        self._folder.log(self._pending)
        self._begun, self._pending, self._written_at = True, [], time.monotonic()

    def _of_fit(self, number: int) -> Checkpoints:
        return Checkpoints(self._folder.path / "checkpoints", part=f"fit-{number}")

    def _stored_fits(self) -> list[int]:
        names = (path.name[4:] for path in self._folder.path.glob("checkpoints/fit-*"))
        return sorted(int(name) for name in names if name.isdigit())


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
