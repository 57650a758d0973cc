"""Imports one contender's libraries, then forks a process for each order on standard input.

That process trains an epoch whenever it is told to, and answers with what it measured.
"""

import importlib
import json
import os
import resource
import sys
import time
import traceback
from dataclasses import dataclass, field
from multiprocessing.connection import Client, Connection

from workloads import WORKLOADS, Workload


@dataclass
class Trial:
    workload: Workload
    devices: int  # Of this process.
    rank: int
    addresses: list[str]  # Of all processes.
    folder: str  # Of the JPEG files.
    judge: Connection
    began: float = field(default_factory=time.perf_counter)
    first_step: float | None = None
    seconds: float = 0.0  # Up to the latest step.

    def begin(self):
        """Call when the libraries are imported and arrays are made, and before a model is built."""
        self.began = time.perf_counter()

    def batch_begins(self, batch, **_):
        """For peers on tf.data, whose iterators take up to an epoch's time to close: not timed."""
        if self.first_step and not batch:
            self.begin()

    def stepped(self, *_, **__):
        self.seconds = time.perf_counter() - self.began
        self.first_step = self.first_step or self.seconds

    def epoch_ended(self, *_, **__):
        result = {
            "rate": self.workload.rows / self.seconds,
            "first_step": self.first_step,
            "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024,
        }
        self.judge.send(result)
        self.judge.recv()
        self.began = time.perf_counter()

    def use_tf_config(self):
        if len(self.addresses) > 1:
            task = {"type": "worker", "index": self.rank}
            config = {"cluster": {"worker": self.addresses}, "task": task}
            os.environ["TF_CONFIG"] = json.dumps(config)


def take_part(module, order):
    judge = Client(order["judge"])
    judge.send(os.getpid())
    os.sched_setaffinity(0, order["cores"])
    trial = Trial(WORKLOADS[order["workload"]], judge=judge, **order["trial"])
    getattr(module, order["function"])(trial, **order["options"])


def main():
    module = importlib.import_module(sys.argv[1])
    # Not `for`: under `run`, seeds depend on its variable, which differs between the workers.
    while line := sys.stdin.readline():
        if not os.fork():
            try:
                take_part(module, json.loads(line))
            except Exception:
                traceback.print_exc(limit=-3)
            finally:
                os._exit(1)


if __name__ == "__main__":
    main()
