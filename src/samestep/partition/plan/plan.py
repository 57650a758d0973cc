"""The plan: a graph in which every tensor has a layout, and every change of one is a node."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from samestep.graph import printing
from samestep.graph.nodes import Function, Node, Value
from samestep.partition.placement import Placement
from samestep.partition.plan.decisions import Record
from samestep.partition.plan.estimates import Estimate
from samestep.partition.plan.stages import Schedules
from samestep.partition.shapes.sizes import Polynomial, Size, Symbol, symbols


@dataclass
class Plan:
    function: Function
    record: Record
    placement: Placement
    bounds: list[Size]  # The first row of each slice of the batch, and then the batch's size.
    # The nodes that were lowered to nothing, since each slice computes its part of their result.
    unused: set[Node] = field(default_factory=set)
    schedules: Schedules = field(default_factory=Schedules)  # Where a device has several slices.

    def estimate(self, rows: int, shapes: Sequence[Sequence[int | None]] = ()) -> Estimate:
        """The moves and the arithmetic of a call with `rows` rows, and inputs of these shapes."""
        given = dict(zip(self.function.inputs, shapes, strict=False))
        return Estimate.of(self.function, self.record, self.placement, self.unused, rows, given)

    def text(self) -> str:
        """The batch's size is called b, and other unknown sizes n1, n2 and so on."""
        names: dict[Symbol, str] = dict.fromkeys(symbols(self.record.batch), "b")

        def describe(value: Value) -> str:
            fact, text = self.record.facts[value], str(value.dtype.name)
            if fact.dims is not None:
                text += f"[{', '.join(_spelled(size, names) for size in fact.dims)}]"
            axis = f"({fact.layout.axis})" * (fact.layout.kind == "split")
            return f"{text} {fact.layout.kind}{axis}"

        def comment(node: Node) -> str:
            if node.op == "_Known":
                held = (self.record.facts[value].contents for value in node.outputs)
                flat = [size for one in held if one is not None for size in one.flat]
                return ", ".join(_spelled(size, names) for size in flat)
            is_move = node.operation.role in ("move", "exchange")
            return self.record.decisions[node].cause if is_move else ""

        return printing.text(self.function, describe, comment, hidden=self.unused)


def _spelled(size: Size, names: dict[Symbol, str]) -> str:
    if not isinstance(size, Polynomial):
        return str(size)
    terms = []
    for factors, coefficient in size.terms:
        words = [names.setdefault(symbol, f"n{len(names)}") for symbol in factors]
        terms.append("*".join([str(coefficient)] * (coefficient != 1 or not words) + words))
    return " + ".join(terms)
