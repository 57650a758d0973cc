"""Worker processes on this machine, forked from one that has already imported TensorFlow."""

import atexit
import contextlib
import json
import os
import socket
import sys
import time
from pathlib import Path

from forked_scripts import context


@contextlib.contextmanager
def workers(count, logs, function, *args, environment=None):
    """Run `function(rank, *args)` in each worker. Whatever still runs at the end is killed."""
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        cluster = {"worker": [f"127.0.0.1:{one.getsockname()[1]}" for one in sockets]}
    processes = []
    try:
        for rank in range(count):
            config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": rank}})
            variables = {"TF_CONFIG": config, **(environment or {})}
            log = Path(logs, f"worker-{rank}.log")
            process = context.Process(target=_work, args=(variables, log, function, rank, args))
            process.start()
            processes.append(process)
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join()


def exit_codes(processes, seconds=400):
    """None for a process that is still running after `seconds`."""
    deadline = time.monotonic() + seconds
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
    return [process.exitcode for process in processes]


def output(logs, rank):
    return Path(logs, f"worker-{rank}.log").read_text()


def _work(variables, log, function, rank, args):
    os.environ.update(variables)
    with log.open("w") as file:
        for stream in (sys.stdout, sys.stderr):
            os.dup2(file.fileno(), stream.fileno())
    try:
        function(rank, *args)
    finally:
        atexit._run_exitfuncs()  # As a real worker does. A forked process would skip them.
