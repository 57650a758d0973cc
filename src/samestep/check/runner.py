"""Runs a script under the probe, on N devices and beside that on one, and returns the evidence."""

import os
import re
import tempfile
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

from samestep.check import environment, rules, sources
from samestep.check.connection import Connection
from samestep.check.evidence import Evidence
from samestep.check.request import Request
from samestep.errors import InputError

DEVICES = 2
DEVICE_MEMORY = 16 * 2**30
TIMEOUT = 600.0


class Runner:
    """Owns the processes that import TensorFlow once and fork for each run of a script."""

    def __init__(self, python: str | None = None) -> None:
        if not hasattr(os, "fork"):
            raise InputError("samestep check needs Linux or macOS. On Windows, run it under WSL.")
        self._environment = environment.find(python)
        self._connections: dict[bool, Connection] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()

    def observe(
        self,
        script: Path | str,
        arguments: Sequence[str] = (),
        *,
        devices: int = DEVICES,
        device_memory: int = DEVICE_MEMORY,
        timeout: float = TIMEOUT,
    ) -> Evidence:
        """`script` is the path of a script or a notebook, or the name of a module."""
        job = Request(arguments=[*arguments], directory=os.getcwd(), devices=devices)
        job.device_memory, job.deadline = device_memory, time.time() + timeout
        if isinstance(script, str):
            job.module = script
        else:
            sources.read_text(script)  # so that an error names the file as the user did
            job.script, job.sources = str(script.absolute()), sources.units(script.absolute())
            if script.suffix.lower() == ".ipynb":  # Jupyter starts a notebook in its own folder
                job.directory = str(script.absolute().parent)
        with tempfile.TemporaryDirectory(prefix="samestep-", ignore_cleanup_errors=True) as scratch:
            try:
                evidence = self._run_until_settled(job, os.path.realpath(scratch))
            except BaseException:
                self.close()  # before the scratch folder goes, which the script may be writing to
                raise
            if evidence.ending == "timeout":
                self.close()  # with whatever the script started
        evidence.python = self._environment.python
        return evidence

    def _run_until_settled(self, job: Request, scratch: str) -> Evidence:
        """Runs the script as it is, then in each older dialect that its failure suggests."""
        first = best = latest = self._run_at_a_workable_size(job, scratch)
        while latest.retry and not _is_true_fault(latest):
            job.dialect = latest.retry
            latest = self._run_at_a_workable_size(job, scratch)
            if _gets_further(latest, best):
                best, latest.first_failure = latest, first.crash
        return best

    def _run_at_a_workable_size(self, job: Request, scratch: str) -> Evidence:
        evidence = self._run(job, scratch)
        if evidence.retry == "smaller-batch":
            job.smaller_batch = evidence.smaller_batch
            evidence = self._run(job, scratch)
        if job.smaller_batch and _may_need_its_batch_size(evidence):
            job.smaller_batch, job.full_batch = None, True
            evidence = self._run(job, scratch)
        evidence.smaller_batch = job.smaller_batch
        return evidence

    def _run(self, job: Request, scratch: str) -> Evidence:
        """The run on one device starts as soon as the run on N has a step for it to compare."""
        connection = self._connection(bool(job.dialect) and self._environment.has_tf_keras)
        shared = tempfile.mkdtemp(dir=scratch)
        many = replace(job, shared=shared, scratch=tempfile.mkdtemp(dir=shared))
        one = replace(many, devices=1, reference=True, scratch=tempfile.mkdtemp(dir=shared))
        connection.start(many)
        connection.wait(many, until=many.steps_to_compare)
        if comparing := bool(many.steps_to_compare()):
            connection.start(one)
        evidence = connection.collect(many)
        many.end_marker.touch()
        if comparing and evidence.ending != "timeout":
            reference = connection.collect(one)
            _merge(evidence, reference)
            if reference.ending == "timeout":
                self.close()
        return evidence

    def _connection(self, legacy_keras: bool) -> Connection:
        """Which Keras `tf.keras` means is settled on import, so each needs its own process."""
        if legacy_keras not in self._connections:
            self._connections[legacy_keras] = Connection(self._environment.python, legacy_keras)
        return self._connections[legacy_keras]


def _is_true_fault(evidence: Evidence) -> bool:
    """Whether a rule explains the script's failure, so that older code is not the reason."""
    if evidence.crash is None or evidence.crash.kind in ("AttributeError", "ImportError"):
        return False
    return any(fault.fatal for rule in rules.load().values() for fault in rule.check(evidence))


def _gets_further(new: Evidence, old: Evidence) -> bool:
    if old.crash is None or new.ending in ("finished", "too-big"):
        return True
    return (new.statements, len(new.training)) > (old.statements, len(old.training))


def _may_need_its_batch_size(evidence: Evidence) -> bool:
    """A script may have the size written into a shape, or count on the rows that a pass gives."""
    crash = evidence.crash
    if crash is None or evidence.ending != "crashed" or _is_true_fault(evidence):
        return False
    return bool(
        re.search(
            "shape|size|dimension|index|length|assert", f"{crash.kind} {crash.message}".lower()
        )
    )


def _merge(evidence: Evidence, one: Evidence) -> None:
    evidence.tiled_on_one = one.tiled
    evidence.shards_on_one = [stage.numbers[0] for stage in one.stages if stage.kind == "shard"]
    if not one.tiled:
        cause = f": {one.crash.kind}: {one.crash.message}" if one.crash else ""
        reason = one.gaps.get("loss-scale", f"the script did not train on one device{cause}")
        evidence.gaps |= dict.fromkeys(("loss-scale", "metric-reduce"), reason)
