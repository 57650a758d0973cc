"""A model's folder of numbered versions, on a local disk or on an object store."""

import os
import re
import shutil
import tempfile
from collections.abc import Hashable
from pathlib import Path
from typing import TypeVar

from samestep.storage.remote import Folder, RemotePath

F = TypeVar("F", bound=Folder)

GRAPH_FILE = "saved_model.pb"


def version_folders(base_path: F) -> dict[int, F]:
    """The children of a model's folder whose names are whole numbers."""
    children: list = sorted(base_path.iterdir(), key=str)
    return {int(child.name): child for child in children if re.fullmatch("[0-9]+", child.name)}


def is_one_version(folder: Folder) -> bool:
    """Whether this is a SavedModel, given by mistake for the folder that holds the versions."""
    if isinstance(folder, RemotePath):
        return folder / GRAPH_FILE in folder.iterdir()
    return os.path.exists(folder / GRAPH_FILE)


def contents(version: Folder) -> frozenset[Hashable]:
    """A value that changes whenever a file of the version does."""
    if isinstance(version, RemotePath):
        return frozenset(version.listing().items())
    try:
        found = ((file, file.stat()) for file in [version, *version.rglob("*")])
        return frozenset((file, stat.st_size, stat.st_mtime_ns) for file, stat in found)
    except OSError:
        return frozenset()


def download(version: RemotePath) -> Path:
    """Copy a version to a new temporary folder, which the caller must delete.

    `samestep export` uploads the graph last. Other tools upload in any order, but a version that
    lacks some of its variables or assets does not load.
    """
    listing = version.listing()
    if not listing.keys() & {GRAPH_FILE, f"{GRAPH_FILE}txt"}:
        raise ValueError(f"it has no {GRAPH_FILE}, so its upload is not finished")
    folder = Path(tempfile.mkdtemp(prefix="samestep-model-"))
    try:
        for name in listing:
            (version / name).download(folder / name)
        if version.listing() != listing:
            raise ValueError("it changed while it was downloaded, so its upload is not finished")
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return folder
