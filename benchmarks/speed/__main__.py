"""Training speed beside the peers.

    pip install ".[benchmarks]" && python benchmarks/speed

For each workload and layout, every contender starts in fresh processes and trains an untimed epoch.
Then they take turns, an epoch each and in a new order each round, so that a change in the machine's
speed meets all alike. A ratio is the geometric mean of the rounds' own, and has a 95% interval. A
contender leaves the race once that is within 0.05, or within 5% of a ratio above 1.
"""

import argparse
import collections
import contextlib
import functools
import importlib.util
import itertools
import json
import math
import os
import random
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from multiprocessing.connection import Listener
from pathlib import Path

from scipy import stats
from workloads import WORKLOADS

# Workers, devices on each, and whether each worker is pinned to a core of its own.
LAYOUTS = {
    "1-device": (1, 1, False),
    "2-devices": (1, 2, False),
    "1-pinned-worker": (1, 1, True),
    "2-pinned-workers": (2, 1, True),
}
LEAST_ROUNDS, INTERVAL = 10, 0.05
EAGER = "mlp", "resnet"
ONEDNN = {"TF_ENABLE_ONEDNN_OPTS": "1"}


@dataclass(frozen=True)
class Contender:
    function: str
    layouts: tuple[str, ...] = ("1-device", "2-devices")
    options: dict = field(default_factory=dict)
    environment: dict = field(default_factory=dict)
    needs: str = "keras"
    workloads: tuple[str, ...] = tuple(WORKLOADS)

    def enters(self, workload, layout):
        fits = workload in self.workloads and layout in self.layouts
        return fits and importlib.util.find_spec(self.needs) is not None


CONTENDERS = {
    "samestep": Contender("on_samestep.train", tuple(LAYOUTS)),
    "run": Contender("on_run.fit", ("1-device", "2-devices", "2-pinned-workers")),
    "virtual": Contender("on_samestep.train", ("2-devices", "2-pinned-workers"), {"virtual": True}),
    **{
        f"without {part}": Contender(
            "on_samestep.train", ("2-devices",), {"without": part}, workloads=workloads
        )
        for part, workloads in {
            "fused_optimizers": tuple(WORKLOADS),
            "batch_norm": ("resnet", "dcgan"),
        }.items()
    },
    "unconnected": Contender(
        "on_samestep.train", ("2-pinned-workers",), {"connected": False}, workloads=("resnet",)
    ),
    "fit": Contender("on_tensorflow.fit"),
    "fit, tuned": Contender("on_tensorflow.fit", options={"tuned": True}, environment=ONEDNN),
    "fit, XLA": Contender("on_tensorflow.fit", ("1-device",), {"tuned": True, "xla": True}, ONEDNN),
    "loop": Contender(
        "on_tensorflow.loop", ("1-device", "2-devices", "2-pinned-workers"), {}, ONEDNN
    ),
    "arithmetic": Contender("on_run.arithmetic", ("1-device",)),
    "eager, run": Contender("on_run.eager", ("1-device",), workloads=EAGER),
    "eager": Contender("on_tensorflow.eager", ("1-device",), {}, ONEDNN, workloads=EAGER),
    "JAX": Contender("on_jax.fit", environment={"KERAS_BACKEND": "jax"}, needs="jax"),
    "PyTorch": Contender("on_torch.train", needs="torch"),
}


@functools.cache
def nursery(module, environment):
    """A process that has imported a contender's libraries, which is not what is being timed."""
    command = [sys.executable, Path(__file__).with_name("measure.py"), module]
    variables = os.environ | {"TF_CPP_MIN_LOG_LEVEL": "3", **dict(environment)}
    return subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=sys.stderr)


class Entry:
    """A contender's processes on one workload and layout, and what they have measured."""

    def __init__(self, contender, workload, layout, folder):
        workers, devices, pinned = LAYOUTS[layout]
        if contender.needs == "torch":
            workers, devices = devices, 1
        cores, addresses = sorted(os.sched_getaffinity(0)), free_addresses(workers)
        module, function = contender.function.split(".")
        orders = nursery(module, tuple(contender.environment.items())).stdin
        self.epochs, self._processes = [], {}
        for rank in range(workers):
            with Listener(family="AF_UNIX") as listener:
                trial = {"devices": devices, "rank": rank, "addresses": addresses, "folder": folder}
                order = {"function": function, "options": contender.options, "trial": trial}
                order |= {"workload": workload, "judge": listener.address}
                order["cores"] = [cores[rank]] if pinned else cores
                orders.write(json.dumps(order).encode() + b"\n")
                orders.flush()
                connection = listener.accept()
            self._processes[connection.recv()] = connection

    def result(self):
        """Wait for the epoch's end. None if a process has failed."""
        try:
            found = [connection.recv() for connection in self._processes.values()]
        except EOFError:
            return None
        slowest = min(found, key=lambda one: one["rate"])
        return slowest | {"peak_mb": sum(one["peak_mb"] for one in found)}

    def take_turn(self):
        for connection in self._processes.values():
            connection.send(None)
        self.epochs.append(self.result() or sys.exit("A contender failed while it was timed."))

    def rate(self):
        return statistics.median(epoch["rate"] for epoch in self.epochs)

    def over(self, other):
        """The ratio of their speeds in the rounds that both ran, and half of its 95% interval."""
        pairs = zip(self.epochs, other.epochs, strict=False)
        logs = [math.log(own["rate"] / theirs["rate"]) for own, theirs in pairs]
        ratio = math.exp(statistics.mean(logs))
        return ratio, ratio * stats.t.ppf(0.975, len(logs) - 1) * stats.sem(logs)

    def is_settled_against(self, other):
        ratio, interval = self.over(other)
        return interval <= INTERVAL * max(ratio, 1)

    def close(self):
        for process in self._processes:
            os.kill(process, signal.SIGKILL)


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [f"127.0.0.1:{one.getsockname()[1]}" for one in sockets]


def first_step(*arguments):
    with contextlib.closing(Entry(*arguments)) as entry:
        return entry.result()["first_step"]


def base_of(layout, name, entries):
    """The contender that this one is compared with: its script under `run`, or else the first."""
    first = next(entry for key, entry in entries.items() if key[0] == layout)
    return entries.get((layout, "eager, run" if "eager" in name else "run"), first)


def race(workload, layouts, names, rounds, starts):
    entries, first_steps = {}, collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        if workload == "jpeg":
            WORKLOADS[workload].write_jpegs(folder)
        for layout, name in itertools.product(layouts, names):
            contender = CONTENDERS[name]
            if contender.enters(workload, layout):
                print(f"Starting {name} on {workload}, {layout}", file=sys.stderr)
                entry = Entry(contender, workload, layout, folder)
                stack.callback(entry.close)
                if entry.result():
                    entries[layout, name] = entry
                else:
                    print(f"| {workload} | {layout} | {name} | fails | | | |", flush=True)
        bases = {key: base_of(*key, entries) for key in entries}
        racing, order, shuffling = set(entries.values()), list(entries.values()), random.Random(0)
        for number in range(1, rounds + 1):
            shuffling.shuffle(order)
            for entry in (entry for entry in order if entry in racing):
                entry.take_turn()
            if number >= LEAST_ROUNDS:
                unsure = [
                    (entry, bases[key])
                    for key, entry in entries.items()
                    if entry in racing and not bases[key].is_settled_against(entry)
                ]
                racing = set(itertools.chain(*unsure))
        for _, (layout, name) in itertools.product(range(starts - 1), entries):
            if name in ("samestep", "fit") and "device" in layout:
                again = first_step(CONTENDERS[name], workload, layout, folder)
                first_steps[layout, name].append(again)

    for (layout, name), entry in entries.items():
        rates, last = [epoch["rate"] for epoch in entry.epochs], entry.epochs[-1]
        first = statistics.median([last["first_step"], *first_steps[layout, name]])
        base = bases[layout, name]
        ratio = "" if base is entry else "{:.2f} ± {:.2f}".format(*base.over(entry))
        print(
            f"| {workload} | {layout} | {name} "
            f"| {entry.rate():,.0f} ({min(rates):,.0f}–{max(rates):,.0f}) | {ratio} "
            f"| {first:.1f} | {last['peak_mb']:,.0f} |",
            flush=True,
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=100, help="at most; at least 2")
    parser.add_argument("--starts", type=int, default=3, help="for the time to the first step")
    for name, choices in {"workloads": WORKLOADS, "layouts": LAYOUTS, "only": CONTENDERS}.items():
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=list(choices))
    arguments = parser.parse_args()
    print("| Job | Layout | Trainer | Examples/s (range) | run ÷ it | First step, s | Peak MB |")
    print("|---|---|---|---|---|---|---|")
    for workload in arguments.workloads:
        race(workload, arguments.layouts, arguments.only, arguments.rounds, arguments.starts)


main()
