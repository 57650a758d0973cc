"""Compares a step with itself, after its lanes have traded half of their rows.

One device has no lanes, so a step that means the same on N devices cannot tell which lane got which
row. The global batch and the weights stay as they are, and so must every result.

A third run only reorders the rows within each lane. It shows how far rounding moves a result. If it
moves it further, the step counts on the order of its rows, and the trade proves nothing.
"""

import math
import time
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from samestep.check.evidence import Difference, Trade
from samestep.check.probe import state
from samestep.check.probe.measure import causes, chains, copies, neutral
from samestep.check.probe.measure.causes import Run
from samestep.check.probe.measure.replay import replay
from samestep.check.probe.trace.flow import Flow, upstream
from samestep.check.probe.trace.record import ASSIGNMENTS, Node, Value, operation
from samestep.check.probe.watch import variables
from samestep.check.probe.watch.variables import Var
from samestep.check.probe.world.pacing import Site
from samestep.compat import probe_ops

_FEWEST_ROWS = 4  # in a lane, for a new order to break up every way of pairing rows
_MOST_ELEMENTS = 2**27  # three more copies of the step's tensors are held at once
_MOST_TRADES = 40
# A trade can leave a result almost as it was by chance, so a quick step is tried on more batches.
_TRIES, _QUICK_SECONDS = 3, 0.3
# Two sums of the same numbers in other orders keep at least half of their digits.
_FLOAT32_ROUNDING, _HALF_ROUNDING = 2**-12, 2**-5

_Deal = Callable[[list[Any]], list[Any]]
_tries: dict[tuple[Site, bool], int] = {}


class _NotComparable(Exception):
    """Its text says why, to the user."""


@dataclass
class _Result:
    kind: Literal["gradient", "loss", "variable", "output"]
    values: list[Value]
    variable: int | None = None
    sparse: Container[Value] = ()  # gradients that have a row for each id in the batch


def measure(flow: Flow, site: Site) -> None:
    rows = [batch.rows for batch in flow.batches.values()]
    key = site, len(set(rows)) > 1
    if len(rows) < 2 or not min(rows) or _tries.get(key, 0) >= _TRIES:
        return
    if len(state.evidence.trades) >= _MOST_TRADES:
        return
    start = time.process_time()
    trade = Trade(site.number, rows)
    state.evidence.trades.append(trade)
    try:
        _compare(flow, trade)
    except _NotComparable as reason:
        trade.obstacle = str(reason)
    except (tf.errors.OpError, ValueError, MemoryError) as error:
        trade.obstacle = f"it could not be run again on other rows ({type(error).__name__})"
    slow = time.process_time() - start > _QUICK_SECONDS
    _tries[key] = _TRIES if slow else _tries.get(key, 0) + 1


def _compare(flow: Flow, trade: Trade) -> None:
    if min(trade.rows) < _FEWEST_ROWS:
        raise _NotComparable(f"a replica has fewer than {_FEWEST_ROWS} rows")
    if flow.trace.elements > _MOST_ELEMENTS:
        raise _NotComparable("its tensors are too large to keep twice")
    results = _reported(flow)
    # How an uneven batch weighs its rows in the loss is read off the loss itself, by `gradients`.
    if flow.targets and not trade.uneven:
        results.insert(0, _Result("loss", flow.targets))
        if gradient := _gradient(flow):
            try:
                return _compare_results(flow, trade, [gradient, *results])
            except tf.errors.OpError:  # an eager backward pass has the old shapes written into it
                pass
    return _compare_results(flow, trade, results)


def _gradient(flow: Flow) -> _Result | None:
    """What reaches the optimizer. Batch norm's backward pass cannot be made blind to the lanes."""
    if neutral.batch_norms(flow):
        return None
    summed = {
        chain.var.index: chain
        for chain in chains.chains(flow)
        if chain.applied.graded.bit_count() == len(flow.batches)
    }.values()
    sparse = [
        c.applied
        for c in summed
        if list(c.applied.shape) != c.var.fact.shape or flow.gathers_from(c.var)
    ]
    return _Result("gradient", [c.applied for c in summed], sparse=sparse) if summed else None


def _reported(flow: Flow) -> list[_Result]:
    """What the step adds to metrics and other variables, and what it hands back."""
    found = []
    for index, writes in copies.writes_from_rows(flow).items():
        values = [node.inputs[1] for node in writes if node.kind in ASSIGNMENTS]
        if flow.covers_all_lanes(values):
            found.append(_Result("variable", values, index))
    reduced = [value for note in flow.notes("reduce") for value in note.values if value]
    outputs = [
        value
        for value in dict.fromkeys([*reduced, *flow.trace.returned])
        if value.weighted and not value.graded and causes.is_numeric(value)
        # Within a replica, a metric's result is that replica's share. Its variables are compared.
        if not any(v.variable and v.variable.fact.role == "metric" for v in upstream([value]))
    ]
    # The script may combine one number from each lane in any way, so only their rows are judged.
    by_rows: dict[object, list[Value]] = {}
    for value in outputs:
        if flow.covers_all_lanes([value]):
            found.append(_Result("output", [value]))
        elif value.node and flow.has_rows(value):
            by_rows.setdefault((value.node.origin.line, value.shape[1:]), []).append(value)
    return found + [_Result("output", v) for v in by_rows.values() if flow.covers_all_lanes(v)]


def _compare_results(flow: Flow, trade: Trade, results: list[_Result]) -> None:
    if not results:
        raise _NotComparable("it hands back nothing that all replicas add to")
    choices = [node.inputs[0] for node in flow.nodes if node.kind in ("If", "Case", "While")]
    choices = [value for value in choices if flow.lanes_behind(value) and not value.graded]
    ends = [value for result in results for value in result.values]
    values = [value for value in upstream(ends + choices) if flow.lanes_behind(value)]
    columns = _columns(flow)
    computed = set(values).difference(*columns)
    if any(operation(value.kind).effect == "python" for value in computed):
        raise _NotComparable("it calls Python, which must not run twice")
    twins, batch_norms = causes.twins(flow, computed), neutral.batch_norms(flow)
    # An eager step's trace begins at its tape, and lacks what the first replica did before that.
    local = (v for v in computed if not v.graded and not flow.covers_all_lanes([v]))
    in_replicas = (v.node for v in local if v.node and v.node.origin.replica is not None)
    if any(node not in twins and "backward" not in node.origin.tags for node in in_replicas):
        raise _NotComparable("its replicas were not seen to run the same ops")
    wanted, weights = list(filter(causes.is_numeric, values)), _weights(flow)

    def neutralise(node: Node, inputs: list[Any]) -> list[Any] | None:
        if node in batch_norms:
            return neutral.batch_statistics(node, inputs, twins.get(node, [node])[0])
        return neutral.noise(node, inputs) or neutral.clipping(node, inputs)

    def run(deal: _Deal) -> Run:
        given = {
            value: probe_ops.constant(array, value.dtype)
            for column in columns
            for value, array in zip(column, deal([v.numpy() for v in column]), strict=True)
        }
        return dict(zip(wanted, replay(flow, wanted, given, weights, neutralise), strict=True))

    before, traded = run(list), run(_trade_rows)
    if any(not np.array_equal(before[value], traded[value]) for value in choices):
        raise _NotComparable("its rows decide which branch or how many turns it takes")
    halves = any(value.dtype in (tf.float16, tf.bfloat16) for value in values)
    rounding = _HALF_ROUNDING if halves else _FLOAT32_ROUNDING
    changes = [_change(result, before, traded) for result in results]
    reordered = run(_reorder_rows) if any(change > rounding for change in changes) else before
    runs = causes.Runs(flow, twins, before, traded, reordered, rounding)
    for result, change in zip(results, changes, strict=True):
        noise = _change(result, before, reordered) if change > rounding else 0.0
        if math.isnan(change):
            trade.obstacle = "a result is NaN or infinite"
        elif not noise <= rounding:
            trade.obstacle = "a result depends on the order of the rows within a replica"
        else:
            trade.results.append(result.kind)
            starts = result.values + flow.targets * (result.kind == "gradient")
            if change > causes.MARGIN * noise + rounding and (cause := runs.cause(starts)):
                shown = flow.targets if result.kind == "gradient" else result.values
                totals = [_total(shown, each) for each in (before, traded)]
                difference = Difference(result.kind, result.variable, change, totals, cause)
                trade.differences.append(difference)


def _columns(flow: Flow) -> list[list[Value]]:
    """Each input of the step, in its parts by lane. One that the lanes share stays as it is."""
    lanes = [batch.values for batch in flow.batches.values()]
    own = [[v for v in lane if sum(v in other for other in lanes) == 1] for lane in lanes]
    if not own[0]:
        raise _NotComparable("its replicas share one batch")
    if len({tuple((value.shape[1:], value.dtype) for value in lane) for lane in own}) > 1:
        raise _NotComparable("its replicas' rows have different shapes")
    return [list(column) for column in zip(*own, strict=True)]


def _weights(flow: Flow) -> dict[Var, Any]:
    """The first copy's value for every copy of a variable, and nothing yet in the metrics."""
    handles = {v.variable: v.tensor for node in flow.nodes for v in node.inputs if v.variable}
    firsts: dict[int, Any] = {}
    for var in sorted(handles, key=lambda var: var.born):
        if var.index not in firsts:
            value = variables.read(handles[var], var)
            firsts[var.index] = tf.zeros_like(value) if var.fact.role == "metric" else value
    return {var: firsts[var.index] for var in handles}


def _trade_rows(parts: list[Any]) -> list[Any]:
    """Every other row moves on to the next lane, and keeps its position there."""
    moved = slice(1, min(map(len, parts)), 2)
    traded = [part.copy() for part in parts]
    for lane, part in enumerate(traded):
        part[moved] = parts[lane - 1][moved]
    return traded


def _reorder_rows(parts: list[Any]) -> list[Any]:
    """An order that parts neighbours, and rows that face each other in the halves or the ends."""
    return [np.concatenate([part[::2], part[1::2][::-1]]) for part in parts]


def _change(result: _Result, before: Run, after: Run) -> float:
    """By what share of its size a result has moved."""
    old, new = (causes.arrays(result.values, run) for run in (before, after))
    if result.kind != "gradient":
        return causes.change(old, new, summed=result.kind != "output")
    # A sparse gradient comes in the order of the batch, so its entries are sorted.
    for index, value in enumerate(result.values):
        if value in result.sparse:
            old[index], new[index] = np.sort(old[index], None), np.sort(new[index], None)
    return causes.distance(np.concatenate(old, None), np.concatenate(new, None))


def _total(values: list[Value], run: Run) -> float | None:
    """The sum of the lanes' parts, if each is one number."""
    if any(value.size != 1 or value not in run for value in values):
        return None
    return float(sum(array.sum() for array in causes.arrays(values, run)))
