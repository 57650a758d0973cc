"""What commands share: importing what needs TensorFlow, and printing results."""

import csv
import enum
import importlib
import io
import json
import math
import re
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import Annotated, Any

import typer

from samestep.cli.startup import start_tensorflow
from samestep.recipes.prediction import Prediction

_NUMBER = re.compile(r"[+-]?[0-9]+(\.[0-9]+)?")


class Format(enum.StrEnum):
    text = "text"
    json = "json"


class RowFormat(enum.StrEnum):
    text = "text"
    json = "json"
    csv = "csv"


FormatOption = Annotated[
    Format, typer.Option("--format", help="Print the result as text, or as JSON for a program.")
]


def load_for_devices(module: str, devices: int | None) -> ModuleType:
    """As `load`. TensorFlow will then take just that many free GPUs, whatever starts it."""
    load("samestep.cluster.devices").prepare(devices)
    return load(module)


def load(module: str) -> ModuleType:
    """Import a module that needs TensorFlow, quietly."""
    start_tensorflow()
    return importlib.import_module(module)


def print_figures(figures: Mapping[str, Any], output: Format) -> None:
    if output is Format.json:
        print(json.dumps(_finite(figures)))
    else:
        print_table([[name, value] for name, value in figures.items()])


def print_predictions(predictions: Sequence[Prediction], output: RowFormat) -> None:
    if output is RowFormat.text:
        print_table([list(values.values()) for values, _ in predictions])
        return
    # An id column may have the name of one of the results.
    rows = [
        {f"input_{name}" if name in values else name: cell for name, cell in ids.items()}
        | dict(values)
        for values, ids in predictions
    ]
    if output is RowFormat.json:
        print_json(rows)
    else:
        _print_csv(rows)


def _print_csv(rows: Sequence[Mapping[str, Any]]) -> None:
    """In UTF-8, whatever the locale."""

    def cell(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        return _never_a_formula(printable(value) if sys.stdout.isatty() else value)

    rows = [dict(_flattened(row.items())) for row in rows]
    names = list(dict.fromkeys(name for row in rows for name in row))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(cell, names))
    writer.writerows([cell(row.get(name)) for name in names] for row in rows)
    sys.stdout.flush()
    sys.stdout.buffer.write(text.getvalue().encode(errors="replace"))


def _flattened(items: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """A column for each entry of a list: outputs_0, outputs_1, ..."""
    for name, value in items:
        if isinstance(value, list):
            yield from _flattened((f"{name}_{n}", entry) for n, entry in enumerate(value))
        else:
            yield name, value


def print_json(value: Any) -> None:
    print(json.dumps(_finite(value), indent=1))


def print_table(rows: Sequence[Sequence[Any]]) -> None:
    cells = [[_text(value) for value in row] for row in rows]
    widths = [min(max(map(len, column)), 60) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def printable(text: str) -> str:
    """With control characters escaped, so that a user's text cannot control the terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _text(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}"
    if isinstance(value, list):
        return f"[{', '.join(map(_text, value))}]"
    return _never_a_formula(printable(value)) if isinstance(value, str) else printable(str(value))


def _never_a_formula(text: str) -> str:
    """With a leading ' if a spreadsheet would run the text."""
    is_formula = text.lstrip().startswith(tuple("=+-@")) and not _NUMBER.fullmatch(text)
    return f"'{text}" if is_formula else text


def _finite(value: Any) -> Any:
    """With None for NaN and infinity, which JSON lacks."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
