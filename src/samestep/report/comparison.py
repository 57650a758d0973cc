"""Compare training runs: their settings, the step at which they part, and their weights."""

import functools
import itertools
import math
import warnings
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from samestep.errors import SamestepWarning
from samestep.report import runs
from samestep.runs import jobs
from samestep.runs.checkpoints import Checkpoints
from samestep.runs.description import read_description
from samestep.runs.log import Record

NOTICEABLE = 1e-3
"""A relative difference in the loss that is too large to be one step's rounding."""


@dataclass(frozen=True)
class Run:
    path: Path
    settings: dict[str, Any]
    records: list[Record]

    @classmethod
    def open(cls, path: Path) -> "Run":
        return cls(path, runs.flatten(read_description(path)), runs.read_metrics(path))

    @functools.cached_property
    def checkpoints(self) -> dict[int, tuple[Checkpoints, int]]:
        return jobs.checkpoints_by_step(self.path)


@dataclass(frozen=True)
class Difference:
    """A figure at one step in the first run and in the other. None means not finite."""

    step: int
    figure: str
    first: Any
    other: Any


@dataclass(frozen=True)
class WeightDifference:
    step: int
    largest: float
    """The largest difference in one weight."""
    relative: float
    """|other - first| / |first|, over all the weights."""
    drift: float | None
    """|other - first| as a fraction of how far the first run moved since `drift_since_step`."""
    drift_since_step: int | None
    """That of the first run's oldest checkpoint. The initial weights are not stored."""


@dataclass(frozen=True)
class Comparison:
    """One run against the first."""

    run: str
    common_steps: int
    first_difference: Difference | None
    first_noticeable_difference: Difference | None
    last_equal_digest_step: int | None
    first_unequal_digest_step: int | None
    weights: WeightDifference | None
    """At the last step of which both runs have a checkpoint, if their models have one shape."""


def differing_settings(compared: Sequence[Run]) -> dict[str, list[Any]]:
    """Each run's value, or None, for every setting that is not the same in all."""
    names = dict.fromkeys(name for run in compared for name in run.settings)
    values = {name: [run.settings.get(name) for run in compared] for name in names}
    return {name: each for name, each in values.items() if any(v != each[0] for v in each)}


def compare(first: Run, other: Run) -> Comparison:
    ours, theirs = ({r["step"]: r for r in run.records} for run in (first, other))
    steps = sorted(ours.keys() & theirs.keys())
    differences = (found for step in steps for found in _differences(ours[step], theirs[step]))
    earliest = next(differences, None)
    candidates = itertools.chain([earliest] if earliest else [], differences)
    digests = {
        step: ours[step]["weights_sha256"] == theirs[step]["weights_sha256"]
        for step in steps
        if ours[step].get("weights_sha256") and theirs[step].get("weights_sha256")
    }
    return Comparison(
        run=str(other.path),
        common_steps=len(steps),
        first_difference=earliest,
        first_noticeable_difference=next(filter(_is_noticeable, candidates), None),
        last_equal_digest_step=max((s for s, equal in digests.items() if equal), default=None),
        first_unequal_digest_step=min(
            (s for s, equal in digests.items() if not equal), default=None
        ),
        weights=_weight_difference(first, other),
    )


def _differences(ours: Record, theirs: Record) -> list[Difference]:
    """The figures that both records have and that differ, but for timings and digests."""
    names = [n for n in ours if n in theirs and not n.endswith(("_per_second", "_sha256", "epoch"))]
    names = [name for name in names if name != "job"]
    return [Difference(ours["step"], n, ours[n], theirs[n]) for n in names if ours[n] != theirs[n]]


def _is_noticeable(found: Difference) -> bool:
    if found.figure != "loss":
        return False
    try:
        return not math.isclose(found.first, found.other, rel_tol=NOTICEABLE)
    except TypeError:  # One of them is not finite.
        return True


def _weight_difference(first: Run, other: Run) -> WeightDifference | None:
    steps = sorted(first.checkpoints)
    for step in sorted(set(steps) & set(other.checkpoints), reverse=True):
        ours, theirs = _weights(first, step), _weights(other, step)
        if ours is None or theirs is None:
            continue
        if [w.shape for w in ours] != [w.shape for w in theirs]:
            return None
        gaps = [a - b for a, b in zip(ours, theirs, strict=True)]
        since = min(s for s in steps if first.checkpoints[s][0] is first.checkpoints[step][0])
        earlier = _weights(first, since) if since < step else None
        moved = _norm([a - b for a, b in zip(ours, earlier, strict=True)]) if earlier else 0.0
        return WeightDifference(
            step=step,
            largest=float(np.max([np.abs(gap).max(initial=0) for gap in gaps])),
            relative=_norm(gaps) / (_norm(ours) or 1.0),
            drift=_norm(gaps) / moved if moved else None,
            drift_since_step=since if moved else None,
        )
    return None


def _weights(run: Run, step: int) -> list[np.ndarray] | None:
    """The model's floating-point weights in a checkpoint. None if it has none that can be read."""
    checkpoints, own_step = run.checkpoints[step]
    path = checkpoints.path(own_step)
    try:
        variables = checkpoints.open(own_step)["variables"]
        # A script's folder of format 1 does not tell the model's variables from the others.
        stored = [
            x.read() for x in (variables if isinstance(variables, list) else variables["model"])
        ]
    except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
        warnings.warn(
            f"{path} cannot be read, and is not compared: {error}", SamestepWarning, stacklevel=2
        )
        return None
    arrays = (array for array in stored if array.dtype.kind == "f")
    # A running minimum starts at infinity, and infinity minus itself is not 0.
    return [
        np.nan_to_num(a.astype(np.float64), nan=np.nan, posinf=0, neginf=0) for a in arrays
    ] or None


def _norm(arrays: Sequence[np.ndarray]) -> float:
    return math.hypot(*(np.linalg.norm(array) for array in arrays))


def describe(found: Comparison) -> list[str]:
    """The comparison in sentences."""
    lines = []
    if not found.common_steps:
        lines.append("They have logged no step in common.")
    elif not (earliest := found.first_difference):
        lines.append(f"The logged figures are equal at all {found.common_steps:,} common steps.")
    else:
        lines.append(
            f"They first differ at step {earliest.step}: {earliest.figure} is "
            f"{_value(earliest.other)} instead of {_value(earliest.first)}."
        )
        noticeable = found.first_noticeable_difference
        lines.append(
            f"The losses first differ by more than {NOTICEABLE:.1%} at step {noticeable.step}."
            if noticeable
            else f"The losses are within {NOTICEABLE:.1%} at every common step."
        )
    if found.last_equal_digest_step is not None:
        lines.append(f"The weights have the same SHA-256 at step {found.last_equal_digest_step}.")
    if found.first_unequal_digest_step is not None:
        lines.append(
            f"The weights' SHA-256 first differs at step {found.first_unequal_digest_step}."
        )
    if not (weights := found.weights):
        lines.append(
            "The weights were not compared: that needs checkpoints of the same step and shape."
        )
    elif weights.largest == 0:
        lines.append(f"At step {weights.step} the weights are equal, so the drift is 0.")
    else:
        lines.append(
            f"At step {weights.step} the weights differ by {weights.relative:.1e} of their norm, "
            f"and by at most {weights.largest:.1e}."
        )
        if weights.drift is not None:
            lines.append(
                f"The drift is {weights.drift:.1e} of the distance that the first run's weights "
                f"moved since step {weights.drift_since_step}."
            )
    return lines


def _value(value: Any) -> str:
    return "not finite" if value is None else repr(value)
