"""List the files of a folder or a zip, without hidden ones."""

import contextlib
import functools
import io
import os
import unicodedata
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

from samestep.errors import InputError
from samestep.formats import contents

_UTF8_NAME_FLAG = 0x800

# A File, with bytes for a name whose encoding is not known yet.
_Entry = tuple[bytes | str, int, Callable[[], IO[bytes]]]


class File(NamedTuple):
    parts: tuple[str, ...]
    size: int
    open: Callable[[], IO[bytes]]

    def read(self, limit: int) -> bytes:
        """Return the file's bytes. An error gives only the cause, and the caller names the file."""
        if self.size > limit:
            raise InputError(f"over the limit of {limit >> 20} MiB")
        try:
            with self.open() as stream:
                return stream.read(self.size)
        except OSError as error:
            raise InputError(f"cannot be read: {error.strerror}") from error
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise InputError("damaged or encrypted") from error


def list_files(path: Path, stack: contextlib.ExitStack, encoding: str | None = None) -> list[File]:
    """The files in order of name. A zip's files can be read until `stack` closes.

    Windows writes a zip's names in the machine's own encoding. Names that are not UTF-8 are read
    in `encoding`, or in the one that is detected from all of them together.
    """
    entries = list(_in_folder(path) if path.is_dir() else _in_zip(path, stack))
    stored = [name for name, _, _ in entries if isinstance(name, bytes)]
    if all(isinstance(_if_utf8(name), str) for name in stored):
        encoding = "utf-8"
    elif encoding and "/".encode(encoding) != b"/":  # UTF-16 may be in files, but not in names.
        encoding = None
    # Only the parts that need decoding, since a few of them would be lost among the others.
    parts = sorted({part for name in stored for part in name.split(b"/") if not part.isascii()})
    text = contents.decode(b"/".join(parts), f"A file's name in {path}", encoding)
    decoded = dict(zip(parts, text.split("/"), strict=False))

    def as_text(name: bytes) -> str:
        return "/".join(decoded.get(part) or part.decode() for part in name.split(b"/"))

    files = (
        File(_parts(name if isinstance(name, str) else as_text(name)), size, opener)
        for name, size, opener in entries
    )
    return sorted((f for f in files if not any(map(_is_hidden, f.parts))), key=lambda f: f.parts)


def _is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def class_depth(files: list[File]) -> int:
    """How many levels of folders lie above the class folders. Zipping a folder adds one."""
    depth = 0
    while True:
        folders = {file.parts[depth] for file in files if len(file.parts) > depth + 1}
        if len(folders) != 1 or all(len(file.parts) <= depth + 2 for file in files):
            break
        depth += 1
    return depth


def refuse_splits(files: list[File], depth: int, path: Path) -> None:
    folders = {file.parts[depth].lower() for file in files if len(file.parts) > depth + 2}
    if "train" in folders and folders & {"test", "val", "valid", "validation"}:
        splits = " and ".join(["train", *sorted(folders - {"train"})])
        raise InputError(
            f"{path} holds the splits {splits}, not classes. Give the train "
            "folder, and another with --validation."
        )


def _in_folder(root: Path) -> Iterator[_Entry]:
    visited = set()
    for folder, children, names in os.walk(root, followlinks=True):
        visited.add(os.path.realpath(folder))
        children[:] = [
            child
            for child in sorted(children)
            if not _is_hidden(child) and os.path.realpath(Path(folder, child)) not in visited
        ]
        for file in (os.path.join(folder, name) for name in names):
            if os.path.isfile(file):
                stored = os.fsencode(os.path.relpath(file, root))
                yield _if_utf8(stored), os.path.getsize(file), functools.partial(io.FileIO, file)


def _in_zip(path: Path, stack: contextlib.ExitStack) -> Iterator[_Entry]:
    try:
        archive = stack.enter_context(zipfile.ZipFile(path))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except (zipfile.BadZipFile, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a whole zip archive. Download or zip it again.") from error
    for member in archive.infolist():
        name = member.filename  # Without the flag, zipfile has read it as cp437.
        if not member.is_dir():
            yield (
                name if member.flag_bits & _UTF8_NAME_FLAG else name.encode("cp437"),
                member.file_size,
                functools.partial(archive.open, member),
            )


def _if_utf8(name: bytes) -> bytes | str:
    try:
        return name.decode()
    except UnicodeDecodeError:
        return name


def _parts(name: str) -> tuple[str, ...]:
    name = unicodedata.normalize("NFC", name).replace("\\", "/")
    return tuple(part for part in name.split("/") if part not in ("", ".")) or ("",)
