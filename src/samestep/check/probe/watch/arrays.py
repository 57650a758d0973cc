"""Remembers the data sets that pass through the script's variables, as fingerprints of their rows.

The batches that reach a model say what it was trained on. These say what it could have been.
"""

import sys
import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from samestep.check.evidence import Place
from samestep.check.probe import places, state
from samestep.check.probe.measure import rows
from samestep.check.probe.watch import variables
from samestep.compat import probe_ops

_FEWEST_ROWS = 64
_MOST_ELEMENTS = 2**26
_MOST_ARRAYS = 200
_SECONDS = 4.0
_LOOKS = 2  # at each statement


@dataclass(eq=False)
class Table:
    place: Place | None
    hashes: Any
    features: Any  # of the first rows
    labels: Any  # one number for each row, in case these are labels
    reordered: bool  # an earlier table has the same rows in another order
    finite: bool
    fitted: bool = False


tables: list[Table] = []
_seen: dict[tuple[Any, ...], Table] = {}
_orders: dict[int, set[int]] = {}
_looks: dict[int, int] = {}
_spent = 0.0


def after_statement(statement: int, line: int) -> None:
    """Called after each of the script's assignments and bare calls."""
    global _spent
    looks = _looks.get(statement, 0)
    _looks[statement] = looks + 1
    if looks >= _LOOKS or _spent > _SECONDS or state.job.reference:
        return
    start, frame = time.thread_time(), sys._getframe(1)
    place = Place(frame.f_code.co_filename, line)
    try:
        for name, value in list(frame.f_locals.items()):
            own = places.of_function(getattr(type(value), "__init__", None))
            if not name.startswith("__"):
                offer(list(getattr(value, "__dict__", {}).values()) if own else value, place)
    except (ValueError, TypeError, RuntimeError):  # not an array after all
        pass
    _spent += time.thread_time() - start


def statements_run() -> int:
    """How many different statements have run: a measure of how far the script has come."""
    return len(_looks)


def offer(value: Any, place: Place | None, depth: int = 2) -> list[Table]:
    if state.job.reference or len(tables) >= _MOST_ARRAYS:
        return []
    if isinstance(value, dict):
        value = list(value.values())
    elif isinstance(value, tuple) and len(value) < _FEWEST_ROWS:
        value = list(tuple.__iter__(value))  # `parts` would take its own iterator for a use
    if isinstance(value, list) and len(value) < _FEWEST_ROWS:
        return [t for item in value for t in offer(item, place, depth - 1)] if depth else []
    if isinstance(value, list) and isinstance(value[0], int | float | np.ndarray | np.generic):
        small = len(value) * np.size(value[0]) < 2**20
        value = np.asarray(value) if small and len({np.shape(v) for v in value}) == 1 else None
    elif isinstance(value, probe_ops.EagerTensor) and value.dtype.is_numeric:
        value = np.asarray(memoryview(value)) if value.dtype.size > 2 else None  # no copy
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf" or not value.ndim:
        return []
    if len(value) < _FEWEST_ROWS or not 0 < value.size <= _MOST_ELEMENTS:
        return []
    sample = value[:: len(value) // _FEWEST_ROWS]
    key = value.shape, variables.digest(sample)
    if key not in _seen:
        hashes = rows.hashes([value])
        orders = _orders.setdefault(variables.digest(np.sort(hashes)), set())
        reordered = bool(orders) and variables.digest(hashes) not in orders
        orders.add(variables.digest(hashes))
        finite = bool(np.isfinite(value.min()) and np.isfinite(value.max()))
        first = value[: rows.SAMPLE]
        table = Table(place, hashes, rows.features(first), rows.labels(first), reordered, finite)
        tables.append(table)
        _seen[key] = table
    return [_seen[key]]


def fitted(value: Any, place: Place | None) -> None:
    with state.measuring("dropped-data"):
        for table in offer(value, place):
            table.fitted = True
