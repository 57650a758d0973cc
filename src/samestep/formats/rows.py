"""What every kind of table is read into: rows of text cells."""

import collections
import datetime
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from samestep.errors import InputError

MAX_CELL_CHARACTERS = 1 << 22
MAX_COLUMNS = 1000

_MAX_TITLE_ROWS = 20
_SAMPLE_ROWS = 200


class Row(NamedTuple):
    line: int
    """Where the row begins in the file, from 1."""
    cells: list[str]

    @property
    def width(self) -> int:
        """The number of cells up to the last that is not empty."""
        width = len(self.cells)
        while width and not self.cells[width - 1].strip():
            width -= 1
        return width

    def padded(self, width: int) -> "Row":
        return Row(self.line, self.cells[:width] + [""] * (width - len(self.cells)))


class Skipped(NamedTuple):
    place: str
    """Such as "line 7", or a file's name."""
    reason: str


@dataclass(frozen=True)
class Table:
    path: Path
    width: int
    """How many columns most rows have."""
    titles: list[Row]
    """The rows above the table."""
    rows: list[Row]
    """With their cells as they were written, so some may have more or fewer than `width`."""
    names: list[str] | None = None
    """The columns' names, if the format stores them apart from the rows."""
    separator: str = ""
    unit: str = "line"
    """What `Row.line` counts, for messages."""

    @classmethod
    def of(cls, path: Path, rows: list[Row], *, separator: str = "", unit: str = "line") -> "Table":
        """From all the rows that are not empty, which may begin with titles and a header."""
        if not rows:
            raise InputError(f"{path} is empty.")
        width = usual_width(rows)
        require_width(width, path)
        first = _count_titles(rows, width)
        return cls(path, width, rows[:first], rows[first:], None, separator, unit)

    @classmethod
    def with_names(cls, path: Path, names: list[str], rows: list[Row], unit: str) -> "Table":
        if not rows or not names:
            raise InputError(f"{path} is empty.")
        return cls(path, len(names), [], rows, names, unit=unit)


def require_width(width: int, path: Path) -> None:
    if width > MAX_COLUMNS:
        raise InputError(f"{path} has {width} columns, and the limit is {MAX_COLUMNS}.")


def as_cell(value: Any) -> str:
    """A stored value as a spreadsheet shows it, so that every format gives the same text."""
    if isinstance(value, str):
        # JSON can hold half of an emoji, which is not valid text.
        return value if value.isascii() else value.encode(errors="replace").decode()
    if value is None:
        return ""
    if isinstance(value, float):
        return "" if math.isnan(value) else repr(value).removesuffix(".0")
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if isinstance(value, list | dict):
        return as_cell(json.dumps(value, ensure_ascii=False, default=as_cell))
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return str(value)


def usual_width(rows: list[Row]) -> int:
    """The commonest number of cells, less the columns at the right that are always empty."""
    counts = collections.Counter(len(row.cells) for row in rows)
    usual = max(counts, key=lambda cells: (counts[cells], cells))
    return max(row.width for row in rows if len(row.cells) == usual)


def _count_titles(rows: list[Row], width: int) -> int:
    """How many rows stand above the table: a title, export details, or names of column groups."""
    if width == 1:
        return 0
    top = rows[: _MAX_TITLE_ROWS + 1]
    filled = [sum(bool(cell.strip()) for cell in row.cells) for row in rows[:_SAMPLE_ROWS]]
    usual = min(width, sorted(filled)[len(filled) // 2])
    for number, row in enumerate(top):
        if filled[number] >= max(min(2, usual), usual - 1) and len(row.cells) >= width:
            return number
    return 0
