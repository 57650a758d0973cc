"""Writes a report for a person, for a program, or for GitHub Actions."""

import dataclasses
import json
import shlex
import textwrap

from samestep.check.report import EVERY_RULE, Finding, Location, NotChecked, Report

_WIDTH = 100


def as_json(report: Report) -> str:
    findings = [dataclasses.asdict(finding) for finding in report.findings]
    for location in [*findings, *(finding["seen_at"] for finding in findings)]:
        if location:
            del location["excerpt"]
            for key in ("cell", "seen_at"):
                if location.get(key) is None:
                    location.pop(key, None)
    fields = {
        "status": report.status,
        "findings": findings,
        "not_checked": [dataclasses.asdict(entry) for entry in report.not_checked],
        "notes": report.notes,
        "compared": report.compared,
        "not_compared": report.not_compared,
    }
    return json.dumps(fields, indent=2)


def as_text(report: Report) -> str:
    blocks = [_block(finding, report.command) for finding in report.findings]
    if report.status == "clean":
        blocks += _listing("Compared", report.compared)
        blocks += _listing("Not compared", report.not_compared)
    codes: dict[tuple[bool, str], list[str]] = {}  # rules that share a reason share a line
    for entry in report.not_checked:
        codes.setdefault((entry.code == EVERY_RULE, entry.reason), []).append(entry.code)
    gaps = [_gap(report, NotChecked(", ".join(each), why)) for (_, why), each in codes.items()]
    notes = [_wrap(note, "", "  ") for note in report.notes + gaps]
    if report.shortened:
        notes.append("Training was shortened to a few seconds for each loop.")
    return "\n\n".join([*blocks, "\n".join([*notes, _summary(report)])])


def as_github(report: Report) -> str:
    lines = []
    for finding in report.findings:
        # An annotation's line is a line of the file, which for a notebook is JSON.
        where = f"Cell {finding.cell}, line {finding.line}: " if finding.cell else ""
        line = "" if finding.cell else f",line={finding.line}"
        text = f"{where}{finding.message}\nMeasured: {finding.evidence}\nFix: {finding.fix}"
        if finding.seen_at:
            text += f"\nSeen at: {_address(finding.seen_at)}"
        if finding.cured_by_run:
            text += f"\nOr: {_cure(report.command)}"
        file = _escape(finding.file).replace(":", "%3A").replace(",", "%2C")
        lines.append(
            f"::{finding.severity} file={file}{line},title={finding.code}::{_escape(text)}"
        )
    lines += [f"::notice title=samestep check::{_escape(note)}" for note in report.notes]
    for entry in report.not_checked:
        level = "error" if report.status == "incomplete" else "notice"
        lines.append(f"::{level} title=samestep check::{_escape(_gap(report, entry))}")
    return "\n".join([*lines, _summary(report)])


def _escape(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")


def _printable(text: str) -> str:
    """A script's text must not be able to drive the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text.expandtabs(4))


def _wrap(text: str, first: str, rest: str) -> str:
    return textwrap.fill(
        _printable(text),
        _WIDTH,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def _listing(title: str, items: list[str]) -> list[str]:
    lines = [f"{title}:", *(_wrap(item, "  - ", "    ") for item in items)]
    return ["\n".join(lines)] if items else []


def _address(location: Finding | Location) -> str:
    cell = f"cell {location.cell}:" if location.cell else ""
    return f"{location.file}:{cell}{location.line}"


def _cure(command: str) -> str:
    if shlex.split(command)[0].lower().endswith(".ipynb"):
        return "`samestep.enable()` in the first cell trains the notebook without this fault."
    return f"`samestep run {command}` trains the script as it is, without this fault."


def _block(finding: Finding, command: str) -> str:
    seen_at = finding.seen_at
    width = len(str(max(finding.line, seen_at.line if seen_at else 0)))
    gutter = " " * width

    def quote(mark: str, location: Finding | Location, label: str = "") -> list[str]:
        return [
            f"{gutter}{mark} {_printable(_address(location))}{label}",
            f"{gutter} |",
            f"{location.line:{width}} | {_printable(location.excerpt.strip())}",
            f"{gutter} |",
        ]

    remarks = [f"measured: {finding.evidence}", f"fix: {finding.fix}"]
    remarks += [f"or: {_cure(command)}"] * finding.cured_by_run
    return "\n".join(
        [
            _wrap(f"{finding.severity}[{finding.code}]: {finding.message}", "", "  "),
            *quote("-->", finding),
            *(quote(":::", seen_at, ", where it shows") if seen_at else []),
            *(_wrap(remark, f"{gutter} = ", f"{gutter}   ") for remark in remarks),
        ]
    )


def _gap(report: Report, entry: NotChecked) -> str:
    if entry.code != EVERY_RULE:
        return f"Not checked for {entry.code}: {entry.reason}"
    return f"{'Incomplete' if report.status == 'incomplete' else 'Not checked'}: {entry.reason}"


def _summary(report: Report) -> str:
    counts = {s: sum(f.severity == s for f in report.findings) for s in ("error", "warning")}
    found = " and ".join(f"{n} {word}{'s' * (n > 1)}" for word, n in counts.items() if n)
    if found:
        return f"Found {found}. `samestep check --explain CODE` says more."
    return (
        "The script could not be judged." if report.status == "incomplete" else "No faults found."
    )
