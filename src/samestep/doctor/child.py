"""Run TensorFlow in a child process, to survive and report a failed import, a crash or a hang."""

import json
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

LIST_GPUS = """
import json, tensorflow as tf
print(json.dumps([gpu.name for gpu in tf.config.list_physical_devices("GPU")]))
"""


@dataclass(frozen=True)
class Answer:
    value: Any = None
    """The JSON of the child's last line."""
    failure: str = ""
    log: str = ""


def ask(arguments: Sequence[str], environment: Mapping[str, str], seconds: float) -> Answer:
    # -P: a tensorflow.py or keras.py in the current folder is not what `samestep` would import.
    command = [sys.executable, "-P", *arguments]
    try:
        done = subprocess.run(
            command,
            env={"TF_FORCE_GPU_ALLOW_GROWTH": "true", **environment, "TF_CPP_MIN_LOG_LEVEL": "0"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=seconds,
        )
    except subprocess.TimeoutExpired:
        return Answer(failure=f"no answer within {seconds:g} s")
    if done.returncode < 0:
        return Answer(failure=f"killed by {signal.Signals(-done.returncode).name}", log=done.stderr)
    try:
        return Answer(json.loads(done.stdout.splitlines()[-1]), log=done.stderr)
    except (IndexError, ValueError):
        return Answer(
            failure=_cause(done.stderr) or f"exit code {done.returncode}", log=done.stderr
        )


def _cause(log: str) -> str:
    """The first exception that was printed. TensorFlow wraps it in a page of general advice."""
    lines = [line.strip() for line in log.splitlines() if line.strip()]
    exceptions = [line for line in lines if line.partition(":")[0].endswith(("Error", "Exception"))]
    return (exceptions[:1] or lines[-1:] or [""])[0][:400]
