"""Read the inputs of `evaluate` and `predict` for the text classifier and the translator."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from samestep.errors import InputError
from samestep.formats import contents, tables, text_folders, texts
from samestep.formats.texts import Input
from samestep.recipes.run import Run
from samestep.storage.files import local_path, url_scheme

_OTHER_SUFFIXES = (
    *(".txt", ".md", ".pdf", ".doc", ".docx", ".rtf", ".xml", ".dat", ".feather", ".arrow"),
    *(".npy", ".npz", ".pkl", ".png", ".jpg", ".jpeg"),
    *(".zip", ".gz", ".tgz", ".tar", ".bz2", ".xz", ".zst", ".7z", ".rar"),
)
_MOST_WORDS_IN_A_NAME = 5


def columns_of(run: Run, **given: Any) -> dict[str, Any]:
    """How to read a table: as the training data was read, unless the user says otherwise."""
    chooses_columns = any(given[name] is not None for name in given if name != "header")
    trained = {} if chooses_columns else run.settings
    return {name: trained.get(name) if value is None else value for name, value in given.items()}


def gather(
    inputs: Sequence[str], read: Callable[[Path], list[Input]], encoding: str | None = None
) -> list[Input]:
    """Each input is a text, or the name of a file to `read`. With none, each line of stdin is."""
    if not inputs:
        return list(map(Input, _piped_lines(encoding)))
    found = []
    for given in inputs:
        if _is_path(given):
            found += read(_readable(given))
        elif given.strip():
            found.append(Input(given))
        else:
            raise InputError("One of the inputs is empty. Give a text, a .txt file or a table.")
    return found


def whole_files(path: Path, encoding: str | None) -> list[Input]:
    """A .txt file as one text, or those of a folder or a zip."""
    if text_folders.is_collection(path):
        return [Input(text, file=name) for name, text in text_folders.read_all(path, encoding)]
    return [Input("\n".join(texts.read_lines(path, encoding)), file=str(path))]


def _is_path(given: str) -> bool:
    """Whether an input names a file. One like `nwes.csv` does, even if the file is missing."""
    if os.path.exists(given):
        return bool(given.strip("./"))
    if len(words := given.split()) > _MOST_WORDS_IN_A_NAME or not words:
        return False
    if tables.is_table(Path(given)) or given.lower().endswith(_OTHER_SUFFIXES):
        return True
    if len(words) > 1 or url_scheme(given) in ("http", "https"):  # A link may be a text.
        return False
    folder = os.path.dirname(given)
    is_in_a_folder = os.path.isdir(folder) and bool(folder.strip("/"))
    return is_in_a_folder or bool(url_scheme(given) or re.match(r"(~|/[^/]+)/[^/]", given))


def _readable(given: str) -> Path:
    """Any text would split into some table, so a file's name has to say what it holds."""
    path = local_path(given)
    if path.is_dir() or tables.is_table(path) or contents.suffix(path) in (".txt", ".zip"):
        return path
    if not path.exists():
        raise InputError(
            f"{given} looks like a file's name, but there is no such file. If it is a text, pipe "
            "it to standard input."
        )
    raise InputError(
        f"{given} is a file, but its name does not say what kind. Give a .txt file, or a table as "
        ".csv, .tsv, .jsonl, .parquet or .xlsx. To give one text on each line, pipe it to "
        "standard input."
    )


def _piped_lines(encoding: str | None) -> list[str]:
    data = b"" if sys.stdin.isatty() else contents.read_stream(sys.stdin.buffer, "Standard input")
    if not (lines := texts.split_lines(contents.decode(data, "Standard input", encoding))):
        raise InputError("Give texts in quotes, .txt files or tables, or pipe lines in.")
    return lines
