"""A verdict as text, as JSON and as a page."""

import dataclasses
import json
import math
import statistics
from pathlib import Path
from typing import Any

import numpy as np

from samestep.verification.comparing import Difference
from samestep.verification.records import KINDS, Record
from samestep.verification.verdict import NOUNS, Verdict

_LEGEND = (
    "Each figure is the distance from plain Python, as a share of the loss, of the gradients, or "
    "of how far the weights have moved. In brackets is that of runs that differ only by rounding."
)


def as_text(verdict: Verdict, page: Path | None) -> str:
    lines = []
    if verdict.output:
        lines += [verdict.output, ""]
    if verdict.comparison.totals:
        header, rows = _table(verdict)
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        lines += ["  ".join(map(str.ljust, row, widths)).rstrip() for row in (header, *rows)]
        lines += ["Relative distances from plain Python. In brackets: by rounding alone.", ""]
    lines += _notes(verdict)
    if page:
        lines.append(f"Plots: {page}")
    return "\n".join([*lines, verdict.sentence])


def as_json(verdict: Verdict, page: Path | None) -> str:
    def described(one: Difference) -> dict[str, Any]:
        fields = dataclasses.asdict(one).items()
        return {name: None if value == math.inf else value for name, value in fields if value != ""}

    runs = {"python": verdict.plain, "samestep": verdict.samestep}
    result = {
        "verdict": verdict.answer,
        "sentence": verdict.sentence,
        "steps": verdict.comparison.steps,
        "precision": verdict.plain.precision,
        "distances": list(map(described, verdict.comparison.totals)),
        "first_differences": list(map(described, verdict.comparison.faults)),
        "seconds": {name: [step.seconds for step in run.steps] for name, run in runs.items()},
        "summary": verdict.samestep.summary,
        "warnings": verdict.samestep.warnings,
        "output": verdict.output,
        "report": page and str(page),
    }
    return json.dumps(result, indent=2, allow_nan=False)


def write_page(path: Path, verdict: Verdict, command: str) -> None:
    from samestep.report import page, plots  # Matplotlib is slow to import.

    figures = []
    for kind in KINDS:
        if own := [one for one in verdict.comparison.totals if one.kind == kind]:
            steps = [one.step for one in own]
            lines = {
                "samestep": (steps, _logarithms([one.samestep for one in own])),
                "rounding alone": (steps, _logarithms([one.rounding for one in own])),
            }
            figures.append(plots.lines(NOUNS[kind], lines, x="step", y="log10 of the distance"))
    sections = [
        page.Section("Verdict", " ".join([verdict.sentence, *_notes(verdict)])),
        page.Section("Each step", _LEGEND, figures=figures, table=page.Table(*_table(verdict))),
    ]
    if faults := verdict.comparison.faults:
        rows = [[x.variable, NOUNS[x.kind], x.samestep, x.rounding] for x in faults]
        table = page.Table(["name", "kind", "samestep", "rounding alone"], rows)
        sections.append(page.Section(f"What differs in step {faults[0].step}", table=table))
    headline = {"verdict": verdict.answer, "steps": verdict.comparison.steps}
    page.write(
        path, title="samestep verify", subtitle=command, headline=headline, sections=sections
    )


def _logarithms(distances: list[float]) -> np.ndarray:
    return np.log10(np.clip(distances, 1e-17, 1e3))


def _table(verdict: Verdict) -> tuple[list[str], list[list[str]]]:
    cells = {
        (one.step, one.kind): f"{one.samestep:.1e} ({one.rounding:.1e})"
        for one in verdict.comparison.totals
    }
    kinds = [kind for kind in KINDS if any(kind == own for _, own in cells)]
    rows = [
        [str(step), *(cells.get((step, kind), "-") for kind in kinds)]
        for step in range(1, verdict.comparison.steps + 1)
    ]
    return ["step", *(NOUNS[kind] for kind in kinds)], rows


def _notes(verdict: Verdict) -> list[str]:
    plain, ours = verdict.plain, verdict.samestep
    notes = [f"warning: {text}" for text in ours.warnings]
    if ours.summary:
        notes.append(ours.summary)
    if len(plain.steps) > 1 and len(ours.steps) > 1:
        notes.append(
            f"A step takes {_later_steps(plain)} under plain Python and {_later_steps(ours)} under "
            f"samestep; the first takes {_time(plain.steps[0].seconds)} and "
            f"{_time(ours.steps[0].seconds)}."
        )
    if verdict.answer == "same" and plain.failure:
        notes.append(f"After these steps, the script {plain.failure} under plain Python.")
    return notes


def _later_steps(record: Record) -> str:
    return _time(statistics.median(step.seconds for step in record.steps[1:]))


def _time(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds >= 1 else f"{seconds * 1000:.1f} ms"
