"""Imports TensorFlow once, then forks a process for each job that arrives on stdin.

A `Request` is sent as one line of JSON. An answer is such a line too: the job's scratch folder
and its exit code, or an "error" if TensorFlow cannot be used.
"""

import gc
import json
import os
import signal
import threading
import time
from typing import Any, TextIO

from samestep.check.evidence import decode
from samestep.check.request import Request
from samestep.compat import optional_imports, probe_names, versions
from samestep.errors import SamestepError

_SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "-1",
    "KERAS_BACKEND": "tensorflow",
    "MPLBACKEND": "Agg",
    "TF_CPP_MIN_LOG_LEVEL": "3",
    "TF_ENABLE_ONEDNN_OPTS": "1",
}
_ONE_WORKER = {"cluster": {"worker": ["localhost:0"]}, "task": {"type": "worker", "index": 0}}


def serve() -> None:
    threading.Thread(target=_die_with, args=(os.getppid(),), daemon=True).start()
    os.environ.update(_SETTINGS)
    if "TF_CONFIG" in os.environ:  # the script may read it, but must not join the real cluster
        os.environ["TF_CONFIG"] = json.dumps(_ONE_WORKER)
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    try:
        run = _load()
    except SamestepError as error:
        _answer(answers, error=" ".join(str(error).split()))
        return
    for line in requests:
        job = decode(Request, json.loads(line))
        if not (child := os.fork()):
            try:
                requests.close()
                answers.close()
                run.run(job)
            finally:
                os._exit(1)
        threading.Thread(target=_report_exit, args=(child, job, answers), daemon=True).start()
    os.killpg(0, signal.SIGKILL)


def _load() -> Any:
    gc.disable()  # an import makes little garbage, and collecting it takes a tenth of the time
    try:
        with optional_imports.hidden():
            import tensorflow  # noqa: F401
    except Exception as error:
        raise SamestepError(
            f"TensorFlow could not be loaded: {type(error).__name__}: {error}. "
            "`samestep doctor` checks the installation."
        ) from error
    with versions.private_names(probe_names.WORKING_VERSIONS):
        from samestep.check.probe import run
    gc.freeze()
    gc.enable()
    return run


def _answer(answers: TextIO, **fields: Any) -> None:
    os.write(answers.fileno(), json.dumps(fields).encode() + b"\n")


def _report_exit(child: int, job: Request, answers: TextIO) -> None:
    _answer(answers, scratch=job.scratch, code=os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))


def _die_with(parent: int) -> None:
    """Ends the script and all that it started, even if the checker was killed outright."""
    while os.getppid() == parent:
        time.sleep(0.2)
    os.killpg(0, signal.SIGKILL)
