"""The Trainer's options, checked before anything is built."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from samestep.errors import InputError
from samestep.partition.placement import Resources
from samestep.validation import whole

PRECISIONS = ("float32", "mixed_float16", "mixed_bfloat16", "float64")


@dataclass(frozen=True)
class Options:
    global_batch_size: int | None
    resources: Resources
    precision: str
    loss_scale: str | float
    batch_norm: str
    jit_compile: str | bool
    seed: int
    checkpoint_every: int | None
    verify: bool

    def __post_init__(self) -> None:
        for name in ("global_batch_size", "checkpoint_every", "seed"):
            value = whole(
                name, getattr(self, name), least=int(name != "seed"), optional=name != "seed"
            )
            object.__setattr__(self, name, value)
        _one_of("precision", self.precision, PRECISIONS)
        _one_of("batch_norm", self.batch_norm, ("global", "local"))
        _one_of("jit_compile", self.jit_compile, ("auto", True, False))
        _one_of("verify", self.verify, (True, False))
        scale = self.loss_scale
        if not (isinstance(scale, int | float) and 0 < scale < math.inf):
            _one_of("loss_scale", scale, ("auto", "dynamic"), "a positive number, ")
        for name in ("micro_batches", "virtual_devices"):
            if (count := getattr(self.resources, name) or 1) > (self.global_batch_size or math.inf):
                raise InputError(
                    f"{name} is {count}, but a global batch has only "
                    f"{self.global_batch_size} rows to divide among them. Lower {name}."
                )

    @property
    def dtype(self) -> str:
        """Of weights, losses and gradients."""
        return "float64" if self.precision == "float64" else "float32"


def _one_of(name: str, value: Any, choices: Collection[Any], also: str = "") -> None:
    if value not in choices:
        raise InputError(f"{name} is {value!r}; choose {also}{', '.join(map(repr, choices))}.")
