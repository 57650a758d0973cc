"""Finds where the script takes one replica's part of something, and never looks at the others."""

from dataclasses import replace

from samestep.check.evidence import Pick, Step
from samestep.check.probe.measure import copies
from samestep.check.probe.trace.flow import Flow
from samestep.compat import probe_ops

# Tensors go by their keys; see `watch.parts`.
taken: set[int] = set()  # the parts that the script or a library has asked for
picked: dict[int, tuple[Pick, list[int]]] = {}  # those that it took singly, with the other parts
_open: list[tuple[Step, Pick, list[int]]] = []


def measure(flow: Flow, step: Step) -> None:
    if len(flow.batches) == 1:
        _of_batch(flow, step)
    elif flow.notes("pick"):
        _of_results(flow, step)


def _of_batch(flow: Flow, step: Step) -> None:
    """The whole pass runs on one part of a distributed batch."""
    (batch,) = flow.batches.values()
    for value in batch.inputs[:1]:
        if value.tensor is not None and (found := picked.get(probe_ops.tensor_id(value.tensor))):
            _open.append((step, *found))


def _of_results(flow: Flow, step: Step) -> None:
    combined = {v for node in flow.nodes if node.origin.replica is None for v in node.sources}
    alone = not flow.notes("reduce") and not copies.writes_from_rows(flow)
    for note in flow.notes("pick"):
        kept, *others = note.values
        if not all(note.values) or not kept.weighted or flow.covers_all_lanes([kept]):
            continue
        handed_on = combined.union(flow.trace.returned if note.details["in_graph"] else ())
        if flow.lanes_behind(kept) and not handed_on.intersection(others):
            _open.append((step, replace(note.details["pick"], alone=alone), note.details["others"]))


def summarise() -> None:
    """Only now is it known that the script did not come back for the other parts."""
    for step, pick, others in _open:
        if taken.isdisjoint(others):
            step.picks.append(pick)
