"""Read .txt files from class folders, on disk or in a zip."""

import contextlib
import unicodedata
import warnings
from collections.abc import Iterator
from pathlib import Path

from samestep.errors import InputError, SamestepWarning
from samestep.formats import contents, folders, rows
from samestep.formats.rows import Skipped


def is_collection(path: Path) -> bool:
    """Whether `path` is a folder or a zip, rather than a table."""
    return path.is_dir() or path.suffix.lower() == ".zip"


def read_classes(path: Path, encoding: str | None) -> tuple[list[tuple[str, ...]], list[Skipped]]:
    """The name, text and class of each file, in order of name, and the files left out."""
    found: list[tuple[str, ...]] = []
    skipped = []
    with contextlib.ExitStack() as stack, _one_warning(path):
        files = _text_files(path, stack, encoding)
        depth = folders.class_depth(files)
        if all(len(file.parts) < depth + 2 for file in files):
            raise InputError(
                f"{path} has no class folders with .txt files. Lay it out as sport/1.txt, "
                "tech/2.txt, ..., or give a table."
            )
        folders.refuse_splits(files, depth, path)
        for file in files:
            name = "/".join(file.parts[depth:] or file.parts)
            try:
                if len(file.parts) < depth + 2:
                    raise InputError("not in a class folder")
                found.append((name, _read(file, encoding), file.parts[depth]))
            except InputError as error:
                skipped.append(Skipped(name, str(error).rstrip(".")))
    return found, skipped


def read_all(path: Path, encoding: str | None) -> list[tuple[str, str]]:
    """The path and text of each file, in whatever folder, for predicting."""
    found = []
    with contextlib.ExitStack() as stack, _one_warning(path):
        for file in _text_files(path, stack, encoding):
            name = str(path.joinpath(*file.parts))
            try:
                found.append((name, _read(file, encoding)))
            except InputError as error:
                raise InputError(f"Cannot use {name}: {str(error).rstrip('.')}.") from None
    if not found:
        raise InputError(f"{path} has no .txt files. Give some, or a table.")
    return found


def _text_files(
    path: Path, stack: contextlib.ExitStack, encoding: str | None
) -> list[folders.File]:
    listed = folders.list_files(path, stack, encoding)
    files = [file for file in listed if file.parts[-1].lower().endswith(".txt")]
    contents.require_size(sum(file.size for file in files), f"The text in {path}")
    return files


def _read(file: folders.File, encoding: str | None) -> str:
    text = contents.decode(file.read(rows.MAX_CELL_CHARACTERS), "/".join(file.parts), encoding)
    if not (text := text.replace("\r\n", "\n").replace("\r", "\n").strip()):
        raise InputError("empty")
    return unicodedata.normalize("NFC", text)


@contextlib.contextmanager
def _one_warning(path: Path) -> Iterator[None]:
    """Give only the first of the files' warnings about their encoding, and count the rest."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield
    if caught:
        more = f" {len(caught) - 1} more file(s) are not UTF-8 either." if caught[1:] else ""
        warnings.warn(f"{path}: {caught[0].message}{more}", SamestepWarning, stacklevel=4)
