"""Split a CSV or TSV file into rows, with its separator and quoting found from its text."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from samestep.errors import InputError
from samestep.formats import contents
from samestep.formats.rows import Row, Table, usual_width

# Added to a separator's score, because commas are common in sentences and tabs are not.
_SEPARATORS = {"\t": 0.2, ";": 0.05, "|": 0.03, ",": 0.0}
_UNSPACED_SCORE = 0.1
_RARELY_QUOTED = "\t|"
"""Files with these separators are often written with no quoting at all."""
_SAMPLE_ROWS = 200
_SAMPLE_CHARACTERS = 1 << 20
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[ \t,;]*(?=[\r\n])', re.IGNORECASE)
_MARKDOWN_RULE = re.compile(r"\s*:?-{2,}:?\s*")


def read(text: str, path: Path) -> Table:
    if declared := _SEPARATOR_LINE.match(text):
        separator, text = declared[1], text[declared.end() :]
    else:
        separator = _find_separator(text[:_SAMPLE_CHARACTERS])
    rows = _parse(text, separator, path)
    if separator == "|":
        rows = [row for row in rows if not all(map(_MARKDOWN_RULE.fullmatch, filter(None, row[1])))]
    return Table.of(path, rows, separator=separator)


def _find_separator(sample: str) -> str:
    """The separator that splits the most rows into the same number of cells."""
    readings = {sample, sample.replace('\\"', "")}  # A backslash may or may not escape a quote.
    scores = {
        separator: max(_score(reading, separator) for reading in readings)
        for separator in _SEPARATORS
    }
    best = max(scores, key=scores.__getitem__)
    return best if scores[best] else ","


def _score(sample: str, separator: str) -> float:
    is_plain = separator in _RARELY_QUOTED and not _is_quoted(sample, separator)
    split = _plain_rows if is_plain else _quoted_rows
    rows = list(itertools.islice(split(sample, separator), _SAMPLE_ROWS))
    if not rows or (width := usual_width(rows)) < 2:
        return 0
    if separator == "\t":
        fitting = sum(len(row.cells) > 1 for row in rows)
    else:
        fitting = sum(row.width <= width <= len(row.cells) for row in rows)
    if len(rows[0].cells) == 1:
        return fitting / len(rows)
    # In a sentence a mark has a space after it. Between cells it seldom has.
    outside_quotes = re.sub(r'"[^"]*"', '"', sample)
    spaced = outside_quotes.count(f"{separator} ") / max(1, outside_quotes.count(separator))
    return fitting / len(rows) + _SEPARATORS[separator] + _UNSPACED_SCORE * (1 - spaced)


def _parse(text: str, separator: str, path: Path) -> list[Row]:
    if '\\"' in text.replace("\\\\", "") and (
        rows := _rows_if_backslashes_escape(text, separator, path)
    ):
        return rows
    if separator in _RARELY_QUOTED and not _is_quoted(text, separator):
        return list(_plain_rows(text, separator))
    rows = list(_quoted_rows(text, separator))
    _check_quotes(text, separator, rows, path)
    return rows


def _rows_if_backslashes_escape(text: str, separator: str, path: Path) -> list[Row]:
    r"""The rows of a file that writes a quote mark as \", as Spark, MySQL and PHP do, else none.

    In an ordinary file, \" is the end of a cell such as "C:\data\". It is seldom valid both ways.
    """

    def strict_rows(text: str, escape: str | None) -> tuple[list[Row], bool]:
        rows: list[Row] = []
        try:
            rows.extend(_quoted_rows(text, separator, strict=True, escape=escape))
        except csv.Error:
            return rows, False
        return rows, True

    def irregular(rows: list[Row]) -> int:
        width = usual_width(rows)
        return sum(not row.width <= width <= len(row.cells) for row in rows)

    # Any other backslash is part of the text, so it is doubled for the csv module.
    escapes = re.compile(rf'\\(["\\{re.escape(separator)}])?')
    escaped, is_escaped = strict_rows(escapes.sub(lambda m: m[0] if m[1] else "\\\\", text), "\\")
    if separator in _RARELY_QUOTED and _swallows_rows(escaped, separator):
        return []
    ordinary, is_ordinary = strict_rows(text, None)
    if is_escaped and is_ordinary:
        fits_better = irregular(ordinary) - irregular(escaped)
        return escaped if fits_better > 0 or (not fits_better and '\\""' not in text) else []
    if is_escaped or is_ordinary or separator in _RARELY_QUOTED:
        return escaped if is_escaped else []
    line = max((rows[-1].line for rows in (escaped, ordinary) if rows), default=0) + 1
    raise InputError(
        f"{path}, near line {line}: it is not clear where a cell in quotes ends, because the file "
        'has both \\" and quote marks that are not escaped. Double the quote marks inside cells '
        '(""), or save the table as JSON Lines or Parquet.'
    )


def _quoted_rows(
    text: str, separator: str, *, strict: bool = False, escape: str | None = None
) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), contents.MAX_BYTES))
    reader = csv.reader(
        _lines(text), delimiter=separator, skipinitialspace=True, strict=strict, escapechar=escape
    )
    line = 1
    for cells in reader:
        if any(cell.strip() for cell in cells):
            yield Row(line, cells)
        line = reader.line_num + 1


def _plain_rows(text: str, separator: str) -> Iterator[Row]:
    for number, line in enumerate(_lines(text), 1):
        if line.replace(separator, "").strip():
            yield Row(number, line.rstrip("\r\n").split(separator))


def _lines(text: str) -> Iterator[str]:
    return io.StringIO(text, newline="")


def _is_quoted(text: str, separator: str) -> bool:
    """Whether the quote marks in the text are CSV's, or just part of the sentences.

    They are CSV's if every one that opens a cell is closed at a cell's end, and no quoted cell
    would swallow whole rows.
    """
    if '"' not in text:
        return False
    try:
        rows = list(_quoted_rows(text, separator, strict=True))
    except csv.Error as error:
        # A sample may stop inside a cell.
        return len(text) == _SAMPLE_CHARACTERS and "end of data" in str(error)
    return not _swallows_rows(rows, separator)


def _swallows_rows(rows: list[Row], separator: str) -> bool:
    return any(separator in cell and "\n" in cell for row in rows for cell in row.cells)


def _check_quotes(text: str, separator: str, rows: list[Row], path: Path) -> None:
    """Refuse a quote mark that was never closed, and so took the following rows into its cell."""
    spanning = [row for row in rows if any("\n" in cell or "\r" in cell for cell in row.cells)]
    lines = list(_lines(text)) if spanning else []
    for row in spanning:
        rest = (lines[number] for number in range(row.line - 1, len(lines)))
        trimmed = (re.sub(rf'" +(?={re.escape(separator)}|\s*$)', '"', line) for line in rest)
        try:
            next(csv.reader(trimmed, delimiter=separator, skipinitialspace=True, strict=True))
        except csv.Error:
            raise InputError(
                f"{path}, line {row.line}: a cell opens with a quote mark that is not closed. "
                'Put the whole cell in quotes, and double the ones inside it ("").'
            ) from None
