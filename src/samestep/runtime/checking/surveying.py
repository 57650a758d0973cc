"""Whether a function can be run a second time without anyone's noticing, and what that takes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

from samestep.compat import checking, runtime
from samestep.graph import reading
from samestep.graph.nodes import Function, Node
from samestep.partition.placement import Placement
from samestep.passes import markers, stateless
from samestep.runtime.checking.whole import TELLING

_EPSILONS = {tf.float64: 2.0**-52, tf.float32: 2.0**-23, tf.float16: 2.0**-10, tf.bfloat16: 2.0**-7}
_MOST_JOINED_BYTES = 256 << 20


class CannotCheck(Exception):
    """The message says why, as the end of a sentence."""


@dataclass(frozen=True)
class Survey:
    epsilon: float  # Of the least precise type that it computes in.
    seeds: dict[tuple[str, str], int]  # That the engine gives to operations which have none.
    draws: bool  # It has random operations that keep their place in a stream.
    tells: bool  # It prints, or writes summaries.
    reads: dict[int, list[Node]]  # For each input that is an iterator, the operations on it.


def survey(
    concrete: reading.Concrete, inputs: Sequence[tf.Tensor], placement: Placement, seed: int
) -> Survey:
    graph = reading.read(concrete)
    variables = {v for v, x in zip(graph.inputs, inputs, strict=True) if runtime.variable_spec(x)}
    specs = filter(None, map(runtime.variable_spec, inputs))
    size = sum((spec.shape.num_elements() or 0) * spec.dtype.size for spec in specs)
    if placement.shards == "weights" and placement.mesh.size > 1 and size > _MOST_JOINED_BYTES:
        raise CannotCheck("its weights are sharded, and one device would need room for them all")
    samplers, reads = stateless.samplers(graph), dict[int, list[Node]]()
    # A loop over a dataset is named by its reading, and not by what makes its iterator.
    for node in sorted(graph.walk(), key=lambda node: node.operation.role != "iterator"):
        operation = node.operation
        resources = [value for value in node.inputs if value.dtype == tf.resource]
        is_undone = resources and variables.issuperset(resources)
        if node.functions or node.op in TELLING or node in samplers:
            continue
        if placement.groups > 1 and markers.normalizes(node):
            raise CannotCheck("each slice has its own batch-norm statistics, unlike one device")
        if operation.effect == "python":
            raise CannotCheck("it calls Python, which must happen only once")
        if operation.role == "iterator":
            if node not in graph.nodes or resources[0] not in graph.inputs:
                raise CannotCheck("it reads batches in a loop or a branch")
            reads.setdefault(graph.inputs.index(resources[0]), []).append(node)
        elif operation.effect == "writes" and not (
            operation.stops or node.op == "NoOp" or is_undone
        ):
            raise CannotCheck(f"its operation {node.op} cannot be repeated")
    draws = bool(samplers)
    if draws and any(node.xla and node.operation.random == "keyed" for node in graph.walk()):
        raise CannotCheck("under XLA, `tf.random` ignores its seeds")
    tells = any(node.op in TELLING for node in graph.walk())
    epsilon = _epsilon(graph, placement)
    return Survey(epsilon, _seeds(concrete, samplers, seed), draws, tells, reads)


def silent(concrete: reading.Concrete) -> Function:
    """The engine's graph, without what prints or writes summaries."""
    graph = reading.read(concrete)
    for node in graph.walk():
        if node.op in TELLING:
            node.op, node.inputs, node.attrs = "NoOp", [], {}
    return graph


def epsilon_of(dtype: tf.DType) -> float:
    return _EPSILONS.get(dtype.real_dtype, 0.0)


def _epsilon(graph: Function, placement: Placement) -> float:
    """Keras rounds some scalars to float32, also in a step that is otherwise in float64."""
    types = {v.dtype for node in graph.walk() if node.inputs for v in node.outputs if v.shape != ()}
    epsilon = max(map(epsilon_of, types), default=0.0) or _EPSILONS[tf.float32]
    is_tf32 = placement.mesh.on_gpus and tf.config.experimental.tensor_float_32_execution_enabled()
    return max(epsilon, _EPSILONS[tf.float16]) if is_tf32 and tf.float32 in types else epsilon


def _seeds(
    concrete: reading.Concrete, samplers: list[Node], seed: int
) -> dict[tuple[str, str], int]:
    unseeded = {
        node: stateless.hashed(seed, number)
        for number, node in enumerate(samplers)
        if not (node.attr("seed") or node.attr("seed2"))
    }
    uses = Counter(node.source for node in unseeded)
    if any(uses[node.source] > 1 or not stateless.has_a_key(node) for node in unseeded):
        raise CannotCheck("it draws random numbers that have no seed")
    names = checking.function_names(concrete) if unseeded else {}
    return {(names[n.source.graph], n.source.name): own for n, own in unseeded.items() if n.source}
