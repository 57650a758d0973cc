"""Measures each differentiated loss: its scale, its clipping, and whose gradients are applied."""

import math

import numpy as np
import tensorflow as tf

from samestep.check.evidence import Clip, Descent
from samestep.check.probe import state
from samestep.check.probe.measure.chains import DIVISIONS, Chain, Factor, reduction
from samestep.check.probe.measure.replay import replay
from samestep.check.probe.trace.flow import Flow, own_line, results, targets, upstream
from samestep.check.probe.trace.record import Node, Note, Value

# Loss scales in use are 128 or more. Below this, a factor is more likely the weight of a term.
_SMALLEST_SCALE = 64


def is_stock(node: Node) -> bool:
    """Whether Keras did this by itself, with no line of the user's asking for it."""
    origin = node.origin
    return origin.owner is not None or "optimizer" in origin.tags or origin.line == origin.launch


def descents(flow: Flow, chains: list[Chain], thorough: bool) -> list[Descent]:
    groups: dict[object, list[Note]] = {}
    for note in flow.gradients:
        shapes = tuple(tuple(group[0].fact.shape) for group in note.details["of"] if group)
        if targets(note):
            groups.setdefault((note.origin.line, shapes), []).append(note)
    found = []
    for notes in groups.values():
        raw = {value for note in notes for value in results(note)}
        ways: dict[object, list[Chain]] = {}
        for chain in sorted(chains, key=lambda chain: -chain.applied.size):
            if chain.values[-1] in raw:
                ways.setdefault(_way(chain), []).append(chain)
        for number, alike in enumerate(ways.values() or [[]]):
            found.append(_descent(flow, notes, alike, thorough and not number))
    return found


def _way(chain: Chain) -> object:
    """Equal for weights whose gradients are scaled, summed and clipped alike."""
    scale = f"{math.prod(factor.size for factor in chain.factors):.3g}"
    steps = {chain.merge: "sum"} | {factor.node: "scale" for factor in chain.factors}
    steps |= dict.fromkeys(chain.clips, "clip")
    order = tuple(dict.fromkeys(steps[v.node] for v in chain.values if v.node and v.node in steps))
    return scale, order, chain.sums, chain.by_hand, chain.update.origin.owner


def _descent(flow: Flow, notes: list[Note], chains: list[Chain], thorough: bool) -> Descent:
    loss = targets(notes[0])[0]
    gradients = [value for value in results(notes[0]) if value is not None]
    descent = Descent(own_line(flow, loss), notes[0].origin.line)
    descent.float16 = any(
        value.dtype == tf.float16 and value.weighted for value in upstream([loss])
    )
    halves = descent.half = descent.float16 or any(
        value.dtype == tf.bfloat16 for value in flow.on_path
    )
    summed = reduction(loss)
    rows = [batch.rows for batch in flow.batches.values()]
    scales = [f for f in summed.factors if f.outer and _is_scale(f.size, f, halves, rows)]
    descent.scale = math.prod(factor.size for factor in scales)
    descent.mean_place = own_line(flow, summed.mean.outputs[0]) if summed.mean else None
    descent.counts_own_rows = any(_counts_own_rows(factor.node) for factor in summed.factors)
    if not chains:
        return descent
    chain = max(chains, key=lambda c: c.applied.size)
    descent.update, descent.by_hand = chain.update.origin.line, chain.by_hand
    descent.optimizer = chain.update.origin.owner
    descent.weights = sorted({each.var.index for each in chains})
    descent.merge = chain.merge.origin.line if chain.merge else None
    descent.merged_twice = chain.sums > 1
    unscales = _unscales(chain, descent.scale, halves, rows)
    descent.unscale = math.prod(factor.size for factor in unscales)
    descent.unscale_place = unscales[0].node.origin.line if unscales else None
    if notes[0].details["seeded"] and not scales:  # the scale may be in the seed
        descent.scale = 1 / descent.unscale
    after = math.prod(f.size for f in chain.factors if f not in unscales and not chain.by_hand)
    weight = summed.weight / math.prod(factor.size for factor in scales) * after
    if summed.shape:
        counts = summed.shape[0], math.prod(summed.shape)
        descent.averaged = weight * counts[0] <= 4 * len(rows) and weight < 0.5
        own_mean = any(math.isclose(weight * count, 1, rel_tol=1e-3) for count in counts)
        own_mean &= flow.in_strategy or counts[0] != sum(rows)  # towers may join their rows first
        descent.lane_means = own_mean and len(rows) > 1 and not chain.by_hand and bool(summed.mean)
    _contributors(descent, chains)
    descent.clips = _clips(chains, [factor.node for factor in unscales], descent)
    if descent.float16 and thorough:
        with state.measuring("fp16-underflow"):
            _underflow(flow, descent, notes[0], gradients)
    return descent


def _unscales(chain: Chain, scale: float, halves: bool, rows: list[int]) -> list[Factor]:
    factors = [factor for factor in chain.factors if factor.size]
    exact = [f for f in factors if scale > 1 and math.isclose(f.size * scale, 1, rel_tol=1e-3)]
    if exact:
        return exact
    if chain.by_hand:  # its learning rate is among the factors, and may have the scale folded in
        return [f for f in factors if f.size * scale < 1 < scale]
    return [f for f in factors if _is_scale(1 / f.size, f, halves, rows)]


def _counts_own_rows(node: Node) -> bool:
    numbers = [value for value in node.inputs if not value.weighted]
    sizes = {"Shape", "Size", "Prod"}  # the last, of a shape that was known when it was traced
    kinds = {value.kind for value in upstream(numbers, lambda node: node.kind not in sizes)}
    return node.kind == "Mean" or bool(kinds & sizes and "AddN" not in kinds)


def _is_round(number: float) -> bool:
    return abs(math.log2(number) - round(math.log2(number))) < 1e-3


def _is_scale(size: float, factor: Factor, halves: bool, rows: list[int]) -> bool:
    if size < _SMALLEST_SCALE or not math.isfinite(size):
        return False
    if "optimizer" in factor.node.origin.tags or (factor.variable and _is_round(size)):
        return True
    counts_rows = any(math.isclose(size, count, rel_tol=1e-4) for count in (*rows, sum(rows)))
    return (
        halves
        and not (counts_rows and factor.size < 1)
        and (_is_round(size) or round(size) % 100 == 0)
    )


def _contributors(descent: Descent, chains: list[Chain]) -> None:
    lanes: dict[object, list[int]] = {}
    for chain in chains:
        lanes.setdefault(chain.var, []).append(chain.applied.graded)
    descent.contributors = min(mask.bit_count() for masks in lanes.values() for mask in masks)
    descent.separate = any(len(set(masks)) > 1 for masks in lanes.values())


def _clips(chains: list[Chain], unscales: list[Node], descent: Descent) -> list[Clip]:
    # A single number cannot be told from its own norm, so its clip is not followed.
    clipped = [chain for chain in chains if chain.clips and chain.applied.size > 1]
    if not clipped:
        return []
    chain = max(clipped, key=lambda c: c.applied.size)
    last, first = chain.clips[0], chain.clips[-1]
    by_value = last.kind not in {"Mul", *DIVISIONS}
    gains, sizes = [], []
    for each in clipped:
        before = each.values[each.values.index(each.clips[-1].outputs[0]) + 1].floats()
        after = each.clips[0].outputs[0].floats()
        gains.append(np.linalg.norm(after) / (np.linalg.norm(before) or 1) if before.any() else 1.0)
        sizes.append(np.abs(after).max() if by_value else np.linalg.norm(after))
    position = chain.values.index(last.outputs[0])
    later = {value.node for value in chain.values[:position]}
    return [
        Clip(
            first.origin.place,
            stock=is_stock(first),
            before_reduce=last.outputs[0].graded != chain.applied.graded,
            before_unscale=bool(later.intersection(unscales)),
            gain=float(np.nan_to_num(min(gains), nan=1.0)),
            applied=float(np.nan_to_num(max(sizes))) * descent.unscale,
        )
    ]


def _underflow(flow: Flow, descent: Descent, note: Note, gradients: list[Value]) -> None:
    """Take the same gradients again in float32, and see how many entries float16 lost."""
    exact = replay(flow, gradients, widen=True)
    owners = [of for of, v in zip(note.details["of"], results(note), strict=True) if v is not None]
    for owner, value, tensor in zip(owners, gradients, exact, strict=True):
        got, true = value.floats(), tensor.numpy().astype("float64")
        if (
            owner
            and got.size >= 8
            and np.isfinite(got).all()
            and np.isfinite(true).all()
            and true.any()
        ):
            lost = float(((got == 0) & (true != 0)).sum() / (true != 0).sum())
            error = float(np.linalg.norm(got - true) / np.linalg.norm(true))
            if min(lost, error) > min(descent.lost, descent.lost_error):
                descent.lost, descent.lost_error, descent.lost_weight = lost, error, owner[0].index
