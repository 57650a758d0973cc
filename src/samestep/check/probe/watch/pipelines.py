"""Records how each `tf.data` pipeline is put together, so that a finding can name the stage."""

import inspect
from typing import Any

import tensorflow as tf

from samestep.check.evidence import FrozenDraw, Stage
from samestep.check.probe import hooks, places, state
from samestep.check.probe.trace.interpreter import ancestors
from samestep.check.probe.trace.record import is_random, operation, origin_of
from samestep.check.probe.watch import arrays
from samestep.compat import patching, probe_ops

_KINDS = [
    "apply",
    "batch",
    "bucket_by_sequence_length",
    "cache",
    "concatenate",
    "enumerate",
    "filter",
    "flat_map",
    "from_tensor_slices",
    "interleave",
    "list_files",
    "map",
    "padded_batch",
    "prefetch",
    "repeat",
    "shard",
    "shuffle",
    "skip",
    "take",
    "unbatch",
    "window",
    "with_options",
    "zip",
    "as_numpy_iterator",
    "__iter__",
]
_MOST_STAGES = 2000

_stages: dict[int, tuple[Any, int]] = {}
_depth = 0
_per_worker = False


def install() -> None:
    for dataset in probe_ops.DATASET_CLASSES:
        for kind in _KINDS:
            if kind in vars(dataset):
                patching.wrap(dataset, kind, _on_stage)


def record(kind: str, inputs: Any, result: Any = None) -> Stage | None:
    stages = state.evidence.stages
    parents = [_stages[id(item)][1] for item in inputs if id(item) in _stages]
    if len(stages) >= _MOST_STAGES or (result is None and not parents):
        return None
    _stages[id(result)] = result, len(stages)
    _stages.pop(id(None), None)
    stages.append(Stage(kind, parents, places.here(), per_worker=_per_worker))
    return stages[-1]


def stages_of(dataset: Any) -> list[Stage]:
    """The stages of a dataset's pipeline, last first."""
    if id(dataset) not in _stages:
        return []
    last = state.evidence.stages[_stages[id(dataset)][1]]
    return [last, *state.evidence.upstream(last)]


def _on_stage(original: Any, *args: Any, **kwargs: Any) -> Any:
    global _depth
    if _depth or state.busy or not places.on_main_thread():
        return original(*args, **kwargs)
    _depth += 1
    try:
        result = original(*args, **kwargs)
    finally:
        _depth -= 1
    kind = original.__name__
    if kind in ("__iter__", "as_numpy_iterator"):
        if places.caller():
            record("iterate", args[:1])
    else:
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        inputs = tf.nest.flatten([*args, *kwargs.values()]) if kind == "zip" else args[:2]
        if stage := record(kind, inputs, result):
            with state.measuring("dropped-data"):
                _describe(stage, given, result)
    return result


def _describe(stage: Stage, given: dict[str, Any], result: Any) -> None:
    if stage.kind == "from_tensor_slices":
        arrays.offer(given["tensors"], stage.place)
        stage.rows = next((len(t) for t in _columns(given["tensors"])), -1)
    elif stage.kind in ("take", "skip", "shard", "shuffle"):
        names = ("count", "num_shards", "index", "buffer_size")
        numbers = [tf.get_static_value(given[name]) for name in names if name in given]
        stage.numbers = [-1 if number is None else int(number) for number in numbers]
        if tf.executing_eagerly():
            stage.rows = max(int(given["self"].cardinality()), -1)
        reshuffles = given.get("reshuffle_each_iteration") is not False
        stage.random = stage.kind == "shuffle" and reshuffles
    elif stage.kind == "list_files":
        stage.random = given.get("shuffle") is not False
    elif stage.kind == "map" and (graph := probe_ops.mapped_graph(result)) is not None:
        for op in graph.get_operations():
            if is_random(op.type):
                stage.random = True
                if operation(op.type).random == "keyed" and _has_constant_seed(op):
                    place = origin_of(op).place
                    draw = FrozenDraw(place, "a stateless op with a constant seed", 0, True)
                    state.evidence.frozen_draws.append(draw)


def _columns(tensors: Any) -> list[Any]:
    if isinstance(tensors, tuple | dict):
        parts = tensors.values() if isinstance(tensors, dict) else tensors
        return [column for part in parts for column in _columns(part)]
    return [] if tf.is_symbolic_tensor(tensors) or not hasattr(tensors, "__len__") else [tensors]


def _has_constant_seed(op: Any) -> bool:
    names = [argument.name for argument in op.op_def.input_arg]
    seeds = [t.op for name, t in zip(names, op.inputs, strict=False) if name in ("seed", "key")]
    varying = (o.type == "Placeholder" or o.op_def.is_stateful for o in ancestors(seeds, set()))
    return bool(seeds) and not any(varying)


@hooks.on("dataset function")
def _on_dataset_function(original: Any, *args: Any, **kwargs: Any) -> Any:
    global _per_worker
    _per_worker = True
    try:
        return original(*args, **kwargs)
    finally:
        _per_worker = False
