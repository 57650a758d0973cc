"""Finds the axis that each softmax and each normalisation of activations works over."""

import math
from typing import Literal

from samestep.check.evidence import Axis
from samestep.check.probe.trace.flow import RESHAPES, Flow, upstream
from samestep.check.probe.trace.record import FUSED_BATCH_NORMS, Node, Value

_Over = Literal["one value", "batch", "features"]
_SQUARES = {"Square", "SquaredDifference"}
_BEFORE_A_ROOT = RESHAPES | {"AddV2", "Add", "Sub", "Maximum", "Sqrt"}  # an epsilon, or a mean


def axes(flow: Flow) -> list[Axis]:
    found: list[Axis] = []
    for node in flow.nodes:
        if node.origin.tags & {"backward", "metric", "update"} or node.lane not in flow.batches:
            continue
        if not node.inputs or not node.inputs[0].origins or not node.inputs[0].size:
            continue
        rows = flow.batches[node.lane].rows
        if node.kind in ("Softmax", "LogSoftmax"):
            axis = _softmax(node, rows) if node.inputs[0].weighted else None
        elif node.outputs and node.outputs[0] in flow.on_path:
            axis = _normalisation(node, rows)
        else:
            continue
        if axis and axis not in found:
            found.append(axis)
    return found


def _has_batch_first(value: Value, rows: int) -> bool:
    """A second axis of that size means pairs of rows, or that the batch axis cannot be told."""
    return value.shape[:1] == (rows,) and value.shape.count(rows) == 1 < len(value.shape)


def _softmax(node: Node, rows: int) -> Axis:
    """The op works over its last axis, so any other has been transposed to there."""
    scores = node.inputs[0]
    over: _Over = "one value" if scores.shape[-1] == 1 else "features"
    if scores.node and scores.kind == "Transpose":
        scores, order = scores.node.inputs
        if order.numpy()[-1] == 0 and _has_batch_first(scores, rows):
            over = "batch"
    return Axis("softmax", over, list(scores.shape), node.origin.place)


def _normalisation(node: Node, rows: int) -> Axis | None:
    """A division by the root of a sum or a mean of squares."""
    if node.kind in FUSED_BATCH_NORMS and node.attr("is_training"):
        values, scale = node.inputs[:2]
        over: _Over = "one value" if values.size == scale.size else "features"
        return Axis("normalisation", over, list(values.shape), node.origin.place)
    if node.kind not in ("Rsqrt", "RealDiv"):
        return None
    behind = list(upstream(node.inputs[-1:], lambda other: other.kind in _BEFORE_A_ROOT))
    if node.kind == "RealDiv" and not any(value.kind == "Sqrt" for value in behind):
        return None
    for total in behind:
        if total.node and total.kind in ("Sum", "Mean") and _is_square(total.node.inputs[0]):
            squares, reduced = total.node.inputs
            chosen = {int(axis) % max(len(squares.shape), 1) for axis in reduced.numpy().flat}
            over = "features"
            if chosen and math.prod(squares.shape[axis] for axis in chosen) == 1:
                over = "one value"
            elif total.kind == "Sum" and 0 in chosen and _has_batch_first(squares, rows):
                # Batch norm takes a mean. A correlation divides one number, not the rows.
                over = (
                    "batch"
                    if node.kind == "Rsqrt" or node.outputs[0].shape == squares.shape
                    else over
                )
            return Axis("normalisation", over, list(squares.shape), node.origin.place)
    return None


def _is_square(value: Value) -> bool:
    by_itself = value.node and value.kind == "Mul" and value.node.inputs[0] is value.node.inputs[1]
    return value.kind in _SQUARES or bool(by_itself)
