"""`samestep doctor`."""

import dataclasses
import functools
import json
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from samestep.cli import console
from samestep.storage import files

_REPORT = Path("samestep-doctor.json")


def register(app: typer.Typer) -> None:
    app.command()(doctor)


def doctor(
    verify: Annotated[
        bool,
        typer.Option(help="Also test XLA, and train a small model on one device and on all."),
    ] = True,
    full: Annotated[
        bool,
        typer.Option(
            "--full",
            help="Also test equal bits, mixed precision, an RNN, an export and the scaling, which "
            "takes a few minutes, and write samestep-doctor.json to attach to a bug report.",
        ),
    ] = False,
    output: console.FormatOption = console.Format.text,
) -> None:
    """Explain why TensorFlow does or does not see the GPUs, and test that it can use them."""
    from samestep.doctor.examine import FULL_CHECKS, examine, try_check, try_training, try_xla
    from samestep.doctor.machine import Machine
    from samestep.doctor.rules import Finding

    def show(facts: dict[str, str], findings: list[Finding]) -> None:
        if output == "text":
            lines = [f"{name:<18} {value}" for name, value in facts.items()]
            for finding in findings:
                lines += ["", f"{finding.severity} [{finding.code}]: {finding.message}"]
                lines.append(textwrap.indent(finding.fix, "    "))
            typer.echo("\n".join(lines))

    machine = Machine()
    diagnosis = examine(machine)
    facts, findings = dict(diagnosis.facts), list(diagnosis.findings)
    show(facts, findings)
    if (verify or full) and diagnosis.gpus_seen is not None:
        checks: list[tuple[str, str, Callable[[Machine], tuple[str, list[Finding]]]]] = [
            ("XLA", "Compiling a small function with XLA", try_xla),
            ("Verify", "Training a small model on one device and on all", try_training),
        ]
        for name in FULL_CHECKS if full else ():
            checks.append((name, f"Testing: {name}", functools.partial(try_check, name)))
        for name, doing, attempt in checks:
            typer.echo(f"\n{doing}...", err=True)
            facts[name], more = attempt(machine)
            findings += more
            show({name: facts[name]}, more)
    listed = [dataclasses.asdict(finding) for finding in findings]
    report = json.dumps(
        {"facts": facts, "gpus_seen": diagnosis.gpus_seen, "findings": listed}, indent=1
    )
    if output == "json":
        typer.echo(report)
    if full:
        files.write_text(_REPORT, report + "\n")
        typer.echo(f"\nWrote {_REPORT}.", err=True)
    raise typer.Exit(int(any(finding.severity == "error" for finding in findings)))
