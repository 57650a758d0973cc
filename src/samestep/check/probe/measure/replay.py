"""Recomputes part of a trace with something changed: other rows, other weights, more precision."""

from collections.abc import Callable, Iterable
from typing import Any

import tensorflow as tf

from samestep.check.probe.trace.flow import Flow
from samestep.check.probe.trace.record import ASSIGNMENTS, Node, Value, is_random
from samestep.check.probe.watch.variables import Var
from samestep.compat import probe_ops

Intercept = Callable[[Node, list[Any]], list[Any] | None]

_FLOAT = tf.float32.as_datatype_enum


def replay(
    flow: Flow,
    wanted: Iterable[Value],
    given: dict[Value, Any] | None = None,
    weights: dict[Var, Any] | None = None,
    intercept: Intercept | None = None,
    widen: bool = False,
) -> list[Any]:
    """The wanted tensors. No variable is written, and only what a change reaches is run again."""
    wanted, changed, weights = list(wanted), dict(given or {}), weights or {}
    needed = _needed(wanted, changed)

    def tensor(value: Value) -> Any:
        if value in changed:
            return changed[value]
        if value.tensor is None:
            value.numpy()  # raises, with the reason
        return (
            tf.cast(value.tensor, tf.float32)
            if widen and value.dtype == tf.float16
            else value.tensor
        )

    for node in flow.nodes:
        if node not in needed or node.writes:
            continue
        var = node.inputs[0].variable if node.inputs else None
        if var is not None:
            results = _read(node, weights.get(var), tensor)
        else:
            results = intercept(node, [tensor(v) for v in node.inputs]) if intercept else None
            halves = widen and any(v.dtype == tf.float16 for v in node.inputs + node.outputs)
            stale = halves or any(value in changed for value in node.inputs)
            if results is None and stale and node.inputs and not (widen and is_random(node.kind)):
                attrs = _widened(node) if widen else node.attrs
                inputs = [tensor(value) for value in node.inputs]
                results = probe_ops.execute(node.kind, inputs, attrs, len(node.outputs))
        for value, result in zip(node.outputs, results or (), strict=False):
            changed.setdefault(value, result)
    return [tensor(value) for value in wanted]


def _needed(wanted: list[Value], given: dict[Value, Any]) -> set[Node]:
    needed: set[Node] = set()
    pending = wanted[:]
    while pending:
        value = pending.pop()
        if value not in given and value.node is not None and value.node not in needed:
            needed.add(value.node)
            pending += value.node.inputs + value.node.links
    return needed


def _read(node: Node, weight: Any, tensor: Any) -> list[Any] | None:
    if node.kind == "ResourceGather" and weight is not None:
        return [tf.gather(weight, tensor(node.inputs[1]), batch_dims=node.attr("batch_dims") or 0)]
    if node.kind != "ReadVariableOp":
        return None
    if weight is None:
        return None
    for write in (link.node for link in node.links):  # an accumulator or a metric
        if write is not None and write.kind == "AssignVariableOp":
            weight = tensor(write.inputs[1])
        elif write is not None and write.kind in ASSIGNMENTS:
            weight += tensor(write.inputs[1]) * (-1 if write.kind == "AssignSubVariableOp" else 1)
    return [weight]


def _widened(node: Node) -> tuple[Any, ...]:
    kinds = {attr.name: attr.type for attr in probe_ops.op_definition(node.kind).attr}
    attrs: tuple[Any, ...] = ()
    for name, value in zip(node.attrs[::2], node.attrs[1::2], strict=True):
        if kinds.get(name) == "type":
            value = _FLOAT if tf.as_dtype(value) == tf.float16 else value
        elif kinds.get(name) == "list(type)":
            value = [_FLOAT if tf.as_dtype(item) == tf.float16 else item for item in value]
        attrs += (name, value)
    return attrs
