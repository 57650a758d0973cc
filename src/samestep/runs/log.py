"""The log of a run: a line of JSON for each step, and TensorBoard's scalars."""

import itertools
import json
import math
import os
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from samestep.errors import InputError
from samestep.storage import files

if TYPE_CHECKING:
    from samestep.runs.events import Events

Record = dict[str, Any]
"""A line of the log."""

# A figure of the user's with one of these names is logged under another.
_OUR_NAMES = {"skipped", "loss_scale", "examples_per_second", "weights_sha256"}


class Log:
    """Goes on after `step`, and forgets the later lines that an earlier process wrote.

    `written` hears of the lines that reach the file. TensorBoard counts steps from `offset`.
    """

    def __init__(
        self,
        path: Path,
        step: int,
        events: "Events",
        offset: int = 0,
        written: Callable[[Sequence[Record]], None] = lambda _: None,
    ) -> None:
        self._path, self._events, self._offset, self._written = path, events, offset, written
        self._pending: list[Record] = []  # The last may still gain its epoch's figures.
        _cut_after(path, step)

    def step(self, facts: Record, figures: Mapping[str, Any], pace: float | None) -> None:
        """`facts` are samestep's, such as the step's number. `figures` have the user's names."""
        record: Record = {name: facts[name] for name in ("step", "epoch") if name in facts}
        for name, value in figures.items():
            is_taken = name in facts or name in _OUR_NAMES
            record[unused_name(name, {*facts, *_OUR_NAMES, *figures}) if is_taken else name] = value
        self._pending.append(record | facts | ({"examples_per_second": pace} if pace else {}))

    def epoch(self, figures: Mapping[str, Any]) -> None:
        """Add an epoch's figures to the line of its last step, so that no step has two lines."""
        if self._pending:
            record = self._pending[-1]
            record |= {
                f"epoch_{name}" if name in record or name in _OUR_NAMES else name: value
                for name, value in figures.items()
            }
            self._events.scalars(self._offset + record["step"], figures, "epoch")

    def write(self) -> None:
        """All but the last step, which goes to TensorBoard."""
        if self._pending:
            *complete, last = self._pending
            self._append(complete)
            self._pending = [last]
            figures = {name: value for name, value in last.items() if name not in ("step", "epoch")}
            self._events.scalars(self._offset + last["step"], figures, "step")

    def flush(self, **more: Any) -> None:
        """Write every step, the last one with `more`."""
        if self._pending:
            self._pending[-1] |= more
            self._append(self._pending)
            self._pending = []

    def sync(self) -> None:
        """Wait for the disk. No checkpoint may be ahead of the log."""
        with files.writing(self._path), self._path.open("ab") as lines:
            os.fsync(lines.fileno())

    def _append(self, records: Sequence[Record]) -> None:
        append(self._path, records)
        self._written(records)


def append(path: Path, records: Iterable[Record]) -> None:
    with files.writing(path), path.open("a", encoding="utf-8") as lines:
        lines.writelines(json.dumps(_strict(record)) + "\n" for record in records)


def read(path: Path) -> list[Record]:
    """A record for each step. A last line that is cut off, as in a running job, is left out."""
    try:
        lines = path.read_bytes().splitlines(keepends=True)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    records = []
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line)
            records.append(record | {"step": int(record["step"])})
        except (ValueError, KeyError, TypeError, OverflowError):
            if line.strip() and line.endswith(b"\n"):
                raise InputError(
                    f"{path}, line {number}, is not a JSON object with a step. Remove that line."
                ) from None
    return records


def unused_name(name: str, taken: Collection[str]) -> str:
    numbered = (f"{name}_{number}" for number in itertools.count(1))
    return next(one for one in itertools.chain([name], numbered) if one not in taken)


def _cut_after(path: Path, step: int) -> None:
    kept = 0
    with files.writing(path), path.open("a+b") as lines:
        lines.seek(0)
        for line in lines:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
            except (ValueError, KeyError, TypeError):
                break
            kept += len(line)
        lines.truncate(kept)


def _strict(value: Any) -> Any:
    """JSON has no NaN."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
