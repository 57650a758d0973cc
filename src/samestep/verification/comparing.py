"""Comparing a run with plain Python's, by the measure of runs that were only nudged."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from samestep.report.drift import EPSILONS, distances
from samestep.verification.records import KINDS, PRECISIONS, Record

_MARGIN = 4  # A difference must be this many times what the nudged runs show.
_SMALLEST_SHARE = 0.1  # A variable's floor goes by at least this share of all variables' size.


@dataclass(frozen=True)
class Difference:
    """`samestep` and `rounding` are relative to the value, or for weights to their change."""

    step: int
    kind: str
    variable: str  # Empty for all the variables of the kind together.
    samestep: float
    rounding: float


@dataclass(frozen=True)
class Comparison:
    steps: int  # How many could be compared.
    totals: list[Difference]  # For each step and kind.
    faults: list[Difference]  # Those beyond rounding in the first step that has any, worst first.


def compare(plain: Record, other: Record, nudged: Sequence[Record]) -> Comparison:
    totals: list[Difference] = []
    faults: list[Difference] = []
    steps = _comparable_steps(plain, [other, *nudged])
    spread = 0.0  # How far the nudged runs' gradients have come from plain Python's so far.
    for step in range(steps):
        found: list[Difference] = []
        for kind in KINDS:
            with np.errstate(all="ignore"):
                own = list(_differences(plain, other, nudged, step, kind, spread))
            totals += own[:1]
            found += own[1:]
            if own and kind == "gradient":
                spread = max(spread, own[0].rounding)
        faults = faults or found
    return Comparison(steps, totals, faults)


def _comparable_steps(plain: Record, others: Sequence[Record]) -> int:
    """In float16, rounding decides whether a scaled gradient overflows and its step is skipped."""
    steps = min(len(record.steps) for record in (plain, *others))
    for step in range(steps if plain.precision == "float16" else 0):
        if _overflows(plain, step) != _overflows(others[0], step):
            return step
    return steps


def _overflows(record: Record, step: int) -> bool:
    return not all(np.isfinite(x).all() for x in record.steps[step].values["gradient"].values())


def _differences(
    plain: Record, other: Record, nudged: Sequence[Record], step: int, kind: str, spread: float
) -> Iterator[Difference]:
    """That of all the kind's variables, and then those of single ones that rounding cannot be."""
    own = {key: np.array(value) for key, value in plain.steps[step].values[kind].items()}
    if not own or (kind == "gradient" and plain.precision == "float16" and _overflows(plain, step)):
        return
    values = [np.where(np.isfinite(value), value, 0) for value in own.values()]
    origins = [np.array(plain.starts[key] if kind in KINDS[2:] else 0.0) for key in own]
    sizes = distances([np.where(np.isfinite(x), x, 0) for x in origins], values)
    total = float(np.linalg.norm(sizes))

    def apart(record: Record) -> np.ndarray:
        theirs = record.steps[step].values[kind]
        return np.array([_distance(value, theirs.get(key)) for key, value in own.items()])

    measured, noise = apart(other), np.max([np.zeros(len(own)), *map(apart, nudged)], axis=0)
    total_noise = _share(np.linalg.norm(noise), total)
    yield Difference(step + 1, kind, "", _share(np.linalg.norm(measured), total), total_noise)

    # One number may by chance not move in a few nudged runs, so the others speak for it too.
    typical = np.median(noise[sizes > 0] / sizes[sizes > 0]) if total else 0.0
    pooled = spread * _SMALLEST_SHARE if kind == "loss" else typical
    allowed = _MARGIN * np.fmax(noise, pooled * sizes)
    allowed += PRECISIONS[plain.precision].floor * np.maximum(sizes, _SMALLEST_SHARE * total)
    if kind in KINDS[2:]:  # Each update is rounded to the weight's own last place.
        allowed += (
            (step + 1) * EPSILONS[plain.storage] * np.array(list(map(np.linalg.norm, values)))
        )
    keys = list(own)
    for i in sorted(np.flatnonzero(measured > allowed), key=lambda i: -measured[i]):
        name = plain.names.get(keys[i], keys[i])
        if kind == "loss" and keys[i] in plain.names:
            name = "loss" if len(keys) == 1 else f"loss that trains {name}"
        shares = (_share(one[i], sizes[i] or total) for one in (measured, noise))
        yield Difference(step + 1, kind, name, *shares)


def _distance(value: np.ndarray, theirs: list[float] | None) -> float:
    """Infinite if the other is missing, or is not finite in the same places."""
    if theirs is None or len(theirs) != len(value):
        return np.inf
    finite, other = np.isfinite(value), np.array(theirs)
    if (finite != np.isfinite(other)).any():
        return np.inf
    return float(distances([value[finite]], [other[finite]])[0])


def _share(part: float | np.floating, whole: float) -> float:
    return float(part / whole) if whole else np.inf if part else 0.0
