"""What is known about a tensor before the graph runs: its sizes, layout and maybe its value."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from samestep.graph.nodes import Node
from samestep.partition.sizes import UNKNOWN, Size

Dims = tuple[Size, ...]


@dataclass(frozen=True)
class Layout:
    """Where a tensor of the one-device graph is, when the graph runs on several devices.

    replicated: Every device has all of it, as it has the weights.
    once: The first device has all of it.
    split: Each slice of the batch has its own part of `axis`. That axis holds `rows` blocks of
        equal length, and the slices are dealt whole blocks.
    partial: Each slice has a tensor of the full shape, and the tensor is their sum.
    local: Each slice has a tensor that means something to that slice alone.
    sharded: Each replica has a piece of the flattened tensor, as `sharding.py` cuts it.
    """

    kind: Literal["replicated", "once", "split", "partial", "local", "sharded"]
    axis: int = 0
    rows: Size = None

    @property
    def is_whole(self) -> bool:
        return self.kind in ("replicated", "once")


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
    contents: Any = None  # Of small integer tensors: an array of sizes, or BroadcastAxes.
    from_batch: bool = False  # Whether it is computed from the batch or from random numbers.
    empty: bool = False  # A TensorList or an Optional that holds no tensor yet.

    @property
    def is_known(self) -> bool:
        """Whether its value follows from constants and shapes alone."""
        contents = self.contents
        return isinstance(contents, np.ndarray) and all(x is not UNKNOWN for x in contents.flat)

    def integers(self) -> Any:
        """Its value as Python integers, if that is a constant."""
        contents = self.contents
        constant = isinstance(contents, np.ndarray) and all(type(x) is int for x in contents.flat)
        return contents.tolist() if constant else None


class CannotSplit(Exception):
    """The graph has to run on one device. The message says why, as the end of a sentence."""

    def __init__(self, reason: str, node: Node | None = None) -> None:
        super().__init__(reason)
        self.operation = node and node.source
