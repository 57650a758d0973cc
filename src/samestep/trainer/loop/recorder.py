"""What a run writes as it goes. Only the chief of a run with a folder writes anything."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from samestep.data.shards import Chunk
from samestep.runs import environment, sharing
from samestep.runs.checkpoints import Snapshot
from samestep.runs.names import unused_name
from samestep.runs.run_folder import RunFolder
from samestep.trainer.job.job import Job
from samestep.trainer.loop.events import Events

# A loss of the user's with one of these names is logged under another.
_OUR_NAMES = {"skipped", "loss_scale", "examples_per_second", "weights_sha256"}
_SECONDS_BETWEEN_CHECKPOINTS = 600  # When no `checkpoint_every` is given; also at each epoch's end.


class Recorder:
    def __init__(self, job: Job, folder: RunFolder | None, description: dict[str, Any]) -> None:
        self._job, self._folder, self._description = job, folder, description
        self._events: Events | None = None
        self._saved_at = time.monotonic()
        self._saved_place: tuple[int, int, int] | None = None
        self._logged_at: float | None = None
        self._pending: list[dict[str, Any]] = []  # The last may still gain its epoch's figures.
        self.keeps_checkpoints = folder is not None

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        try:
            yield
        finally:
            if self._events is not None:
                self._events.close()
            if self._folder is not None:
                self._folder.wait()

    def steps(
        self, chunk: Chunk, lines: list[tuple[dict[str, Any], dict[str, Any]]], seconds: float
    ) -> None:
        """Each line is a step's facts, such as its number and learning rate, and its losses."""
        job, folder = self._job, self._folder
        if folder is None or not job.workers.is_chief:
            return
        now, records = time.monotonic(), []
        pace = {
            "examples_per_second": chunk.rows
            * len(lines)
            / (now - (self._logged_at or now - seconds))
        }
        self._logged_at = now
        for facts, losses in lines:
            taken = {*facts, *_OUR_NAMES}
            own = {
                unused_name(k, {*taken, *losses}) if k in taken else k: v for k, v in losses.items()
            }
            records.append({"step": facts["step"], "epoch": facts["epoch"], **own, **facts, **pace})
        if self._events is None:
            engine = environment.describe(job.placement) | {
                "micro_batches": job.options.micro_batches,
                "shard_optimizer": job.options.shard_optimizer,
            }
            folder.begin({"job": self._description, "engine": engine}, records[0]["step"] - 1)
            self._events = Events(folder.path / "tensorboard")
            self._events.first_images(records[0]["step"], chunk, job.placement.for_rows(chunk.rows))
        *complete, last = self._pending + records
        folder.log(complete)
        self._pending = [last]
        figures = {name: value for name, value in last.items() if name not in ("step", "epoch")}
        self._events.scalars(last["step"], figures, "step")

    def epoch(self, figures: dict[str, Any]) -> None:
        """Add an epoch's figures to the line of its last step, so that no step has two lines."""
        if self._events is not None and self._pending:
            record = self._pending[-1]
            record |= {
                f"epoch_{name}" if name in record or name in _OUR_NAMES else name: value
                for name, value in figures.items()
            }
            self._events.scalars(record["step"], figures, "epoch")

    def overdue(self) -> bool:
        timed = self.keeps_checkpoints and self._job.options.checkpoint_every is None
        return timed and time.monotonic() - self._saved_at > _SECONDS_BETWEEN_CHECKPOINTS

    def checkpoint(self, *, last: bool = False) -> None:
        """Replicas compare their weights first, also in a run without a folder."""
        state, folder, workers = self._job.state, self._folder, self._job.workers
        progress = state.progress
        place = progress.step, progress.epoch, len(progress.finished)
        if place != self._saved_place and (folder or self._job.placement.mesh.size > 1):
            digest = state.digest()

            def save(snapshot: Snapshot) -> None:
                assert folder is not None
                folder.log([record | {"weights_sha256": digest} for record in self._pending])
                folder.save(folder.checkpoints, progress.step, snapshot)

            if folder is not None:
                sharing.to_chief(workers, state.snapshot(), save)
            self._pending, self._saved_at, self._saved_place = [], time.monotonic(), place
        if last and folder is not None:
            workers.on_chief(folder.wait)

    def add_final_weights(self) -> None:
        """Write the last checkpoint again, since the run ended with other weights than its."""
        state, folder = self._job.state, self._folder
        assert folder is not None
        step, final = state.progress.step, state.final

        def save() -> None:
            stored = folder.checkpoints.open(step)
            folder.save(folder.checkpoints, step, stored | {"final": final})
            folder.wait()

        self._job.workers.on_chief(save)
