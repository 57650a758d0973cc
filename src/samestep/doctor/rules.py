"""The doctor's rules. Each looks at the machine, and yields what is wrong and how to fix it."""

import os
import re
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from samestep.cluster import nvidia
from samestep.doctor import nvidia_smi
from samestep.doctor.build import MINIMUM_DRIVER, Build
from samestep.doctor.child import Answer
from samestep.doctor.libraries import Copy, Library
from samestep.doctor.machine import Machine, numbers

_PIP = f"{shlex.quote(sys.executable)} -m pip install"
# cuDNN 9.11 dropped the Maxwell, Pascal and Volta GPUs, which came before Turing.
_CUDNN_FOR_TURING, _TURING = (9, 11), (7, 5)
_XLA_FILES = ("bin/ptxas", "nvvm/libdevice/libdevice.10.bc")


@dataclass(frozen=True)
class Finding:
    code: str
    message: str
    fix: str
    severity: Literal["error", "warning"] = "error"


def importing(answer: Answer, build: Build | None) -> Iterator[Finding]:
    cause = answer.failure
    if not cause:
        return
    requirement = (
        f"tensorflow=={build.version}" if build and numbers(build.version) else "tensorflow"
    )
    if "SIGILL" in cause:
        fix = (
            "TensorFlow's wheels need a CPU with AVX. In a virtual machine, pass the host's CPU "
            "through; else try conda-forge's build: conda install -c conda-forge tensorflow"
        )
    elif "GLIBCXX" in cause or "CXXABI" in cause:
        fix = "conda install -c conda-forge libstdcxx-ng\n" + _export(["$CONDA_PREFIX/lib"])
    elif "no answer" in cause:
        fix = "See whether nvidia-smi hangs too. If it does, the driver needs a reboot."
    else:
        fix = f"{_PIP} {'--force-reinstall ' if build else ''}{shlex.quote(requirement)}"
    yield Finding("import-fails", f"TensorFlow does not start: {cause}", fix)


def driver(machine: Machine, build: Build, library: Library) -> Iterator[Finding]:
    if machine.is_container and not (machine.is_wsl or (machine.root / "dev/nvidiactl").exists()):
        yield Finding(
            "container-without-gpus",
            "The host has an NVIDIA GPU, but this container was started without it.",
            "Start it with `docker run --gpus all`, or `apptainer run --nv`.",
        )
        return
    if not machine.driver:
        holder = next((f", and {card} holds it" for card in machine.cards if card), "")
        yield Finding(
            "no-driver",
            f"There is an NVIDIA GPU, but NVIDIA's driver is not running{holder}.",
            f"This needs root. Have driver {_least_driver(build) or 'support'} or newer "
            "installed, and reboot.",
        )
        return
    control = machine.root / "dev/nvidiactl"
    if control.exists() and not os.access(control, os.R_OK | os.W_OK):
        yield Finding(
            "no-permission",
            f"This user may not open {control}.",
            "On a cluster, ask the scheduler for a GPU. Else ask to join the group that owns it.",
        )
    yield from _driver_library(machine, build, library)


def _driver_library(machine: Machine, build: Build, library: Library) -> Iterator[Finding]:
    loaded, running = library.loaded, machine.driver or ""
    if loaded is None:
        folders = [copy.path.parent for copy in library.copies[:1]]
        yield Finding(
            "no-driver-library",
            "The driver runs, but its libcuda.so.1 is not on the library path.",
            _export(folders) if folders else "Have the driver's compute libraries installed.",
        )
        return
    if "stubs" in loaded.path.resolve().parts:
        message = f"{loaded.path} is a stub for linking, and hides the driver's own library."
        yield Finding("stub-driver", message, _drop(loaded))
        return
    # A forward-compatibility package is a newer library over an older module, on purpose.
    is_compat = any("compat" in part for part in loaded.path.resolve().parts[-3:])
    usable = loaded.version if is_compat and loaded.version else running
    if loaded.version and numbers(loaded.version) < numbers(running) and is_compat:
        message = (
            f"{loaded.path} is for driver {loaded.version}, older than the {running} that runs."
        )
        yield Finding("driver-mismatch", message, _drop(loaded))
    elif loaded.version not in (None, running) and not (is_compat or machine.is_wsl):
        yield Finding(
            "driver-mismatch",
            f"Driver {running} is running, but {loaded.path} is from {loaded.version}.",
            _drop(loaded)
            if loaded.through == "LD_LIBRARY_PATH"
            else "The driver was upgraded while it ran. Reboot.",
        )
    elif (least := _least_driver(build)) and numbers(usable) < numbers(least):
        yield Finding(
            "old-driver",
            f"Driver {running} is too old for CUDA {build.cuda_major}, which needs {least}.",
            "On a data-centre GPU, NVIDIA's forward-compatibility library needs no root:\n"
            f"conda install -c conda-forge 'cuda-compat={build.cuda_major}'\n"
            f"{_export(['$CONDA_PREFIX/cuda-compat'])}\n"
            "On any other, have the driver upgraded.",
        )


def tensorflow_build(machine: Machine, build: Build) -> Iterator[Finding]:
    if not build.is_cuda:
        yield Finding(
            "cpu-build",
            f"TensorFlow {build.version} in {build.site} was built without CUDA.",
            f"{_PIP.replace(' install', ' uninstall')} tensorflow tensorflow-cpu\n{_wheels(build)}",
        )
    elif old := _older_than(build.least_capability, machine):
        yield Finding(
            "old-gpu",
            f"{old.name} has compute capability {old.capability}, and this TensorFlow needs "
            "{}.{} or more.".format(*build.least_capability),
            "Leave it out with CUDA_VISIBLE_DEVICES, or build TensorFlow for it.",
        )


def _older_than(capability: tuple[int, int], machine: Machine) -> nvidia_smi.Gpu | None:
    return next((g for g in machine.visible_gpus if () < numbers(g.capability) < capability), None)


def cuda_libraries(machine: Machine, build: Build, libraries: list[Library]) -> Iterator[Finding]:
    missing = [library for library in libraries if not library.loaded]
    if len(machine.gpus or machine.cards) < 2:
        missing = [library for library in missing if library.wanted.name != "nccl"]
    spare = {m.wanted.file_name: next(filter(m.suits, m.copies), None) for m in missing}
    if off_path := {name: copy.path.parent for name, copy in spare.items() if copy}:
        yield Finding(
            "library-off-path",
            f"Installed, but not where TensorFlow looks: {', '.join(off_path)}.",
            _export(list(dict.fromkeys(off_path.values()))),
        )
    if absent := [library for library in missing if not spare[library.wanted.file_name]]:
        others = [str(library.other_majors[0]) for library in absent if library.other_majors]
        yield Finding(
            "library-missing",
            f"Not found: {', '.join(library.wanted.file_name for library in absent)}."
            + (
                f" Another major version, such as {others[0]}, does not work in its place."
                if others
                else ""
            ),
            _install(machine, build),
        )
    for library in libraries:
        if library.loaded:
            yield from _loaded_library(machine, build, library, library.loaded)


def _loaded_library(
    machine: Machine, build: Build, library: Library, loaded: Copy
) -> Iterator[Finding]:
    if not library.suits(loaded):
        better = next(filter(library.suits, library.copies), None)
        if loaded.through == "LD_LIBRARY_PATH":
            fix = _drop(loaded) + (
                "" if better and better.through else f"\n{_install(machine, build)}"
            )
        else:
            fix = _export([better.path.parent]) if better else _install(machine, build)
        yield Finding(
            "old-library",
            f"{loaded.path} is version {loaded.version}, and TensorFlow wants "
            f"{library.wanted.minimum} or newer."
            + (f" It is loaded instead of {better.path}." if better else ""),
            fix,
            # TensorFlow refuses a cuDNN older than its own. The others may well work.
            "error" if library.wanted.name == "cudnn" else "warning",
        )
    elif (
        library.wanted.name == "cudnn"
        and numbers(loaded.version or "") >= _CUDNN_FOR_TURING
        and (old := _older_than(_TURING, machine))
    ):
        drop = f"{_drop(loaded)}\n" if loaded.through == "LD_LIBRARY_PATH" else ""
        yield Finding(
            "new-cudnn",
            f"{loaded.path} is version {loaded.version}. From 9.11, cuDNN needs compute capability "
            f"7.5, and {old.name} has {old.capability}, so convolutions and RNNs will fail.",
            drop + _install(machine, build),
        )
    elif error := machine.load_error(loaded.path):
        fix = _drop(loaded) if loaded.through == "LD_LIBRARY_PATH" else _install(machine, build)
        yield Finding("library-broken", f"{loaded.path} does not load: {error}", fix)


def hidden_gpus(machine: Machine) -> Iterator[Finding]:
    setting = machine.environment.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return
    count = len(machine.gpus or machine.cards)
    shown = expected_gpus(machine)
    if shown < count:
        in_slurm = "SLURM_JOB_ID" in machine.environment
        yield Finding(
            "hidden-gpus",
            f"CUDA_VISIBLE_DEVICES={setting!r} shows {shown} of the {count} GPU(s).",
            "Ask Slurm for more, as with --gres=gpu:2."
            if in_slurm
            else "unset CUDA_VISIBLE_DEVICES",
            "warning" if shown else "error",
        )


def unexplained(machine: Machine, answer: Answer) -> Iterator[Finding]:
    """Report GPUs that TensorFlow does not see, when no other rule has found out why."""
    if len(answer.value) < (expected := expected_gpus(machine)):
        said = re.findall(r"^[EW]\d.*?\] (.*(?:cuda|gpu).*)", answer.log, re.M | re.I)
        yield Finding(
            "unexplained",
            f"TensorFlow sees {len(answer.value)} of {expected} GPU(s), though the driver and the "
            "libraries look right." + "".join(f" It says: {line[:300]}" for line in said[:1]),
            "Run `TF_CPP_MAX_VLOG_LEVEL=1 python -c 'import tensorflow as tf; "
            "tf.config.list_physical_devices()'` to see each library as it is opened.",
        )


def xla(machine: Machine, build: Build | None, answer: Answer) -> Finding:
    """Why a function could not be compiled, and where the files that XLA needs can be had."""
    said = re.findall(r"^.*(?:libdevice|ptxas).*", answer.log, re.M | re.I)
    message = f"XLA cannot compile a small function: {answer.failure}"
    if not said:
        return Finding("xla-fails", message, "Until that is explained, pass jit_compile=False.")
    roots = [site / "nvidia/cuda_nvcc" for site in machine.python_path]
    roots += [
        Path(folder)
        for name in ("CONDA_PREFIX", "CUDA_HOME")
        if (folder := machine.environment.get(name))
    ]
    roots += [*sorted(machine.root.glob("usr/local/cuda*")), machine.root / "usr/lib/cuda"]
    complete = (root for root in roots if all((root / file).exists() for file in _XLA_FILES))
    if root := next(complete, None):
        fix = f"export XLA_FLAGS={shlex.quote(f'--xla_gpu_cuda_data_dir={root}')}"
    else:
        major = (build and build.cuda_major) or 12
        fix = (
            f"{_PIP} nvidia-cuda-nvcc-cu{major}\nor, in a conda environment:\n"
            f"conda install -c conda-forge 'cuda-version={major}' cuda-nvcc\n"
            "export XLA_FLAGS=--xla_gpu_cuda_data_dir=$CONDA_PREFIX"
        )
    return Finding(
        "xla-fails", f"{message} It needs ptxas and libdevice, and says: {said[0][:300]}", fix
    )


def expected_gpus(machine: Machine) -> int:
    count = len(machine.gpus or machine.cards)
    if (setting := machine.environment.get("CUDA_VISIBLE_DEVICES")) is None:
        return count
    entries = nvidia.visible(setting)
    past_the_end = (n for n, entry in enumerate(entries) if entry.isdigit() and int(entry) >= count)
    return next(past_the_end, len(entries))


def _least_driver(build: Build) -> str | None:
    return MINIMUM_DRIVER.get(build.cuda_major or 0)


def _wheels(build: Build) -> str:
    pin = f"=={build.version}" if numbers(build.version) else ""
    return f"{_PIP} 'tensorflow[and-cuda]{pin}'"


def _install(machine: Machine, build: Build) -> str:
    cudnn = next(wanted for wanted in build.libraries if wanted.name == "cudnn")
    major = numbers(cudnn.file_name)[0]
    least = ".".join(map(str, numbers(cudnn.minimum or str(major))[:2]))
    limit, pin = str(major + 1), ""
    if major == _CUDNN_FOR_TURING[0] and _older_than(_TURING, machine):
        limit = "{}.{}".format(*_CUDNN_FOR_TURING)
        pin = f" 'nvidia-cudnn-cu{build.cuda_major}<{limit}'"
    return (
        f"{_wheels(build)}{pin}\n"
        "or, in a conda environment:\n"
        f"conda install -c conda-forge 'cuda-version={build.cuda_major}' cuda-libraries "
        f"'cudnn>={least},<{limit}' nccl\n{_export(['$CONDA_PREFIX/lib'])}"
    )


def _export(folders: list[Path] | list[str]) -> str:
    quoted = (shlex.quote(str(f)) if isinstance(f, Path) else f for f in folders)
    # An empty entry would put the current folder on the path.
    return f"export LD_LIBRARY_PATH={':'.join(quoted)}${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"


def _drop(copy: Copy) -> str:
    if copy.through == "LD_LIBRARY_PATH":
        return f"Take {copy.path.parent} out of LD_LIBRARY_PATH."
    return "Put the folder of the driver's own libcuda.so.1 first in LD_LIBRARY_PATH."
