"""Which compilers and optimizations a run uses.

The choice follows the device and the run's length, never a timing, so that workers agree and a
resumed run repeats the unbroken one to the last bit.
"""

import contextlib
import gc
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import tensorflow as tf

from samestep.compat import runtime
from samestep.partition.placement import Placement

_STEPS_WORTH_COMPILING = 200

# Each of these is by whether the devices are GPUs.
# On a CPU, Grappler takes seconds over a large graph, whose steps it does not shorten.
_WORTH_OPTIMIZING = {True: math.inf, False: 500}
# A GPU's all-reduces can run beside the backward pass. A CPU's cannot.
_BUCKET_BYTES = {True: 25 << 20, False: math.inf}
_SPARSE_BYTES = {True: 32 << 20, False: 4 << 20}


@dataclass(frozen=True)
class Tuning:
    xla: Literal["always", "as traced", "never"]
    grappler_up_to: float  # The most operations in a step that Grappler is run on.
    bucket_bytes: float  # Gradients are all-reduced in buckets of about this size.
    sparse_bytes: float  # Of an embedding this large, only the rows that were used are summed.


def choose(
    placement: Placement,
    *,
    jit_compile: bool | str = "as traced",
    steps: float = math.inf,
    float64: bool = False,
) -> Tuning:
    """Compiling and optimizing cost seconds, so they are left to runs that earn them back."""
    on_gpus, long = placement.mesh.on_gpus, steps >= _STEPS_WORTH_COMPILING and not float64
    xla: Literal["always", "as traced", "never"] = "never" if jit_compile is False else "as traced"
    if jit_compile is True or (jit_compile == "auto" and long and on_gpus):
        xla = "always"
    # Float64 is for exact comparisons, so its rounding must not depend on a run's length.
    size = (
        math.inf
        if float64 or jit_compile is True
        else _WORTH_OPTIMIZING[on_gpus] * long
        if long
        else 0
    )
    if placement.virtual:  # Both would regroup sums, in ways that depend on the number of devices.
        xla, size = "never", 0
    return Tuning(xla, size, _BUCKET_BYTES[on_gpus], _SPARSE_BYTES[on_gpus])


def graph_settings(*, optimize: bool) -> tf.compat.v1.ConfigProto:
    """Grappler takes most of a first call's time, so it runs once or not at all."""
    config = runtime.session_config()
    options = config.graph_options.rewrite_options
    options.meta_optimizer_iterations, options.disable_tfg_optimizer = options.ONE, True
    # It regroups sums by what it knows of each replica, whose weights would then round apart.
    options.arithmetic_optimization = options.OFF
    options.disable_meta_optimizer |= not optimize
    config.allow_soft_placement = True  # Strings and lookup tables have no GPU kernels.
    return config


@contextlib.contextmanager
def no_garbage_collection() -> Iterator[None]:
    """Tracing makes so many objects that Python would search for cycles again and again."""
    with contextlib.ExitStack() as undo:
        if gc.isenabled():
            gc.disable()
            undo.callback(gc.enable)
        yield
