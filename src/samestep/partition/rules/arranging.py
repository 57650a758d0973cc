"""The signatures of operations that make, reshape, cut and join tensors."""

from collections.abc import Sequence

from samestep.graph.nodes import Node
from samestep.partition.rules.signature import (
    Label,
    NoRule,
    Signature,
    axes,
    constant,
    dims,
    elements,
    from_text,
    rule,
    without,
)
from samestep.partition.shapes.contents import strided_index
from samestep.partition.shapes.facts import Fact
from samestep.partition.shapes.sizes import UNKNOWN, Polynomial, Size, divide, product, same


@rule
def fill(_node: Node, shape: Fact, _value: Fact) -> Signature:
    labels = range(len(elements(shape)))
    return Signature([], [labels], shapes={0: labels}, dims=[tuple(elements(shape))])


@rule
def skipping_random(
    node: Node, shape: Fact, _key: Fact, _counter: Fact, kind: Fact, *_: Fact
) -> Signature:
    """A part of the output can be drawn by itself, as Philox can skip ahead."""
    labels, philox = range(len(elements(shape))), kind.integers() in (1, 3)
    # XLA makes each normal number of two uniform ones that lie half the tensor apart.
    skips = philox and not (node.xla and node.op == "StatelessRandomNormalV2")
    whole = labels[1:] if skips else labels
    return Signature([], [labels], whole=whole, shapes={0: labels}, dims=[tuple(elements(shape))])


@rule
def whole_random(_node: Node, shape: Fact, *_: Fact) -> Signature:
    return Signature([], [[None] * len(elements(shape))], dims=[tuple(elements(shape))])


@rule
def shuffle(_node: Node, x: Fact, *_: Fact) -> Signature:
    return Signature([axes(x)], [axes(x)], whole=[0])


@rule
def categorical(_node: Node, *given: Fact) -> Signature:
    return from_text("N_->N_", given)


@rule
def count_up(_node: Node, start: Fact, limit: Fact, step: Fact) -> Signature:
    if start.integers() != 0 or step.integers() != 1 or limit.contents is None:
        raise NoRule
    return Signature([], [[None]], dims=[(limit.contents.item(),)])


@rule
def broadcast_to(_node: Node, x: Fact, shape: Fact) -> Signature:
    labels = range(-len(elements(shape)), 0)
    given = [None if same(size, 1) else i - len(dims(x)) for i, size in enumerate(dims(x))]
    sizes = [tuple(elements(shape))]
    return Signature([given], [labels], shapes={1: labels}, dims=sizes, broadcasts=True)


@rule
def tile(_node: Node, x: Fact, multiples: Fact) -> Signature:
    pairs = list(zip(dims(x), elements(multiples), strict=True))
    kept = [i if same(times, 1) else None for i, (_, times) in enumerate(pairs)]
    grown = [i if same(size, 1) and kept[i] is None else None for i, (size, _) in enumerate(pairs)]
    labels = [i if i in kept or i in grown else None for i in axes(x)]
    return Signature([kept], [labels], shapes={1: grown}, dims=[tuple(a * b for a, b in pairs)])


@rule
def reshape(_node: Node, x: Fact, shape: Fact) -> Signature:
    """An axis keeps its blocks of rows if as many elements come before it as did."""
    after = [UNKNOWN if same(size, -1) else size for size in elements(shape)]
    if x.dims is None:
        return Signature([], [[None] * len(after)], dims=[tuple(after)])
    before = x.dims
    if len(open_axes := [i for i, size in enumerate(after) if size is UNKNOWN]) == 1:
        others = product(size for size in after if size is not UNKNOWN)
        after[open_axes[0]] = divide(product(before), others)
    if len(before) == len(after) > 0 and all(map(same, before[1:], after[1:])):
        after[0] = before[0] if not same(product(before[1:]), 0) else after[0]

    def labels(sizes: Sequence[Size]) -> list[Label]:
        leading = [product(sizes[:i]) for i in range(len(sizes))]
        return [
            None if same(n, 1) or a is UNKNOWN else a for n, a in zip(sizes, leading, strict=True)
        ]

    return Signature(
        [labels(before)], [labels(after)], shapes={1: labels(after)}, dims=[tuple(after)]
    )


@rule
def expand_dims(_node: Node, x: Fact, axis: Fact) -> Signature:
    labels, sizes = axes(x), list(dims(x))
    place = constant(axis)
    place = (place[0] if isinstance(place, list) else place) % (len(labels) + 1)
    labels.insert(place, None)
    sizes.insert(place, 1)
    return Signature([axes(x)], [labels], dims=[tuple(sizes)])


@rule
def squeeze(node: Node, x: Fact) -> Signature:
    removed = [axis % len(dims(x)) for axis in node.attr("squeeze_dims")]
    if not removed and any(type(size) is not int for size in dims(x)):
        raise NoRule
    removed = removed or [i for i, size in enumerate(dims(x)) if size == 1]
    # The axes are named, so that a slice with one row does not lose its batch axis.
    kept = [i for i in axes(x) if i not in removed]
    whole = () if removed else kept
    return Signature([axes(x)], [kept], whole=whole, attrs={"squeeze_dims": removed})


@rule
def transpose(_node: Node, x: Fact, order: Fact) -> Signature:
    return Signature([axes(x)], [[axis % len(dims(x)) for axis in constant(order)]])


@rule
def pack(node: Node, *parts: Fact) -> Signature:
    labels = axes(parts[0])
    labels.insert(node.attr("axis") % (len(labels) + 1), None)
    return Signature([axes(part) for part in parts], [labels])


@rule
def unpack(node: Node, x: Fact) -> Signature:
    labels = axes(x)
    del labels[node.attr("axis")]
    return Signature([axes(x)], [labels] * len(node.outputs))


@rule
def concat(_node: Node, *given: Fact) -> Signature:
    *parts, along = given
    axis = constant(along) % len(dims(parts[0]))
    labels = without(axes(parts[0]), [axis])
    sizes = [
        UNKNOWN if i != axis else sum(dims(part)[axis] for part in parts) for i in axes(parts[0])
    ]
    return Signature([labels] * len(parts), [labels], dims=[tuple(sizes)])


@rule
def split(node: Node, along: Fact, x: Fact) -> Signature:
    axis, count = constant(along) % len(dims(x)), len(node.outputs)
    sizes = tuple(divide(size, count) if i == axis else size for i, size in enumerate(dims(x)))
    labels = without(axes(x), [axis])
    return Signature([None, labels], [labels] * count, dims=[sizes] * count)


@rule
def split_by_sizes(node: Node, x: Fact, lengths: Fact, along: Fact) -> Signature:
    axis = constant(along) % len(dims(x))
    known = [UNKNOWN if same(length, -1) else length for length in elements(lengths)]
    sizes = [(*dims(x)[:axis], length, *dims(x)[axis + 1 :]) for length in known]
    labels = without(axes(x), [axis])
    return Signature([labels], [labels] * len(node.outputs), dims=sizes)


@rule
def plain_slice(_node: Node, x: Fact, begin: Fact, size: Fact) -> Signature:
    labels, sizes = [], []
    for i, (total, start, length) in enumerate(
        zip(dims(x), elements(begin), elements(size), strict=True)
    ):
        sizes.append(
            total - start if same(length, -1) else length if length != UNKNOWN else UNKNOWN
        )
        labels.append(i if same(sizes[-1], total) else None)
    return Signature([labels], [labels], shapes={2: labels}, dims=[tuple(sizes)])


def _strided(
    node: Node, sizes: Sequence[Size], *bounds: Fact
) -> tuple[list[Label], list[Label], list[Size]]:
    """The labels of the sliced tensor and of the result, and the result's sizes."""
    index = list(strided_index(node, *map(elements, bounds)))
    named = sum(entry is not None and entry is not ... for entry in index)
    place = next((i for i, entry in enumerate(index) if entry is ...), len(index))
    index[place : place + 1] = [slice(None, None, 1)] * (len(sizes) - named)
    before: list[Label] = []
    after: list[Label] = []
    lengths: list[Size] = []
    for entry in index:
        if entry is None:
            after.append(None)
            lengths.append(1)
        elif not isinstance(entry, slice):
            before.append(None)
        else:
            # A stop that equals the size is right for a slice too, as it is cut to fit.
            from_start = (entry.start is None or same(entry.start, 0)) and same(entry.step, 1)
            all_of_it = from_start and (entry.stop is None or same(entry.stop, sizes[len(before)]))
            lengths.append(sizes[len(before)] if all_of_it else _length(entry, sizes[len(before)]))
            before.append(len(before) if all_of_it else None)
            after.append(before[-1])
    return before, after, lengths


def _length(cut: slice, total: Size) -> Size:
    """Of a slice whose bounds are symbols, as when two joined batches are taken apart again."""
    start, stop = cut.start or 0, total if cut.stop is None else cut.stop
    positive = all(
        part == 0 or (isinstance(part, Polynomial) and all(c > 0 for _, c in part.terms))
        for part in (start, stop - start, total - stop)
    )
    return stop - start if positive and same(cut.step, 1) else UNKNOWN


@rule
def strided_slice(node: Node, x: Fact, *bounds: Fact) -> Signature:
    before, after, lengths = _strided(node, dims(x), *bounds)
    return Signature([before], [after], dims=[tuple(lengths)])


@rule
def strided_slice_gradient(node: Node, shape: Fact, *rest: Fact) -> Signature:
    before, after, _ = _strided(node, elements(shape), *rest[:3])
    sizes = [tuple(elements(shape))]
    return Signature([*[None] * 4, after], [before], shapes={0: before}, dims=sizes)


@rule
def pad(node: Node, x: Fact, paddings: Fact, *_: Fact) -> Signature:
    if paddings.contents is None:
        raise NoRule
    added = [front + back for front, back in paddings.contents]
    labels = [i if same(more, 0) else None for i, more in enumerate(added)]
    sign = -1 if node.op == "MirrorPadGrad" else 1
    sizes = tuple(size + sign * more for size, more in zip(dims(x), added, strict=True))
    return Signature([labels], [labels], dims=[sizes])


@rule
def ragged_to_dense(node: Node, shape: Fact, _values: Fact, _fill: Fact, *rows: Fact) -> Signature:
    if node.outputs[0].shape is None:
        raise NoRule
    count: Size = UNKNOWN
    others = [UNKNOWN] * (len(node.outputs[0].shape) - 1)
    first = node.attrs["row_partition_types"].list.s[0]
    if first == b"ROW_SPLITS":
        count = dims(rows[0])[0] - 1
    elif first == b"FIRST_DIM_SIZE" and rows[0].contents is not None:
        count = rows[0].contents.item()
    wanted = -1 if shape.dims == () else elements(shape)[0]
    sizes = (count if same(wanted, -1) else wanted, *others)
    return Signature([], [[None] * len(sizes)], dims=[sizes])


@rule
def sparse_to_dense(_node: Node, _indices: Fact, shape: Fact, *_: Fact) -> Signature:
    return Signature([], [[None] * len(elements(shape))], dims=[tuple(elements(shape))])


@rule
def on_each_string(_node: Node, x: Fact, *_: Fact) -> Signature:
    return Signature([axes(x)], [axes(x)], whole=axes(x))


@rule
def lookup(_node: Node, _table: Fact, keys: Fact, default: Fact) -> Signature:
    if dims(default):
        raise NoRule
    return Signature([None, axes(keys)], [axes(keys)], whole=axes(keys))
