"""Read one sheet of an Excel or OpenDocument workbook as a table."""

import io
import os
import re
import warnings
import zipfile
from pathlib import Path

import python_calamine as calamine

from samestep.errors import InputError, SamestepWarning
from samestep.formats import contents
from samestep.formats.rows import Row, Table, as_cell, require_width

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
SIGNATURES = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")

_WITH_SHEET = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, SUFFIXES))}))#(.+)", re.IGNORECASE)
_ROWS_OF_NOTES = 10


def split_sheet(path: Path) -> tuple[Path, str | None]:
    """The file and the sheet of `news.xlsx#test`. Any other path names no sheet."""
    match = None if os.path.exists(path) else _WITH_SHEET.fullmatch(path.name)
    return (path.with_name(match[1]), match[2]) if match else (path, None)


def read(data: bytes, path: Path, sheet: str | None) -> Table:
    """A formula gives the value that was saved with it, and is never computed."""
    try:
        if data.startswith(b"PK"):
            with zipfile.ZipFile(io.BytesIO(data)) as archive:
                contents.require_size(sum(part.file_size for part in archive.infolist()), path)
        with calamine.CalamineWorkbook.from_filelike(io.BytesIO(data)) as book:
            sheets = {
                name: _rows(book.get_sheet_by_name(name, load_merged_cells=False), path)
                for name in _sheet_names(book, path, sheet)
            }
    except (calamine.CalamineError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} cannot be read as a workbook: {str(error)[:200].rstrip('.')}. Save it again "
            "as .xlsx with no password, or as CSV."
        ) from None
    rows = _the_table(sheets, path)
    return Table.of(path.with_name(f"{path.name}#{sheet}") if sheet else path, rows, unit="row")


def _sheet_names(book: calamine.CalamineWorkbook, path: Path, sheet: str | None) -> list[str]:
    """The sheet that the user named, or else all the visible ones."""
    if sheet is None:
        return [
            about.name
            for about in book.sheets_metadata
            if about.typ == calamine.SheetTypeEnum.WorkSheet
            and about.visible == calamine.SheetVisibleEnum.Visible
        ]
    if named := [name for name in book.sheet_names if name.casefold() == sheet.casefold()]:
        return named
    raise InputError(f"{path} has no sheet {sheet!r}. It has {str(book.sheet_names)[1:-1]}.")


def _rows(sheet: calamine.CalamineSheet, path: Path) -> list[Row]:
    """The rows that are not empty, with rows and columns numbered as the spreadsheet shows them."""
    if sheet.start is None:
        return []
    left = sheet.start[1]
    require_width(left + sheet.width, path)
    rows, size = [], 0
    for number, values in enumerate(sheet.iter_rows(), 1):
        if values.count("") < len(values):
            row = Row(number, [""] * left + list(map(as_cell, values)))
            # A text that recurs is stored once, so the archive's size does not count its copies.
            size += sum(map(len, row.cells))
            contents.require_size(size, path)
            rows += [row] * bool(row.width)
    return rows


def _the_table(sheets: dict[str, list[Row]], path: Path) -> list[Row]:
    """The rows of the sheet that has at least twice as many filled cells as any other."""
    sizes = {name: sum(sum(map(bool, row.cells)) for row in sheets[name]) for name in sheets}
    if not any(sizes.values()):
        return []
    largest, *others = sorted(sizes, key=sizes.__getitem__, reverse=True)
    if rivals := [name for name in others if 2 * sizes[name] > sizes[largest]]:
        raise InputError(
            f"In {path}, the sheets {str([largest, *rivals])[1:-1]} could each be the table. "
            f"Name one, as in '{path}#{largest}'."
        )
    if unread := [name for name in others if len(sheets[name]) > _ROWS_OF_NOTES]:
        warnings.warn(
            f"{path}: read the sheet {largest!r}, and not {str(unread)[1:-1]}. To choose, write "
            f"'{path}#{unread[0]}'.",
            SamestepWarning,
            stacklevel=2,
        )
    return sheets[largest]
