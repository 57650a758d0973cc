"""`keras.remat`: activations are dropped in the forward pass, and computed again for the gradient.

Keras calls the function a second time. That call draws other dropout masks, which makes the
gradient wrong, updates batch norm twice, and fails in a graph if it has keyword arguments. Here the
function is called once, in a name scope, and the engine repeats the operations of that scope.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from samestep.compat import models, patching
from samestep.compat.patching import Patch
from samestep.graph.building import Builder
from samestep.graph.nodes import Function, Node, Value
from samestep.graph.reading import MARKER

_GATE = MARKER + "recompute"  # Names the identity that an output's gradient passes through.


def patches(*, only_where_keras_fails: bool = False) -> list[Patch]:
    def remat(stock: Any, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if not tf.inside_function() or (only_where_keras_fails and not kwargs):
                return stock(function)(*args, **kwargs)
            with tf.name_scope("remat") as scope:
                outputs = function(*args, **kwargs)
            return tf.nest.map_structure(lambda output: _gated(output, scope), outputs)

        return call

    return [models.remat(remat)]


def enabled() -> contextlib.AbstractContextManager[None]:
    """Also for building a model, in which Keras traces layers to find their shapes."""
    return patching.overriding(patches())


def _gated(output: Any, scope: str) -> Any:
    if not (isinstance(output, tf.Tensor) and output.dtype.is_floating):
        return output

    def gradient(dy: Any) -> tf.Tensor:
        with tf.name_scope(scope):
            return tf.identity(tf.convert_to_tensor(dy), _GATE)

    return models.with_mask_of(output, tf.custom_gradient(lambda x: (x, gradient))(output))


def rewrite(function: Function) -> None:
    """What follows a scope's first gate gets new copies of its activations, made after the gate."""
    for node in function.nodes:
        for inner in node.functions:
            rewrite(inner)
    gates: dict[str, Node] = {}
    for node in function.nodes:
        scope, is_gate, _ = node.name.rpartition(_GATE)
        if is_gate:
            gates.setdefault(scope, node)
            node.name = "gate"
    for scope, gate in gates.items():  # An outer scope's gradient comes before an inner one's.
        _repeat(function, scope, gate)


def _repeat(function: Function, scope: str, gate: Node) -> None:
    at = function.nodes.index(gate) + 1
    earlier, later = function.nodes[:at], function.nodes[at:]
    inside = {node for node in earlier if node.name.startswith(scope)}
    builder, again = Builder(Function()), dict[Value, Value]()
    for node in earlier:
        if node not in inside or node.functions or node.is_stateful:
            continue
        follows = any(value in again for value in node.inputs)
        begins = any(_is_large(value) and value.node not in inside for value in node.inputs)
        if follows or begins or node.operation.random == "keyed":
            copy = builder.copy(node, [again.get(value, value) for value in node.inputs])
            copy.after = [] if follows else [gate]
            for old, new in zip(node.outputs, copy.outputs, strict=True):
                new.shape = old.shape
                again |= {old: new} if _is_large(old) else {}
    for node in later:
        node.inputs = [again.get(value, value) for value in node.inputs]
    function.nodes = [*earlier, *builder.function.nodes, *later]


def _is_large(value: Value) -> bool:
    """Shapes, keys and statistics are kept. Repeating them would make slices wait for others."""
    return value.dtype != tf.resource and (value.shape is None or len(value.shape) > 1)
