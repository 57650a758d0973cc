"""What `samestep check` has to say about a script."""

from dataclasses import dataclass, field
from typing import Literal

Severity = Literal["error", "warning"]
EVERY_RULE = "all"


@dataclass(frozen=True)
class Location:
    file: str
    cell: int | None
    line: int
    excerpt: str


@dataclass(frozen=True)
class Finding:
    code: str
    severity: Severity
    file: str
    cell: int | None
    line: int
    message: str
    evidence: str
    fix: str
    excerpt: str
    seen_at: Location | None = None  # where the fault shows, if that is not the line to change
    cured_by_run: bool = False  # `samestep run` trains the unedited script without this fault


@dataclass(frozen=True)
class NotChecked:
    code: str
    reason: str


@dataclass
class Report:
    status: Literal["clean", "findings", "incomplete"]
    findings: list[Finding] = field(default_factory=list)
    not_checked: list[NotChecked] = field(default_factory=list)
    shortened: bool = False
    notes: list[str] = field(default_factory=list)  # how the script was run
    compared: list[str] = field(default_factory=list)
    not_compared: list[str] = field(default_factory=list)  # and why
    command: str = "SCRIPT"  # the script and its arguments, as a shell would take them

    @property
    def exit_code(self) -> int:
        if self.status == "incomplete":
            return 2
        return int(any(finding.severity == "error" for finding in self.findings))
