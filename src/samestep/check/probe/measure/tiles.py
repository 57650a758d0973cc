"""Compares N devices with one, on a batch that cannot tell them apart.

Both runs recompute a traced step from the same weights, with every lane's batch filled with repeats
of the same rows, and with noise, clipping and the kinks of ReLUs neutralised. However the script
sizes its batches, and whatever batch norm does, a correct step then gives the same gradient.
"""

import functools
import math
import time
import zlib
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.check.evidence import Logged, Tiled, WeightGradient
from samestep.check.probe import state
from samestep.check.probe.measure import logs, neutral
from samestep.check.probe.measure.chains import Chain, reduction
from samestep.check.probe.measure.gradients import is_stock
from samestep.check.probe.measure.replay import replay
from samestep.check.probe.trace.flow import Flow, own_line, upstream
from samestep.check.probe.trace.record import Node, Value
from samestep.check.probe.watch import variables
from samestep.check.probe.watch.variables import Var
from samestep.check.probe.world.pacing import Site
from samestep.compat import probe_ops

_MOST_STEPS = 6


_done: set[Site] = set()
_keys: set[str] = set()


def measure(flow: Flow, site: Site, chains: list[Chain]) -> None:
    rows = [batch.rows for batch in flow.batches.values()]
    if site in _done or not rows or not min(rows) or (flow.training and not chains):
        return
    _done.add(site)
    weights = _weights(flow)
    sketch = flow.training, flow.trace.stack[:1], [var.fact.shape for var in weights[0]]
    key = str(zlib.crc32(repr(sketch).encode()))
    on_one = state.job.reference
    file = state.job.step_file(key)
    wanted = file.exists() if on_one else len(rows) > 1 and len(_keys) < _MOST_STEPS
    logged = _logged(flow)
    if key in _keys or not wanted or not (chains or logged):
        return
    _keys.add(key)
    tiled = Tiled(key, site.number, sum(rows), lanes=len(rows))
    if on_one:
        state.evidence.tiled.append(tiled)
    shared = dict(np.load(file)) if on_one else _choose(flow, weights[0])
    if len(rows) > 1 and on_one:  # the script names its devices itself
        return
    applied = list({weights[0].index(c.var): c for c in chains if c.var in weights[0]}.values())
    values = [value for group, _ in logged for value in group]
    tensors = replay(
        flow,
        [chain.applied for chain in applied] + values,
        _tiled_batches(flow, shared),
        _starting_values(flow, weights, shared),
        functools.partial(_neutralise, len(shared["batch0"]), flow.batches[min(flow.batches)].rows),
    )
    arrays = [tensor.numpy().astype("float64") for tensor in tensors]
    found = dict(zip(values, arrays[len(applied) :], strict=True))
    for group, fact in logged:
        fact.value = float(np.mean([found[value].mean() for value in group]))
        tiled.logged.append(fact)
        _watch(flow, site, fact, group[0])
    # A sparse gradient is compared by its sum over rows, which does not depend on their order.
    gradients = {
        f"gradient{weights[0].index(chain.var)}": array.reshape(-1, *chain.var.fact.shape[1:]).sum(
            0
        )
        if flow.gathers_from(chain.var)
        else array
        for chain, array in zip(applied, arrays, strict=False)
    }
    if on_one:
        _compare(tiled, gradients, shared)
    else:
        with file.with_suffix(".part").open("wb") as part:
            np.savez(part, **shared, **gradients)
        file.with_suffix(".part").rename(file)
        state.evidence.tiled.append(tiled)


def wait_for_work() -> None:
    """Keeps the run on one device behind the run on N, and ends it when no step is left."""
    while True:
        ended = state.job.end_marker.exists()  # read first: a last step may arrive just before it
        if state.job.steps_to_compare() - _keys:
            return
        if ended:
            state.stop()
            return
        time.sleep(0.05)


def _starting_values(
    flow: Flow, weights: list[list[Var]], shared: dict[str, Any]
) -> dict[Var, Any]:
    """The same weights in every lane, and nothing yet in accumulators and metrics."""
    totals = {
        var: tf.zeros(var.fact.shape, var.fact.dtype)
        for node in flow.nodes
        if (var := node.writes) and var.floating and var not in flow.trace.differentiated
        if var.fact.role == "metric" or (var.fact.role == "model" and node.sources[-1].origins)
    }
    return totals | {
        var: tf.cast(shared[f"weight{index}"].reshape(var.fact.shape), var.fact.dtype)
        for lane in weights
        for index, var in enumerate(lane)
    }


def _compare(tiled: Tiled, own: dict[str, Any], shared: dict[str, Any]) -> None:
    names = [name for name in own if name in shared and shared[name].shape == own[name].shape]
    if names:
        one, many = (np.concatenate([side[n].ravel() for n in names]) for side in (own, shared))
        if np.isfinite(one).all() and np.isfinite(many).all() and one.any():
            tiled.ratio = float(np.linalg.norm(many) / np.linalg.norm(one))
            tiled.error = float(np.linalg.norm(many - one) / np.linalg.norm(one))
            for name in names:
                if length := float(np.linalg.norm(own[name])):
                    part = WeightGradient(
                        int(shared["indices"][int(name.removeprefix("gradient"))]),
                        ratio=float(np.linalg.norm(shared[name])) / length,
                        error=float(np.linalg.norm(shared[name] - own[name])) / length,
                        share=length / float(np.linalg.norm(one)),
                    )
                    tiled.by_weight.append(part)


def _weights(flow: Flow) -> list[list[Var]]:
    """For each lane, the variables that it reads, in an order that both runs agree on."""
    lanes: dict[int, dict[Var, None]] = {lane: {} for lane in flow.batches}
    owner: dict[Value, int] = {}
    for node in reversed(flow.forward):  # a read belongs to the lanes that use it
        for value in node.sources:
            for var in value.weights if node.outputs and node.outputs[0].origins else ():
                lanes.get(node.lane, {})[var] = None
            owner[value] = node.lane
    for node in flow.forward:
        read = node.inputs[0].variable if node.kind == "ReadVariableOp" else None
        if (
            read
            and read.floating
            and read.fact.role == "model"
            and (read.fact.shape or read.weight)
        ):
            lanes.get(owner.get(node.outputs[0], node.lane), {})[read] = None
    ordered = [sorted(lane, key=lambda var: (var.index, var.born)) for lane in lanes.values()]
    shapes = [var.fact.shape for var in ordered[0]]
    return [lane for lane in ordered if [var.fact.shape for var in lane] == shapes]


def _choose(flow: Flow, weights: list[Var]) -> dict[str, Any]:
    rows = [batch.rows for batch in flow.batches.values()]
    count = math.gcd(*rows)
    first = flow.batches[min(flow.batches)]
    handles = {v.variable: v.tensor for node in flow.nodes for v in node.inputs if v.variable}
    arrays = {f"batch{i}": value.numpy()[:count] for i, value in enumerate(first.values)}
    arrays |= {f"weight{i}": variables.read(handles[v], v).numpy() for i, v in enumerate(weights)}
    plain = {"V": "float32", "O": "S"}  # bfloat16 and strings, which a file cannot hold as they are
    arrays["indices"] = np.array([var.index for var in weights])
    return {name: a.astype(plain.get(a.dtype.kind, a.dtype)) for name, a in arrays.items()}


def _tiled_batches(flow: Flow, shared: dict[str, Any]) -> dict[Value, Any]:
    given = {}
    for batch in flow.batches.values():
        for index, value in enumerate(batch.values):
            rows = shared[f"batch{index}"]
            if batch.rows % len(rows) or rows.shape[1:] != value.shape[1:]:
                raise ValueError("the batches on one device and on several have other shapes")
            array = np.resize(rows, value.shape)
            given[value] = probe_ops.constant(array.astype(value.dtype.as_numpy_dtype), value.dtype)
    return given


def _neutralise(count: int, rows: int, node: Node, inputs: list[Any]) -> list[Any] | None:
    return (
        neutral.noise(node, inputs, rows, count)
        or neutral.kink(node, inputs)
        or neutral.clipping(node, inputs)
    )


def _logged(flow: Flow) -> list[tuple[list[Value], Logged]]:
    """The last scalars that the step's results become, and what it hands to running means."""
    reduced = {v: n.origin.line for n in flow.notes("reduce") for v in n.values if _reportable(v)}
    ends = dict.fromkeys([*reduced, *filter(_reportable, flow.trace.returned)])
    for later in flow.nodes:
        used = [value for value in later.sources if value in ends]
        stacks = later.kind == "Pack"  # on the way to a sum over the replicas' values
        if (
            used
            and later.outputs
            and (stacks or _reportable(later.outputs[0]))
            and not later.writes
        ):
            for value in used:
                ends.pop(value, None)
            ends[later.outputs[0]] = None
    groups: dict[Any, list[Value]] = {
        value: [value]
        for value in filter(_reportable, ends)
        if value not in flow.on_path or value in flow.trace.returned
    }
    places = {}
    for note in flow.notes("mean"):
        if _reportable(note.values[0]) and not note.details["stock"]:
            groups.setdefault(note.details["metric"], []).append(note.values[0])
            places[note.details["metric"]] = note.origin.line
    found = []
    for key, group in groups.items():
        node = group[0].node
        summed = reduction(group[0])
        behind = next((v for v in upstream(group[:1]) if v in reduced), None)
        place = places.get(key) or (reduced[behind] if behind else node and node.origin.line)
        stock = (
            node is not None and is_stock(node) and key not in places and place == node.origin.line
        )
        if flow.trace.role and place in flow.trace.stack[:1]:
            place = own_line(flow, group[0])
        lanes = functools.reduce(lambda mask, value: mask | value.lanes, group, 0)
        averaged = (
            bool(summed.shape) and summed.weight * summed.shape[0] <= len(flow.batches) + 0.01
        )
        one_lane = lanes.bit_count() < len(flow.batches)
        found.append((group, Logged(place or None, 0.0, averaged, one_lane, stock)))
    return found


def _reportable(value: Value | None) -> bool:
    if value is None or value.tensor is None or value.shape or not value.dtype.is_floating:
        return False
    backward = value.node is not None and "backward" in value.node.origin.tags
    return bool(value.weighted and value.origins and not value.graded and not backward)


def _watch(flow: Flow, site: Site, fact: Logged, value: Value) -> None:
    if value in flow.trace.returned:
        logs.watch(fact, site, flow.trace.returned.index(value), 1.0)
        return
    returned = [v for v in upstream([value]) if v in flow.trace.returned and _reportable(v)]
    if len(returned) == 1 and returned[0].floats():
        share = float(value.floats() / returned[0].floats())
        logs.watch(fact, site, flow.trace.returned.index(returned[0]), share)
