"""Measures one traced step or forward pass."""

from typing import Any

import numpy as np

from samestep.check.evidence import Draw, Entry, Lane, ModeCall, Offer, Step
from samestep.check.probe import state
from samestep.check.probe.measure import (
    axes,
    chains,
    copies,
    gradients,
    labels,
    losses,
    picks,
    rows,
    tiles,
)
from samestep.check.probe.trace.flow import Flow, results, targets, unshaped, upstream
from samestep.check.probe.trace.record import FUSED_BATCH_NORMS, Node, Value, is_random
from samestep.check.probe.watch import randomness, variables
from samestep.check.probe.watch.variables import Var
from samestep.check.probe.world.pacing import Site

_MOST_STEPS = 600
_NORMALISING = FUSED_BATCH_NORMS | {"Rsqrt", "Sqrt"}
_SLICES = ("StridedSlice", "Slice", "Split", "SplitV")
_GRADIENT_RULES = ("loss-scale", "no-reduce", "clip-before-reduce", "clip-before-unscale")


def measure(flow: Flow, site: Site, call: int) -> None:
    trace = flow.trace
    place = trace.stack[0] if trace.stack else None
    step = Step(site.number, call, trace.time, flow.training, place, trace.role)
    found: list[chains.Chain] = []
    with state.measuring(*_GRADIENT_RULES):
        found = chains.chains(flow)
    with state.measuring("loss-scale", "metric-reduce"):
        tiles.measure(flow, site, found)
    if state.job.reference or len(state.evidence.steps) >= _MOST_STEPS:
        return
    state.evidence.steps.append(step)
    with state.measuring("same-batch", "idle-replicas"):
        _lanes(flow, step)
    with state.measuring("not-updated", "regularizer-dropped"):
        _weights(flow, step, found)
    with state.measuring("training-flag"):
        step.modes = [_mode(flow, step, note) for note in flow.notes("mode") if note.values[0]]
        _statistics(flow, step)
    with state.measuring("copies-differ", "metric-reduce"):
        step.parted, step.partial_totals = copies.parted(flow), copies.partial(flow)
    with state.measuring("dropped-replica"):
        picks.measure(flow, step)
    with state.measuring("same-noise", "frozen-random"):
        step.draws = _draws(flow)
    with state.measuring("preprocess-mismatch"):
        step.entries = _entries(flow)
    with state.measuring("logits-mismatch", "broadcast-loss"):
        if flow.training:
            step.squashes, step.broadcasts = losses.squashes(flow), losses.broadcasts(flow)
    if flow.training:
        with state.measuring("wrong-axis"):
            step.axes = axes.axes(flow)
        with state.measuring("invalid-labels", "output-activation"):
            step.bad_labels, step.bounded_outputs = (
                labels.bad_labels(flow),
                labels.bounded_outputs(flow),
            )
        with state.measuring("stuck-schedule"):
            step.schedule_counters = _schedule_counters(flow)
    with state.measuring(*_GRADIENT_RULES, "scale-mismatch", "fp16-underflow"):
        step.descents = gradients.descents(flow, found, thorough=not site.updates or call >= 16)


def _indices(found: Any) -> list[int]:
    return sorted({var.index for var in found})


def _lanes(flow: Flow, step: Step) -> None:
    first = None
    for batch in flow.batches.values():
        real = [value for value in batch.values if not is_random(value.kind)]
        real = [value for value in real if not _was_drawn(value)] or real
        if real and batch.rows and rows.is_rich([real[0].numpy()]):
            real = real[:1]
        hashes = rows.hashes([v.numpy() for v in real]) if real and batch.rows else np.zeros(0)
        first = hashes if first is None else first
        # Rows of few possible values repeat by chance; then only the same order is telling.
        same = len(np.unique(hashes)) > 1 or (len(hashes) == 1 and real[0].size > 8)
        shared = len(hashes) * (same and np.array_equal(hashes, first))
        if real and batch.rows and rows.is_rich([value.numpy() for value in real]):
            shared = int(np.isin(hashes, first).sum())
        source = real[0].node.origin.line if real and real[0].node else None
        step.lanes.append(Lane(batch.rows, variables.digest(hashes), shared, source))
        step.labelled |= bool(batch.labels)
        step.launch = batch.entry.node.origin.launch
    _offered(flow, step)
    if len(flow.batches) == 1 and flow.gradients and not flow.gradients[0].details["taped"]:
        _stacked(flow, step)


def _stacked(flow: Flow, step: Step) -> None:
    """Count TF1 towers that came out as one lane because they share a device."""
    first = next(iter(flow.batches.values())).entry
    towers = {e.data.origins for e in flow.entries if e.weight is first.weight}
    one_line = all(
        e.node.origin.line == first.node.origin.line
        for e in flow.entries
        if e.weight is first.weight
    )
    meant = len(towers) == state.job.devices and state.evidence.listed_devices
    if one_line and (meant or (first.node.device and len(flow.gradients) >= len(towers) > 1)):
        step.stacked, step.launch = len(towers), first.node.origin.line


def _was_drawn(value: Value) -> bool:
    return value.dtype.is_floating and randomness.drawn_at(value.numpy()) is not None


def _offered(flow: Flow, step: Step) -> None:
    """If the step slices its batch out of a larger input: how much of that does it take?"""
    batch = next(iter(flow.batches.values()), None)
    if batch and batch.inputs and (node := batch.inputs[0].node) and node.kind in _SLICES:
        whole = node.sources[0]
        taken = [
            value
            for other in flow.forward
            if other.kind in _SLICES and other.sources[0] is whole
            for value in other.outputs
            if value in flow.on_path
        ]
        if whole.size < 2**24:
            digest = variables.digest(whole.numpy())
            count = sum(value.shape[0] for value in taken if value.shape)
            step.offered = Offer(whole.shape[0], count, digest, node.origin.line)


def _reads(values: Any) -> list[Var]:
    return [value.variable for value in values if value.variable is not None]


def _is_pristine(flow: Flow, var: Var) -> bool:
    handle = next(v for node in flow.nodes for v in node.inputs if v.variable is var)
    value = variables.read(handle.tensor, var).numpy()
    return not var.restored and variables.digest(value) in var.initial


def _weights(flow: Flow, step: Step, found: list[chains.Chain]) -> None:
    step.read = _indices(_reads(value for node in flow.nodes for value in node.inputs))
    step.updated = _indices(node.writes for node in flow.updates)
    for var in flow.trace.written:  # noted now, as the script may initialise it again later
        if var.primary and var.initial and not var.fact.changed:
            var.fact.changed = not _is_pristine(flow, var)
    step.update = flow.updates[0].origin.line if flow.updates else None
    reached: set[Var] = set()
    for note in flow.gradients:

        def differentiable(node: Node, taped: bool = note.details["taped"]) -> bool:
            recorded = node.origin.taped or not taped
            real = all(
                not value.dtype.is_integer and not value.dtype.is_bool for value in node.outputs[:1]
            )
            return recorded and real and node.kind != "StopGradient"

        live = list(upstream(targets(note), differentiable))
        reached.update(var for var in _reads(live) if var.weight)
        penalties = (
            v
            for v in live
            if v.weighted and not (v.shape or v.origins) and v.kind not in ("", "ReadVariableOp")
        )
        step.penalised += _indices(var for value in penalties for var in value.weights)
        pairs = zip(note.details["of"], results(note), strict=True)
        step.no_gradient += _indices(
            of[0] for of, value in pairs if of and value is None and of[0].trainable
        )
    used = {var for var in _reads(flow.on_path) if var.weight}
    step.reached = _indices(var for var in reached if var.trainable)
    step.frozen = _indices(var for var in used if not var.trainable)
    step.used = _indices(used)
    step.descended = _indices(
        c.var
        for c in found
        if not (c.by_hand and c.update.kind == "AssignVariableOp" and c.applied.kind == "Cast")
    )
    votes = (
        n.inputs[0].graded for n in flow.nodes if n.kind == "If" and "optimizer" in n.origin.tags
    )
    step.finite_votes = max((mask.bit_count() for mask in votes), default=0)
    idle = {var for var in used if var.primary and var.index not in step.updated}
    step.pristine = _indices(var for var in idle if _is_pristine(flow, var))
    step.zero_gradient = _indices(
        c.var for c in found if c.applied.tensor is not None and not c.applied.numpy().any()
    )
    for note in flow.notes("added loss"):
        added = [value for value in note.values if value is not None and value.weighted]
        added = [value for value in added if value.tensor is None or value.numpy().any()]
        if flow.targets and added and not flow.on_path.intersection(added) and note.origin.place:
            learning = set(_indices(_reads(upstream(added)))) & set(step.updated)
            step.dropped_losses += [note.origin.place] * bool(learning)


def _schedule_counters(flow: Flow) -> list[int]:
    """The script's own integer counters that the size of an update is computed from."""

    def after_the_gradient(node: Node) -> bool:
        return "backward" not in node.origin.tags and not flow.on_path.intersection(node.outputs)

    inputs = (value for node in flow.updates for value in node.sources[1:])
    return _indices(
        var
        for value in upstream(inputs, after_the_gradient)
        if value.node and value.kind == "ReadVariableOp" and not value.shape
        if (var := value.node.inputs[0].variable) and var.fact.role == "model"
        if value.dtype.is_integer and not value.numpy()
    )


def _mode(flow: Flow, step: Step, note: Any) -> ModeCall:
    details, (output, flag) = note.details, note.values
    layer = details["layer"]
    training = bool(details["mode"] if flag is None else flag.numpy())
    own = _indices(var for weight in details["model"].weights for var in variables.copies(weight))
    means = variables.copies(getattr(layer, "moving_mean", None))
    value = means[0].value() if means else None
    return ModeCall(
        id(layer),
        layer.name,
        statistics=bool(means),
        training=training,
        asked=details["asked"],
        learning=output in flow.on_path and bool(set(own or step.updated) & set(step.updated)),
        untouched=value is not None and not value.any(),
        local=bool(means)
        and training
        and 0
        < sum(bool(output.origins.intersection(b.values)) for b in flow.batches.values())
        < len(flow.batches),
        place=details["called"],
        line=None if note.origin.line == details["called"] else note.origin.line,
        made=details["made"],
    )


def _is_statistic(var: Var | None) -> bool:
    return (
        var is not None
        and var.floating
        and var.fact.role == "model"
        and not var.weight
        and len(var.fact.shape) == 1
    )


def _statistics(flow: Flow, step: Step) -> None:
    """Running statistics, also those of a batch norm that was written by hand."""
    moved = [
        n.writes
        for n in flow.nodes
        if _is_statistic(n.writes) and n.sources[1].origins and n.sources[1].weighted
    ]
    step.moved_statistics = _indices(moved)
    divided = [
        v
        for node in flow.forward
        if node.kind in _NORMALISING and not node.attr("is_training")
        for v in node.sources
    ]
    stored = _reads(upstream((v for v in divided if not v.origins), lambda node: True))
    step.stale_statistics = _indices(
        var
        for var in stored
        if _is_statistic(var) and var.layer is None and var not in moved and _is_pristine(flow, var)
    )


def _draws(flow: Flow) -> list[Draw]:
    found: list[Draw] = []
    counts = {batch.rows for batch in flow.batches.values()}
    inert = {
        origin
        for node in flow.forward
        if node.kind == "GreaterEqual"
        and "dropout" in node.origin.tags
        and node.outputs[0].numpy().all()
        for origin in node.outputs[0].origins
    }

    takers: dict[Value, set[int]] = {}
    for entry in flow.entries:
        for origin in entry.data.origins:
            takers.setdefault(origin, set()).add(entry.node.lane)

    def add(value: Value, node: Node, outside: bool) -> None:
        per_row = value.shape[0] in counts
        dropout, digest = "dropout" in node.origin.tags, variables.digest(value.numpy())
        place = (randomness.drawn_at(value.numpy()) if outside else None) or node.origin.place
        for_all = flow.in_strategy and node.origin.replica is None  # drawn before `strategy.run`
        for lane in takers.get(value, [node.lane]) if for_all or outside else [node.lane]:
            found.append(Draw(place, lane, digest, per_row, dropout, outside))

    handed_in: set[Value] = set()
    for node in flow.forward:
        for value in (
            node.outputs if is_random(node.kind) and "build" not in node.origin.tags else ()
        ):
            if value.size >= 8 and value.tensor is not None and value not in inert:
                add(value, node, outside=False)
        for value in node.sources if flow.training else ():
            fixed = value.kind in ("", "Const") and value.dtype.is_floating and value.size >= 8
            if fixed and value.shape[0] in counts and value not in handed_in:
                handed_in.add(value)
                table = node.kind == "MatMul" and value is node.inputs[1]
                if not table and _was_drawn(value):
                    add(value, node, outside=True)
    return found


def _entries(flow: Flow) -> list[Entry]:
    found = []
    for entry in flow.entries:
        data = entry.data
        real = any(not is_random(origin.kind) and origin.kind != "Const" for origin in data.origins)
        first = (
            entry.node.lane in flow.batches
            and flow.batches[entry.node.lane].entry.weight is entry.weight
        )
        if real and first and data.dtype.is_floating and data.size and len(data.shape) > 1:
            image = unshaped(data)  # before a Flatten, while its channels can be told apart
            array = (
                (image if image.shape[:1] == data.shape[:1] else data)
                .numpy()[:256]
                .astype("float32")
            )
            columns = array.reshape(-1, array.shape[-1] if array.shape[-1] <= 64 else 1)
            if np.isfinite(array).all():
                means, spreads = columns.mean(0).tolist(), columns.std(0).tolist()
                low, high = float(array.min()), float(array.max())
                found.append(Entry(entry.weight.index, len(array), means, spreads, low, high))
    return found
