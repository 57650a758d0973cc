"""Running a script in a process that is forked from one which has already imported TensorFlow."""

import atexit
import json
import multiprocessing
import os
import runpy
import signal
import sys
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
PRELOADED = ["samestep", "samestep.recipes.image.recipe", "samestep.script.enabling", "tf_keras"]
PRELOADED += ["samestep.cli.main"]
context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(PRELOADED)


@dataclass
class Ended:
    code: int
    stdout: str
    stderr: str
    steps: int  # That were really computed.

    @property
    def result(self):
        """What the script printed last, as JSON."""
        assert self.code == 0, self.stderr[-3000:]
        return json.loads(self.stdout.splitlines()[-1])

    @property
    def said(self):
        lines = self.stderr.splitlines()
        return "\n".join(line for line in lines if line.startswith(("samestep:", "warning:")))


def run(folder, script, *words, stop=None, environment=None):
    """`words` follow `samestep`. With none, it is plain Python's run.

    `stop` is a number of steps, and the signal that the process sends itself before the next one.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "train.py").write_text(script)
    steps = context.RawValue("i", 0)
    arguments = folder, list(map(str, words)), stop, environment or {}, steps
    process = context.Process(target=_run, args=arguments)
    process.start()
    process.join(500)
    process.kill()
    process.join()
    texts = ((folder / f".{name}").read_text() for name in ("stdout", "stderr"))
    return Ended(process.exitcode, *texts, steps.value)


def _run(folder, words, stop, environment, steps):
    os.chdir(folder)
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    tempfile.tempdir = None  # It is chosen again, by the new environment.
    for name in ("stdout", "stderr"):
        with open(f".{name}", "w") as file:
            os.dup2(file.fileno(), getattr(sys, name).fileno())
    from samestep.cli.main import main
    from samestep.report import curves, page
    from samestep.script.counts import counts
    from samestep.script.functions import Function

    curves.section = lambda _: page.Section("Training")  # Its plots take a third of a short run.
    counts.is_child = False  # This process stands for a new interpreter.
    call = Function.__call__

    def counted(function, *args):
        if function.trains:
            if stop and steps.value == stop[0]:
                signal.raise_signal(stop[1])
            steps.value += 1
        return call(function, *args)

    Function.__call__ = counted
    sys.argv = ["samestep", *words] if words else ["train.py"]
    try:
        main() if words else runpy.run_path("train.py", run_name="__main__")
    except Exception:
        traceback.print_exc()
        sys.exit(1)
    finally:
        atexit._run_exitfuncs()  # A forked process would skip them.
