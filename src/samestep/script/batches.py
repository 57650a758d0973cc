"""Finding the batch among the arguments of a `tf.function`. A wrong guess only costs speed."""

from collections import Counter
from collections.abc import Sequence

import tensorflow as tf

from samestep.graph.reading import Concrete
from samestep.partition.plan.plan import Plan
from samestep.partition.rewrite import Input
from samestep.partition.shapes.facts import PARTIAL
from samestep.runtime import spread
from samestep.runtime.spread import Program


def roles_of(concrete: Concrete, count: int) -> list[str]:
    """For each flat argument: "dense", a sparse tensor's "shape", ragged "splits", or "other".

    A session's variables are arguments too, with the role "weights".
    """
    roles: list[str] = []
    for spec in tf.nest.flatten(concrete.structured_input_signature):
        if isinstance(spec, tf.SparseTensorSpec):
            roles += ["other", "other", "shape"]
        elif isinstance(spec, tf.RaggedTensorSpec):
            roles += ["other", "splits", *["other"] * (spec.ragged_rank - 1)]
        elif isinstance(spec, tf.TypeSpec):
            parts = len(tf.nest.flatten(spec, expand_composites=True))
            roles += ["dense" if isinstance(spec, tf.TensorSpec) else "other"] * parts
    return roles if len(roles) == count else ["dense"] * count


def describe(
    arguments: Sequence[tf.Tensor], roles: Sequence[str], axis: int | None
) -> tuple[tuple[Input, ...], int | None]:
    """How the arguments are passed, and the batch size: the most common length along this axis.

    Beside a time-major input, labels may have the batch first.
    """
    if axis is None:
        return tuple(map(spread.describe, arguments)), None
    lengths = [_length(tensor, role, axis) for tensor, role in zip(arguments, roles, strict=True)]
    counts = Counter(length for length in lengths if length is not None)
    rows = max(counts, key=counts.__getitem__, default=None)

    def how(tensor: tf.Tensor, role: str, length: int | None) -> Input:
        own = axis if length == rows else 0
        if role == "weights":
            return Input(is_weights=True)
        if rows is None or (length != rows and _length(tensor, role, 0) != rows):
            return spread.describe(tensor)
        if role == "shape":
            return Input(contents=("rows", *[None] * (tensor.shape[0] - 1)))
        return Input(extra_rows=1) if role == "splits" else Input(batch_axis=own)

    return tuple(map(how, arguments, roles, lengths)), rows


def _length(tensor: tf.Tensor, role: str, axis: int) -> int | None:
    if role in ("other", "weights") or (axis and role != "dense") or tensor.shape.rank <= axis:
        return None
    if role == "shape":
        return int(tensor[0]) or None
    return max(0, int(tensor.shape[axis]) - (role == "splits")) or None


def holds_features(plan: Plan) -> bool:
    """Whether the first product sums the axis against weights, which it would not do to rows."""
    record = plan.record
    for node in plan.function.walk():
        decision = record.decisions.get(node)
        if node.operation.cost and decision and decision.runs.kind == "split":
            split = [fact for v in node.inputs if (fact := record.facts[v]).layout.kind == "split"]
            summed = record.facts[node.outputs[0]].layout == PARTIAL
            return summed and not all(fact.from_batch for fact in split)
    return False


def merit(program: Program, rows: int, slices: int) -> tuple[float, bool]:
    """The part of the work that all `slices` share, and whether rows are dealt as they come in."""
    if holds_features(program.plan):
        return 0.0, False
    estimate, facts = program.plan.estimate(rows), program.plan.record.facts
    axes = dict(zip(program.plan.function.inputs, program.inputs, strict=True))
    dealt = any(
        move.with_caller
        and move.kind == "scatter"
        and facts[move.node.outputs[0]].layout.axis == axes[move.node.inputs[0]].batch_axis
        for move in estimate.moves
    )
    return round(estimate.split * program.placement.count / slices, 2), dealt
