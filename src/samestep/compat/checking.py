"""The private parts of TensorFlow that running a copy of a traced function needs."""

from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from samestep.compat import runtime


def definitions(concrete: Any, taps: Sequence[tf.Tensor] = ()) -> list[Any]:
    """Copies of the FunctionDefs that it calls, and last its own, with `taps` as more outputs."""
    library = concrete.graph.as_graph_def().library.function
    own = type(concrete.function_def)()
    own.CopyFrom(concrete.function_def)
    for i, tensor in enumerate(taps):
        own.signature.output_arg.add(name=f"tap_{i}", type=tensor.dtype.as_datatype_enum)
        own.ret[f"tap_{i}"] = f"{tensor.op.name}:{list(_ports(tensor.op))[tensor.value_index]}"
    return [*library, own]


def function_names(concrete: Any) -> dict[tf.Graph, str]:
    """The name of the definition of each graph in it."""
    names, pending = {concrete.graph: concrete.function_def.signature.name}, [concrete.graph]
    while pending:
        for function in pending.pop()._functions.values():
            if (graph := getattr(function, "graph", None)) is not None and graph not in names:
                names[graph] = function.cached_definition.signature.name
                pending.append(graph)
    return names


def variables(concrete: Any) -> list[tf.Variable]:
    """Those that are still alive. A function keeps only their handles."""
    found = (reference() for reference in concrete.graph._weak_variables)
    return [variable for variable in found if variable is not None]


def call_as_it_is(concrete: Any, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """On one device, whatever has taken over the calls of `tf.function`s."""
    return list(concrete._inference_function.call_flat(*inputs) or ())


def _ports(operation: tf.Operation) -> Iterator[str]:
    for argument in runtime.op_definition(operation.type).output_arg:
        count = operation.get_attr(argument.number_attr) if argument.number_attr else 1
        if argument.type_list_attr:
            count = len(operation.get_attr(argument.type_list_attr))
        yield from (f"{argument.name}:{i}" for i in range(count))
