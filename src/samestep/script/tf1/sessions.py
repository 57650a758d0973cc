"""Running the three parts of a `Session.run`."""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.compat import checking, sessions
from samestep.compat.patching import Patch
from samestep.compat.sessions import Feeds, Run
from samestep.graph.nodes import names_a_gradient
from samestep.passes import stateless
from samestep.runtime import spread
from samestep.script.functions import Function
from samestep.script.session import Session
from samestep.script.tf1 import cutting, importing
from samestep.script.tf1.cutting import CannotCut, Cut, Cutter

_RUNS_BEFORE_COMPILING = 2  # Of what does not train. A script may build new operations for each.
_WAY_OUT = "To spread it, write the step as a @tf.function, or use Keras's `fit`."


@dataclass
class _Fetch:
    """What is known of the runs that have the same targets, fetches and fed tensors."""

    ops: list[tf.Operation]
    conditions: list[tf.Tensor]
    trains: bool
    has_towers: bool = False  # The script itself has put its work on several devices.
    runs: int = 0
    cuts: dict[tuple[bool, ...], Cut | None] = field(default_factory=dict)
    functions: dict[tuple[Any, ...], Function] = field(default_factory=dict)


@dataclass
class _State:
    """Of one `tf.Session`."""

    fetches: dict[Any, _Fetch] = field(default_factory=dict)
    # A random operation has one stream of numbers, whichever run needs it.
    counters: dict[str, tf.Variable] = field(default_factory=dict)


class Sessions:
    def __init__(self, session: Session, *, has_a_run_folder: bool) -> None:
        self._session, self._has_a_run_folder = session, has_a_run_folder
        self._states: weakref.WeakKeyDictionary[Any, _State] = weakref.WeakKeyDictionary()

    def patches(self) -> list[Patch]:
        return sessions.runs(self._run)

    def _run(
        self,
        stock: Run,
        own: tf.compat.v1.Session,
        targets: Sequence[tf.Operation],
        fetches: Sequence[tf.Tensor],
        feeds: Feeds,
    ) -> list[Any]:
        state = self._states.setdefault(own, _State())
        fed = frozenset(reference.deref().name for reference in feeds)
        key = tuple(targets), tuple(x.name for x in fetches), fed
        if (fetch := state.fetches.get(key)) is None:
            ops = cutting.needed([*targets, *(x.op for x in fetches if x.name not in fed)], fed)
            trains = any(names_a_gradient(op.name) for op in ops)
            fetch = state.fetches[key] = _Fetch(ops, cutting.conditions(ops, fed), trains)
            fetch.has_towers = _has_towers(own, ops)
        if fetch.trains and self._has_a_run_folder:
            self._session.warn_once("A Session gets no checkpoints, so a rerun trains it again.")
        fetch.runs += 1
        cut = None
        if not fetch.has_towers and self._may_spread(own, fetch):
            values = tuple(map(bool, stock([], fetch.conditions, feeds, is_last=False)))
            cut = self._cut(fetch, values, targets, fetches, fed)
        is_early = not fetch.trains and fetch.runs <= _RUNS_BEFORE_COMPILING
        if cut is None or (is_early and not any(map(cutting.draws, cut.middle))):
            results = stock(targets, fetches, feeds)
            if fetch.trains:
                self._session.count(trains=True, spread=fetch.has_towers)
            return results

        first = stock([], cut.before, feeds, is_last=False)
        known = {x.ref(): np.asarray(value) for x, value in zip(cut.before, first, strict=True)}
        known |= feeds
        outputs = self._middle(state, fetch, cut, [known[x.ref()] for x in cut.inputs])
        feeds = {**feeds, **{x.ref(): known[x.ref()] for x in cut.passed_on}}
        feeds |= {x.ref(): value for x, value in zip(cut.outputs, outputs, strict=True)}
        feeds |= {x.ref(): np.zeros([], x.dtype.as_numpy_dtype) for x in cut.unused}
        return stock(cut.targets, fetches, feeds)

    def _may_spread(self, own: tf.compat.v1.Session, fetch: _Fetch) -> bool:
        if own.sess_str:
            self._tell(fetch, "its session is connected to a server")
        elif threading.current_thread() is not threading.main_thread():
            self._tell(fetch, "a session is spread only on the main thread")
        return not own.sess_str and threading.current_thread() is threading.main_thread()

    def _cut(
        self,
        fetch: _Fetch,
        values: tuple[bool, ...],
        targets: Sequence[tf.Operation],
        fetches: Sequence[tf.Tensor],
        fed: frozenset[str],
    ) -> Cut | None:
        """For these values of the conditions."""
        if values not in fetch.cuts:
            decided = {x.name: value for x, value in zip(fetch.conditions, values, strict=True)}
            cut, reason = None, "it has no matrix product or convolution"
            try:
                if any(map(cutting.is_work, fetch.ops)):
                    cut = Cutter(fetch.ops, fed, decided).cut(targets, fetches)
            except CannotCut as problem:
                reason = str(problem)
            except Exception as error:  # The script is valid without samestep, so it must go on.
                reason = f"samestep failed to cut its graph ({error!r}); please report that"
            if cut is None:
                self._tell(fetch, reason)
            fetch.cuts[values] = cut
        return fetch.cuts[values]

    def _middle(
        self, state: _State, fetch: _Fetch, cut: Cut, arrays: list[np.ndarray]
    ) -> list[np.ndarray]:
        with sessions.as_in_tensorflow_2():
            ranks = [array.ndim for array in arrays]
            if (function := fetch.functions.get(key := (id(cut), *ranks))) is None:
                function = fetch.functions[key] = self._function(state, fetch, cut, ranks)
            with tf.device(self._session.placement.mesh.host):
                pairs = zip(arrays, cut.inputs, strict=True)
                inputs = [tf.convert_to_tensor(array, x.dtype.base_dtype) for array, x in pairs]
            if (outputs := function(inputs, [])) is None:
                outputs = checking.call_as_it_is(function.concrete, inputs)
            return [np.array(x) for x in outputs]

    def _function(self, state: _State, fetch: _Fetch, cut: Cut, ranks: list[int]) -> Function:
        concrete = importing.function_of(cut, ranks)
        graph = spread.try_to_read(concrete)
        roles = ["weights" if cutting.variable_of(x) else "dense" for x in cut.inputs]
        samplers = [] if isinstance(graph, Exception) else stateless.samplers(graph)
        function = Function(self._session, concrete, graph, roles, trains=fetch.trains, kind=None)
        counters = function.engine.counters
        for i, node in enumerate(samplers):
            counters[i] = state.counters.setdefault(node.name, counters[i])
        return function

    def _tell(self, fetch: _Fetch, reason: str) -> None:
        if fetch.trains:
            with sessions.as_in_tensorflow_2():
                self._session.warn_of_one_device(reason, _WAY_OUT)


def _has_towers(own: tf.compat.v1.Session, ops: Sequence[tf.Operation]) -> bool:
    def named(name: str) -> tuple[str | None, int]:
        spec = tf.DeviceSpec.from_string(name)
        return spec.device_type, spec.device_index or 0

    wanted = {named(op.device) for op in ops if op.device and cutting.is_work(op)}
    return len(wanted) > 1 and wanted <= {named(device.name) for device in own.list_devices()}
