"""Read a file into the arrays that a model of the user's own takes. Nothing is preprocessed."""

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.errors import InputError, SamestepWarning
from samestep.formats import arrays, columns, tables, texts
from samestep.formats.columns import Columns
from samestep.serve.codec import Arrays

_LABEL_NAMES = columns.LABEL_NAMES | {"y"}
_SUMMARY = re.compile(r"(grand )?totals?|sum|mean|average|合计|总计")
_DECIMAL_COMMA = re.compile(r"-?[\d.]+,\d+")
_NAMED_IN_A_WARNING = 10


@dataclass(frozen=True)
class Rows:
    inputs: Arrays
    targets: Arrays
    """By the outputs' names. Empty unless they were asked for."""
    ids: list[dict[str, str]] = field(default_factory=list)


@dataclass(frozen=True)
class Reader:
    """The model's inputs by name, and the user's options for tables."""

    specs: Mapping[str, tf.TensorSpec]
    encoding: str | None = None
    header: bool | None = None
    columns: str | None = None
    text_column: str | None = None
    label_column: str | None = None

    def read(self, path: Path, outputs: Sequence[str] = ()) -> Rows:
        """The inputs, and the targets of the `outputs`."""
        if path.suffix.lower() in arrays.SUFFIXES:
            rows = self._from_arrays(path, outputs)
        elif tables.is_table(path):
            rows = self._from_table(path, outputs)
        else:
            raise InputError(
                f"{path} is not a .npy or .npz file, or a table. How your script prepares its data "
                "is not stored with the model, so give the arrays as the model gets them: "
                'np.savez("data.npz", x=x, y=y).'
            )
        counts = {len(a) if a.ndim else 0 for a in [*rows.inputs.values(), *rows.targets.values()]}
        if len(counts) > 1 or 0 in counts:
            raise InputError(
                f"The arrays in {path} have {' and '.join(map(str, sorted(counts)))} rows. Give "
                "each the same number, and at least one."
            )
        fitted = {name: self._fitted(name, array, path) for name, array in rows.inputs.items()}
        return Rows(fitted, rows.targets, rows.ids)

    def _fitted(self, name: str, array: np.ndarray, path: Path) -> np.ndarray:
        spec = self.specs[name]
        if array.ndim + 1 == spec.shape.rank and spec.shape[-1] == 1:  # As Keras's `fit` does.
            array = array[..., None]
        is_text = spec.dtype == tf.string
        is_whole = array.dtype.kind != "f" or spec.dtype.is_floating or not np.any(array % 1)
        fits = spec.shape.is_compatible_with(array.shape) and is_text == (array.dtype.kind in "OSU")
        if not fits or not is_whole:
            raise InputError(
                f"{path} gives {array.dtype} in the shape {array.shape} for input '{name}', which "
                f"takes {spec.dtype.name} in the shape {spec.shape}. Prepare it as for training."
            )
        return array.astype(object if is_text else spec.dtype.as_numpy_dtype, copy=False)

    def _from_arrays(self, path: Path, outputs: Sequence[str]) -> Rows:
        stored = arrays.read_arrays(path)

        def pick(names: Sequence[str], letter: str) -> Arrays:
            if set(names) <= stored.keys():
                return {name: stored[name] for name in names}
            usual = [key for key in stored if key.lower() in (letter, f"{letter}_test")]
            if len(names) == 1 and (len(usual) == 1 or (len(stored) == 1 and letter == "x")):
                return {names[0]: stored[(usual or list(stored))[0]]}
            needed = letter if len(names) == 1 else " and ".join(names)
            raise InputError(
                f"{path} has the arrays {list(stored)}, and the model needs {needed}. Name them "
                'as in np.savez("data.npz", x=x, y=y).'
            )

        return Rows(pick(list(self.specs), "x"), pick(outputs, "y"))

    def _from_table(self, path: Path, outputs: Sequence[str]) -> Rows:
        named = self.columns or self.text_column
        chosen = named.split(",") if named else list(self.specs) * (len(self.specs) > 1)
        table = columns.find_header(
            tables.read_table(path, self.encoding), [*chosen, self.label_column], self.header
        )
        if table.misshapen:
            raise InputError(
                f"{path}, {table.place(table.misshapen[0])}, has more or fewer cells than the "
                "table has columns. Mend or remove it."
            )
        labels = self._label_columns(table, outputs)
        ids = [i for i in range(table.width) if i in table.named_ids() or _is_index(table, i)]
        first, spec = next(iter(self.specs.items()))
        if chosen:
            used = [table.find(name, "--columns" if named else "that input") for name in chosen]
        elif spec.dtype == tf.string:
            used = [texts.find_text_column(table, labels[0] if labels else None)]
        else:
            used = [i for i in range(table.width) if i not in [*ids, *labels] and table.values(i)]
        width = len(self.specs)
        if width == 1 and spec.shape.rank > 1:
            width = spec.shape[1:].num_elements() or len(used)
        if len(used) != width:
            raise InputError(
                f"The model takes {width} value(s) for each row, and {path} gives {len(used)}. "
                f"Choose them, in the model's order, with --columns A,B,C. {table.listing()}"
            )
        _refuse_totals(table, ids)
        if not chosen and table.header and len(used) > 1:
            order = ", ".join(repr(table.name(index)) for index in used[:_NAMED_IN_A_WARNING])
            warnings.warn(
                f"The model does not name its features, so it gets the columns of {path} in their "
                f"order: {order}{', ...' * (len(used) > _NAMED_IN_A_WARNING)}. If it was trained "
                "on another order, give that with --columns.",
                SamestepWarning,
                stacklevel=2,
            )
        if len(self.specs) > 1:
            specs = zip(self.specs.items(), used, strict=True)
            inputs = {name: _column(table, index, spec.dtype) for (name, spec), index in specs}
        else:
            matrix = np.stack([_column(table, index, spec.dtype) for index in used], axis=1)
            inputs = {first: matrix.reshape(len(matrix), *(n or -1 for n in spec.shape[1:]))}
        targets = {
            name: _column(table, at, tf.float64) for name, at in zip(outputs, labels, strict=False)
        }
        kept = {table.name(index) or "id": index for index in ids if index not in used}
        of_rows = [{name: row.cells[at].strip() for name, at in kept.items()} for row in table.rows]
        return Rows(inputs, targets, of_rows)

    def _label_columns(self, table: Columns, outputs: Sequence[str]) -> list[int]:
        """One for each output. For predicting, those that are to be passed over."""
        if self.label_column is not None:
            found = [table.find(name, "--label-column") for name in self.label_column.split(",")]
        elif len(outputs) > 1:
            found = [table.find(name, "that output") for name in outputs]
        else:
            found = table.named(_LABEL_NAMES)
        if outputs and len(found) != len(outputs):
            raise InputError(
                f"In {table.table.path}, it is not clear which column holds the labels. Choose "
                f"with --label-column. {table.listing()}"
            )
        return found


def _refuse_totals(table: Columns, ids: list[int]) -> None:
    last = table.rows[-1]
    if any(_SUMMARY.fullmatch(columns.normalize_name(last.cells[i]).strip(":")) for i in ids):
        raise InputError(
            f"{table.table.path}, {table.place(last)}, sums up the other rows. Remove it."
        )


def _is_index(table: Columns, index: int) -> bool:
    """Whether this is the unnamed column in which pandas numbers the rows."""
    return table.header is not None and not table.name(index) and bool(table.values(index))


def _column(table: Columns, index: int, dtype: tf.DType) -> np.ndarray:
    cells = [row.cells[index].strip() for row in table.rows]
    if dtype == tf.string:
        return np.array(cells, object)
    # Spreadsheets put semicolons between the cells where the comma is the decimal mark.
    has_commas = table.table.separator == ";" and any(map(_DECIMAL_COMMA.fullmatch, cells))
    values: list[Any] = []
    for row, cell in zip(table.rows, cells, strict=True):
        try:
            values.append(_number(cell, has_commas))
        except ValueError:
            raise InputError(
                f"{table.table.path}, {table.place(row)}: {cell[:40]!r} in column {index + 1} is "
                "not a plain number such as 1234.5. Write it as your script gives it to the model."
            ) from None
    return np.array(values, None if all(abs(value) < 2**63 for value in values) else float)


def _number(cell: str, has_commas: bool) -> float:
    if cell.lower() in ("true", "false"):
        return int(cell.lower() == "true")
    if cell.removeprefix("-").isdecimal():
        return int(cell)
    if has_commas and "." in cell:  # 1.200 may be over a thousand.
        raise ValueError(cell)
    return float(cell.replace(",", ".") if has_commas else cell)
