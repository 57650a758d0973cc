"""A function's twin for GPUs.

tf_keras traces an LSTM or a GRU twice: as a loop, which it calls, and with cuDNN. It gives both one
`api_implements`, and on a GPU Grappler calls the second in place of the first. Grappler cannot do
that once the call has been inlined, so the reader does.
"""

from typing import NamedTuple

import tensorflow as tf

from samestep.compat import runtime, twins


class Gradient(NamedTuple):
    call: tf.Operation  # Of the gradient of the function that was traced.
    graph: tf.Graph  # The twin's gradient.
    kept: list[int]  # The twin's outputs that are its last inputs.


class Twin(NamedTuple):
    graph: tf.Graph
    results: int  # How many outputs the two have in common. The rest are for their gradients.
    gradient: Gradient | None


def for_gpus(call: tf.Operation, name: str) -> Twin | None:
    """None if there is no twin, or if the graph uses the call in a way that a twin cannot serve."""
    found = twins.find(call.graph, name)
    if found is None or "CPU" in call.device or not tf.config.get_visible_devices("GPU"):
        return None
    graph, results = found.graph, twins.result_count(found.graph)
    if _types(graph.inputs) != _types(call.inputs) or (
        _types(graph.outputs[:results]) != _types(call.outputs[:results])
    ):
        return None
    users = {user for tensor in call.outputs[results:] for user in tensor.consumers()}
    if not users:
        return Twin(graph, results, None)
    user, backward = users.pop(), found.gradient
    if users or backward is None or twins.called_name(user) != found.own_gradient:
        return None
    own = runtime.library_function(call.graph, found.own_gradient)[0]
    if twins.gradient_signature(own) != twins.gradient_signature(backward):
        return None
    places = {tensor.name: i for i, tensor in enumerate(graph.outputs)}
    kept = [places[tensor.name] for tensor in twins.captured(backward)]
    return Twin(graph, results, Gradient(user, backward, kept))


def _types(tensors: list[tf.Tensor]) -> list[tf.DType]:
    return [tensor.dtype for tensor in tensors]
