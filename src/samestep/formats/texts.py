"""Read labelled texts and sentence pairs from tables and class folders."""

import collections
import contextlib
import gc
import os
import re
import unicodedata
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from samestep.errors import InputError, SamestepWarning
from samestep.formats import columns, contents, text_folders
from samestep.formats.columns import Column, Columns
from samestep.formats.rows import Row, Skipped
from samestep.formats.tables import read_table

_NAMED_IN_A_WARNING = 10


@dataclass(frozen=True)
class LabelledTexts:
    texts: list[str]
    labels: list[str]
    places: list[str]
    """Where each text is from: "line 7", or "sport/001.txt"."""
    skipped: list[Skipped]


@dataclass(frozen=True)
class Pairs:
    sources: list[str]
    targets: list[str]
    places: list[str]
    skipped: list[Skipped]
    names: list[str] | None = None
    """Those of the source's column and the target's, if the table has a header."""


class Input(NamedTuple):
    """A text to predict for."""

    text: str
    ids: Mapping[str, str] = {}
    """The cells that identify its row in a table, by their columns' names."""
    file: str | None = None
    """Its file's name, if it is a whole file."""


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Rows have no reference cycles, and searching millions of them for some is slow."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@_without_garbage_collection()
def read_labelled(
    path: str | os.PathLike[str],
    *,
    text_column: Column | None = None,
    label_column: Column | None = None,
    header: bool | None = None,
    encoding: str | None = None,
) -> LabelledTexts:
    """Texts with their classes, from a table, or a folder or zip of class folders of .txt files.

    Whatever cannot be used is left out, listed in `skipped`, and named in one warning.
    """
    path = Path(path)
    if text_folders.is_collection(path):
        found, skipped = text_folders.read_classes(path, encoding)
    else:
        table = columns.find_header(read_table(path, encoding), [text_column, label_column], header)
        text, label = _text_and_label(table, text_column, label_column)
        found, skipped = _placed_cells(table, {"text": text, "label": label})
    _warn_of_skipped(path, len(found), skipped)
    places, texts, labels = map(list, zip(*found, strict=True))
    return LabelledTexts(texts, _merge_spellings(labels, path), places, skipped)


@_without_garbage_collection()
def read_pairs(
    path: str | os.PathLike[str],
    *,
    source_column: Column | None = None,
    target_column: Column | None = None,
    trained_names: Sequence[str] | None = None,
    header: bool | None = None,
    encoding: str | None = None,
) -> Pairs:
    """Sentences with their translations.

    By default they are in the columns that have the `trained_names`, in whatever order, or else in
    the first two columns of sentences.
    """
    path = Path(path)
    table = columns.find_header(read_table(path, encoding), [source_column, target_column], header)
    known = [_only_named(table, name) for name in trained_names or ()]
    if source_column is None and target_column is None and known and all(known):
        source_column, target_column = known
    source, target = _source_and_target(table, source_column, target_column)
    found, skipped = _placed_cells(table, {"source": source, "target": target})
    _warn_of_skipped(path, len(found), skipped)
    places, sources, targets = map(list, zip(*found, strict=True))
    names = [table.name(source), table.name(target)] if table.header else None
    return Pairs(sources, targets, places, skipped, names)


def read_lines(path: str | os.PathLike[str], encoding: str | None = None) -> list[str]:
    """The lines of a plain text file that are not empty."""
    return split_lines(contents.read_text(path, encoding))


def split_lines(text: str) -> list[str]:
    return [stripped for line in re.split(r"[\r\n]", text) if (stripped := line.strip())]


@_without_garbage_collection()
def read_column(
    path: str | os.PathLike[str],
    column: Column | None = None,
    *,
    trained_on: Column | None = None,
    header: bool | None = None,
    encoding: str | None = None,
) -> list[Input]:
    """The texts of a table that need not have labels. `trained_on` is the column of training."""
    table, column = _open_to_predict(path, column, trained_on, header, encoding)
    index = find_text_column(table, None) if column is None else table.find(column, "--text-column")
    return _inputs(table, index)


@_without_garbage_collection()
def read_sources(
    path: str | os.PathLike[str],
    column: Column | None = None,
    *,
    trained_on: Column | None = None,
    trained_names: Sequence[str] | None = None,
    target_column: Column | None = None,
    header: bool | None = None,
    encoding: str | None = None,
) -> list[Input]:
    """The sentences of a table that need not have their translations."""
    table, column = _open_to_predict(path, column, trained_on, header, encoding)
    if column is None and trained_names:
        column = _only_named(table, trained_names[0])
    if column is not None:
        return _inputs(table, table.find(column, "--source-column"))
    if len(words := table.of_words()) == 1:
        return _inputs(table, words[0])
    return _inputs(table, _source_and_target(table, None, target_column)[0])


def _open_to_predict(
    path: str | os.PathLike[str],
    column: Column | None,
    trained_on: Column | None,
    header: bool | None,
    encoding: str | None,
) -> tuple[Columns, Column | None]:
    table = read_table(path, encoding)
    if column is None:
        column = 1 if table.width == 1 else trained_on
    return columns.find_header(table, [column], header), column


def _only_named(table: Columns, name: str) -> int | None:
    """The number, from 1, of the one column that has this name."""
    found = table.named(frozenset({columns.normalize_name(name)}))
    return found[0] + 1 if len(found) == 1 else None


def _inputs(table: Columns, text: int) -> list[Input]:
    rows, skipped = _complete_rows(table, {"text": text})
    _warn_of_skipped(table.table.path, len(rows), skipped)
    ids = {table.name(index) or "id": index for index in table.ids() if index != text}
    return [
        Input(_clean(row.cells[text]), {name: row.cells[at].strip() for name, at in ids.items()})
        for row in rows
    ]


def _text_and_label(
    table: Columns, text_column: Column | None, label_column: Column | None
) -> tuple[int, int]:
    _need_two_columns(table, "a text and a label")
    label = None if label_column is None else table.find(label_column, "--label-column")
    text = (
        find_text_column(table, label)
        if text_column is None
        else table.find(text_column, "--text-column")
    )
    if text == label:
        raise InputError(f"--text-column and --label-column are both column {text + 1}.")
    return text, _label_column(table, text) if label is None else label


def find_text_column(table: Columns, label: int | None) -> int:
    """The column that is named like a text, or else holds by far the longest cells."""
    named = [index for index in table.named(columns.TEXT_NAMES) if index != label]
    if len(named) == 1:
        return named[0]
    taken = [label, *table.named(columns.LABEL_NAMES)]
    # With no column of words, the texts may be links or product codes.
    others = [i for i in range(table.width) if i not in taken + table.named_ids()]
    others = [i for i in others if not all(map(columns.is_number, table.values(i)))]
    sizes = {
        index: sum(len(value.encode()) for value in table.values(index))
        for index in [i for i in named or table.of_words() if i not in taken] or others
    }
    longest = [index for index, size in sizes.items() if 2 * size > max(sizes.values())]
    varied = [index for index in longest if not _repeats(table.values(index))]
    return _only_candidate(varied or longest, table, "text", "--text-column")


def _label_column(table: Columns, text: int) -> int:
    """The column that is named like a label, or else the only one whose values repeat."""
    candidates = [index for index in table.named(columns.LABEL_NAMES) if index != text]
    if not candidates:
        others = [index for index in range(table.width) if index != text and table.values(index)]
        ids = [index for index in table.named_ids() if not _repeats(table.values(index))]
        candidates = [index for index in others if index not in ids]
        if len(candidates) > 1:
            values = {index: table.values(index) for index in candidates}
            candidates = [i for i in candidates if _repeats(values[i]) and len(set(values[i])) > 1]
    return _only_candidate(candidates, table, "label", "--label-column")


def _source_and_target(
    table: Columns, source_column: Column | None, target_column: Column | None
) -> tuple[int, int]:
    _need_two_columns(table, "a sentence and its translation")
    candidates = _sentence_columns(table)

    def chosen(column: Column | None, option: str, names: frozenset[str]) -> int | None:
        if column is not None:
            return table.find(column, option)
        # Beside two languages, a column called "source" says where each pair is from.
        named = (i for i in table.named(names) if i in candidates or len(candidates) < 2)
        return next(named, None)

    source = chosen(source_column, "--source-column", columns.SOURCE_NAMES)
    target = chosen(target_column, "--target-column", columns.TARGET_NAMES)
    if source is not None and source == target:
        if source_column is not None and target_column is not None:
            raise InputError(f"--source-column and --target-column are both column {source + 1}.")
        source, target = (None, target) if source_column is None else (source, None)
    free = [index for index in candidates if index not in (source, target)]
    needed = [source, target].count(None)
    # Single words before sentences may be ids without digits, or a word list with examples.
    is_unclear = any(_are_single_words(table.values(index)) for index in free[:needed]) and any(
        not _are_single_words(table.values(index)) for index in free[needed:]
    )
    if len(free) < needed or is_unclear:
        raise InputError(
            f"In {table.table.path}, it is not clear which two columns hold the sentences. Choose "
            f"them with --source-column and --target-column. {table.listing()}"
        )
    source = free.pop(0) if source is None else source
    return source, free.pop(0) if target is None else target


def _sentence_columns(table: Columns) -> list[int]:
    """The columns that could be a language, without those of a few tags such as "train"."""
    words = table.of_words()
    kinds = {index: len(set(table.values(index))) for index in words}
    varied = [index for index in words if 4 * kinds[index] > max(kinds.values())]
    return varied if len(varied) >= 2 else words


def _are_single_words(values: list[str]) -> bool:
    return all(re.fullmatch(r"[\w+/=:-]+", value, re.ASCII) for value in values)


def _repeats(values: list[str]) -> bool:
    return 2 * len(set(values)) <= len(values)


def _only_candidate(candidates: list[int], table: Columns, role: str, option: str) -> int:
    if len(candidates) == 1:
        return candidates[0]
    numbers = " and ".join(str(index + 1) for index in candidates)
    cause = f"columns {numbers} could each be" if candidates else "no column looks like"
    raise InputError(
        f"In {table.table.path}, {cause} the {role}. Choose with {option}. {table.listing()}"
    )


def _need_two_columns(table: Columns, needed: str) -> None:
    if table.width < 2:
        raise InputError(
            f"{table.table.path} has only one column. Each row needs {needed}, with a tab, comma, "
            "semicolon or | between them."
        )


def _placed_cells(
    table: Columns, wanted: dict[str, int]
) -> tuple[list[tuple[str, ...]], list[Skipped]]:
    """The place and the wanted cells of each row that has them all, and the other rows."""
    rows, skipped = _complete_rows(table, wanted)
    cells = [(table.place(row), *(_clean(row.cells[i]) for i in wanted.values())) for row in rows]
    return cells, skipped


def _complete_rows(table: Columns, wanted: dict[str, int]) -> tuple[list[Row], list[Skipped]]:
    cure = "remove the stray tab" if table.table.separator == "\t" else "put the text in quotes"
    reasons = {
        row.line: f"more cells than the table has columns; {cure}"
        if len(row.cells) > table.table.width or row.width > table.width
        else "fewer cells than the table has columns"
        for row in table.misshapen
    }
    # Short rows above a header are titles. With no header, they may be data that lacks a cell.
    if table.header is None:
        reasons |= {row.line: "too few cells; taken for a title" for row in table.above}
    found = []
    for row in table.rows:
        if missing := [role for role, index in wanted.items() if not _clean(row.cells[index])]:
            reasons[row.line] = f"no {missing[0]}"
        else:
            found.append(row)
    return found, [Skipped(f"{table.table.unit} {line}", reasons[line]) for line in sorted(reasons)]


def _clean(cell: str) -> str:
    text = cell.replace("\r\n", "\n").replace("\r", "\n").replace("\xa0", " ").strip("\0\ufeff")
    return unicodedata.normalize("NFC", text.strip())


def _merge_spellings(labels: list[str], path: Path) -> list[str]:
    """Merge labels that differ only in how they were typed into their commonest spelling."""
    spellings = collections.defaultdict(list)
    for label, _ in collections.Counter(labels).most_common():
        key = re.sub(r"(?<=\d)[.,]0$|(?<=[^\W\d])\.$", "", columns.normalize_name(label))
        # Labels of one letter keep their case, since "a" and "A" may be two classes.
        spellings[label if len(key) == 1 and key.isalpha() else key].append(label)
    usual = {label: group[0] for group in spellings.values() for label in group}
    if merged := [f"{label!r} as {to!r}" for label, to in usual.items() if label != to]:
        warnings.warn(
            f"{path}: read the label {_first_few(merged)}.", SamestepWarning, stacklevel=3
        )
    return [usual[label] for label in labels]


def _warn_of_skipped(path: Path, usable: int, skipped: list[Skipped]) -> None:
    details = "; ".join(_by_reason(skipped))
    if not usable:
        raise InputError(f"{path} has nothing that can be used: {details}.")
    if skipped:
        message = f"{path}: left out {len(skipped)} of {usable + len(skipped)}: {details}."
        warnings.warn(message, SamestepWarning, stacklevel=3)


def _by_reason(skipped: list[Skipped]) -> Iterator[str]:
    places = collections.defaultdict(list)
    for place, reason in skipped:
        places[reason].append(place)
    return (f"{_first_few(named)} ({reason})" for reason, named in places.items())


def _first_few(items: Sequence[str]) -> str:
    more = len(items) - _NAMED_IN_A_WARNING
    return ", ".join(items[:_NAMED_IN_A_WARNING]) + (f" and {more} more" if more > 0 else "")
