"""Follows a NaN or an infinity back to the op that first made one."""

import numpy as np

from samestep.check.evidence import EmptyMean, NonFinite, Place
from samestep.check.probe import state
from samestep.check.probe.measure import copies, rows
from samestep.check.probe.trace.flow import Flow, upstream
from samestep.check.probe.trace.record import Node, Value
from samestep.check.probe.watch import arrays, variables

_MOST_FOUND = 20
_SINGULAR = {"Sqrt", "Rsqrt", "Log", "Log1p", "Pow", "Exp", "Acos", "Asin", "RealDiv", "Reciprocal"}


def _badness(value: Value) -> int:
    if not value.dtype.is_floating or value.tensor is None:
        return 0
    array = value.numpy()
    return 0 if np.isfinite(array).all() else 1 + bool(np.isnan(array).any())


def look(flow: Flow, call: int) -> None:
    if not flow.training or any(found.weights for found in state.evidence.non_finite):
        return
    spoiled = next((node for node in flow.updates if _spoiled(node)), None)
    starts = [v for v in flow.targets if _badness(v)]
    if spoiled is not None:
        starts += [value for value in spoiled.sources if _badness(value)]
    elif not starts or len(state.evidence.non_finite) >= _MOST_FOUND:
        return
    value = _first_bad(starts[0]) if starts else None
    node = spoiled if value is None else value.node
    in_data = value is not None and not value.weighted and value in value.origins
    if in_data and value is not None:
        node = next((n for n in flow.nodes if value in n.sources), None)
    backward = node is not None and "backward" in node.origin.tags
    cause = _forward_op(flow, node) if node and backward else node
    place = cause.origin.place if cause and not in_data else None
    if in_data and value is not None and value.shape:
        place = _first_table(value)
    batch = flow.batches.get(cause.lane) if cause else None
    state.evidence.non_finite.append(
        NonFinite(
            call,
            cause.kind if cause else "",
            backward,
            in_data,
            value.dtype.name if value else "",
            weights=spoiled is not None,
            place=place or next(iter(flow.trace.stack), None),
            empty_replica=batch is not None and not batch.rows and len(flow.batches) > 1,
        )
    )


def look_at_empty_replicas(flow: Flow, site: int, call: int) -> None:
    """Finds a NaN in a metric or an output that comes from a replica with no rows to average."""
    if state.evidence.replicas < 2 or len(state.evidence.empty_means) >= _MOST_FOUND:
        return
    if not any(_is_empty(value) for node in flow.nodes for value in node.outputs):
        return
    stored = [
        value for node in flow.nodes if copies.fills(flow, node) for value in node.sources[1:]
    ]
    reduced = [value for note in flow.notes("reduce") for value in note.values if value]
    for value in filter(_badness, [*stored, *reduced, *flow.trace.returned]):
        node = _first_bad(value).node
        if node is None or node.origin.replica is None or "backward" in node.origin.tags:
            continue
        if any(map(_is_empty, upstream(node.sources))):
            combined = value in stored or value in reduced
            masked = node.lane in flow.batches and flow.batches[node.lane].rows > 0
            found = EmptyMean(site, call, node.kind, node.lane, combined, masked, node.origin.place)
            state.evidence.empty_means.append(found)
            return


def _is_empty(value: Value) -> bool:
    return value.shape[:1] == (0,) and value.dtype.is_floating


def _first_table(batch: Value) -> Place | None:
    """The statement that first made an array with this batch's NaN or infinite rows."""
    array = batch.numpy()
    bad = rows.hashes([array[~np.isfinite(array.reshape(len(array), -1)).all(1)]])
    holders = (t for t in arrays.tables if not t.finite and np.isin(bad, t.hashes).any())
    return next((table.place for table in holders), None)


def _spoiled(update: Node) -> bool:
    handle = update.inputs[0]
    assert handle.variable is not None
    return not np.isfinite(variables.read(handle.tensor, handle.variable).numpy()).all()


def _first_bad(value: Value) -> Value:
    while value.node is not None:
        sources = [link for v in value.node.links if v.node for link in v.node.sources]
        worst = max(value.node.sources + sources, key=_badness, default=None)
        # A NaN from an infinity is the infinity's fault, unless that was written as a mask.
        if worst is None or not _badness(worst) or (worst.size == 1 and not worst.origins):
            break
        value = worst
    return value


def _forward_op(flow: Flow, backward: Node) -> Node:
    """The op whose derivative `backward` is part of, known by the forward value that it uses."""
    used = [
        value
        for value in upstream(
            backward.sources, lambda node: node.kind in ("Reciprocal", "Pow", "Cast")
        )
        if value in flow.on_path and value.weighted
    ]
    for value in used:
        near = [value.node, *(node for node in flow.forward if value in node.sources)]
        if singular := next((node for node in near if node and node.kind in _SINGULAR), None):
            return singular
    return next((value.node for value in used if value.node), backward)
