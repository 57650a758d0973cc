"""Finds the variables that a step fills from its rows, and compares their copies afterwards."""

import numpy as np
import tensorflow as tf

from samestep.check.evidence import PartedCopies
from samestep.check.probe.trace.flow import Flow
from samestep.check.probe.trace.record import Node
from samestep.check.probe.watch import variables

_ROUNDING = 2**-20  # replicas that run the same ops on the same numbers agree to the last bits


def fills(flow: Flow, node: Node) -> bool:
    """Whether it writes a variable. Gradients and batch norm's statistics have their own rules."""
    if node.writes is None or node.origin.tags & {"batch norm", "optimizer"}:
        return False
    return not any(value.graded for value in node.sources[1:]) and node not in flow.updates


def writes_from_rows(flow: Flow) -> dict[int, list[Node]]:
    """By variable."""
    found: dict[int, list[Node]] = {}
    for node in flow.nodes:
        if node.writes and fills(flow, node) and any(map(flow.lanes_behind, node.sources[1:])):
            found.setdefault(node.writes.index, []).append(node)
    return found


def partial(flow: Flow) -> list[int]:
    """The mirrored variables that only the first lane's rows reach."""
    return [
        index
        for index, writes in writes_from_rows(flow).items()
        if (var := writes[0].writes) and var.fact.mirrored and len(flow.batches) > 1
        if {lane for n in writes for v in n.sources[1:] for lane in flow.lanes_behind(v)} == {0}
    ]


def parted(flow: Flow) -> list[PartedCopies]:
    found = []
    rows = {(batch.rows,) for batch in flow.batches.values()}
    read = {value.variable.index for value in flow.on_path if value.variable}
    for index, writes in writes_from_rows(flow).items():
        handles = {
            n.writes: n.inputs[0] for n in flow.nodes if n.writes and n.writes.index == index
        }
        var = next(iter(handles))
        # A metric is meant to keep a share on each replica, and an RNN a state for each row.
        on_read = var.source.synchronization == tf.VariableSynchronization.ON_READ
        if on_read or tuple(var.fact.shape[:1]) in rows or var.fact.dtype == "string":
            continue
        first, *others = (
            variables.read(handle.tensor, copy).numpy().astype("float64").ravel()
            for copy, handle in handles.items()
        )
        for other in others:
            if np.linalg.norm(other - first) > _ROUNDING * np.linalg.norm(first):
                entry = np.abs(other - first).argmax()
                values = [float(first[entry]), float(other[entry])]
                found.append(PartedCopies(index, values, index in read, writes[0].origin.place))
                break
    return found
