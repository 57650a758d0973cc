"""Kinds of command-line argument that commands and recipes share. Nothing imports TensorFlow."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from samestep.cluster import gpus
from samestep.errors import InputError
from samestep.formats import workbooks
from samestep.storage import remote, working_copy
from samestep.storage.files import local_path, url_scheme
from samestep.validation import byte_count


def path(text: str) -> Path:
    """The `parser` of an argument that takes a local path."""
    try:
        return local_path(text)
    except InputError as error:
        raise typer.BadParameter(str(error)) from None


def _memory(text: str) -> int:
    try:
        return byte_count(text)
    except InputError as error:
        raise typer.BadParameter(str(error)) from None


def existing_path(text: str) -> Path:
    """The `parser` of an argument that takes a local file or folder to read."""
    if not os.path.exists(found := path(text)):
        raise typer.BadParameter(f"Path {text!r} does not exist.")
    return found


def data_path(text: str) -> Path:
    """The `parser` of an argument that takes data: a file, a folder, or WORKBOOK#SHEET."""
    existing_path(str(workbooks.split_sheet(found := path(text))[0]))
    return found


def folder(text: str) -> remote.Folder:
    """The `parser` of an argument that takes a local folder, or an s3:// or gs:// one."""
    try:
        return remote.folder(text)
    except InputError as error:
        raise typer.BadParameter(str(error)) from None


def run_folder(text: str) -> Path:
    """The `parser` of a run folder. A remote one is given as its local working copy."""
    return working_copy.local_folder(folder(text))


def existing_run_folder(text: str) -> Path:
    return run_folder(text) if url_scheme(text) else existing_path(text)


# Some versions of Typer show a parser's name in --help, as the kind of value.
for _parser in (existing_path, data_path, folder, run_folder, existing_run_folder):
    _parser.__name__ = "path"


def count(help: str, default: str | bool = True, **limits: Any) -> Any:
    """An option that takes a whole number from 1. `default` describes its default in words."""
    return typer.Option(help=help, show_default=default, **{"min": 1, **limits})


def _known_encoding(name: str | None) -> str | None:
    try:
        "a".encode(name or "utf-8")
    except (LookupError, UnicodeError):
        raise typer.BadParameter(
            f"{name!r} is not a text encoding that Python knows. Try utf-8, cp1251 or shift_jis."
        ) from None
    return name


def _choose_gpus(numbers: str | None) -> str | None:
    """Parsing comes before TensorFlow starts, which is when GPUs can still be chosen."""
    gpus.choose(numbers)
    return numbers


Devices = Annotated[
    int | None,
    count(
        "The number of GPUs to use on this worker. With no GPU, the number of logical CPU devices.",
        "all GPUs, else 1",
    ),
]
Gpus = Annotated[
    str | None,
    typer.Option(
        metavar="LIST",
        callback=_choose_gpus,
        help="The GPUs to use, by their numbers in nvidia-smi, as in 2,3.",
        show_default="all that other processes have not largely filled",
    ),
]
Encoding = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        callback=_known_encoding,
        help="The encoding of text files, and of the file names in a zip, such as cp1251.",
        show_default="detected",
    ),
]
Quiet = Annotated[
    bool,
    typer.Option(
        "--quiet", "-q", help="Print only the result, warnings and errors.", show_default="off"
    ),
]
ShardOptimizer = Annotated[
    bool,
    typer.Option(
        "--shard-optimizer",
        help="Let each device keep and update only its share of the optimizer's state (ZeRO stage "
        "1), to save memory.",
        show_default="if it does not fit",
    ),
]
ShardWeights = Annotated[
    bool,
    typer.Option(
        "--shard-weights",
        help="Let each device keep only its share of the weights, of their gradients and of the "
        "optimizer's state (ZeRO stage 3).",
        show_default="if they do not fit",
    ),
]
MicroBatches = Annotated[
    int,
    count(
        "Run each device's rows in this many parts, to save memory. The result is the same.",
        "as many as it takes to fit",
    ),
]
MemoryPerDevice = Annotated[
    Any,
    typer.Option(
        parser=_memory,
        metavar="SIZE",
        help="The memory that a step may use on each device, such as 12GiB.",
        show_default="all that is free",
    ),
]
VirtualDevices = Annotated[
    int | None,
    count(
        "Define the job as this many slices of each batch. The weights then have the same bits on "
        "any number of devices up to that.",
        "off",
    ),
]
