"""Find a table's header, and the columns that a job needs."""

import collections
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from samestep.errors import InputError
from samestep.formats.rows import Row, Table

Column = str | int
"""A column's name in any letter case, or its number from 1."""

TEXT_NAMES = frozenset(
    {"text", "sentence", "review", "content", "message", "body", "comment", "tweet", "document"}
    | {"article", "文本", "内容", "评论", "句子"}
)
LABEL_NAMES = frozenset(
    {"label", "category", "class", "target", "sentiment", "topic", "intent", "标签", "类别", "分类"}
)
SOURCE_NAMES = frozenset({"source", "src", "input", "原文"})
TARGET_NAMES = frozenset({"target", "tgt", "trg", "output", "translation", "译文"})
ID_NAMES = frozenset(
    {"id", "uid", "uuid", "guid", "idx", "index", "#", "unnamed: 0", "__index_level_0__"}
    | {"序号", "编号"}
)
LANGUAGE_NAMES = frozenset(
    {"english", "chinese", "mandarin", "french", "german", "spanish", "italian", "portuguese"}
    | {"russian", "japanese", "korean", "arabic", "dutch", "hindi", "英文", "中文", "英语", "汉语"}
    | {"en", "zh", "cn", "fr", "de", "es", "it", "pt", "ru", "ja", "ko", "ar", "nl"}
    | {"eng", "cmn", "zho", "fra", "deu", "spa", "ita", "por", "rus", "jpn", "kor"}
)
_USUAL_NAMES = TEXT_NAMES | LABEL_NAMES | SOURCE_NAMES | TARGET_NAMES | ID_NAMES
_ID_NAME = re.compile(r"(?i:\w*[ _.-]id|id[_.-]\w+)|\w*[a-z]I[dD]")  # user_id, id_str, userId
_CODE = re.compile(r"(?=.*\d)[!-~]+(?<![.!?])|\d[\d:./ TZ+-]+|https?://\S+")
_SEARCHED_ROWS = 20
_SAMPLED_ROWS = 5000
_MANY_ROWS = 10


@dataclass(frozen=True)
class Columns:
    """A table, separated into its header and its data."""

    table: Table
    above: list[Row]
    header: Row | None
    rows: list[Row]
    """The data. Every row has `width` cells."""
    misshapen: list[Row]
    """Rows with too many or too few cells, whose cells may be in the wrong columns."""
    width: int

    def named(self, names: frozenset[str]) -> list[int]:
        """The indices of the columns that have one of these lower-case names."""
        cells = self.header.cells if self.header else []
        return [index for index, cell in enumerate(cells) if normalize_name(cell) in names]

    def name(self, index: int) -> str:
        return self.header.cells[index].strip() if self.header else ""

    def place(self, row: Row) -> str:
        return f"{self.table.unit} {row.line}"

    def named_ids(self) -> list[int]:
        """The columns with a name such as `id`, `uuid` or `review_id`."""
        return [
            index
            for index in range(self.width)
            if normalize_name(name := self.name(index)) in ID_NAMES or _ID_NAME.fullmatch(name)
        ]

    def ids(self) -> list[int]:
        """The columns that identify a row: by their name, or else the first if it has codes."""
        if named := self.named_ids():
            return named
        first = next((index for index in range(self.width) if self.values(index)), 0)
        values = self.values(first)
        return [first] if len(set(values)) == len(self.rows) and _are_codes(values) else []

    def of_words(self) -> list[int]:
        """The columns that hold language, and not ids, numbers, dates or addresses."""
        ids = self.named_ids()
        return [i for i in range(self.width) if i not in ids and not _are_codes(self.values(i))]

    def values(self, index: int) -> list[str]:
        """The cells of a column that hold something."""
        return [value for row in self.rows if (value := row.cells[index].strip())]

    def find(self, column: Column, option: str) -> int:
        """The index of the column that the user named or numbered with `option`."""
        if (number := _number(column)) is not None:
            matches = [number - 1] if 1 <= number <= self.width else []
        else:
            matches = self.named(frozenset({normalize_name(str(column))}))
        if len(matches) == 1:
            return matches[0]
        problem = "several columns" if matches else "no column"
        raise InputError(
            f"{self.table.path} has {problem} {column!r} for {option}. {self.listing()}"
        )

    def listing(self) -> str:
        """A sentence that shows the user what there is to choose from."""
        cells = (self.header or self.table.rows[0]).cells
        shown = ", ".join(f"{n} {cell.strip()[:30]!r}" for n, cell in enumerate(cells[:20], 1))
        lead = "Its columns are" if self.header else "It has no header, and its columns begin with"
        return f"{lead} {shown}{', ...' if len(cells) > 20 else ''}. Give a name or a number."


def find_header(table: Table, wanted: Sequence[Column | None], header: bool | None) -> Columns:
    """Separate a table's header from its data. With `header=None`, detect whether it has one."""
    above, rows, width = table.titles, table.rows, table.width
    if table.names is not None:
        return Columns(table, [], Row(0, table.names), rows, [], width)
    if header is not False and above and _is_narrower_header(above[-1], rows):
        above, rows, width = above[:-1], [above[-1], *rows], len(above[-1].cells)
    padded = [row.padded(max(width, rows[0].width)) for row in rows[:_SAMPLED_ROWS]]
    at = None if header is False else _header_position(padded, wanted)
    if at is None and not header:
        return Columns(table, above, None, *_by_shape(rows, width, table.separator))

    top = rows[at or 0]
    if top.width > width and _has_gap(top):
        raise InputError(
            f"{table.path}, {table.unit} {top.line}: the header has an empty name and more cells "
            "than the rows below it, so its names may be above the wrong columns. Remove the extra "
            "separator."
        )
    names = [normalize_name(cell) for cell in top.cells[: top.width]]
    # Files that were joined end to end repeat their header.
    below = [
        row
        for row in rows[(at or 0) + 1 :]
        if not (
            row.width == len(names)
            and all(
                len(c) < 200 and normalize_name(c) == n
                for c, n in zip(row.cells, names, strict=False)
            )
        )
    ]
    if not below:
        raise InputError(f"{table.path} has a header, but no rows below it.")
    fitting, misshapen, width = _by_shape(below, width, table.separator, top.width)
    return Columns(table, above + rows[: at or 0], top.padded(width), fitting, misshapen, width)


def _by_shape(
    rows: list[Row], usual: int, separator: str, named: int = 0
) -> tuple[list[Row], list[Row], int]:
    """The rows that fit the table, padded to its width; those that do not; and that width.

    A stray or a missing separator moves the cells after it into other columns, and nothing says
    where it is. So a row with an unusual number of cells does not fit, unless the file shows that
    its last columns are optional: the header names them, or many rows end at the same column.
    """
    ends = collections.Counter(row.width for row in rows)
    common = {
        end
        for end, count in ends.items()
        if count >= max(_MANY_ROWS, len(rows) / 5) or 2 * count > len(rows)
    }
    ends_with_blanks = {row.width for row in rows if len(row.cells) >= usual > row.width}
    # In a CSV file, many longer rows are sentences with commas that are not in quotes.
    width = max(usual, named, *(common if separator == "\t" else ()))

    def fits(row: Row) -> bool:
        if len(row.cells) < usual:
            return row.width in common or row.width in ends_with_blanks
        if row.width <= usual:
            return True
        return row.width <= width and not (separator == "\t" and _has_gap(row))

    fitting = [row.padded(width) for row in rows if fits(row)]
    return fitting, [row for row in rows if not fits(row)], width


def _has_gap(row: Row) -> bool:
    return not all(cell.strip() for cell in row.cells[: row.width])


def _is_narrower_header(title: Row, rows: list[Row]) -> bool:
    """Whether a row was taken for a title only because most rows have separators in their text."""
    names = {normalize_name(cell) for cell in title.cells} & _USUAL_NAMES
    return len(names) >= 2 and any(len(row.cells) == len(title.cells) for row in rows)


def normalize_name(name: str) -> str:
    """A name in lower case, without full-width letters or surrounding space."""
    return unicodedata.normalize("NFKC", name).strip().strip("\ufeff").casefold()


def is_number(cell: str) -> bool:
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return any(character.isdigit() for character in cell)


def _is_code(cell: str) -> bool:
    """Whether this is a number, a date, a web address, or an id such as `a17f`."""
    return is_number(cell) or bool(_CODE.fullmatch(cell))


def _are_codes(values: list[str]) -> bool:
    """Whether nearly all are. A few hexadecimal ids have no digit, by chance."""
    sample = values[:_SAMPLED_ROWS]
    return sum(map(_is_code, sample)) >= 0.8 * len(sample)


def _number(column: Column) -> int | None:
    return int(column) if isinstance(column, int) or column.strip().isdecimal() else None


def _header_position(rows: list[Row], wanted: Sequence[Column | None]) -> int | None:
    asked = {
        normalize_name(str(name)) for name in wanted if name is not None and _number(name) is None
    }
    top = [{normalize_name(cell) for cell in row.cells} for row in rows[:_SEARCHED_ROWS]]
    for position, names in enumerate(top):
        if asked and asked <= names:
            return position
    # "English<tab>英文" is a fine pair of a word list, so only the first row may name languages.
    for position, names in enumerate(top):
        usual = names & (_USUAL_NAMES if position else _USUAL_NAMES | LANGUAGE_NAMES)
        if len(usual) >= 2 and not _names_recur_as_values(rows, position):
            return position
    if top[0] & _USUAL_NAMES and not _names_recur_as_values(rows, 0):
        return 0
    return 0 if top[0] & asked or _looks_like_names(rows) else None


def _names_recur_as_values(rows: list[Row], position: int) -> bool:
    """Whether a row that looks like a header is data, as with a class that is called "comment"."""
    below = [row for row in rows[position + 1 : 1000] if row.cells != rows[position].cells]
    named = [
        (index, cell)
        for index, cell in enumerate(rows[position].cells)
        if normalize_name(cell) in _USUAL_NAMES | LANGUAGE_NAMES
    ]
    return all(any(row.cells[index] == cell for row in below) for index, cell in named)


def _looks_like_names(rows: list[Row]) -> bool:
    """Whether the first row is short words over numbers or ids, or over values that all repeat."""
    first = [cell.strip() for cell in rows[0].cells]
    if len(rows) < 2 or any(len(cell) > 40 or is_number(cell) for cell in first):
        return False
    if any(cell.endswith(tuple(".!?。！？")) for cell in first):
        return False
    for index, name in enumerate(first):
        below = collections.Counter(normalize_name(row.cells[index][:100]) for row in rows[1:])
        del below[""]
        if not name or not below or normalize_name(name) in below:
            continue
        singles = sum(count == 1 for count in below.values())
        is_over_codes = all(map(_is_code, below)) and not _is_code(name)
        if is_over_codes or all(map(is_number, below)) or singles <= below.total() // 50:
            return True
    return False
