"""What is known about a tensor before the graph runs: its sizes, layout and maybe its value."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from samestep.partition.shapes.sizes import UNKNOWN, Size

Dims = tuple[Size, ...]


@dataclass(frozen=True)
class Layout:
    """Where a tensor of the one-device graph is, when the graph runs on several devices.

    replicated: Every device has all of it, as it has the weights.
    once: The first device has all of it.
    split: Each slice of the batch has its own part of `axis`. That axis holds `rows` blocks of
        equal length, and the slices are dealt whole blocks. With `repeats`, it holds that many
        such runs of blocks one after the other, and a slice has its blocks of each.
    partial: Each slice has a tensor of the full shape, and the tensor is their sum.
    local: Each slice has a tensor that means something to that slice alone.
    sharded: Each replica has a piece of the flattened tensor, as `sharding.py` cuts it.
    """

    kind: Literal["replicated", "once", "split", "partial", "local", "sharded"]
    axis: int = 0
    rows: Size = 0
    repeats: int = 1

    @property
    def is_whole(self) -> bool:
        return self.kind in ("replicated", "once")

    @property
    def by_slice(self) -> bool:
        """Whether each slice has a tensor, and not each device."""
        return self.kind in ("split", "partial", "local")


REPLICATED, ONCE = Layout("replicated"), Layout("once")
PARTIAL, LOCAL, SHARDED = Layout("partial"), Layout("local"), Layout("sharded")


@dataclass(frozen=True)
class BroadcastAxes:
    """The axes over which a gradient is summed, when some depend on the sizes at run time."""

    summed: frozenset[int]  # Those that are or may be.
    result: Dims


@dataclass(frozen=True, eq=False)
class Fact:
    """A TensorList counts as a tensor whose first axis is the list."""

    dims: Dims | None  # Of the whole tensor. None if even the rank is unknown.
    layout: Layout = REPLICATED
    contents: np.ndarray | None = None  # Of a small integer tensor: an array of sizes.
    from_batch: bool = False  # Whether it is computed from the batch or from random numbers.
    empty: bool = False  # A TensorList or an Optional that holds no tensor yet.
    axes: BroadcastAxes | None = None  # In place of contents, for the axes of a gradient's sum.

    @property
    def is_known(self) -> bool:
        """Whether its value follows from constants and shapes alone."""
        return self.contents is not None and all(x is not UNKNOWN for x in self.contents.flat)

    @property
    def static_shape(self) -> tuple[int, ...] | None:
        sizes = tuple(size for size in self.dims or () if isinstance(size, int))
        return sizes if self.dims is not None and len(sizes) == len(self.dims) else None

    def integers(self) -> Any:
        """Its value as Python integers, if that is a constant."""
        if self.contents is None or any(type(x) is not int for x in self.contents.flat):
            return None
        return self.contents.tolist()
