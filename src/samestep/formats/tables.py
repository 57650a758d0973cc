"""Read a table in any format. `columns` finds the meaning of its rows."""

import os
import re
from pathlib import Path

from samestep.errors import InputError
from samestep.formats import contents, delimited, json_lines, parquet, rows, workbooks
from samestep.formats.rows import Table

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
SUFFIXES = (".csv", ".tsv", ".tab", ".psv", ".parquet", ".pq", *JSON_SUFFIXES, *workbooks.SUFFIXES)

_CODE_FENCE = re.compile(r"\A\s*```\w*(?=[\r\n])(.*)```\s*\Z", re.DOTALL)
_JSON_START = re.compile(r'\s*(?:\[\s*)?\{\s*"(?:[^"\\\n]|\\.){0,200}"\s*:.*\}\s*[,\]]?\s*$', re.M)


def is_table(path: Path) -> bool:
    """Whether the file's name is that of a table."""
    return contents.suffix(workbooks.split_sheet(path)[0]) in SUFFIXES


def read_table(path: str | os.PathLike[str], encoding: str | None = None) -> Table:
    """The rows of a file, whose format is found from its contents."""
    table = _read(Path(path), encoding)
    for row in table.rows:
        if max(map(len, row.cells)) > rows.MAX_CELL_CHARACTERS:
            raise InputError(
                f"{path}, {table.unit} {row.line}: a cell is over the limit of "
                f"{rows.MAX_CELL_CHARACTERS:,} characters. Shorten or remove it."
            )
    return table


def _read(path: Path, encoding: str | None) -> Table:
    file, sheet = workbooks.split_sheet(path)
    data = contents.read_bytes(file)
    if data.startswith(parquet.SIGNATURE):
        return parquet.read(data, path)
    if data.startswith(workbooks.SIGNATURES):
        return workbooks.read(data, file, sheet)
    text = _CODE_FENCE.sub(r"\1", contents.decode(data, str(path), encoding))
    del data
    if contents.suffix(path) in JSON_SUFFIXES or _JSON_START.match(text):
        return json_lines.read(text, path)
    return delimited.read(text, path)
