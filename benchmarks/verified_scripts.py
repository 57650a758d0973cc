"""`samestep verify` on many scripts, in processes that have already imported TensorFlow.

    python benchmarks/verified_scripts.py [--devices N] [--steps K] SCRIPT...

A script that needs --keras2 or --tf1, or sets what TensorFlow reads on import, needs the command.
"""

import argparse
import dataclasses
import json
import os
import tempfile
from pathlib import Path
from unittest import mock

import forked_scripts

from samestep.script.counts import counts
from samestep.verification import running, showing, verdict
from samestep.verification.child import Child
from samestep.verification.records import Record, Request


def verify(script, *, steps=3, devices=2, **options):
    request = Request(str(script), [], False, "", 0, steps, 500, {"devices": devices, **options})
    with mock.patch.object(running, "run", _run):
        return verdict.verify(request)


def _run(request):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "request.json").write_text(json.dumps(dataclasses.asdict(request)))
        process = forked_scripts.context.Process(target=_child, args=(folder,))
        process.start()
        process.join(request.timeout)
        process.kill()
        process.join()
        output = (folder / "output").read_text(errors="replace")[-3000:]
        assert process.exitcode == 0, output
        record = Record.read(folder / "record.json")
    return dataclasses.replace(record, output=output if record.failure else "")


def _child(folder):
    os.environ["SAMESTEP_VERIFY"] = "0"
    counts.__init__()  # It would take this process for a script's child, and count steps twice.
    with (folder / "output").open("w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    Child(folder).run()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scripts", nargs="+", type=Path)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--steps", type=int, default=5)
    given = parser.parse_args()
    for script in given.scripts:
        found = verify(script, steps=given.steps, devices=given.devices)
        print(f"{script}: exit {found.exit_code}\n{showing.as_text(found, None)}\n", flush=True)
