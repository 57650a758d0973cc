"""Publish a version to an object store, where a folder cannot be renamed into place."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from samestep.serve.storage import GRAPH_FILE, version_folders
from samestep.storage.remote import RemotePath

_CLAIM_FILE = ".claimed"


@contextlib.contextmanager
def local_stand_in(directory: RemotePath) -> Iterator[Path]:
    """A temporary model folder with the newest version's graph, whose output names are kept."""
    with tempfile.TemporaryDirectory(prefix="samestep-export-") as scratch:
        local = Path(scratch, directory.name)
        for _, version in sorted(version_folders(directory).items(), reverse=True):
            if GRAPH_FILE in version.listing():
                (version / GRAPH_FILE).download(local / version.name / GRAPH_FILE)
                break
        yield local


def upload(version: Path, directory: RemotePath) -> RemotePath:
    """Upload a local version under the next free number.

    The graph goes last. Until it is there, no server can load the version.
    """
    number = max(version_folders(directory), default=0) + 1
    while not (directory / str(number) / _CLAIM_FILE).create():  # Another export was first.
        number += 1
    target = directory / str(number)
    files = [path for path in version.rglob("*") if path.is_file()]
    for path in sorted(files, key=lambda path: path == version / GRAPH_FILE):
        (target / path.relative_to(version).as_posix()).upload(path)
    return target
