"""Adding operations to a graph. It is many times quicker than TensorFlow's Python functions."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import tensorflow as tf

from samestep.compat import runtime
from samestep.graph.nodes import CALL, Function, Node, Slice, Value

AttrValue: TypeAlias = tf.compat.v1.AttrValue


@dataclass
class Builder:
    """Appends nodes to `function`. Each is placed on `device`, and gets `tag`."""

    function: Function
    device: str = ""
    tag: Slice | None = None
    _constants: dict[tuple[tf.DType, tuple[int, ...], bytes], Value] = field(default_factory=dict)

    def op(self, op: str, *inputs: Any, after: Sequence[Node] = (), **attrs: Any) -> Value:
        """Add an operation that has one output, and return that."""
        return self.node(op, *inputs, after=after, **attrs).outputs[0]

    def node(self, op: str, *inputs: Any, after: Sequence[Node] = (), **attrs: Any) -> Node:
        """Arguments are as in `tf.raw_ops`, but by position. Python integers become int32."""
        definition, flat = runtime.op_definition(op), []
        for argument, given in zip(definition.input_arg, inputs, strict=True):
            several = argument.number_attr or argument.type_list_attr
            values = [self._value(one) for one in (given if several else [given])]
            flat += values
            if argument.number_attr:
                attrs[argument.number_attr] = len(values)
            if argument.type_list_attr:
                attrs[argument.type_list_attr] = [value.dtype for value in values]
            if argument.type_attr:
                attrs.setdefault(argument.type_attr, values[0].dtype)
        node = Node(op, op, flat, after=list(after), device=self.device, tag=self.tag)
        for one in definition.attr:
            given = one.name in attrs
            node.attrs[one.name] = attribute(attrs[one.name]) if given else one.default_value
        for argument in definition.output_arg:
            dtype = node.attrs[argument.type_attr].type if argument.type_attr else argument.type
            for _ in range(node.attrs[argument.number_attr].i if argument.number_attr else 1):
                node.add_output(tf.as_dtype(dtype))
        self.function.nodes.append(node)
        return node

    def copy(self, node: Node, inputs: Sequence[Value], **changed_attrs: Any) -> Node:
        """Add the same operation with other inputs."""
        attrs = node.attrs | {name: attribute(value) for name, value in changed_attrs.items()}
        new = Node(node.op, node.name, list(inputs), attrs, device=self.device, tag=self.tag)
        new.xla, new.source = node.xla, node.source
        for output in node.outputs:
            new.add_output(output.dtype)
        self.function.nodes.append(new)
        return new

    def run_apart(self, node: Node) -> None:
        """Turn a node into the call of a function that holds it, and that is never inlined."""
        inner = Function()
        parameters = [inner.add_input(value.dtype) for value in node.inputs]
        inner.outputs = Builder(inner, node.device).copy(node, parameters).outputs
        node.op, node.attrs, node.functions = CALL, {}, [inner]

    def constant(self, value: Any, dtype: tf.DType = tf.int32) -> Value:
        array = np.asarray(value, dtype.as_numpy_dtype)
        key = dtype, array.shape, repr(value).encode() if dtype == tf.string else array.tobytes()
        if key not in self._constants:
            tensor = AttrValue(tensor=tf.make_tensor_proto(array, dtype))
            self._constants[key] = self.op("Const", value=tensor, dtype=dtype)
            self._constants[key].shape = array.shape
        return self._constants[key]

    def cast(self, value: Value, dtype: tf.DType) -> Value:
        return value if value.dtype == dtype else self.op("Cast", value, DstT=dtype)

    def _value(self, given: Any) -> Value:
        return given if isinstance(given, Value) else self.constant(given)


def attribute(value: object) -> AttrValue:
    if isinstance(value, tf.compat.v1.AttrValue):
        return value
    if isinstance(value, tf.TensorShape):
        return AttrValue(shape=value.as_proto())
    if not isinstance(value, list):
        return _scalar_attribute(value)
    if value and isinstance(value[0], tf.TensorShape):
        return AttrValue(list={"shape": [shape.as_proto() for shape in value]})
    if value and isinstance(value[0], tf.DType):
        return AttrValue(list={"type": [dtype.as_datatype_enum for dtype in value]})
    return AttrValue(list={"i": value})


@functools.lru_cache(maxsize=4096, typed=True)
def _scalar_attribute(value: object) -> AttrValue:
    if isinstance(value, tf.DType):
        return AttrValue(type=value.as_datatype_enum)
    if isinstance(value, str):
        return AttrValue(s=value.encode())
    return AttrValue(**{{bool: "b", int: "i", float: "f"}[type(value)]: value})
