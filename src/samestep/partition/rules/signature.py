"""How an operation treats the axes of its tensors, in the notation of `einsum`."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any, Literal

from samestep.graph.nodes import Node
from samestep.partition.shapes.contents import entries
from samestep.partition.shapes.facts import Dims, Fact
from samestep.partition.shapes.sizes import Size, same

Label = Hashable | None  # An axis with None is never split.
Labels = Sequence[Label]  # One for each axis.


@dataclass
class Signature:
    """Axes that share a label can be split alike, and the operation then run on each part.

    A matrix product is `Signature(["ik", "kj"], ["ij"], combine="sum")`.
    """

    inputs: Sequence[Labels | None]  # Inputs past the end, and those with None, are needed whole.
    outputs: Sequence[Labels | None]  # An output with None means something to one slice alone.
    # What gives an output that lacks the label: the "sum" of the parts' results, their "mean", or
    # the same reduction of them "again". With None, such a label cannot be split.
    combine: Literal["sum", "mean", "again"] | None = None
    whole: Sequence[Hashable] = ()  # Labels that only say that sizes are equal.
    shapes: Mapping[int, Labels] = field(default_factory=dict)  # Inputs that hold axes' sizes.
    dims: Sequence[Dims | None] | None = None  # The outputs' sizes, where labels do not give them.
    broadcasts: bool = False  # Whether size 1 may meet a longer axis, under a negative label.
    repeats: Fraction | int = 1  # By this it multiplies the `Layout.repeats` of the split axis.
    attrs: Mapping[str, object] = field(default_factory=dict)  # To change in the operation.


class NoRule(Exception):
    """A rule needs a rank or a constant that is not known."""


Rule = Callable[..., Signature]  # Called with the node, and then a Fact for each input.
RULES: dict[str, Rule] = {}


def rule(function: Rule) -> Rule:
    """Let the table of operations name this function."""
    RULES[function.__name__] = function
    return function


def signature_of(node: Node, facts: Sequence[Fact]) -> Signature | None:
    if (named := node.operation.axes) is None:
        return None
    try:
        return RULES[named](node, *facts) if named in RULES else from_text(named, facts)
    except NoRule:
        return None
    except (IndexError, ZeroDivisionError):  # An axis does not exist, which TensorFlow will report.
        return None


def from_text(text: str, facts: Sequence[Fact]) -> Signature:
    """The notation is that of the table of operations."""
    before, after = (side.split(",") for side in text.split("->"))
    inputs: list[Labels | None] = []
    shapes, sizes, most = {}, None, 0
    for i, (term, fact) in enumerate(zip(before, facts, strict=False)):
        labels = _letters(term)
        if term[0] in "*~":
            if (count := len(dims(fact)) - len(labels)) < 0:
                raise NoRule
            front = from_the_end(dims(fact)[:count]) if term[0] == "~" else range(-count, 0)
            labels, most = [*front, *labels], max(most, count)
        elif term[0] == "#":
            shapes[i] = labels
            if fact.contents is not None and fact.contents.shape == (len(labels),):
                sizes = [tuple(fact.contents)]
        elif term != "." and fact.dims is not None and len(fact.dims) != len(labels):
            raise NoRule
        inputs.append(None if term[0] in ".#" else labels)
    outputs = [[*range(-most * (term[:1] in ("*", "~")), 0), *_letters(term)] for term in after]
    whole = [letter for letter in text if letter.isupper()]
    return Signature(inputs, outputs, "sum", whole, shapes, sizes, broadcasts="~" in text)


def _letters(term: str) -> list[Label]:
    return [None if letter == "_" else letter for letter in term.lstrip("*~#")]


def from_the_end(sizes: Sequence[Size]) -> list[Label]:
    """Labels as broadcasting aligns axes."""
    return [None if same(size, 1) else i - len(sizes) for i, size in enumerate(sizes)]


def dims(fact: Fact) -> Dims:
    if fact.dims is None:
        raise NoRule
    return fact.dims


def axes(fact: Fact) -> list[Label]:
    """A label for each axis: its number."""
    return list(range(len(dims(fact))))


def elements(vector: Fact) -> list[Size]:
    if (found := entries(vector)) is None:
        raise NoRule
    return found


def constant(fact: Fact) -> Any:
    if (value := fact.integers()) is None:
        raise NoRule
    return value


def axis_numbers(fact: Fact, rank: int) -> list[int]:
    """The axes that a constant names, counted from the front."""
    value = constant(fact)
    named = value if isinstance(value, list) else [value]
    if any(not -rank <= axis < rank for axis in named):
        raise NoRule
    return [axis % rank for axis in named]


def without(labels: Labels, removed: Labels) -> list[Label]:
    """The labels, with None in place of some."""
    return [None if label in removed else label for label in labels]
