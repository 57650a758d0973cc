"""The signatures of operations that pick entries by their indices, or add them up by those."""

from samestep.graph.nodes import Node
from samestep.partition.rules.signature import (
    Label,
    NoRule,
    Signature,
    axes,
    constant,
    dims,
    elements,
    rule,
    without,
)
from samestep.partition.shapes.facts import Fact
from samestep.partition.shapes.sizes import UNKNOWN


@rule
def count_in_each_row(_node: Node, ids: Fact, _size: Fact, weights: Fact) -> Signature:
    if len(dims(ids)) != 2:
        raise NoRule
    by_row = [0, None]
    return Signature([by_row, None, by_row if len(dims(weights)) == 2 else None], [by_row])


@rule
def gather(node: Node, table: Fact, indices: Fact, along: Fact | None = None) -> Signature:
    of_table = axes(table)
    of_indices: list[Label] = [("index", i) for i in axes(indices)]
    shared = node.attr("batch_dims", 0)
    shared += len(of_indices) if shared < 0 else 0
    axis = shared if along is None else constant(along) % len(of_table)
    of_indices[:shared] = of_table[:shared]
    result = [*of_table[:axis], *of_indices[shared:], *of_table[axis + 1 :]]
    whole = of_table if node.op == "ResourceGather" else [axis]
    return Signature([of_table, of_indices], [result], whole=whole)


@rule
def gather_nd(_node: Node, table: Fact, indices: Fact) -> Signature:
    if not isinstance(depth := dims(indices)[-1], int):
        raise NoRule
    of_table, of_indices = axes(table), [("index", i) for i in axes(indices)[:-1]]
    result = [*of_indices, *of_table[depth:]]
    return Signature([of_table, [*of_indices, None]], [result], whole=of_table[:depth])


@rule
def segments(node: Node, data: Fact, ids: Fact, count: Fact) -> Signature:
    rank, length = len(dims(ids)), UNKNOWN if count.contents is None else count.contents.item()
    labels, sizes = [None, *axes(data)[rank:]], (length, *dims(data)[rank:])
    adds = node.op == "UnsortedSegmentSum"
    return Signature([axes(data), axes(ids)], [labels], "sum" if adds else None, dims=[sizes])


@rule
def sorted_segments(_node: Node, data: Fact, *_: Fact) -> Signature:
    labels = [None, *axes(data)[1:]]
    return Signature([labels], [labels])


@rule
def scatter_nd(_node: Node, indices: Fact, updates: Fact, shape: Fact) -> Signature:
    leading, sizes = axes(indices)[:-1], tuple(elements(shape))
    given = [[*leading, None], without(axes(updates), axes(updates)[len(leading) :])]
    return Signature(given, [[None] * len(sizes)], "sum", dims=[sizes])


@rule
def scatter_into(_node: Node, tensor: Fact, indices: Fact, _updates: Fact) -> Signature:
    if not isinstance(depth := dims(indices)[-1], int):
        raise NoRule
    of_updates = [*[None] * (len(dims(indices)) - 1), *axes(tensor)[depth:]]
    return Signature([axes(tensor), None, of_updates], [axes(tensor)], whole=axes(tensor)[:depth])
