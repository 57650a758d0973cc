"""Examine a machine and apply the rules. TensorFlow runs only in child processes."""

import collections
import platform
from dataclasses import dataclass, replace

from samestep.compat import versions
from samestep.doctor import child, libraries, rules
from samestep.doctor.build import MINIMUM_DRIVER, Build, read_build
from samestep.doctor.machine import Machine
from samestep.doctor.rules import Finding

IMPORT_SECONDS = 300
FULL_CHECKS = ("Equal bits", "Mixed precision", "RNN", "Step under XLA", "Export", "Scaling")
JOB_SECONDS = 600


@dataclass(frozen=True)
class Diagnosis:
    facts: dict[str, str]
    findings: list[Finding]
    gpus_seen: int | None
    """None if TensorFlow does not start."""


def examine(machine: Machine) -> Diagnosis:
    answer = child.ask(["-c", child.LIST_GPUS], machine.environment, IMPORT_SECONDS)
    build = read_build(machine)
    if build and answer.value:  # It lists a GPU only if it has opened every library.
        build = replace(build, unsearched_wheels=frozenset())
    facts = {
        "System": f"{machine.system} {platform.machine()}, Python {platform.python_version()}",
        "TensorFlow": _describe_build(build),
        "GPUs": _describe_gpus(machine),
        "Driver": _describe_driver(machine, build),
    }
    findings = list(rules.importing(answer, build))
    if build and machine.system == "Linux":
        found = [libraries.find(wanted, machine, build) for wanted in build.libraries]
        facts |= {library.wanted.file_name: _describe_library(library) for library in found}
        if machine.has_gpu:
            driver_library = libraries.find(libraries.DRIVER_LIBRARY, machine, build)
            findings += rules.driver(machine, build, driver_library)
            findings += rules.tensorflow_build(machine, build)
            findings += rules.cuda_libraries(machine, build, found if build.is_cuda else [])
            findings += rules.hidden_gpus(machine)
    elif machine.system == "Windows":
        message = "TensorFlow has not used GPUs on Windows itself since version 2.10."
        findings.append(Finding("windows", message, "Install it inside WSL 2.", "warning"))
    if answer.failure:
        return Diagnosis(facts, findings, None)
    if not any(finding.severity == "error" for finding in findings):
        findings += rules.unexplained(machine, answer)
    why = "" if machine.has_gpu or answer.value else ", because the machine has no NVIDIA GPU"
    facts["TensorFlow sees"] = f"{len(answer.value)} GPU(s){why}"
    return Diagnosis(facts, findings, len(answer.value))


def try_xla(machine: Machine, job: str = "samestep.doctor.xla_job") -> tuple[str, list[Finding]]:
    """Run the module `job`, which compiles a function. Return a summary, and any findings."""
    answer = child.ask(["-m", job], machine.environment, JOB_SECONDS)
    if answer.failure:
        return "failed", [rules.xla(machine, read_build(machine), answer)]
    return answer.value, []


def try_training(machine: Machine, job: str = "") -> tuple[str, list[Finding]]:
    """Run the module `job`, which compares one device with all. Return as `try_xla` does."""
    job = job or f"samestep.doctor.{'job' if versions.keras_is_recent() else 'script_job'}"
    answer = child.ask(["-m", job], machine.environment, JOB_SECONDS)
    if answer.failure:
        fix = (
            "If no error above explains it, check that nothing else is using the GPUs. Then try "
            "NCCL_P2P_DISABLE=1: if that ends a hang, the links between the GPUs are at fault."
        )
        return "failed", [Finding("job-fails", f"A small job failed: {answer.failure}", fix)]
    if answer.value["ok"]:
        return answer.value["summary"], []
    fix = "Report it with this output. Until it is explained, train on one device."
    return answer.value["summary"], [
        Finding("drift", "Training on one device and on all gave different weights.", fix)
    ]


def try_check(name: str, machine: Machine) -> tuple[str, list[Finding]]:
    """Run one of `FULL_CHECKS`. Return as `try_xla` does."""
    if not versions.keras_is_recent():
        return "left out, since it needs Keras 3.13 or newer", []
    answer = child.ask(["-m", "samestep.doctor.full_job", name], machine.environment, JOB_SECONDS)
    summary = f"failed: {answer.failure}" if answer.failure else answer.value["summary"]
    if not answer.failure and answer.value["ok"]:
        return summary, []
    fix = "Report it, with the file that `samestep doctor --full` writes."
    return summary, [Finding("check-fails", f"The check {name!r} did not pass: {summary}", fix)]


def _describe_build(build: Build | None) -> str:
    if build is None:
        return "not installed"
    if not build.is_cuda:
        return f"{build.version}, built without CUDA"
    return f"{build.version}, built for CUDA {build.cuda or 'of a version that it does not state'}"


def _describe_gpus(machine: Machine) -> str:
    kinds = collections.Counter(
        f"{g.name} (compute capability {g.capability})" for g in machine.gpus
    )
    listed = ", ".join(f"{count} x {kind}" for kind, count in kinds.items())
    return listed or (f"{len(machine.cards)} on the PCI bus" if machine.cards else "none found")


def _describe_driver(machine: Machine, build: Build | None) -> str:
    least = MINIMUM_DRIVER.get(build.cuda_major or 0) if build else None
    return (machine.driver or "not running") + (f" (wanted: {least} or newer)" if least else "")


def _describe_library(library: libraries.Library) -> str:
    minimum = library.wanted.minimum
    wanted = f" (wanted: {minimum} or newer)" if minimum else ""
    if not (loaded := library.loaded):
        return f"not on the library path{wanted}"
    return f"{loaded.version or 'version unknown'}{wanted}, through {loaded.through}: {loaded.path}"
