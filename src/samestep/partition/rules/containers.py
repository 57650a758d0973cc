"""The signatures of TensorLists and Optionals, which hold what loops and branches keep."""

from samestep.graph.nodes import Node
from samestep.partition.rules.signature import (
    Label,
    Labels,
    NoRule,
    Signature,
    axes,
    rule,
)
from samestep.partition.shapes.facts import Fact


def _held(container: Fact) -> list[Label]:
    if container.empty:
        raise NoRule
    return axes(container)


def _item_shape(position: int, shape: Fact, labels: list[Label]) -> dict[int, Labels]:
    """The argument `element_shape` may also be -1, which stands for any shape."""
    return {} if shape.dims == () else {position: labels}


@rule
def list_from_tensor(_node: Node, x: Fact, shape: Fact) -> Signature:
    return Signature([axes(x)], [axes(x)], whole=[0], shapes=_item_shape(1, shape, axes(x)[1:]))


@rule
def list_to_tensor(_node: Node, items: Fact, shape: Fact) -> Signature:
    labels = _held(items)
    return Signature([labels], [labels], whole=[0], shapes=_item_shape(1, shape, labels[1:]))


@rule
def get_item(_node: Node, items: Fact, _index: Fact, shape: Fact) -> Signature:
    labels = _held(items)[1:]
    return Signature([[None, *labels]], [labels], shapes=_item_shape(2, shape, labels))


@rule
def pop_item(_node: Node, items: Fact, shape: Fact) -> Signature:
    labels = [None, *_held(items)[1:]]
    return Signature([labels], [labels, labels[1:]], shapes=_item_shape(1, shape, labels[1:]))


@rule
def set_item(node: Node, _items: Fact, _index: Fact, item: Fact) -> Signature:
    labels = [None if node.attr("resize_if_index_out_of_bounds") else "length", *axes(item)]
    return Signature([labels, None, axes(item)], [labels], whole=["length"])


@rule
def get_items(_node: Node, items: Fact, _indices: Fact, shape: Fact) -> Signature:
    labels = _held(items)[1:]
    given: list[Labels] = [[None, *labels], ["count"]]
    shapes = _item_shape(2, shape, labels)
    return Signature(given, [["count", *labels]], whole=["count"], shapes=shapes)


@rule
def set_items(_node: Node, _items: Fact, x: Fact, _indices: Fact) -> Signature:
    labels = [None, *axes(x)[1:]]
    return Signature([labels, labels], [labels])


@rule
def resize_list(_node: Node, items: Fact, _length: Fact) -> Signature:
    labels = [None, *_held(items)[1:]]
    return Signature([labels], [labels])


@rule
def push_item(_node: Node, _items: Fact, item: Fact) -> Signature:
    return Signature([[None, *axes(item)], axes(item)], [[None, *axes(item)]])


@rule
def optional(node: Node, *held: Fact) -> Signature:
    if len(held) != 1 or len(node.outputs) != 1:
        raise NoRule
    return Signature([_held(held[0])], [axes(held[0])])
