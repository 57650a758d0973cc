"""What a run writes as it goes. Only the chief of a run with a folder writes anything."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.data.shards import Chunk
from samestep.runs import environment, sharing
from samestep.runs.checkpoints import Snapshot
from samestep.runs.events import Events
from samestep.runs.log import Log
from samestep.runs.run_folder import SECONDS_BETWEEN_CHECKPOINTS, RunFolder
from samestep.trainer.job.job import Job

_IMAGES = 4


class Recorder:
    def __init__(self, job: Job, folder: RunFolder | None, description: dict[str, Any]) -> None:
        self._job, self._folder, self._description = job, folder, description
        self._events: Events | None = None
        self._saved_at = time.monotonic()
        self._saved_place: tuple[int, int, int] | None = None
        self._logged_at: float | None = None
        self._log: Log | None = None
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
        now, first = time.monotonic(), lines[0][0]["step"]
        pace = chunk.rows * len(lines) / (now - (self._logged_at or now - seconds))
        self._logged_at = now
        if self._log is None:
            engine = environment.describe(job.placement) | {
                "micro_batches": job.options.resources.micro_batches,
                "shard_optimizer": job.options.resources.shard_optimizer,
                "shard_weights": job.options.resources.shard_weights,
            }
            folder.describe({"job": self._description, "engine": engine})
            self._events = Events(folder.path / "tensorboard")
            self._log = Log(folder.path / "metrics.jsonl", first - 1, self._events)
            self._first_images(self._events, first, chunk)
        for facts, losses in lines:
            self._log.step(facts, losses, pace)
        self._log.write()

    def epoch(self, figures: dict[str, Any]) -> None:
        if self._log is not None:
            self._log.epoch(figures)

    def _first_images(self, events: Events, step: int, chunk: Chunk) -> None:
        """Seeing that they differ is the quickest proof that replicas do not share a batch."""
        placement = self._job.placement.for_rows(chunk.rows)
        for own, rows in zip(placement.slices, chunk.parts, strict=False):
            first, replica = tf.nest.flatten(rows)[0][0], placement.mesh.local[own.device]
            is_image = first.shape.rank == 4 and first.shape[-1] in (1, 3)
            if (
                is_image
                and first.dtype != tf.string
                and own.number == placement.slices_of(replica)[0]
            ):
                images = np.asarray(first[:_IMAGES])
                if images.dtype != np.uint8:
                    images = images.astype(np.float32) - images.min()
                    images /= images.max() or 1
                events.images(step, f"input/replica_{replica}", images)

    def overdue(self) -> bool:
        timed = self.keeps_checkpoints and self._job.options.checkpoint_every is None
        return timed and time.monotonic() - self._saved_at > SECONDS_BETWEEN_CHECKPOINTS

    def checkpoint(self, *, last: bool = False) -> None:
        """Replicas compare their weights first, also in a run without a folder."""
        state, folder, workers = self._job.state, self._folder, self._job.workers
        progress = state.progress
        place = progress.step, progress.epoch, len(progress.finished)
        if place != self._saved_place and (folder or self._job.placement.mesh.size > 1):
            digest = state.digest()

            def save(snapshot: Snapshot) -> None:
                assert folder is not None
                if self._log is not None:
                    self._log.flush(weights_sha256=digest)
                folder.save(folder.checkpoints, progress.step, snapshot, self._log)

            if folder is not None:
                sharing.to_chief(workers, state.snapshot(), save)
            self._saved_at, self._saved_place = time.monotonic(), place
        if last and folder is not None:
            workers.on_chief(folder.wait)

    def add_final_weights(self) -> None:
        """Write the last checkpoint again, since the run ended with other weights than its."""
        state, folder = self._job.state, self._folder
        assert folder is not None
        step, final = state.progress.step, state.final

        def save() -> None:
            stored = folder.checkpoints.open(step)
            folder.save(folder.checkpoints, step, stored | {"final": final}, self._log)
            folder.wait()

        self._job.workers.on_chief(save)
