"""What stays known about a tensor that passes through a loop, a branch or a TensorList."""

import dataclasses
from collections.abc import Callable

import numpy as np

from samestep.graph.nodes import Node
from samestep.partition.shapes.facts import LOCAL, ONCE, REPLICATED, SHARDED, Fact
from samestep.partition.shapes.sizes import UNKNOWN, Size, Symbol, same, symbols


def held_contents(node: Node, given: list[Fact]) -> np.ndarray | None:
    """Shapes are also kept for the backward pass, so a container knows what its items all hold."""
    if node.op != "TensorListPushBack":
        return given[0].contents if len(given) == 1 or node.op == "TensorListPopBack" else None
    return given[1].contents if given[0].empty else _common(given[0].contents, given[1].contents)


def _common(a: np.ndarray | None, b: np.ndarray | None) -> np.ndarray | None:
    if a is None or b is None or a.shape != b.shape:
        return None
    return np.array(
        [x if same(x, y) else UNKNOWN for x, y in zip(a.flat, b.flat, strict=True)], object
    ).reshape(a.shape)


def outside(fact: Fact, is_inside: Callable[[Symbol], bool]) -> Fact:
    """Forget the sizes that mean something only in one run of a loop's body or a branch."""

    def visible(size: Size) -> Size:
        return UNKNOWN if any(map(is_inside, symbols(size))) else size

    if (held := fact.contents) is not None:
        held = np.array(list(map(visible, held.flat)), object).reshape(held.shape)
    sizes = None if fact.dims is None else tuple(map(visible, fact.dims))
    return _checked(dataclasses.replace(fact, dims=sizes, contents=held, axes=None))


def join(a: Fact, b: Fact) -> Fact:
    """What holds of a tensor that may be either."""
    if a.empty or b.empty:
        return b if a.empty else a
    sizes = None
    if a.dims is not None and b.dims is not None and len(a.dims) == len(b.dims):
        sizes = tuple(x if same(x, y) else UNKNOWN for x, y in zip(a.dims, b.dims, strict=True))
    layouts = {a.layout, b.layout}
    divided = [layout for layout in layouts if not layout.is_whole]
    if LOCAL in layouts:
        layout = LOCAL
    elif len(divided) == 1 and sizes is not None:
        layout = divided[0]
    else:
        layout = REPLICATED if layouts == {REPLICATED} else ONCE
    fact = Fact(sizes, layout, _common(a.contents, b.contents), a.from_batch or b.from_batch)
    return _checked(fact)


def _checked(fact: Fact) -> Fact:
    """A tensor can stay split or sharded only while its size is known."""
    if fact.layout.kind == "split" and (not fact.dims or fact.dims[fact.layout.axis] is UNKNOWN):
        return dataclasses.replace(fact, layout=ONCE)
    if fact.layout == SHARDED and not all(type(size) is int for size in fact.dims or [UNKNOWN]):
        return dataclasses.replace(fact, layout=REPLICATED)
    return fact


def equal(a: Fact, b: Fact) -> bool:
    def described(fact: Fact) -> object:
        held = None if fact.contents is None else fact.contents.tolist()
        return fact.dims, fact.layout, held, fact.from_batch, fact.empty

    return bool(described(a) == described(b))
