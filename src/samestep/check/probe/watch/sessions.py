"""Watches `Session.run`. The session runs as asked; a traced call is repeated on copies."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.check.probe import hooks, places, state
from samestep.check.probe.measure import logs, streams
from samestep.check.probe.trace.flow import Flow
from samestep.check.probe.trace.interpreter import Interpreter, Schedule, ancestors, plan_of
from samestep.check.probe.trace.record import Node, Value, is_write, notes_of, origin_of
from samestep.check.probe.watch import checkpoints, metrics, steps, variables
from samestep.check.probe.watch.variables import Var
from samestep.check.probe.world import sizes
from samestep.check.probe.world.pacing import Site
from samestep.compat import probe_ops

_CONTROL = ("If", "While", "Case", "StatefulPartitionedCall")
_ON_VARIABLES = {
    *("VarHandleOp", "VarIsInitializedOp", "VariableShape", "VariableV2", "DisableCopyOnRead"),
    *("ReadVariableOp", "ResourceGather", "ResourceGatherNd"),
}


@dataclass
class Run:
    """One combination of fetches and feeds."""

    graph: Any
    names: set[str]  # of the ops that it runs
    used: dict[str, Var]  # by their handles' names
    initialises: list[Var]
    outside: list[Any] = field(default_factory=list)  # ops whose results a repeat could not get
    plan: Schedule | None = None
    site: Site = field(default_factory=Site)
    slots: list[list[str]] | None = None
    counters: dict[Var, Any] = field(default_factory=dict)
    results: dict[Any, list[Any]] = field(default_factory=dict)
    advances: dict[int, Any] = field(default_factory=dict)  # of fetched counters, by position


_runs: dict[Any, Run] = {}


def _inspect(graph: Any, roots: list[Any], fetched: list[str], fed: set[str]) -> Run:
    variables.register_graph(graph)
    ops = ancestors(roots, fed)
    names = {op.name for op in ops}
    handles = [op.outputs[0] for op in ops if op.type == "VarHandleOp"]
    used = {handle.name: var for handle in handles if (var := variables.by_handle(handle))}
    starts = [var for var in used.values() if getattr(var.source.initializer, "name", "") in names]
    run = Run(graph, names, used, starts)
    kinds = {op.type for op in ops}
    computes = bool(kinds - _ON_VARIABLES - {"Identity", "IdentityN", "NoOp"})
    weighted = any(var.weight for var in used.values())
    if kinds & {"VariableV2", "Switch"}:
        state.evidence.gaps[steps.EVERYTHING] = (
            "reference variables and Switch ops cannot be traced"
        )
    elif computes and weighted and not starts and not kinds & {"SaveV2", "RestoreV2"}:
        _plan(run, roots, fetched, fed)
    return run


def _plan(run: Run, roots: list[Any], fetched: list[str], fed: set[str]) -> None:
    for note in notes_of(run.graph):
        if note.kind == "gradient" and _ran(note, run.names):
            roots = roots + [t.op for t in note.values[: note.details["targets"]] if t is not None]
            run.site.training = True
    stateful = [
        op
        for op in ancestors(roots, fed)
        if op.op_def.is_stateful and op.type not in _CONTROL and not is_write(op.type)
        if op.type not in _ON_VARIABLES
    ]
    run.outside = [
        op
        for op in stateful
        if op.name in run.names and op.outputs and all(_fetchable(t, fed) for t in op.outputs)
    ]
    given = {*fed, *run.used, *(t.name for op in stateful for t in op.outputs)}
    run.plan = Schedule(run.graph, [op for op in roots if op not in stateful], fetched, given)
    run.plan.instructions = [
        step
        for step in run.plan.instructions
        if step.outputs or step.graphs or is_write(step.kind)  # not enqueues, prints or summaries
    ]
    for step in run.plan.instructions:
        step.needed = False


def _fetchable(tensor: Any, fed: set[str]) -> bool:
    return tensor.dtype not in (tf.resource, tf.variant) and tensor.name not in fed


def _ran(note: Any, names: set[str]) -> bool:
    return any(t is not None and t.op.name in names for t in note.values[note.details["targets"] :])


@hooks.on("run session")
def _on_run(
    original: Any, session: Any, handle: Any, targets: Any, fetches: Any, *rest: Any
) -> Any:
    if state.busy or handle is not None or not places.on_main_thread():
        return original(session, handle, targets, fetches, *rest)
    feeds = {reference.deref().name: (reference.deref(), v) for reference, v in rest[0].items()}
    fetched = [tensor.name for tensor in fetches]
    key = id(session.graph), *(op.name for op in targets), *fetched, "", *feeds
    if key not in _runs:
        with state.measuring(steps.EVERYTHING):
            roots = [*targets, *(tensor.op for tensor in fetches)]
            _runs[key] = _inspect(session.graph, roots, fetched, set(feeds))
    run = _runs.get(key)

    def native(extra: list[Any], only: bool = False) -> tuple[list[Any], dict[str, Any]]:
        own = [] if only else list(fetches)
        extra = list({t.name: t for t in extra if only or t.name not in fetched}.values())
        results = original(session, None, [] if only else targets, own + extra, *rest)
        found = {name: value for name, (_, value) in feeds.items()}
        return results[: len(own)], found | {
            t.name: r for t, r in zip(own + extra, results, strict=True)
        }

    if run is None:
        return native([])[0]
    for var in run.used.values():
        var.session = session
    if run.initialises:
        sizes.stop_if_too_big(run.initialises)
    if run.plan is not None and (before := _values(session, run)) is not None:
        return _observe(run, session, native, feeds, fetched, before)
    results = native([])[0]
    if run.initialises:
        values = _values(session, run) or {}
        for var in run.initialises:
            var.initial.update([variables.digest(values[var])] if var in values else [])
        checkpoints.on_initialise(run.initialises)
    return results


def _values(session: Any, run: Run) -> dict[Var, Any] | None:
    used = list(run.used.values())
    try:
        with state.unobserved():
            return dict(zip(used, session.run([var.source for var in used]), strict=True))
    except tf.errors.OpError:
        return None


def _observe(
    run: Run, session: Any, native: Any, feeds: Any, fetched: list[str], before: dict[Var, Any]
) -> list[Any]:
    site, stack = run.site, tuple(places.stack())
    site.look_again |= stack not in site.stacks and len(site.stacks) < 8
    site.stacks.add(stack)
    call = steps.Call(site, site.calls, site.traced)
    shapes = tuple(np.shape(value) for _, value in feeds.values())
    skip = site.skippable and site.skipping and shapes in run.results and not call.traced
    metrics.before_step()
    metrics.belongs_to(site)
    site.count()
    names = [name for column in run.slots or [] for name in column if name not in feeds]
    extra = [run.graph.get_tensor_by_name(name) for name in names]
    if call.traced:
        steps.begin(call)
    if skip:
        state.evidence.shortened = True
        found = native(extra, only=True)[1] if extra else {n: v for n, (_, v) in feeds.items()}
        results = _skip(run, session, shapes, before)
    else:
        results, found = native(extra + [t for op in run.outside for t in op.outputs])
        after = (_values(session, run) or {}) if site.training else {}
        if not call.traced and not state.evidence.non_finite and _non_finite(after):
            call.traced = True
            steps.begin(call)
        _remember(run, shapes, results, before, after)
        logs.record(site, results)
    if call.traced:
        with probe_ops.eager_mode(), state.measuring(steps.EVERYTHING):
            _repeat(run, call, feeds, found, fetched, before)
        steps.flush()
    elif run.slots:
        with state.measuring(*streams.RULES):
            batch = [[found[name] for name in column] for column in run.slots]
            streams.record(site, list(stack), state.role(), batch)
    return results


def _non_finite(values: dict[Var, Any]) -> bool:
    return not all(np.isfinite(value).all() for var, value in values.items() if var.weight)


def _is_counter(value: Any) -> bool:
    return np.ndim(value) == 0 and np.asarray(value).dtype.kind == "i"


def _remember(run: Run, shapes: Any, results: list[Any], before: Any, after: Any) -> None:
    changes = {var: after[var] - before[var] for var in after if _is_counter(after[var])}
    run.counters = {var: change for var, change in changes.items() if change > 0}
    for position, (old, new) in enumerate(zip(run.results.get(shapes, []), results, strict=False)):
        if _is_counter(new) and new - old in run.counters.values():
            run.advances[position] = new - old
    run.results[shapes] = list(results)


def _skip(run: Run, session: Any, shapes: Any, before: dict[Var, Any]) -> list[Any]:
    with state.unobserved():
        for var, change in run.counters.items():
            assign = var.source.initializer
            session.run(assign, {assign.inputs[1]: before[var] + change})
    for results in run.results.values():
        for position, change in run.advances.items():
            results[position] = results[position] + change
    return list(run.results[shapes])


def _repeat(
    run: Run, call: steps.Call, feeds: Any, found: Any, fetched: list[str], before: dict[Var, Any]
) -> None:
    assert run.plan is not None
    trace = steps.current()
    held = {}
    for name, var in run.used.items():
        copy = tf.Variable(probe_ops.constant(before[var], tf.as_dtype(var.fact.dtype)))
        trace.keep.append(copy)
        value = trace.value(copy.handle)
        value.variable, held[name] = var, (value, copy.handle)
    for name, (placeholder, array) in feeds.items():
        tensor = probe_ops.constant(array, placeholder.dtype)
        held[name] = trace.value(tensor), tensor
    for op in run.outside:
        tensors = [probe_ops.constant(found[t.name], t.dtype) for t in op.outputs]
        values = trace.add(Node(op.type, (), [], origin_of(op), op.device), tensors)
        held |= {
            t.name: pair
            for t, pair in zip(op.outputs, zip(values, tensors, strict=True), strict=True)
        }
    caller = Node("", (), [], places.origin(), "")
    computed = Interpreter(lambda: trace, lambda _: False).run(run.plan, held, caller)
    trace.returned = [computed.get(name) or Value(None) for name in fetched]

    def learn(flow: Flow) -> list[list[Value]]:
        names = {value: name for name, value in reversed(computed.items())}
        batch = streams.columns(flow, among=names)
        run.slots = [[names[value] for value in column] for column in batch]
        run.site.skippable = True
        return batch

    call.learn = learn


@hooks.on("make session")
def _place_softly(
    original: Any, session: Any, target: str = "", graph: Any = None, config: Any = None
) -> None:
    soft = tf.compat.v1.ConfigProto()
    if config is not None:
        soft.CopyFrom(config)
    soft.allow_soft_placement = True
    soft.ClearField("gpu_options")
    original(session, target, graph, soft)


@hooks.on("session callable")
def _through_run(original: Any, session: Any, options: Any) -> Any:
    """Graph-mode Keras calls its steps by a shortcut that would bypass `Session.run`."""
    if options.tensor_connection:
        return original(session, options)
    wanted = list(options.fetch), list(options.target)
    return lambda *values, **_: session.run(wanted, dict(zip(options.feed, values, strict=True)))[0]


@hooks.on("close session")
def _keep_last_values(original: Any, session: Any) -> None:
    for var in variables.everything:
        if var.session is session and not state.busy:
            var.last, var.session = var.value(), None
            if var.last is not None and var.initial:
                var.fact.changed |= variables.digest(var.last) not in var.initial
    original(session)


def summarise() -> None:
    """Note what the graphs that trained hold besides: ops that were made and never run."""
    for graph in {run.graph for run in _runs.values() if run.site.training}:
        runs = [run for run in _runs.values() if run.graph is graph]
        ran = set().union(*(run.names for run in runs))
        for penalty in graph.get_collection(tf.compat.v1.GraphKeys.REGULARIZATION_LOSSES):
            for var in _variables_behind(penalty.op):
                var.fact.regularizer = var.fact.regularizer or origin_of(penalty.op).place
        for op in graph.get_operations():
            if op.name not in ran:
                for var in _assigned_by(op):
                    if any(other.fact.trainable for other in _variables_behind(op)):
                        var.fact.unused_update = var.fact.unused_update or origin_of(op).place
        notes = [note for note in notes_of(graph) if note.kind == "gradient"]
        for run in runs:
            lines = {note.origin.line for note in notes if _ran(note, run.names)}
            used = {_device(note) for note in notes if _ran(note, ran)}
            idle = len({_device(note) for note in notes if note.origin.line in lines} - used)
            for step in state.evidence.steps:
                if step.site == run.site.number:
                    step.unused_towers = idle


def _device(note: Any) -> str:
    return "" if note.values[0] is None else note.values[0].device


def _variables_behind(op: Any) -> list[Var]:
    handles = (other.outputs[0] for other in ancestors([op], set()) if other.type == "VarHandleOp")
    return [var for handle in handles if (var := variables.by_handle(handle))]


def _assigned_by(op: Any) -> list[Var]:
    """The non-trainable state of a model that an op, or a branch of it, would assign."""
    handles = list(op.inputs[:1]) if is_write(op.type) else []
    if op.type == "If":
        for branch in ("then_branch", "else_branch"):
            graph = probe_ops.function_graph(op.graph, op.get_attr(branch).name)
            written = {s.inputs[0] for s in plan_of(graph).instructions if is_write(s.kind)}
            pairs = zip(graph.inputs, op.inputs[1:], strict=False)
            handles += [outer for inner, outer in pairs if inner.name in written]
    found = [var for handle in handles if (var := variables.by_handle(handle))]
    return [
        var
        for var in found
        if var.fact.role == "model" and var.floating and var.fact.shape and not var.fact.trainable
    ]
