"""Checking the paths that users give, and writing files so that a crash spoils nothing."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path

from samestep.errors import InputError, SamestepError

# One slash is enough, because `Path("s3://bucket")` is `s3:/bucket`. A scheme has two or more
# letters, which tells it from a Windows drive.
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):/+")


def url_scheme(path: str | os.PathLike[str]) -> str | None:
    """The scheme in lower case, such as "s3", if `path` is a URL."""
    match = _URL.match(os.fspath(path))
    return match[1].lower() if match else None


def local_path(path: str | os.PathLike[str]) -> Path:
    """`path` as a Path. A URL is refused, because it would be taken for a folder named `s3:`."""
    if match := _URL.match(text := os.fspath(path)):
        slashes = "///" if match[1].lower() == "file" else "//"
        raise InputError(
            f"{match[1]}:{slashes}{text[match.end() :]} is a URL, but a local path is needed here. "
            "Give a local path and copy the files, or mount the storage as a folder."
        )
    # Path drops the dot of `./s3:/run`, after which it would look like a URL.
    return Path(path).absolute() if url_scheme(Path(path)) else Path(path)


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn the system's error into one that names the file and the way out."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        way_out = "Free some disk space" if full else "Make it writable"
        raise SamestepError(
            f"Cannot write {path}: {error.strerror or error}. What was saved before is intact. "
            f"{way_out} and run the same command again."
        ) from None


@contextlib.contextmanager
def atomically(path: Path, *, wait_for_disk: bool = True) -> Iterator[Path]:
    """Yield a path to write to. It takes the place of `path` only once it is whole."""
    partial = path.with_name(f".partial{path.suffix}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            if wait_for_disk:
                sync(partial)
            partial.replace(path)
            if wait_for_disk:
                sync(path.parent)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomically(path) as partial:
        partial.write_text(text, encoding="utf-8")


def sync(*paths: Path) -> None:
    """Wait until these files, or these folders' lists of files, are on the disk."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
