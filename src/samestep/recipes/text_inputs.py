"""Read the inputs of `evaluate` and `predict` for the text classifier and the translator."""

import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from samestep.errors import InputError
from samestep.formats import encodings, tables
from samestep.recipes.run import Run
from samestep.storage.files import local_path, url_scheme

_SUFFIXES = (".txt", ".csv", ".tsv", ".zip")

Named = tuple[str, str]  # What to show as the input, and its text.


def columns_of(run: Run, **given: Any) -> dict[str, Any]:
    """How to read a table: as the training data was read, unless the user says otherwise."""
    chooses_columns = any(given[name] is not None for name in given if name != "header")
    trained = {} if chooses_columns else run.settings
    return {name: trained.get(name) if value is None else value for name, value in given.items()}


def has_one_column(path: Path, encoding: str | None) -> bool:
    return tables.read_table(path, encoding).width == 1


def gather(
    inputs: Sequence[str], read: Callable[[Path], list[Named]], encoding: str | None = None
) -> list[Named]:
    """Each input is a text, or the name of a file to `read`. With none, each line of stdin is."""
    if not inputs:
        return [(line, line) for line in _piped_lines(encoding)]
    found = []
    for given in inputs:
        if _is_path(given):
            found += read(local_path(given))
        elif given.strip():
            found.append((given, given))
        else:
            raise InputError(
                "One of the inputs is empty. Give a text, or a .txt, .csv or .tsv file."
            )
    return found


def _is_path(given: str) -> bool:
    """Whether an input names a file. One word like `nwes.csv` does, even if the file is missing."""
    if given.lower().endswith(_SUFFIXES):
        return os.path.exists(given) or (given.isascii() and " " not in given)
    if url_scheme(given) not in (None, "http", "https") and " " not in given:
        return True  # A web address may be a text to classify, but s3://bucket/texts is a folder.
    return os.path.isdir(given) and bool(given.strip("./"))


def _piped_lines(encoding: str | None) -> list[str]:
    data = b"" if sys.stdin.isatty() else sys.stdin.buffer.read(tables.MAX_FILE_BYTES + 1)
    if len(data) > tables.MAX_FILE_BYTES:
        raise InputError(
            f"Standard input is over {tables.MAX_FILE_BYTES >> 20} MiB. Send it in parts."
        )
    text = encodings.decode(data, "Standard input", encoding).replace("\r", "\n") if data else ""
    if not (lines := [line.strip() for line in text.split("\n") if line.strip()]):
        raise InputError("Give texts in quotes, or .txt, .csv or .tsv files, or pipe lines in.")
    return lines
