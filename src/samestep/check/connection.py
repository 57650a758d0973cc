"""The checker's end of the probe's server: starts runs of a script, and collects their evidence."""

import contextlib
import dataclasses
import json
import os
import select
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from samestep.check.evidence import Crash, Evidence, decode
from samestep.check.request import Request
from samestep.errors import SamestepError

_START = Path(__file__).with_name("probe") / "start.py"
_GRACE = 30.0  # seconds for a probe that ran out of time to write down what it has
_POLL = 0.05


class Connection:
    def __init__(self, python: str, legacy_keras: bool) -> None:
        self._exit_codes: dict[str, int] = {}  # by scratch folder
        self._server = subprocess.Popen(
            [python, _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=os.environ | ({"TF_USE_LEGACY_KERAS": "1"} if legacy_keras else {}),
            bufsize=0,
            start_new_session=True,
        )

    def close(self) -> None:
        """Ends the server, the scripts that it runs, and every process that those started."""
        with self._server, contextlib.suppress(ProcessLookupError):
            os.killpg(self._server.pid, signal.SIGKILL)

    def start(self, job: Request) -> None:
        assert self._server.stdin
        request = json.dumps(dataclasses.asdict(job)).encode() + b"\n"
        with contextlib.suppress(BrokenPipeError):  # `wait` then says why the server has gone
            while request:
                request = request[self._server.stdin.write(request) :]

    def wait(self, job: Request, until: Callable[[], object] = lambda: False) -> None:
        """Returns when the job has ended or is out of time, or as soon as `until()` is true."""
        answers = self._server.stdout
        assert answers
        while job.scratch not in self._exit_codes and time.time() < job.deadline + _GRACE:
            if until():
                return
            if select.select([answers], [], [], _POLL)[0]:
                self._read(answers.readline())

    def _read(self, line: bytes) -> None:
        if not line:
            raise SamestepError(
                "the process that holds TensorFlow has died. `samestep doctor` checks the "
                "installation."
            )
        if not line.startswith(b"{"):  # the interpreter printed it while it started
            return
        answer = json.loads(line)
        if "error" in answer:
            raise SamestepError(answer["error"])
        self._exit_codes[answer["scratch"]] = answer["code"]

    def collect(self, job: Request) -> Evidence:
        self.wait(job)
        code = self._exit_codes.pop(job.scratch, None)
        if job.result.exists():
            evidence: Evidence = decode(Evidence, json.loads(job.result.read_text()))
            if evidence.failure:
                raise SamestepError(evidence.failure)
            return evidence
        if code is None:
            return Evidence(devices=job.devices, ending="timeout")
        how = f"signal {signal.Signals(-code).name}" if code < 0 else f"exit code {code}"
        return Evidence(devices=job.devices, ending="killed", crash=Crash("", how, None))
