"""The Trainer's options, checked before anything is built."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from samestep.errors import InputError
from samestep.validation import whole

PRECISIONS = ("float32", "mixed_float16", "mixed_bfloat16", "float64")


@dataclass(frozen=True)
class Options:
    global_batch_size: int | None
    devices: int | None
    micro_batches: int
    virtual_devices: int | None
    shard_optimizer: bool
    precision: str
    loss_scale: str | float
    batch_norm: str
    jit_compile: str | bool
    seed: int
    checkpoint_every: int | None
    verify: bool

    def __post_init__(self) -> None:
        may_be_none = "global_batch_size", "devices", "virtual_devices", "checkpoint_every"
        for name in (*may_be_none, "micro_batches", "seed"):
            optional = name in may_be_none
            value = whole(name, getattr(self, name), least=int(name != "seed"), optional=optional)
            object.__setattr__(self, name, value)
        _one_of("precision", self.precision, PRECISIONS)
        _one_of("batch_norm", self.batch_norm, ("global", "local"))
        _one_of("jit_compile", self.jit_compile, ("auto", True, False))
        _one_of("shard_optimizer", self.shard_optimizer, (True, False))
        _one_of("verify", self.verify, (True, False))
        scale = self.loss_scale
        if not (isinstance(scale, int | float) and 0 < scale < math.inf):
            _one_of("loss_scale", scale, ("auto", "dynamic"), "a positive number, ")
        for name in ("micro_batches", "virtual_devices"):
            if (getattr(self, name) or 1) > (self.global_batch_size or math.inf):
                raise InputError(
                    f"{name} is {getattr(self, name)}, but a global batch has only "
                    f"{self.global_batch_size} rows to divide among them. Lower {name}."
                )
        if self.virtual_devices and self.micro_batches > 1:
            raise InputError(
                "virtual_devices already makes each device run its rows in parts. To save more "
                "memory, raise it, and leave out micro_batches."
            )

    @property
    def dtype(self) -> str:
        """Of weights, losses and gradients."""
        return "float64" if self.precision == "float64" else "float32"


def _one_of(name: str, value: Any, choices: Collection[Any], also: str = "") -> None:
    if value not in choices:
        raise InputError(f"{name} is {value!r}; choose {also}{', '.join(map(repr, choices))}.")
