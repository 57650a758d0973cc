"""Says what was compared, and what the run never reached, so that "no faults" can be weighed."""

from collections.abc import Callable, Iterable

from samestep.check.evidence import Evidence, Place, Step

_RESULTS = {
    "gradient": "gradients",
    "loss": "loss",
    "variable": "metrics and other variables",
    "output": "outputs",
}


def describe(evidence: Evidence, at: Callable[[Place | None], str]) -> tuple[list[str], list[str]]:
    """What was compared, and what was not. `at` writes a place."""
    sites: dict[int, Step] = {}
    for step in evidence.steps:
        if len(step.lanes) > 1:
            sites.setdefault(step.site, step)
    compared, missed = [], []
    for site, step in sites.items():
        name = (step.role or "forward pass", "training step")[step.training] + at(step.place)
        trades = [trade for trade in evidence.trades if trade.site == site]
        results = {result for trade in trades for result in trade.results}
        if words := [word for result, word in _RESULTS.items() if result in results]:
            uneven = any(trade.uneven and trade.results for trade in trades)
            compared.append(
                f"{name}: {', '.join(words)}, before and after the replicas traded rows"
                + ", also of an uneven batch" * uneven
            )
        if reason := next((t.obstacle for t in trades if t.obstacle and not t.uneven), ""):
            missed.append(f"{name}, with rows traded between replicas: {reason}")
        many, one = evidence.comparison(site)
        if many and one and (one.ratio is not None or one.logged):
            what = "reported numbers" if one.ratio is None else "size of the gradients"
            compared.append(f"{name}: {what}, on {many.lanes} replicas and on one")
    return _once(compared), _once([*missed, *_never_reached(evidence, list(sites.values()))])


def _never_reached(evidence: Evidence, parallel: list[Step]) -> Iterable[str]:
    if not parallel:
        yield "several replicas: no step or pass ran on more than one"
        return
    if all(step.training for step in parallel):
        yield "evaluation or prediction on several replicas: none ran"
    splits = [stream.uneven for stream in evidence.streams if stream.uneven]
    if not splits:
        yield "a batch that splits unevenly or leaves a replica empty: none came"
    elif all(map(all, splits)):
        yield "a batch that leaves a replica empty: none came"
    yield f"any number of replicas but {len(parallel[0].lanes)}: --devices sets it"


def _once(lines: list[str]) -> list[str]:
    return list(dict.fromkeys(lines))
