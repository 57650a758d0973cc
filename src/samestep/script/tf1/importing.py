"""The middle part of a session's graph, as a function."""

from collections.abc import Sequence

import tensorflow as tf

from samestep.graph.reading import Concrete
from samestep.script.tf1.cutting import Cut


def function_of(cut: Cut, ranks: Sequence[int]) -> Concrete:
    """It takes the cut's inputs, which have these ranks, and returns its outputs."""
    definition, own = tf.compat.v1.GraphDef(), set(cut.middle)
    names = {tensor.name: f"samestep_input_{i}" for i, tensor in enumerate(cut.inputs)}

    def name_of(tensor: tf.Tensor) -> str:
        name = tensor.name if tensor.name in names else cut.same.get(tensor.name, tensor).name
        return names.get(name, name)

    for tensor in cut.inputs:
        node = definition.node.add(name=names[tensor.name], op="Placeholder")
        node.attr["dtype"].type = tensor.dtype.base_dtype.as_datatype_enum
    for op in cut.middle:
        node = definition.node.add(name=op.name, op=op.type, input=map(name_of, op.inputs))
        node.input.extend(f"^{one.name}" for one in op.control_inputs if one in own)
        for key, value in op.node_def.attr.items():
            if not key.startswith("_"):
                node.attr[key].CopyFrom(value)
            if value.HasField("func") and not definition.HasField("library"):
                definition.library.CopyFrom(op.graph.as_graph_def().library)
        node.attr["_output_shapes"].list.shape.extend(x.shape.as_proto() for x in op.outputs)

    def step(*inputs: tf.Tensor) -> list[tf.Tensor]:
        given = dict(zip(names.values(), inputs, strict=True))
        wanted = [name if ":" in name else f"{name}:0" for name in map(name_of, cut.outputs)]
        return list(map(tf.identity, tf.import_graph_def(definition, given, wanted, name="")))

    specs = [
        tf.TensorSpec(tf.TensorShape(x.shape.as_proto()).with_rank(rank), x.dtype.base_dtype)
        for x, rank in zip(cut.inputs, ranks, strict=True)
    ]
    return tf.compat.v1.wrap_function(step, specs)
