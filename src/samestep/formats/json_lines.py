"""Read JSON Lines, or one JSON array of records, as a table."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from samestep.errors import InputError
from samestep.formats import contents
from samestep.formats.rows import Row, Table, as_cell, require_width

_BETWEEN_RECORDS = re.compile(r"(?:[\s,\ufeff]|//.*)*+")
_BYTES_PER_CELL = 8


def read(text: str, path: Path) -> Table:
    """An object's keys name the columns. Those of nested objects are joined by dots."""
    try:
        return _table(list(_records(text, path)), path)
    except RecursionError:
        raise InputError(f"{path} is nested too deeply to be a table.") from None


def _table(records: list[tuple[int, Any]], path: Path) -> Table:
    unit = "line"
    if len(records) == 1:
        whole = records[0][1]
        if isinstance(whole, list):
            unit, records = "record", list(enumerate(whole, 1))
        elif isinstance(whole, dict) and all(isinstance(v, dict | list) for v in whole.values()):
            raise InputError(
                f"{path} is one JSON object, not a record for each row. Write one object on each "
                'line, as pandas does with to_json(orient="records", lines=True).'
            )
    if not any(isinstance(record, dict) for _, record in records):
        rows = (
            Row(line, list(map(as_cell, record if isinstance(record, list) else [record])))
            for line, record in records
        )
        return Table.of(path, [row for row in rows if row.width], unit=unit)

    named = []
    names: dict[str, None] = {}
    for line, record in records:
        if not isinstance(record, dict):
            raise InputError(
                f"{path}, {unit} {line}: {as_cell(record)[:40]!r} is not an object, as the other "
                "records are. Remove it."
            )
        named.append((line, cells := dict(_cells(record))))
        names |= dict.fromkeys(cells)
        require_width(len(names), path)
    contents.require_size(_BYTES_PER_CELL * len(names) * len(named), path)
    padded = [Row(line, [cells.get(name, "") for name in names]) for line, cells in named]
    return Table.with_names(path, list(names), padded, unit)


def _records(text: str, path: Path) -> Iterator[tuple[int, Any]]:
    """Each JSON value, with the line on which it begins."""
    text = text.replace("\r\n", "\n").replace("\r", "\n")
    decoder, start, end, line = json.JSONDecoder(), 0, 0, 1
    while (gap := _BETWEEN_RECORDS.match(text, end)) and gap.end() < len(text):
        line, start = line + text.count("\n", start, gap.end()), gap.end()
        try:
            record, end = decoder.raw_decode(text, start)
        except ValueError as error:
            raise InputError(
                f"{path}: the record that begins on line {line} is not valid JSON "
                f"({str(error)[:100]}). Mend or remove it."
            ) from None
        yield line, record


def _cells(record: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in record.items():
        if isinstance(value, dict):
            yield from _cells(value, f"{prefix}{key}.")
        else:
            yield as_cell(prefix + key), as_cell(value)
