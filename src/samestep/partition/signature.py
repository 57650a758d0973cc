"""How an operation treats the axes of its tensors, in the notation of `einsum`."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from samestep.graph.nodes import Node
from samestep.partition.facts import Dims, Fact

Labels = Sequence[Hashable | None]  # One for each axis. An axis with None is never split.


@dataclass
class Signature:
    """Axes that share a label can be split alike, and the operation then run on each part.

    A matrix product is `Signature(["ik", "kj"], ["ij"], combine="sum")`.
    """

    inputs: Sequence[Labels | None]  # Inputs past the end, and those with None, are needed whole.
    outputs: Sequence[Labels | None]  # An output with None means something to one slice alone.
    # What gives an output that lacks the label: the "sum" of the parts' results, their "mean", or
    # the same reduction of them "again". With None, such a label cannot be split.
    combine: str | None = None
    whole: Sequence[Hashable] = ()  # Labels that only say that sizes are equal.
    shapes: dict[int, Labels] = field(default_factory=dict)  # Inputs that hold the axes' sizes.
    dims: Sequence[Dims | None] | None = None  # The outputs' sizes, where labels do not give them.
    broadcasts: bool = False  # Whether an axis of size 1 may meet a longer one.
    rows_input: int | None = None  # In a costly operation, the input whose first axis is the batch.
    attrs: dict[str, Any] = field(default_factory=dict)  # To change in the operation.


class NoRule(Exception):
    """A rule needs a rank or a constant that is not known."""


Rule = Callable[..., Signature]  # Called with the node, and then a Fact for each input.
RULES: dict[str, Rule] = {}


def rule(ops: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops.split(), function))
        return function

    return register


def signature_of(node: Node, facts: Sequence[Fact]) -> Signature | None:
    try:
        return RULES[node.op](node, *facts) if node.op in RULES else None
    except NoRule:
        return None


def dims(fact: Fact) -> Dims:
    if fact.dims is None:
        raise NoRule
    return fact.dims


def axes(fact: Fact) -> list[Any]:
    """A label for each axis: its number."""
    return list(range(len(dims(fact))))


def constant(fact: Fact) -> Any:
    if (value := fact.integers()) is None:
        raise NoRule
    return value


def axis_numbers(fact: Fact, rank: int) -> list[int]:
    """The axes that a constant names, counted from the front."""
    value = constant(fact)
    return [axis % rank for axis in (value if isinstance(value, list) else [value])] if rank else []


def without(labels: Labels, removed: Sequence[Any]) -> list[Any]:
    """The labels, with None in place of some."""
    return [None if label in removed else label for label in labels]
