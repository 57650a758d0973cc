"""Builds a stand-in for NVIDIA's libraries, in which TensorFlow sees four GPUs. See README.md."""

import contextlib
import ctypes
import os
import re
import subprocess
import sysconfig
from pathlib import Path

_SITE = Path(sysconfig.get_path("purelib"))
_INCLUDE = _SITE / "tensorflow/include"
_HEADERS = ["third_party/gpus/cuda/include", "third_party/gpus/cudnn/include"]
_HEADERS += ["third_party/gpus/cuda/nvml/include", "external/cuda_nccl/include"]
_HEADERS += ["third_party/gpus/cuda/libcudacxx/include"]
_NVCC = _SITE / "nvidia/cuda_nvcc"
_LIBRARY = "libstand-in.so"
_NAMES = ["cuda.so.1", "cudart.so.12", "cublas.so.12", "cublasLt.so.12", "cudnn.so.9"]
_NAMES += ["cufft.so.11", "curand.so.10", "cusolver.so.11", "cusparse.so.12", "nvidia-ml.so.1"]
_COUNTS = ["contexts", "allocated_bytes", "launches", "rnn_launches"]
_COUNTS += ["bytes_from_host", "bytes_to_host", "copies_to_host", "bytes_from_gpus"]
_COUNTS += ["nccl_calls", "nccl_bytes"]
GPUS, MEMORY_BYTES = 4, 4096 << 20


def what_is_missing():
    """Why the stand-in cannot be built here, or None."""
    needed = {
        "a C compiler": any(Path(folder, "cc").exists() for folder in os.get_exec_path()),
        "TensorFlow's wheel for CUDA": all((_INCLUDE / folder).is_dir() for folder in _HEADERS),
        "nvidia-cuda-nvcc-cu12": (_NVCC / "bin/ptxas").exists(),
    }
    return next((name for name, is_there in needed.items() if not is_there), None)


def build(folder):
    """Every function that TensorFlow may call and the C files lack does nothing, and succeeds."""
    lists = [path for path in (_INCLUDE / "xla/tsl/cuda").glob("*.inc") if path.stem != "cupti"]
    names = {name for path in lists for name in re.findall(r'"(\w+)"', path.read_text())}
    weak = [f'long {name}() __attribute__((weak, alias("succeed")));' for name in sorted(names)]
    (folder / "others.c").write_text("\n".join(["static long succeed() { return 0; }", *weak]))
    sources = [*Path(__file__).parent.glob("*.c"), folder / "others.c"]
    options = ["-shared", "-fPIC", "-Wl,-Bsymbolic", "-Wno-deprecated-declarations"]
    options += [f"-isystem{_INCLUDE / headers}" for headers in _HEADERS]
    subprocess.run(["cc", *options, *sources, "-o", folder / _LIBRARY], check=True)
    for name in _NAMES:
        (folder / f"lib{name}").symlink_to(_LIBRARY)
    (folder / "nccl").mkdir()
    (folder / "nccl/libnccl.so.2").symlink_to(folder / _LIBRARY)


def environment(folder, *, nccl=True):
    """The variables for a process that is to use the stand-in which `build` left in `folder`."""
    xla = [f"cuda_data_dir={_NVCC}", "autotune_level=0", "enable_command_buffer="]
    xla += ["enable_triton_gemm=false"]
    return {
        "LD_LIBRARY_PATH": f"{folder}:{folder}/nccl" if nccl else str(folder),
        "PATH": f"{_NVCC / 'bin'}:{os.environ['PATH']}",
        "XLA_FLAGS": " ".join(f"--xla_gpu_{flag}" for flag in xla),
        "SAMESTEP_VERIFY": "0",  # It compares numbers.
        "TF_CUDNN_USE_AUTOTUNE": "0",
        # New memory for each tensor, so that a kernel's result is zeros, and not what lay there.
        "TF_GPU_ALLOCATOR": "cuda_malloc",
    }


def counts():
    """In a process that uses the stand-in: each count so far, as a list with a number a GPU."""
    table = (ctypes.c_int64 * len(_COUNTS) * GPUS).in_dll(ctypes.CDLL("libcuda.so.1"), "counts")
    return {name: [row[i] for row in table] for i, name in enumerate(_COUNTS)}


@contextlib.contextmanager
def counting():
    """Gives a dict, which afterwards holds what the block has added to each count."""
    before, added = counts(), {}
    yield added
    for name, after in counts().items():
        added[name] = [b - a for a, b in zip(before[name], after, strict=True)]
