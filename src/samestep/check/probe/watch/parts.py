"""Sees which replicas' parts the script takes out of what `strategy.run` returned.

NumPy reads a tensor without any call that could be watched. So the tuple of parts is watched.
"""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from samestep.check.evidence import Pick
from samestep.check.probe import hooks, places, state
from samestep.check.probe.measure import picks
from samestep.check.probe.watch import steps
from samestep.compat import probe_ops


class _Parts(tuple[Any, ...]):
    def __iter__(self) -> Iterator[Any]:
        _take(super().__getitem__(slice(None)))
        return super().__iter__()

    def __getitem__(self, index: Any) -> Any:
        parts = super().__getitem__(slice(None))
        _take(parts[index])
        if isinstance(index, int) and (place := places.caller()):
            pick = Pick(index % len(parts), len(parts), True, place)
            for tensors in zip(*map(tf.nest.flatten, parts), strict=False):
                _record(pick, list(tensors))
        return parts[index]


def install() -> None:
    probe_ops.wrap_per_replica_values(_watched)


@hooks.on("local results")
def _on_local_results(original: Any, *args: Any, **kwargs: Any) -> Any:
    return _watched(original(*args, **kwargs))


def _watched(parts: tuple[Any, ...]) -> tuple[Any, ...]:
    if len(parts) < 2 or state.busy:
        return parts
    if places.caller():
        return _Parts(parts)
    _take(parts)
    return parts


def _record(pick: Pick, tensors: list[Any]) -> None:
    kept = tensors.pop(pick.replica)
    others, in_graph = _keys(tensors), not tf.executing_eagerly()
    picks.picked[_keys([kept])[0]] = pick, others
    steps.note("pick", [kept, *tensors], pick=pick, others=others, in_graph=in_graph)


def _take(parts: Any) -> None:
    picks.taken.update(_keys(tf.nest.flatten(parts)))


def _keys(tensors: list[Any]) -> list[int]:
    """An eager tensor's address is used again once it is freed, so it goes by its number."""
    eager = probe_ops.EagerTensor
    return [probe_ops.tensor_id(t) if isinstance(t, eager) else id(t) for t in tensors]
