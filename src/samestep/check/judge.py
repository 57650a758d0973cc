"""Applies the rules to the evidence and makes one report of what they say."""

import functools
import os
import sys
import textwrap
from collections.abc import Collection

from samestep.check import coverage, rules, sources
from samestep.check.evidence import Crash, Evidence, Place
from samestep.check.report import EVERY_RULE, Finding, Location, NotChecked, Report
from samestep.check.rules import Fault
from samestep.compat import versions

_Faults = list[tuple[str, Fault]]
_DIALECTS = {
    "keras2": "on Keras 2 (tf_keras), with stand-ins for removed names",
    "tf1": "as TensorFlow 1 code (tf.compat.v1), with stand-ins for tf.contrib",
}
_NEED_THE_REAL_BATCH = ("dropped-data", "uneven-batch", "fp16-underflow")
_WAYS_OUT = {
    "ModuleNotFoundError": "Install it, or name the environment that has it with --python.",
    "FileNotFoundError": "Run the check from the folder that you run the script from.",
    "NotFoundError": "Run the check from the folder that you run the script from.",
    "ImportError": "Name the environment that you train in with --python.",
    "SystemExit": "The script's own arguments go after `--`.",
}


def judge(evidence: Evidence, codes: Collection[str] | None = None) -> Report:
    """`codes` are the rules to report; by default, all."""
    chosen = {code: rule for code, rule in rules.load().items() if codes is None or code in codes}
    skipped = [code for code in _NEED_THE_REAL_BATCH if evidence.smaller_batch and code in chosen]
    chosen = {code: rule for code, rule in chosen.items() if code not in skipped}
    faults = [(code, fault) for code, rule in chosen.items() for fault in rule.check(evidence)]
    faults = [pair for pair in faults if not _is_consequence(*pair, faults)]
    source = functools.cache(sources.Source)
    findings: dict[tuple[str, int, str], Finding] = {}
    explained = False
    for code, fault in sorted(faults, key=lambda pair: pair[1].severity):
        place = fault.place or _somewhere(evidence)
        at = _locate(place, source(place.file))
        shown = fault.seen_at or _keras_call(evidence, fault)
        seen_at = _locate(shown, source(shown.file)) if shown else None
        # A comment at either of the two locations silences the finding.
        marked = [(place, at), *([(shown, seen_at)] if shown and seen_at else [])]
        if not any(source(where.file).ignores(spot.line, code) for where, spot in marked):
            text = fault.message, fault.evidence, fault.fix, at.excerpt
            finding = Finding(
                code,
                fault.severity,
                *(at.file, at.cell, at.line),
                *text,
                seen_at=None if seen_at == at else seen_at,
                cured_by_run=_is_cured(evidence, chosen[code], fault),
            )
            findings.setdefault((place.file, at.line, code), finding)
            explained |= fault.fatal
    found = sorted(findings.values(), key=lambda f: (f.file, f.cell or 0, f.line, f.code))
    report = Report("findings" if found else "clean", found, shortened=evidence.shortened)
    report.notes = _notes(evidence)
    if evidence.steps:
        report.compared, report.not_compared = coverage.describe(evidence, _at)
    reason, judged = _ending(evidence, explained)
    if reason:
        report.not_checked.append(NotChecked(EVERY_RULE, reason))
    if not judged and not report.exit_code:
        report.status = "incomplete"
    for code, why in evidence.gaps.items():
        if code in chosen or code == "*":
            report.not_checked.append(NotChecked(code.replace("*", EVERY_RULE), why))
    report.not_checked += [NotChecked(code, "it depends on the batch size.") for code in skipped]
    return report


def _is_consequence(code: str, fault: Fault, faults: _Faults) -> bool:
    return any(
        cause.severity == "error"
        and code in rules.load()[other].explains
        and (cause.site is None or fault.site in (None, cause.site))
        for other, cause in faults
    )


def _locate(place: Place, source: sources.Source) -> Location:
    file, cell = sources.split(place.file)
    line = source.line_of(place)
    return Location(_short(file), cell, line, source.text(line))


def _keras_call(evidence: Evidence, fault: Fault) -> Place | None:
    """The `fit`, `evaluate` or `predict` call that ran the faulty step, if one did."""
    return next((s.place for s in evidence.steps if s.site == fault.site and s.role), None)


def _is_cured(evidence: Evidence, rule: rules.Rule, fault: Fault) -> bool:
    """`samestep run` puts one replica in a strategy's place. It does nothing about towers."""
    steps = [step for step in evidence.steps if step.site == fault.site]
    towers = any(len(step.lanes) > 1 and not step.launch for step in steps)
    has_strategy = evidence.replicas > 1 or evidence.lone_strategy is not None
    runs_unedited = not evidence.first_failure
    cured = rule.cured_by_run is True if fault.cured is None else fault.cured
    return cured and has_strategy and runs_unedited and not towers


def _notes(evidence: Evidence) -> list[str]:
    """How the script was run, where that differs from what the user would assume."""
    notes = [versions.untested(evidence.versions)]
    if evidence.python not in ("", sys.executable) and evidence.versions:
        found = " and ".join(f"{name} {number}" for name, number in evidence.versions.items())
        notes.append(f"The script was run by {evidence.python}, on {found}.")
    if failure := evidence.first_failure:
        notes.append(
            f"As it is, the script fails{_at(failure.place)} with {_error(failure, 120)}. "
            f"It was run again {_DIALECTS[evidence.dialect]}."
        )
    if smaller := evidence.smaller_batch:
        notes.append(
            f"A step was too slow on a CPU, so each device got {smaller.rows // smaller.factor} "
            f"rows in place of {smaller.rows}."
        )
    return list(filter(None, notes))


def _error(crash: Crash, length: int) -> str:
    message = textwrap.shorten(crash.message, length, placeholder=" [...]")
    return f"{crash.kind}: {message}".rstrip(".: ")


def _somewhere(evidence: Evidence) -> Place:
    places = (step.place for step in evidence.training if step.place)
    return next(places, Place(evidence.sources[0] if evidence.sources else "", 1))


def _short(file: str) -> str:
    relative = os.path.relpath(file) if file else file
    return file if relative.startswith(os.pardir + os.sep) else relative


def _at(place: Place | None) -> str:
    if place is None:
        return ""
    file, cell = sources.split(place.file)
    return f" at {_short(file)}" + (f", cell {cell}, line " if cell else ":") + str(place.line)


def _ending(evidence: Evidence, explained: bool) -> tuple[str, bool]:
    """Why some of the script was not seen, and whether enough was seen to judge it."""
    crash = evidence.crash
    where = _at(crash.place if crash else None)
    if evidence.ending == "timeout":
        return f"time ran out while the script was{where or ' starting'}. Raise --timeout.", False
    if evidence.ending == "too-big":
        return "the model is too big to train here, so no step was run.", explained
    if evidence.ending == "killed" and crash:
        return (
            f"the script's process ended with {crash.message}. "
            "If memory ran out, use a smaller batch.",
            False,
        )
    if crash and explained:
        return f"the script stops{where}, so what comes after was not run.", True
    if crash:
        error = _error(crash, 400)
        way_out = _WAYS_OUT.get(crash.kind, "")
        if evidence.lacks_keras2:
            way_out = "If it was written for Keras 2, install tf-keras and check it again."
        if crash.after_cut and evidence.training:
            return (
                f"the code after the error{where}, which the shortened training may have caused "
                f"({error}).",
                True,
            )
        return (
            f"the script failed{where} with {error}. {way_out}".strip(),
            False,
        )
    if not evidence.training and not explained:
        return (
            "the script never trained: no gradient was taken and no weight updated. If it needs "
            "arguments to train, give them after `--`.",
            False,
        )
    return "", True
