"""Making sure that a run folder and all workers hold the same job, and loading its checkpoint."""

import contextlib
import dataclasses
from typing import Any

from samestep.errors import InputError
from samestep.runs import environment, identity, sharing
from samestep.runs.checkpoints import Snapshot
from samestep.runs.description import read_description
from samestep.runs.run_folder import RunFolder
from samestep.trainer.job.job import Job
from samestep.trainer.loop.goal import Goal


class Resuming:
    def __init__(self, job: Job, folder: RunFolder | None, declared: dict[str, Any]) -> None:
        """`declared` is the user's settings, optimizer, loss and metrics, as JSON."""
        self._job, self._folder, self._declared = job, folder, declared
        self._restored = False

    def resume(self, goal: Goal, lock: contextlib.ExitStack) -> dict[str, Any]:
        """Give every worker the chief's newest checkpoint, or else the chief's present state.

        Return the job's description for `run.json`. The folder stays locked until `lock` closes.
        """
        state, workers, folder = self._job.state, self._job.workers, self._folder
        description = self._describe(goal)
        self._require_agreement(description, goal)

        def read() -> Snapshot | None:
            saved = None
            if folder is not None:
                lock.enter_context(folder.locked())
                folder.require_same(description)
                # At the checkpoint's own step, keep what the user has changed since the last `fit`.
                if folder.checkpoints.steps()[-1:] != [state.progress.step]:
                    saved = folder.checkpoints.newest()
                if saved:
                    environment.warn_if_other(read_description(folder.path), self._job.placement)
            return saved or (state.snapshot() if workers.count > 1 else None)

        if workers.count > 1:
            state.join_shards()  # So that the chief can read them alone.
        if snapshot := sharing.from_chief(workers, read):
            with self._job.scope():
                state.restore(snapshot)
        self._restored = True
        return description

    def load_weights(self, *, on_all_workers: bool) -> None:
        """Before any `fit`, evaluate and predict with the weights that the run folder has."""
        if self._folder is None or self._restored:
            return
        newest, state = self._folder.checkpoints.newest, self._job.state
        if (
            snapshot := sharing.from_chief(self._job.workers, newest)
            if on_all_workers
            else newest()
        ):
            state.restore(snapshot, weights_only=True)
            # A run of the first release has its final weights in model.keras alone.
            progress, saved = snapshot["progress"], self._folder.path / "model.keras"
            ended = any(at == progress["step"] for *_, at in progress["finished"])
            if ended and "final" not in snapshot and saved.exists():
                state.first_model.load_weights(saved)
        self._restored = True

    def _describe(self, goal: Goal) -> dict[str, Any]:
        options, model = self._job.options, self._job.state.model
        if self._folder is None and self._job.workers.count == 1:
            return {}  # There is nobody to compare with, and a fingerprint reads data.
        return {
            "settings": self._declared["settings"],
            "global_batch_size": options.global_batch_size,
            "seed": options.seed,
            "precision": options.precision,
            "loss_scale": options.loss_scale,
            "batch_norm": options.batch_norm,
            "virtual_devices": options.resources.virtual_devices,
            "class_weight": identity.plain(goal.class_weight),
            "data": goal.feed.describe(),
            "model": identity.of_model(model),
            **self._declared,
        }

    def _require_agreement(self, description: dict[str, Any], goal: Goal) -> None:
        workers, options = self._job.workers, self._job.options
        if workers.count == 1:
            return
        ours = description | {
            "aim": [*goal.target, goal.stop_after],
            "validation": goal.validation and goal.validation.describe(),
            "validation_steps": goal.validation_steps,
            **dataclasses.asdict(dataclasses.replace(options.resources, devices=None)),
            "checkpoint_every": options.checkpoint_every,
            "jit_compile": options.jit_compile,
            "has_directory": self._folder is not None,
        }
        chief, *others = workers.gather(ours)
        for rank, theirs in enumerate(others, 1):
            if differing := identity.differences(chief, theirs):
                raise InputError(
                    f"{workers.name(rank)} has other settings or data than the chief:\n"
                    f"{identity.listing(differing, 'on the chief', 'there')}\n"
                    "Start every worker with the same command and the same files."
                )
