"""`samestep run SCRIPT`."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from samestep.arguments import (
    Devices,
    Gpus,
    MemoryPerDevice,
    MicroBatches,
    Quiet,
    ShardOptimizer,
    ShardWeights,
    VirtualDevices,
    folder,
)
from samestep.cluster import topology
from samestep.runs import seeds
from samestep.script import launching
from samestep.storage import working_copy

_RESTARTS = ("SAMESTEP_RESTARTS", "SLURM_RESTART_COUNT")  # A restart goes on with the fresh run.
Seed = Annotated[
    int | None,
    typer.Option(
        min=0,
        help="Stands in for the seeds that the script leaves out. SAMESTEP_SEED does the same.",
        show_default="with --out or several workers, the run folder's or else a new one",
    ),
]


def register(app: typer.Typer) -> None:
    app.command(context_settings={"allow_interspersed_args": False})(run)


def run(
    script: Annotated[
        str,
        typer.Argument(metavar="SCRIPT", help="A script, a notebook, or with -m a module."),
    ],
    arguments: Annotated[
        list[str] | None,
        typer.Argument(metavar="[ARGS]...", help="Passed on to the script.", show_default=False),
    ] = None,
    devices: Devices = None,
    gpus: Gpus = None,
    out: Annotated[
        Any,
        typer.Option(
            parser=folder,
            help="A run folder for metrics.jsonl, the report and checkpoints. Run the same command "
            "again, and the script's training resumes from it. It may be an s3:// or gs:// URL.",
            show_default="none",
        ),
    ] = None,
    fresh: Annotated[
        bool,
        typer.Option(
            "--fresh",
            help="Do not resume what the run folder holds. It is kept.",
            show_default="off",
        ),
    ] = False,
    seed: Seed = None,
    virtual_devices: VirtualDevices = None,
    micro_batches: MicroBatches = 1,
    shard_optimizer: ShardOptimizer = False,
    shard_weights: ShardWeights = False,
    memory_per_device: MemoryPerDevice = None,
    verify: Annotated[
        bool,
        typer.Option(
            help="Run the first call of each traced function on one device too, and compare."
        ),
    ] = True,
    explain: Annotated[
        bool,
        typer.Option(
            "--explain",
            help="At the end, say how each function was split, and what kept it from being split.",
            show_default="off",
        ),
    ] = False,
    profile: Annotated[
        bool,
        typer.Option(
            "--profile",
            help="At the end, say where a step's time went, and write a TensorBoard trace.",
            show_default="off",
        ),
    ] = False,
    quiet: Quiet = False,
    keras2: Annotated[
        bool,
        typer.Option(
            "--keras2",
            help="Run SCRIPT on Keras 2 (tf_keras), without first trying it on Keras 3.",
            show_default="if it fails as it is",
        ),
    ] = False,
    tf1: Annotated[
        bool,
        typer.Option(
            "--tf1",
            help="Run SCRIPT as TensorFlow 1 code, without first trying it as it is.",
            show_default="if it fails as it is",
        ),
    ] = False,
    module: Annotated[
        bool, typer.Option("-m", "--module", help="Run SCRIPT as `python -m` would.")
    ] = False,
) -> None:
    """Run an unedited training script on several devices, with the result that it has on one."""
    is_seeded = seed is not None or os.environ.get(seeds.VARIABLE)
    if out is not None or is_seeded or len(topology.from_environment().addresses) > 1:
        _hash_strings_alike()
    directory: Path | None = out and working_copy.local_folder(out).absolute()
    fresh = fresh and all(os.environ.get(name, "0") == "0" for name in _RESTARTS)
    if own_seeds := seeds.choose(directory, seed, fresh):
        own_seeds.install()
    options = {
        "devices": devices,
        "directory": directory,
        "virtual_devices": virtual_devices,
        "micro_batches": micro_batches,
        "shard_optimizer": shard_optimizer,
        "shard_weights": shard_weights,
        "memory_per_device": memory_per_device,
        "seed": seed,
        "fresh": fresh,
        "verify": verify,
        "explain": explain,
        "profile": profile,
        "quiet": quiet,
    }
    dialect = "tf1" if tf1 else "keras2" if keras2 else ""
    try:
        raise typer.Exit(
            launching.run(script, arguments or [], options, as_module=module, dialect=dialect)
        )
    finally:
        if enabling := sys.modules.get("samestep.script.enabling"):
            enabling.close()


def _hash_strings_alike() -> None:
    """The order of a set of strings is chosen as Python starts, so it has to start again."""
    is_command = "run" in sys.orig_argv and not sys.flags.ignore_environment
    if is_command and os.environ.get("PYTHONHASHSEED", "random") == "random":
        command = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, command, os.environ | {"PYTHONHASHSEED": "0"})
