"""`samestep verify SCRIPT`."""

import enum
import os
import shlex
import signal
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from samestep.arguments import (
    Gpus,
    MemoryPerDevice,
    MicroBatches,
    ShardOptimizer,
    ShardWeights,
    VirtualDevices,
    count,
    path,
)
from samestep.cluster import gpus as gpu_choice
from samestep.cluster import nvidia, topology
from samestep.errors import InputError

_CPU_DEVICES = 4


class Format(enum.StrEnum):
    text = "text"
    json = "json"


def register(app: typer.Typer) -> None:
    app.command(context_settings={"allow_interspersed_args": False})(verify)


def verify(
    script: Annotated[
        str,
        typer.Argument(metavar="SCRIPT", help="A script, a notebook, or with -m a module."),
    ],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ARGS]...", help="Passed on to the script.", show_default=False),
    ] = None,
    devices: Annotated[
        int | None,
        count(
            "The number of GPUs to use. With no GPU, the number of logical CPU devices.",
            f"all GPUs, else {_CPU_DEVICES}",
        ),
    ] = None,
    gpus: Gpus = None,
    steps: Annotated[int, count("How many training steps to compare.", max=1000)] = 5,
    seed: Annotated[
        int,
        typer.Option(min=0, max=2**31 - 1, help="Every run starts with this seed."),
    ] = 0,
    virtual_devices: VirtualDevices = None,
    micro_batches: MicroBatches = 1,
    shard_optimizer: ShardOptimizer = False,
    shard_weights: ShardWeights = False,
    memory_per_device: MemoryPerDevice = None,
    output: Annotated[
        Format, typer.Option("--format", help="text for people, or json for programs.")
    ] = Format.text,
    report: Annotated[
        Any,
        typer.Option(
            parser=path,
            help="The HTML file to write the plots to.",
            show_default="a new temporary file",
        ),
    ] = None,
    timeout: Annotated[
        float,
        typer.Option(min=1, max=1e6, metavar="SECONDS", help="The time limit for each run."),
    ] = 1800,
    keras2: Annotated[
        bool, typer.Option("--keras2", help="As for `run`.", show_default="if it fails as it is")
    ] = False,
    tf1: Annotated[
        bool, typer.Option("--tf1", help="As for `run`.", show_default="if it fails as it is")
    ] = False,
    module: Annotated[
        bool, typer.Option("-m", "--module", help="Run SCRIPT as `python -m` would.")
    ] = False,
) -> None:
    """Find out whether `samestep run` gives a script the result of plain Python.

    Runs the script's first steps both ways, and compares their losses, gradients and weights with
    what rounding alone does. Files that it writes go to a scratch folder. Exits with 0 if the
    result is the same, with 1 if it is not, and with 2 if that could not be told.
    """
    from samestep.verification import showing, verdict
    from samestep.verification.records import Request

    _refuse_what_cannot_run(None if module else script, report)
    if devices is None and not _has_gpus():
        devices = min(_CPU_DEVICES, virtual_devices or _CPU_DEVICES)
    options = {
        "devices": devices,
        "virtual_devices": virtual_devices,
        "micro_batches": micro_batches,
        "shard_optimizer": shard_optimizer,
        "shard_weights": shard_weights,
        "memory_per_device": memory_per_device,
    }
    dialect = "tf1" if tf1 else "keras2" if keras2 else ""
    request = Request(script, arguments or [], module, dialect, seed, steps, timeout, options)

    def announce(how: str) -> None:
        if sys.stderr.isatty():
            print(f"Running {script} {how}...", file=sys.stderr)

    for number in (signal.SIGTERM, signal.SIGHUP):  # The script's process must end with this one.
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    found = verdict.verify(request, announce)
    page = (report or _new_page()) if found.comparison.totals else None
    if page:
        showing.write_page(page, found, shlex.join([script, *request.arguments]))
    print((showing.as_json if output == Format.json else showing.as_text)(found, page))
    raise typer.Exit(found.exit_code)


def _refuse_what_cannot_run(script: str | None, report: Path | None) -> None:
    if script is not None and not os.path.exists(script):
        raise InputError(f"{script} does not exist. Give the path of a script or a notebook.")
    if report and report.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--report is {report}. Name a file that ends in .html.")
    if report and (report.is_dir() or not os.access(report.parent, os.W_OK)):
        raise InputError(f"{report} cannot be written. Name a file in a folder that exists.")
    if len(topology.from_environment().addresses) > 1:
        raise InputError(
            "`samestep verify` runs on one machine, but this process is one of several workers. "
            "Start it by itself, without TF_CONFIG, srun or mpirun."
        )


def _has_gpus() -> bool:
    return bool(nvidia.gpus() and nvidia.visible(os.environ.get(gpu_choice.VISIBLE, "0")))


def _new_page() -> Path:
    descriptor, name = tempfile.mkstemp(".html", "samestep-verify-")
    os.close(descriptor)
    return Path(name)
