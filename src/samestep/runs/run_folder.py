"""The folder of a run: `run.json`, `metrics.jsonl`, checkpoints and TensorBoard events."""

import contextlib
import fcntl
import json
import math
import os
import warnings
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import tensorflow as tf

from samestep.compat import versions
from samestep.errors import InputError, SamestepError, SamestepWarning
from samestep.runs import identity
from samestep.runs.checkpoints import Checkpoints, Snapshot
from samestep.runs.description import read_description
from samestep.runs.log import Log
from samestep.runtime import deferred
from samestep.storage import files, working_copy

# A schedule that is fitted to the length of a run changes when the run is made longer.
_LENGTHS = ("decay_steps", "warmup_steps")
_DATA = ("data.fingerprint", "data.rows", "data.batches")
_MOST_BYTES_HELD = 256 << 20
SECONDS_BETWEEN_CHECKPOINTS = 600  # At most, unless the user has chosen a number of steps.


def _keras_release(description: dict[str, Any]) -> tuple[int, ...]:
    """The first release of samestep ran on Keras 3.16 alone, and did not store its version."""
    return versions.release(
        description.get("engine", {}).get("arithmetic", {}).get("keras", "3.16")
    )


def _may_follow_keras(setting: str, before: Any, now: Any) -> bool:
    """Each Keras adds arguments to its classes. The checkpoint's shapes are compared even so."""
    configured = setting.startswith(("optimizer.", "loss.", "metrics", "weighted_metrics"))
    return setting == "model.architecture" or (configured and None in (before, now))


def _follows_data(setting: str) -> bool:
    """A recipe works out its classes and vocabulary from the data, and so the model's size."""
    return setting in _DATA or setting.startswith(("model.", "settings.", "class_weight"))


class RunFolder:
    """Used by the chief alone. Nothing is written until a first step has succeeded.

    For an s3:// or gs:// folder, `path` is a local working copy.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = working_copy.local_folder(path)
        self.checkpoints = Checkpoints(self.path / "checkpoints", self._fetch_once)
        self._is_fetched = False
        self._settling: Future[None] | None = None

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Keep the folder for one `fit`. A remote one is fetched before and uploaded after."""
        try:
            with self._local_lock():
                self._fetch()
                try:
                    yield
                finally:
                    self.wait()
                working_copy.upload(self.path)
        except SamestepError as error:
            error.args = (working_copy.with_urls(str(error)),)
            raise

    def _fetch_once(self) -> None:
        if not self._is_fetched:
            self._fetch()

    def _fetch(self) -> None:
        working_copy.fetch(self.path, checkpoints=True)
        self._is_fetched = True

    @contextlib.contextmanager
    def _local_lock(self) -> Iterator[None]:
        """The system releases the lock when the process ends, however it ends."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise InputError(
                f"Cannot use {self.path} as a run folder: {error.strerror}. Choose another."
            ) from None
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"Another run is writing to {self.path}. Stop it, or use another folder."
                ) from None
            except OSError as error:  # Some network file systems have no locks.
                message = f"{self.path} cannot be locked ({error.strerror}); run one job in it."
                warnings.warn(message, SamestepWarning, stacklevel=2)
            yield
        finally:
            os.close(descriptor)

    def description(self) -> dict[str, Any] | None:
        """None for a folder that is free for a new run."""
        if (self.path / "run.json").exists():
            return read_description(self.path)
        if found := [name for name in working_copy.RUN_FILES if (self.path / name).exists()]:
            raise InputError(
                f"{self.path} has {found[0]} but no run.json, and training would overwrite it. "
                "Use another folder."
            )
        return None

    def require_same(self, job: dict[str, Any]) -> None:
        if (stored := self.description()) is None:
            return
        stored["job"].pop("micro_batches", None)  # Up to e04056f, it could change the result.
        differing = identity.differences(stored["job"], job)
        if _keras_release(stored) != versions.release(versions.installed("Keras") or ""):
            differing = [found for found in differing if not _may_follow_keras(*found)]
        other = [found for found in differing if not found[0].endswith(_LENGTHS)]
        if any(path in _DATA for path, _, _ in other) and all(
            _follows_data(found[0]) for found in other
        ):
            rows = [
                f" It had {a:,} rows, and has {b:,}."
                for path, a, b in other
                if path == "data.rows" and a and b
            ]
            raise InputError(
                f"The training data has changed since the run in {self.path} began.{''.join(rows)} "
                "The run was left as it is. Put the data back as it was to resume it, or use "
                "another folder to train on the new data."
            )
        if other:
            raise InputError(
                f"{self.path} holds a different job, and was left as it is:\n"
                f"{identity.listing(other, 'there', 'now')}\n"
                "Use the same settings to resume it, or another folder."
            )
        if differing:
            warnings.warn(
                "The learning-rate schedule has a new length, so the result will differ from that "
                "of a run that had this length from the start.",
                SamestepWarning,
                stacklevel=2,
            )

    def describe(self, description: dict[str, Any]) -> None:
        """Write `run.json`."""
        text = json.dumps({"format": 1, **description}, indent=2, ensure_ascii=False)
        files.write_text(self.path / "run.json", text + "\n")
        working_copy.upload(self.path)

    def save(
        self, checkpoints: Checkpoints, step: int, snapshot: Snapshot, log: Log | None
    ) -> None:
        """Another thread writes a checkpoint, waits for the disk, deletes old ones, and uploads.

        The first is written here, so that a run never goes on with nothing to resume from. So is
        one that is too large to hold in memory.
        """
        self.wait()

        def write(values: Snapshot) -> None:
            if log is not None:
                log.sync()
            checkpoints.write(step, values)

        held = None
        if checkpoints.steps() and _bytes(snapshot) <= _MOST_BYTES_HELD:
            held = deferred.held(snapshot)
        else:
            write(snapshot)

        def settle() -> None:
            if held is not None:
                write(held)
            checkpoints.settle(step)
            working_copy.upload(self.path)

        pool = ThreadPoolExecutor(1, thread_name_prefix="samestep-checkpoint")
        self._settling = pool.submit(settle)
        pool.shutdown(wait=False)

    def wait(self) -> None:
        """Until the last checkpoint is safe. If that failed, raise its error."""
        settling, self._settling = self._settling, None
        if settling is not None:
            settling.result()


def _bytes(snapshot: Snapshot) -> float:
    return sum(
        math.inf if one.shape is None else math.prod(one.shape) * tf.as_dtype(one.dtype).size
        for one in deferred.all_in(snapshot)
    )
