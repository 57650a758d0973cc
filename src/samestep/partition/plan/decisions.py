"""What the planner decides for each node, and the record that it fills in."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from samestep.graph.nodes import Function, Node, Value
from samestep.partition.rules.signature import Label, Signature
from samestep.partition.shapes.facts import Fact, Layout
from samestep.partition.shapes.sizes import Polynomial, Size, is_multiple, symbols


class Check(NamedTuple):
    """Sizes that the whole operation would compare, and that its slices cannot."""

    size: Size | tuple[Value, int]  # Or else an entry of a shape that is not known.
    wanted: Size
    also: int | None = None  # What else will do: 1, which is broadcast, or -1 in a shape.


@dataclass
class Decision:
    """How a node runs: on each device, once, or on each slice of the batch."""

    runs: Layout
    needs: Sequence[Layout | None]  # How it takes each input. None: only the input's shape is used.
    signature: Signature | None = None
    label: Label = None  # Of the axis that is split.
    size: Size = 0  # Of that axis. For a cut, the size that its input is taken to have.
    checks: Sequence[Check] = ()
    cause: str = ""  # Why it runs whole. For a move, why it is made.
    same_as: Value | None = None  # It changes nothing, and its output is this input.
    left_out: bool = False  # Its result follows from constants and shapes.
    branch: int | None = None  # The branch of an If whose condition is known.
    shared: bool = False  # All devices run this loop or branch together, as they meet in it.
    reduction: Node | None = None  # For a move that ends a reduction, the node that began it.
    to_host: bool = False  # For a gather, that only the caller wants the rows.


@dataclass
class Record:
    """`batch` is the number of rows in the inputs, and is at least the number of `slices`."""

    slices: int
    batch: Size
    facts: dict[Value, Fact]  # Starts with those of the function's inputs.
    decisions: dict[Node, Decision] = field(default_factory=dict)
    home: dict[Value, Function] = field(default_factory=dict)  # In which each value is defined.
    arguments: set[Value] = field(default_factory=set)  # Those that come whole from the host.
    given_by_device: set[Value] = field(
        default_factory=set
    )  # Each device has all its rows of them.
    in_each_slice: set[Node] = field(
        default_factory=set
    )  # Work on weights that each slice repeats.
    # The sizes of the batches that the function reads by itself. Each has a row for every slice.
    inner_batches: list[Size] = field(default_factory=list)
    # Other sizes that are dealt out, such as that of picked rows. A slice of one may be empty.
    dealt: list[Size] = field(default_factory=list)

    def exceeds_one(self, size: Size) -> bool:
        if isinstance(size, int):
            return size > 1
        return self.slices > 1 and self.batch_in(size) is not None

    def batch_in(self, size: Size) -> Size | None:
        """The size of the batch of which this size is a multiple."""
        return _divisor(size, (*self.inner_batches, self.batch))

    def dealt_in(self, size: Size) -> Size | None:
        return _divisor(size, self.dealt) if isinstance(size, Polynomial) else None

    def homes_of(self, size: Size) -> set[Function]:
        """The functions outside which a size means nothing."""
        return {self.home[symbol.value] for symbol in symbols(size) if symbol.value is not None}


def _divisor(size: Size, candidates: Sequence[Size]) -> Size | None:
    return next((rows for rows in candidates if size != 0 and is_multiple(size, rows)), None)
