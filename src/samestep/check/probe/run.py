"""One run of one script, in a process of its own: set up, run, hand in the evidence."""

import dataclasses
import json
import os
import re
import sys
import threading
import time
import traceback

from samestep.check.evidence import Crash, Place
from samestep.check.probe import hooks, places, state
from samestep.check.probe.measure import logs, picks, streams
from samestep.check.probe.watch import (
    arrays,
    functions,
    metrics,
    models,
    optimizers,
    parts,
    pipelines,
    randomness,
    sessions,
    steps,
    variables,
)
from samestep.check.probe.world import batches, devices, dialects, script
from samestep.check.request import Request
from samestep.compat import optional_imports, patching, probe_names, probe_ops, versions
from samestep.overlay import isolation

__all__ = ["functions", "models", "run"]  # importing those two registers their hooks

_finishing = threading.RLock()


def run(job: Request) -> None:
    state.job = job
    evidence = state.evidence
    evidence.devices, evidence.device_memory = job.devices, job.device_memory
    evidence.dialect = job.dialect
    evidence.versions = {name: versions.installed(name) or "" for name in versions.TESTED}
    state.finishers.append(_finish)
    try:
        with state.needing_private_names():
            _set_up(job)
    except Exception as error:
        evidence.failure = (
            f"the check could not be set up: {type(error).__name__}: {error}. "
            f"It works on {probe_names.WORKING_VERSIONS}."
        )
        _hand_in()
    try:
        script.run()
    except script.NobodyThere:
        pass
    except SystemExit as error:
        if error.code not in (0, None):
            _crashed(error, f"{error.code}{logs.last_words()}")
    except BaseException as error:
        traceback.print_exc()
        _crashed(error, str(error))
    _finish()


def _set_up(job: Request) -> None:
    os.chdir(job.directory)
    log = os.open(os.path.join(job.scratch, "output.log"), os.O_WRONLY | os.O_CREAT)
    for stream in (1, 2):
        os.dup2(log, stream)
    isolation.isolate(job.scratch, job.shared, state.unobserved)
    patching.wrap(os, "system", lambda stock, command: 0 if places.caller() else stock(command))
    threading.Thread(target=_end_at, args=(job.deadline,), daemon=True).start()
    patching.after_import("pandas", optional_imports.restore_pandas)
    for part in (devices, batches, parts, pipelines, randomness, logs, hooks, dialects):
        part.install()
    probe_ops.loop_over_datasets_by_iterator()
    probe_ops.hide_tf_keras_from_autograph()
    probe_ops.add_op_callback(steps.on_eager_op)


def _crashed(error: BaseException, message: str) -> None:
    evidence = state.evidence
    place = places.in_traceback(error)
    if isinstance(error, SyntaxError) and error.filename and places.is_user_file(error.filename):
        place, message = Place(error.filename, error.lineno or 1), error.msg
    if "in user code:" in message:  # AutoGraph has put a traceback before the real message
        message = re.split(r"\n\s*\w+(?:Error|Exception): ", message)[-1]
    # An op's error starts with the stack that made the op.
    message = re.sub(
        r"Detected at node .*|^\s*File \".*\", line \d+.*(\n {6}.*)?",
        "",
        message,
        flags=re.MULTILINE,
    )
    message = " ".join(re.sub(r"\x1b\[[0-9;]*m", "", message).split())
    evidence.ending = "crashed"
    evidence.crash = Crash(type(error).__name__, message[:2000], place)
    # Fewer steps can leave a list short or a file missing, but cannot make a name unknown.
    own = isinstance(error, ImportError | AttributeError | SyntaxError)
    evidence.crash.after_cut = evidence.shortened and not own
    evidence.retry = dialects.needed_after(error)
    optimizers.explain(evidence.crash)


def _end_at(deadline: float) -> None:
    time.sleep(max(deadline - time.time(), 0))
    with _finishing:
        state.evidence.ending = "timeout"
        place = next(filter(None, map(places.of_frame, places.main_frames())), None)
        state.evidence.crash = Crash("", "", place)
        _hand_in()


def _finish() -> None:
    with _finishing:
        state.finishers.clear()
        if not state.evidence.failure and (state.evidence.crash or not state.evidence.retry):
            steps.flush()
            for part in (variables, optimizers, sessions, metrics, streams, logs, picks):
                with state.measuring(steps.EVERYTHING):
                    part.summarise()
        _hand_in()


def _hand_in() -> None:
    try:
        state.evidence.statements = arrays.statements_run()
        result = state.job.result.with_suffix(".part")
        text = json.dumps(dataclasses.asdict(state.evidence), default=lambda number: number.item())
        result.write_text(text)
        result.rename(state.job.result)
        sys.stdout.flush()
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(0)
