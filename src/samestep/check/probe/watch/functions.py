"""Takes over the calls of `tf.function`s that use weights: traces them, runs them or skips them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.check.probe import hooks, places, state
from samestep.check.probe.measure import logs, streams
from samestep.check.probe.trace.flow import Flow
from samestep.check.probe.trace.interpreter import Interpreter, Schedule, plan_of
from samestep.check.probe.trace.record import ITERATOR_READS, Node, Trace, Value, notes_of
from samestep.check.probe.watch import metrics, randomness, steps, variables
from samestep.check.probe.watch.variables import Var
from samestep.check.probe.world import sizes
from samestep.check.probe.world.pacing import Site
from samestep.compat import probe_ops

_MOST_SHAPES = 4
_FILE_OPS = {"SaveV2", "RestoreV2"}
_ITERATING = ITERATOR_READS | {"PyFunc", "PyFuncStateless", "EagerPyFunc"}


@dataclass
class Function:
    graph: Any
    graphs: list[Any]
    native: bool  # it cannot, or need not, be traced
    differentiates: bool
    iterates: bool  # it fetches input itself, so a call cannot be repeated
    site: Site | None = None
    slots: list[list[str]] | None = None  # the tensors that hold its batch; see `streams.record`
    feeder: Schedule | None = None  # computes only those
    whole: bool = False  # one call is one whole step or pass
    skippable: bool = False
    counters: dict[Var, Any] = field(default_factory=dict)
    results: dict[Any, list[Any]] = field(default_factory=dict)
    trainable: tuple[bool, ...] = ()


_functions: dict[Any, Function] = {}
_sites: dict[Any, Site] = {}


def _inspect(graph: Any) -> Function:
    plan = plan_of(graph)
    kinds = {step.kind for step in plan.walk()}
    graphs = plan.graphs()
    differentiates = any(
        note.kind == "gradient" and any(note.details["of"]) for g in graphs for note in notes_of(g)
    )
    if (obstacle := plan.obstacle()) and differentiates:
        state.evidence.gaps[steps.EVERYTHING] = f"a step with a {obstacle} op cannot be traced"
    iterates = bool(kinds & _ITERATING)
    return Function(graph, graphs, bool(obstacle or kinds & _FILE_OPS), differentiates, iterates)


@hooks.on("call function")
def _on_call(original: Any, atomic: Any, *args: Any) -> Any:
    if state.busy or not tf.executing_eagerly() or not places.on_script_thread():
        return original(atomic, *args)
    trace = steps.current()
    used = [var for arg in args if (var := variables.by_handle(arg))]
    weighted = any(var.weight for var in used)
    if not weighted and not (trace.time and any(trace.knows(arg) for arg in args)):
        return original(atomic, *args)
    if atomic.name not in _functions:
        with state.measuring(steps.EVERYTHING):
            _functions[atomic.name] = _inspect(atomic.graph)
    function = _functions.get(atomic.name)

    def native() -> Any:
        with state.unobserved():
            return original(atomic, *args)

    if function is None or function.native:
        return native()
    if function.differentiates:
        sizes.stop_if_too_big(used)
    randomness.count_runs(function.graphs)
    origin = places.origin()
    count = probe_ops.output_count(atomic)
    applying = trace.differentiated and not trace.updated and not function.differentiates
    inside = origin.taped or origin.replica is not None or "backward" in origin.tags
    if inside or applying or not weighted:
        if weighted:
            steps.stamp()
        return _interpret(function, args, origin, count, None) or None
    return _call(function, native, args, used, origin, count) or None


def _call(
    function: Function, native: Any, args: Any, used: list[Var], origin: places.Origin, count: int
) -> list[Any]:
    steps.flush()
    trainable = tuple(var.trainable for var in used)
    stack = tuple(places.stack())
    # A function that is traced anew for each call is still one site, with one budget.
    key = function.graph.name, function.differentiates, frozenset(used), stack
    site = function.site = function.site or _sites.get(key) or _sites.setdefault(key, Site())
    site.look_again |= function.trainable not in ((), trainable)
    site.look_again |= stack not in site.stacks and len(site.stacks) < 8
    site.stacks.add(stack)
    site.training |= function.differentiates
    function.trainable = trainable
    call = steps.Call(site, site.calls, site.traced)
    shapes = tuple(probe_ops.shape_of(arg) for arg in args)
    site.skippable = function.skippable
    skip = site.skippable and site.skipping and shapes in function.results and not call.traced
    metrics.before_step()
    metrics.belongs_to(site)
    site.count()
    if skip:
        state.evidence.shortened = True
        _feed(function, args, origin)
        for var, increment in function.counters.items():
            handle, dtype = probe_ops.handle_of(var.source), increment.dtype.as_datatype_enum
            probe_ops.execute("AssignAddVariableOp", [handle, increment], ("dtype", dtype), 0)
        return function.results[shapes]
    before = _snapshot(used)
    results = None
    # A short last batch is always looked at. It is split unevenly, and may leave a replica empty.
    short = shapes not in function.results and (
        len(function.results) < _MOST_SHAPES or any(shape[:1] == (0,) for shape in shapes if shape)
    )
    if function.whole and not (call.traced or function.iterates or short):
        results = native() or []
        if site.training and _newly_non_finite(before):
            for var, tensor in before.items():  # take the step back, to watch it go wrong
                handle, dtype = probe_ops.handle_of(var.source), tensor.dtype.as_datatype_enum
                probe_ops.execute("AssignVariableOp", [handle, tensor], ("dtype", dtype), 0)
            results = None
        else:
            _feed(function, args, origin)
    if results is None:
        steps.begin(call)
        results = _interpret(function, args, origin, count, call)
        function.counters = _increments(before) or function.counters
    function.results[shapes] = results
    logs.record(site, results)
    return results


def _interpret(
    function: Function, args: Any, origin: places.Origin, count: int, call: steps.Call | None
) -> list[Any]:
    looped = False

    def after_turn(fetched: bool) -> bool:
        """A loop inside the function makes one step with each turn that updates or fetches."""
        nonlocal looped
        if call is None or not (
            steps.current().updated or (fetched and not function.differentiates)
        ):
            return False
        looped = True
        steps.flush()
        steps.begin(steps.Call(call.site, call.site.calls, call.site.traced))
        call.site.count()
        state.evidence.shortened |= call.site.overdue
        return call.site.overdue

    graph, trace = function.graph, steps.current()
    held = {t.name: (trace.value(arg), arg) for t, arg in zip(graph.inputs, args, strict=False)}
    with state.unobserved():
        caller = Node("", (), [], origin, probe_ops.eager_device() if call is None else "")
        values = Interpreter(steps.current, after_turn).run(plan_of(graph), held, caller)
    results = [held[tensor.name] for tensor in graph.outputs[:count]]
    for value, tensor in results:
        steps.current().alias(tensor, value)
    if call is not None and not looped:
        trace.returned = [value for value, _ in results]
        complete = trace.updated or not function.differentiates
        call.learn = lambda flow: _learn(function, flow, values, complete)
    return [tensor for _, tensor in results]


def _learn(
    function: Function, flow: Flow, values: dict[str, Value], complete: bool
) -> list[list[Value]] | None:
    """Find out where the batch is, so that later calls can show it without being traced."""
    if not complete:
        return None
    names = {value: name for name, value in reversed(values.items())}
    batch = streams.columns(flow, among=names)
    if not function.whole:
        graph = function.graph
        function.slots = [[names[value] for value in column] for column in batch]
        keep = [name for column in function.slots for name in column]
        roots = [graph.get_tensor_by_name(name).op for name in keep]
        roots += [op for op in graph.get_operations() if op.type in ITERATOR_READS]
        function.feeder = Schedule(
            graph, roots, keep, given=[tensor.name for tensor in graph.inputs]
        )
        feeds = any(step.kind in _ITERATING for step in function.feeder.walk())
        function.whole, function.skippable = True, feeds or not function.iterates
    return batch


def _feed(function: Function, args: Any, origin: places.Origin) -> None:
    """Compute the call's batch and nothing else."""
    assert function.feeder is not None and function.slots is not None and function.site
    scratch = Trace()
    inputs = zip(function.graph.inputs, args, strict=False)
    held = {tensor.name: (scratch.value(arg), arg) for tensor, arg in inputs}
    with state.unobserved():
        caller = Node("", (), [], origin, "")
        Interpreter(lambda: scratch, lambda _: False).run(function.feeder, held, caller)
    with state.measuring(*streams.RULES):
        batch = [[held[name][1].numpy() for name in column] for column in function.slots]
        streams.record(function.site, places.stack(), state.role(), batch)


def _snapshot(used: list[Var]) -> dict[Var, Any]:
    try:
        return {var: variables.read(probe_ops.handle_of(var.source), var) for var in used}
    except tf.errors.OpError:  # the function initialises them
        return {}


def _newly_non_finite(before: dict[Var, Any]) -> bool:
    weights = (var for var in before if var.weight and var.primary)
    return not state.evidence.non_finite and not all(np.isfinite(v.value()).all() for v in weights)


def _increments(before: dict[Var, Any]) -> dict[Var, Any]:
    counters = (var for var in before if not var.fact.shape and "int" in var.fact.dtype)
    changes = {var: var.value() - before[var].numpy() for var in counters}
    return {var: probe_ops.constant(change) for var, change in changes.items() if change > 0}


@hooks.on("define function")
def _without_xla(original: Any, *args: Any, **kwargs: Any) -> None:
    """XLA cannot reach variables on a second logical CPU, and changes no result."""
    if kwargs.get("jit_compile"):
        kwargs["jit_compile"] = None
    original(*args, **kwargs)
