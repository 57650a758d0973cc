"""The functions in a graph's library that are marked as implementing the same thing."""

from typing import Any, NamedTuple

import tensorflow as tf

from samestep.compat import runtime


class Found(NamedTuple):
    graph: tf.Graph
    gradient: tf.Graph | None
    own_gradient: str  # The name of the gradient of the function whose twin this is, if it has one.


def find(graph: tf.Graph, name: str) -> Found | None:
    """The twin for GPUs of a function that an operation of `graph` calls."""
    while graph._get_function(name) is None:
        graph = graph.outer_graph
    own = graph._get_function(name)
    interface = _text(own, "api_implements")
    if not interface or _text(own, "api_preferred_device") == "GPU":
        return None
    for other in graph._functions.values():
        if (
            _text(other, "api_implements") == interface
            and _text(other, "api_preferred_device") == "GPU"
            and (backward := _text(other, "backward_function_name"))
            and other.graph is not None  # One that was loaded from a file has only its definition.
        ):
            gradient = getattr(graph._get_function(backward), "graph", None)
            return Found(other.graph, gradient, _text(own, "backward_function_name"))
    return None


def called_name(operation: tf.Operation) -> str:
    if runtime.is_call(operation):
        return operation.type
    return operation.node_def.attr["f"].func.name


def result_count(graph: tf.Graph) -> int:
    """Taking a function's gradient adds outputs after these."""
    flat = tf.nest.flatten(graph.structured_outputs, expand_composites=True)
    return sum(output is not None for output in flat)


def captured(gradient: tf.Graph) -> list[tf.Tensor]:
    """The tensors of the forward function that are its gradient's last inputs."""
    return gradient.external_captures


def gradient_signature(gradient: tf.Graph) -> tuple[list[tf.DType], list[tf.DType | None]]:
    """The types of the gradients that it takes, and of the one that it gives for each input."""
    taken = gradient.inputs[: len(gradient.inputs) - len(captured(gradient))]
    given = tf.nest.flatten(gradient.structured_outputs, expand_composites=True)
    return [tensor.dtype for tensor in taken], [getattr(one, "dtype", None) for one in given]


def _text(function: Any, attribute: str) -> str:
    attrs = function.cached_definition.attr
    return attrs[attribute].s.decode() if attribute in attrs else ""
