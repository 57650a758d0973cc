"""Plots of how training went, from the records of `metrics.jsonl`."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from samestep.report import plots
from samestep.report.page import Picture, Section
from samestep.runs.log import Record

_POINTS = 400
_NOT_PLOTTED = ("step", "job", "epoch", "skipped_steps", "loss_scale")
_NEVER_CROPPED = ("learning_rate", "accuracy")


def section(records: Sequence[Record]) -> Section:
    """A plot for each figure of one run, with its validation values beside the training ones."""
    figures = []
    for name in dict.fromkeys(name.removeprefix("val_") for name in figure_names(records)):
        named = {"training": series(records, name), "validation": series(records, f"val_{name}")}
        figures.append(plot(name, named))
    skipped = sum(bool(record.get("skipped")) for record in records)
    note = f"{skipped} of {len(records)} steps were skipped, because they were not finite."
    return Section("Training", note if skipped else "", figures=figures)


def figure_names(records: Iterable[Record]) -> list[str]:
    """The figures that any record has, but for an epoch's mean of what each step has too."""
    names = {name: None for r in records for name, value in r.items() if _is_number(value)}
    return [name for name in names if name not in _NOT_PLOTTED and not name.startswith("epoch_")]


def series(records: Sequence[Record], name: str) -> np.ndarray:
    """A row of step and value for each record in which this figure is finite."""
    points = [(record["step"], record[name]) for record in records if _is_number(record.get(name))]
    return np.array(points, float).reshape(-1, 2)


def plot(name: str, named: Mapping[str, np.ndarray], *, legend: bool = False) -> Picture:
    """Several `series` in one plot. A spike that would flatten the rest runs off the top."""
    named = {label: points for label, points in named.items() if len(points)}
    lines = {label: _thinned(points) for label, points in named.items()}
    top = None if name.endswith(_NEVER_CROPPED) else crop([ys for _, ys in lines.values()])
    title = plots.label(name.replace("_", " "))
    if top is not None:
        points = np.concatenate(list(named.values()))
        step, peak = points[points[:, 1].argmax()]
        title += f" (cropped: {peak:.3g} at step {step:.0f})"
    return plots.lines(title, lines, x="step", top=top, legend=legend)


def crop(lines: Sequence[Sequence[float] | np.ndarray]) -> float | None:
    """Where to end the y axis, if most values would otherwise take under a third of its height."""
    tops = []
    for values in lines:
        low, upper_quartile = np.percentile(values, [5, 75], method="lower")
        tops.append(upper_quartile + 4 * (upper_quartile - low or abs(upper_quartile) / 4))
    top, everything = max(tops), np.concatenate(lines)
    low, high = everything.min(), everything.max()
    return float(top) if low < top < low + (high - low) / 3 else None


def _thinned(points: np.ndarray) -> plots.Line:
    """Means of neighbouring steps, which keep the plot of a long run small and readable."""
    means = np.array([part.mean(0) for part in np.array_split(points, min(len(points), _POINTS))])
    return means[:, 0], means[:, 1]


def _is_number(value: object) -> bool:
    return type(value) in (int, float) and math.isfinite(value)  # type: ignore[arg-type]
