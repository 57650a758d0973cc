"""Running the script once, in a process and a scratch folder of its own."""

import contextlib
import dataclasses
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from samestep.verification.records import Record, Request

_SHOWN_LINES, _SHOWN_BYTES = 20, 4000


def run(request: Request) -> Record:
    hash_seed = os.environ.get("PYTHONHASHSEED", "random").replace("random", "0")
    own = {"PYTHONHASHSEED": hash_seed, "SAMESTEP_VERIFY": "0", "MPLBACKEND": "Agg"}
    with tempfile.TemporaryDirectory(prefix="samestep-verify-") as name:
        folder = Path(name).resolve()
        (folder / "request.json").write_text(json.dumps(dataclasses.asdict(request)))
        with (folder / "output").open("w+b") as output:
            # With -P, a file of the user's that is called `random.py`, say, is not imported early.
            command = [sys.executable, "-P", "-m", "samestep.verification.child", str(folder)]
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | own,
                start_new_session=True,
            )
            code = _wait(process, request.timeout)
            output.seek(max(output.seek(0, os.SEEK_END) - _SHOWN_BYTES, 0))
            printed = output.read().decode(errors="replace")
        record = Record.read(path) if (path := folder / "record.json").exists() else Record()
    if code is None:
        record.failure = f"ran out of time after {request.timeout:g} s. Raise --timeout"
        record.was_cut_off = True
    elif code < 0:
        record.failure = f"was ended by {signal.Signals(-code).name}"
        record.was_cut_off = -code == signal.SIGKILL  # As when memory runs out.
    elif code:
        record.failure = f"failed with exit code {code}"
    if record.failure and not record.was_cut_off:
        record.output = "\n".join(printed.splitlines()[-_SHOWN_LINES:])
    return record


def _wait(process: subprocess.Popen[bytes], seconds: float) -> int | None:
    """The exit code, or None if time ran out. Whatever the script has started ends with it."""
    try:
        return process.wait(seconds)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
