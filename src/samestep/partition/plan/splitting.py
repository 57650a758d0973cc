"""Whether an operation can be split along an axis, along which it is best, and what to check."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from samestep.graph.nodes import Node, Value
from samestep.partition.plan.decisions import Check, Decision, Record
from samestep.partition.rules.signature import Label, Signature
from samestep.partition.shapes.contents import entries
from samestep.partition.shapes.facts import LOCAL, ONCE, PARTIAL, REPLICATED, Fact, Layout
from samestep.partition.shapes.sizes import UNKNOWN, Polynomial, Size, is_multiple, same, symbols

_SUMMABLE = (tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.int32, tf.int64)


def best(record: Record, node: Node, signature: Signature) -> Decision | None:
    """Keep the layout of a split input: of the one with most axes, where they conflict."""
    if any(value.dtype == tf.string for value in node.outputs):
        return None
    given = [record.facts[value] for value in node.inputs]
    choices = [
        (labels, fact.layout)
        for labels, fact in zip(signature.inputs, given, strict=False)
        if labels and fact.layout.kind == "split"
    ]
    for labels, layout in sorted(choices, key=lambda choice: -len(choice[0])):
        if decision := along(record, node, node.inputs, signature, labels[layout.axis], layout):
            return decision

    # A costly operation splits what is whole: noise for a generator, or rows that were mixed.
    position, costly = node.operation.rows, node.operation.cost is not None
    if position is None or (choices and not costly) or not (own := signature.inputs[position]):
        return None
    pairs = zip(signature.inputs, given, strict=False)
    of_batch = [fact.from_batch for labels, fact in pairs if labels and own[0] in labels]
    summed = own[0] not in (signature.outputs[0] or ())
    if not any(of_batch) or (summed and not (costly and all(of_batch))):
        return None
    anew = first_axis(record, given[position], any_size=costly)
    return along(record, node, node.inputs, signature, own[0], anew) if anew else None


def first_axis(record: Record, fact: Fact, *, any_size: bool) -> Layout | None:
    """A layout for a whole tensor. With `any_size`, also if its rows depend on the data."""
    size = fact.dims[0] if fact.dims else 0
    if (rows := record.batch_in(size) or record.dealt_in(size)) is not None:
        return Layout("split", 0, rows)
    if isinstance(size, Polynomial) and any_size:
        # Of a product, the first factor is dealt out, so that a reshape can undo the product.
        record.dealt.append(Polynomial.of(min(symbols(size))) if len(size.terms) == 1 else size)
        return Layout("split", 0, record.dealt[-1])
    return Layout("split", 0, size) if isinstance(size, int) and size >= record.slices else None


def along(
    record: Record,
    node: Node,
    inputs: Sequence[Value],
    signature: Signature,
    label: Label,
    like: Layout,
) -> Decision | None:
    """The decision to split the axes with this label as `like` is split, if that is allowed."""
    if label is None or label in signature.whole:
        return None
    repeats = like.repeats * signature.repeats
    regroups = node.op == "Reshape" or node.operation.random is not None
    if repeats != int(repeats) or (regroups and repeats > 1):
        return None
    results: list[Size] = []
    for value, labels in zip(node.outputs, signature.outputs, strict=False):
        if labels is not None and label in labels:
            results.append((record.facts[value].dims or ())[labels.index(label)])
            if not is_multiple(results[-1], like.rows * int(repeats)):
                return None
            if any(symbol.value is value for symbol in symbols(results[-1])):
                return None  # Nobody could tell the whole size from a slice.
        elif labels is not None and not _can_combine(signature, value):
            return None

    needs: list[Layout] = []
    sizes: list[Size] = []
    for i, value in enumerate(inputs):
        labels = list((signature.inputs[i] if i < len(signature.inputs) else None) or ())
        fact = record.facts[value]
        if labels.count(label) > 1 or value.dtype == tf.string:
            return None
        if label not in labels:
            needs.append(LOCAL if fact.layout == LOCAL else REPLICATED)
            continue
        needs.append(dataclasses.replace(like, axis=labels.index(label)))
        if not fact.empty and (fact.dims is None or len(fact.dims) != len(labels)):
            return None
        if fact.dims and not fact.empty and fact.dims[labels.index(label)] is not UNKNOWN:
            sizes.append(fact.dims[labels.index(label)])

    runs = Layout("split", 0, like.rows, int(repeats))
    whole = [size for size in (*results, *sizes) if is_multiple(size, like.rows * like.repeats)]
    if node.op == "Reshape" or signature.repeats != 1:  # The split axis changes its length.
        if not results or not sizes or sizes[0] not in whole:
            return None
        checks = _of_stated_size(record, inputs, signature, label, results[0])
        return Decision(runs, needs, signature, label, results[0], checks)
    if not whole:
        return None
    broadcast = signature.broadcasts and isinstance(label, int) and label < 0
    checks = [Check(x, whole[0], 1 if broadcast else None) for x in sizes if not same(x, whole[0])]
    if any(isinstance(check.size, int) and isinstance(check.wanted, int) for check in checks):
        return None  # The whole operation will raise TensorFlow's own error.
    return Decision(runs, needs, signature, label, whole[0], checks)


def _of_stated_size(
    record: Record, inputs: Sequence[Value], signature: Signature, label: Label, size: Size
) -> list[Check]:
    """A slice is reshaped to its own length, in place of the one that the user has stated."""
    checks = []
    for i, labels in signature.shapes.items():
        axis = labels.index(label)
        stated = (entries(record.facts[inputs[i]]) or [])[axis]
        if not (same(stated, size) or same(stated, -1)):
            checks.append(Check((inputs[i], axis) if stated is UNKNOWN else stated, size, -1))
    return checks


def _can_combine(signature: Signature, result: Value) -> bool:
    return signature.combine == "again" or bool(signature.combine and result.dtype in _SUMMABLE)


def layout_of(value: Value, decision: Decision) -> Layout:
    """Of one of the node's outputs."""
    if decision.signature is None or decision.label is None:
        return decision.runs
    if (labels := decision.signature.outputs[value.index]) is None:
        return LOCAL
    if decision.label in labels:
        return dataclasses.replace(decision.runs, axis=labels.index(decision.label))
    return ONCE if decision.signature.combine == "again" else PARTIAL


def again(record: Record, value: Value, inputs: Sequence[Value], like: Layout) -> Decision | None:
    """How each slice can compute its part of a whole tensor, so that the whole is never made."""
    node = value.node
    if node is None or node.is_stateful or node.device or not record.facts[value].layout.is_whole:
        return None
    first = record.decisions[node]
    signature = first.signature
    if (
        signature is None
        or signature.repeats != 1
        or not (labels := signature.outputs[value.index])
    ):
        return None
    if value.dtype != tf.variant and any(one.dtype == tf.variant for one in inputs):
        return None  # A TensorList that is whole cannot be cut.
    decision = along(record, node, inputs, signature, labels[like.axis], like)
    if decision is None or first.needs == [None]:
        return decision and dataclasses.replace(decision, needs=[None], checks=())
    for one, need in zip(inputs, decision.needs, strict=True):
        fact = record.facts[one]
        gathered = fact.from_batch and fact.layout != REPLICATED and len(fact.dims or ()) > 1
        if need == REPLICATED and gathered and fact.layout != PARTIAL:
            return None  # Every device would be sent all rows, to pick a few.
    return decision
