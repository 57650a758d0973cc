"""Finds the results of which the script takes one replica's part, and never looks at the others."""

from samestep.check.evidence import Pick, Step
from samestep.check.probe.measure import copies
from samestep.check.probe.trace.flow import Flow

taken: set[int] = set()  # the parts that the script or a library has asked for, by their keys
_open: list[tuple[Step, Pick, list[int]]] = []


def measure(flow: Flow, step: Step) -> None:
    notes = flow.notes("pick")
    if not notes:
        return
    combined = {v for node in flow.nodes if node.origin.replica is None for v in node.sources}
    alone = not flow.notes("reduce") and not copies.writes_from_rows(flow)
    for note in notes:
        kept, *others = note.values
        if not all(note.values) or not kept.weighted or flow.covers_all_lanes([kept]):
            continue
        handed_on = combined.union(flow.trace.returned if note.details["in_graph"] else ())
        if flow.lanes_behind(kept) and not handed_on.intersection(others):
            pick = Pick(note.details["replica"], alone, note.origin.line)
            _open.append((step, pick, note.details["others"]))


def summarise() -> None:
    """Only now is it known that the script did not come back for the other parts."""
    for step, pick, others in _open:
        if taken.isdisjoint(others):
            step.picks.append(pick)
