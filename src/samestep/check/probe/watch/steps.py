"""Cuts the stream of ops into steps and forward passes, and has each one measured."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from samestep.check.probe import hooks, places, state
from samestep.check.probe.measure import non_finite, step, streams, tiles, trades
from samestep.check.probe.trace.flow import Flow
from samestep.check.probe.trace.record import Node, Note, Trace, Value, annotate, notes_of
from samestep.check.probe.watch import checkpoints, metrics, optimizers, variables
from samestep.check.probe.world import pacing, sizes
from samestep.check.probe.world.pacing import Site
from samestep.compat import probe_ops

_IDLE_OPS = 2000  # eager ops that touch no weight are forgotten after this many
_MOST_OPS = 200_000
_MICRO_BATCHES = 16
EVERYTHING = "*"


@dataclass
class Call:
    """The call of a function or a session that the open trace began with."""

    site: Site
    number: int
    traced: bool
    learn: Callable[[Flow], list[list[Value]] | None] = lambda flow: None


_trace = Trace()
_call: Call | None = None
_eager_sites: dict[Any, Site] = {}


def current() -> Trace:
    return _trace


def begin(call: Call) -> None:
    global _call
    flush()
    _call = call
    stamp()


def stamp() -> None:
    """Weights are about to be used: note when, and from which line."""
    if not _trace.time:
        _trace.time, _trace.stack, _trace.role = state.now(), places.stack(), state.role()
        checkpoints.before_use()
        if _call is None:
            metrics.before_step()


def flush() -> None:
    """Close the open trace."""
    global _trace, _call
    trace, call, _trace, _call = _trace, _call, Trace(), None
    if trace.first_read or trace.updated:
        start = time.process_time()
        with probe_ops.eager_mode(), state.measuring(EVERYTHING):
            _examine(Flow(trace), call)
        if call is None or call.traced:
            pacing.discount(time.process_time() - start)
    trace.release()
    if state.job.reference:
        tiles.wait_for_work()


state.step_closers.append(flush)


def _examine(flow: Flow, call: Call | None) -> None:
    if not flow.training and not flow.batches:
        trained = {index for site in pacing.sites if site.updates for index in site.written}
        copied = any(
            node.writes and node.writes.index in trained and node.sources[1].weighted
            for node in flow.nodes
        )
        state.evidence.rewritten |= copied
        return
    if call is None:
        first = flow.trace.first_read
        key = flow.training, first and first.index, *flow.trace.stack
        site = _eager_sites.get(key) or _eager_sites.setdefault(key, Site())
        call = Call(site, site.calls, site.traced)
        site.training = flow.training
        site.count()
        metrics.belongs_to(site)
        site.drain = streams.drain_for(site, flow)
    site = call.site
    site.training |= flow.training
    site.written |= {var.index for var in flow.trace.written}
    site.weights |= {entry.weight.index for entry in flow.entries}
    streams.record_flow(site, flow, call.learn(flow))
    non_finite.look(flow, call.number)
    if not state.job.reference:
        with state.measuring("non-finite"):
            non_finite.look_at_empty_replicas(flow, site.number, call.number)
        with state.measuring("split-dependent"):
            trades.measure(flow, site)
    if call.traced:
        site.look_again = False
        step.measure(flow, site, call.number)
        checkpoints.on_use(flow)
    site.updates += bool(flow.updates)


def note(kind: str, tensors: list[Any], **details: Any) -> None:
    """Attach what a library call knows to its tensors, be they eager or in a graph."""
    if state.busy or not places.on_script_thread():
        return
    tensors = [t.values if isinstance(t, tf.IndexedSlices) else t for t in tensors]
    if tf.executing_eagerly():
        eager = probe_ops.EagerTensor
        values = [_trace.value(t) if isinstance(t, eager) else None for t in tensors]
        _trace.note(Note(kind, values, places.origin(), details))
    else:
        graph = tf.compat.v1.get_default_graph()
        own = [t if tf.is_symbolic_tensor(t) and t.graph is graph else None for t in tensors]
        notes_of(graph).append(Note(kind, own, places.origin(), details))


def on_eager_op(
    kind: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None
) -> None:
    if graph is not None or state.busy:
        return
    kind = kind.decode() if isinstance(kind, bytes) else kind
    inputs = [tensor for tensor in inputs if isinstance(tensor, probe_ops.EagerTensor)]
    origin = places.origin()
    var = variables.by_handle(inputs[0]) if inputs else None
    if var is not None and kind in ("ReadVariableOp", "ResourceGather"):
        if _starts_over(var, origin):
            flush()
        if var.weight and "build" not in origin.tags:
            stamp()
    elif var is not None and kind == "AssignVariableOp":
        metrics.on_assign(var, inputs[1])
    elif len(_trace.nodes) > (_MOST_OPS if _trace.time else _IDLE_OPS):
        flush()
    pairs = zip(attrs[::2], attrs[1::2], strict=True) if attrs else ()
    attrs = tuple(item for pair in pairs if pair[1] is not None for item in pair)
    node = Node(kind, attrs, [_trace.value(t) for t in inputs], origin, probe_ops.eager_device())
    outputs = list(outputs or ())
    for tensor, value in zip(outputs, _trace.add(node, outputs), strict=True):
        _trace.alias(tensor, value)


def _starts_over(var: variables.Var, origin: places.Origin) -> bool:
    """Eager code marks no steps. A new one begins when a weight is used again."""
    if origin.replica or origin.tags & {"optimizer", "update", "backward"}:
        return False
    if _trace.differentiated:
        return var in _trace.written and var in _trace.differentiated
    if _trace.updated:
        return var in _trace.written and var is _trace.first_read
    return var is _trace.first_read and not _trace.taped and not origin.taped


@hooks.on("create op")
def _on_graph_op(original: Any, *args: Any, **kwargs: Any) -> Any:
    op = original(*args, **kwargs)
    annotate(op)
    return op


@hooks.on("fast op")
def _read_variables_openly(original: Any, *args: Any) -> Any:
    """The C fast path reads a variable that an op is given without telling the op callbacks."""
    return original(*map(_read_openly, args))


def _read_openly(argument: Any) -> Any:
    if type(argument) in (list, tuple) and argument and tf.is_tensor(argument[0]):
        return [_read_openly(item) for item in argument]
    return argument.value() if type(argument) is probe_ops.ResourceVariable else argument


@hooks.on("copy tensor")
def _on_copy(original: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    copy = original(tensor, *args, **kwargs)
    if not state.busy and places.on_script_thread():
        _trace.alias(copy, _trace.value(tensor))
    return copy


@hooks.on("enter tape")
def _on_tape(original: Any, tape: Any) -> Any:
    outermost = tf.executing_eagerly() and not probe_ops.taping() and not places.replica()
    if outermost and not state.busy and places.on_script_thread():
        pending = sum(note.kind == "gradient" for note in _trace.notes)
        if _trace.updated or _call or not 0 < pending < _MICRO_BATCHES:
            flush()
    return original(tape)


def _note_gradients(losses: Any, sources: Any, gradients: Any, **details: Any) -> None:
    losses = [loss for loss in tf.nest.flatten(losses) if loss is not None]
    of = [_differentiated(source) for source in tf.nest.flatten(sources)]
    note("gradient", losses + tf.nest.flatten(gradients), targets=len(losses), of=of, **details)


def _differentiated(source: Any) -> list[variables.Var]:
    """The variable that a gradient is taken for. TF1 optimizers pass its handle."""
    var = variables.by_handle(source)
    return [var] if var else variables.copies(source)


@hooks.on("tape gradient")
def _on_tape_gradient(
    original: Any, tape: Any, target: Any, sources: Any, *a: Any, **k: Any
) -> Any:
    if state.busy:
        return original(tape, target, sources, *a, **k)
    if not tf.nest.flatten(sources):
        state.evidence.empty_gradient = places.here()
    optimizers.record_use(None, tf.nest.flatten(sources))
    if tf.executing_eagerly():
        sizes.stop_if_too_big(v for s in tf.nest.flatten(sources) for v in variables.copies(s))
    gradients = original(tape, target, sources, *a, **k)
    seed = a[0] if a else k.get("output_gradients")
    _note_gradients(target, sources, gradients, taped=True, seeded=seed is not None)
    return gradients


@hooks.on("graph gradient")
def _on_graph_gradient(original: Any, ys: Any, xs: Any, *args: Any, **kwargs: Any) -> Any:
    gradients = original(ys, xs, *args, **kwargs)
    if kwargs.get("src_graph") is None:  # else TensorFlow is differentiating a function's body
        seed = args[0] if args else kwargs.get("grad_ys")
        _note_gradients(ys, xs, gradients, taped=False, seeded=seed is not None)
    return gradients


@hooks.on("reduce")
def _on_reduce(original: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    note("reduce", tf.nest.flatten(result))
    return result
