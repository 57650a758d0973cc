"""Notices NumPy and Python random numbers that are drawn while a function is being traced."""

import random
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.check.evidence import FrozenDraw, Place
from samestep.check.probe import places, state
from samestep.check.probe.watch import variables
from samestep.compat import patching

_NUMPY = [
    "beta",
    "binomial",
    "choice",
    "dirichlet",
    "exponential",
    "gamma",
    "gumbel",
    "integers",
    "laplace",
    "logistic",
    "lognormal",
    "multinomial",
    "normal",
    "permutation",
    "poisson",
    "rand",
    "randint",
    "randn",
    "random",
    "random_sample",
    "shuffle",
    "standard_normal",
    "uniform",
]
_PYTHON = [
    "betavariate",
    "choice",
    "choices",
    "gauss",
    "normalvariate",
    "randint",
    "random",
    "randrange",
]
_PYTHON += ["sample", "shuffle", "uniform"]
_REMEMBERED = 4096

_frozen: dict[Any, list[FrozenDraw]] = {}  # by graph
_born: dict[int, Any] = {}  # generators that were seeded inside a trace
_drawn: dict[int, Place | None] = {}


def install() -> None:
    for name in _NUMPY:
        if hasattr(np.random, name):
            patching.wrap(np.random, name, _on_draw)
    for name in _PYTHON:
        patching.wrap(random, name, _on_draw)
    generator, legacy = _observed(np.random.Generator), _observed(np.random.RandomState)

    def new_generator(original: Any, seed: Any = None) -> Any:
        made = original(seed)
        if made is seed or not places.caller():
            return made
        return _seeded(generator(made.bit_generator), seed)

    class RandomState(legacy, metaclass=_AnyRandomState):  # type: ignore[misc,valid-type]
        def __init__(self, seed: Any = None) -> None:
            super().__init__(seed)
            _seeded(self, seed)

    patching.wrap(np.random, "default_rng", new_generator)
    np.random.RandomState = RandomState  # type: ignore[misc]


class _AnyRandomState(type):
    """Libraries test generators that they made themselves against `np.random.RandomState`."""

    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, np.random.mtrand.RandomState)


def _observed(base: type) -> Any:
    subclass = type(base.__name__, (base,), {"__module__": base.__module__})
    for name in _NUMPY:
        if hasattr(base, name):
            patching.wrap(subclass, name, _on_draw)
    return subclass


def _seeded(generator: Any, seed: Any) -> Any:
    """One that is seeded where it is used is meant to give the same numbers each time."""
    if seed is not None and tf.inside_function():
        _born[id(generator)] = generator
    return generator


def _on_draw(original: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if not tf.inside_function():
        if isinstance(result, np.ndarray) and result.size >= 8:
            remember(result)
    elif (place := places.caller()) and not (args and id(args[0]) in _born):
        tags = places.all_tags()
        if "build" not in tags:
            graph = tf.compat.v1.get_default_graph()
            draw = FrozenDraw(place, original.__name__, 0, pipeline="pipeline" in tags)
            _frozen.setdefault(graph, []).append(draw)
            state.evidence.frozen_draws.append(draw)
    return result


def remember(array: Any) -> None:
    if array.dtype.kind == "f" and array.size <= 2**20 and len(_drawn) < _REMEMBERED:
        _drawn[variables.digest(array.astype("float32"))] = places.caller()


def drawn_at(array: Any) -> Place | None:
    """The user's line that drew exactly this array, if one did."""
    return _drawn.get(variables.digest(array.astype("float32")))


def count_runs(graphs: list[Any]) -> None:
    for graph in graphs if _frozen else ():
        for draw in _frozen.get(graph, ()):
            draw.runs += 1
