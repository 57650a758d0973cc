"""From the engine's graph to a function that TensorFlow's runtime can call."""

import itertools
import re
import traceback
import weakref
from collections.abc import Sequence

import tensorflow as tf

from samestep import callers
from samestep.compat import runtime
from samestep.graph.building import AttrValue, attribute
from samestep.graph.nodes import CALL, Function, Node, Value, free_values

_numbers = itertools.count()


class Executable:
    """Takes and returns flat lists of tensors."""

    def __init__(self, function: Function, config: tf.compat.v1.ConfigProto) -> None:
        self._config, self._outputs = config.SerializeToString(), len(function.outputs)
        self._sources: dict[str, tf.Operation] = {}
        self._for_xla: dict[tuple[object, ...], str] = {}
        self._names: list[str] = []
        weakref.finalize(self, runtime.remove_functions, self._names).atexit = False
        self.name = self._define(function, function.inputs, function.outputs, outermost=True)

    def __call__(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return runtime.call_function(self.name, inputs, self._outputs, self._config)

    def explain(self, error: tf.errors.OpError) -> None:
        """Add the user's line to an error that a call has raised."""
        names = [name for name in re.findall(r"op\d+", error.message) if name in self._sources]
        if frames := names and callers.of_operation(self._sources[names[0]]):
            lines = "".join(traceback.format_list(frames)).rstrip()
            error.add_note(f"The operation that failed was made here:\n{lines}")

    def _define(
        self,
        function: Function,
        inputs: list[Value],
        outputs: list[Value],
        *,
        apart: bool = False,
        outermost: bool = False,
    ) -> str:
        definition = tf.compat.v1.GraphDef().library.function.add()
        signature = definition.signature
        signature.name, signature.is_stateful = f"samestep_{next(_numbers)}", True
        if apart:
            definition.attr["_noinline"].b = True
        tensors: dict[Value, str] = {}
        for i, value in enumerate(inputs):
            tensors[value] = f"input_{i}"
            signature.input_arg.add(name=tensors[value], type=value.dtype.as_datatype_enum)
            if value.shape is not None and value.dtype != tf.resource:
                shapes = attribute([tf.TensorShape(value.shape)])
                definition.arg_attr[i].attr["_output_shapes"].CopyFrom(shapes)

        names: dict[Node, str] = {}
        shared_loops = itertools.count()
        for node in function.nodes:
            label = f"op{next(_numbers):010d}"
            name = names[node] = f"{label}/{node.name}"
            if node.op == "While" and node.has_collective:
                # Collectives meet only in loops of one name, so all workers must choose the same.
                name = names[node] = f"shared_loop_{next(shared_loops)}"
            if node.source is not None:
                self._sources[label] = node.source
            op, given, attrs = self._spelled_out(node)
            edges = [tensors[value] for value in given]
            edges += [f"^{names[other]}" for other in dict.fromkeys(node.after)]
            message = definition.node_def.add(name=name, op=op, device=node.device, input=edges)
            for key, value in attrs.items():
                message.attr[key].CopyFrom(value)
            for value, port in zip(node.outputs, _ports(op, attrs), strict=False):
                tensors[value] = f"{name}:{port}"
            # A collective must run on every device, also where its result is not used. And what
            # waits for a loop or a branch, such as an assignment, must wait for the reads in it.
            if node.has_effect or node.has_collective or (node.is_stateful and not outermost):
                signature.control_output.append(label)
                definition.control_ret[label] = name

        for i, value in enumerate(outputs):
            signature.output_arg.add(name=f"output_{i}", type=value.dtype.as_datatype_enum)
            definition.ret[f"output_{i}"] = tensors[value]
        runtime.add_function(definition)
        self._names.append(signature.name)
        return str(signature.name)

    def _spelled_out(self, node: Node) -> tuple[str, list[Value], dict[str, AttrValue]]:
        """The operation, inputs and attributes. TensorFlow passes outer values as inputs."""
        if not node.functions:
            return node.op, node.inputs, node.attrs
        free = free_values(node.functions)
        given, results = [*node.inputs, *free], [value.dtype for value in node.outputs]
        passed_on = [[], free] if node.op == "While" else [[]] * len(node.functions)
        functions = [
            {"name": self._define_inner(node, inner, free, more)}
            for inner, more in zip(node.functions, passed_on, strict=True)
        ]
        types, called = [value.dtype for value in given], [AttrValue(func=f) for f in functions]
        attrs: dict[str, object] = {"_lower_using_switch_merge": True, "output_shapes": []}
        if node.op == "While":
            attrs |= {"T": types, "cond": called[0], "body": called[1]}
        elif node.op == "If":
            attrs |= {"Tcond": types[0], "Tin": types[1:], "Tout": results}
            attrs |= {"then_branch": called[0], "else_branch": called[1]}
        elif node.op == "Case":
            branches = AttrValue(list={"func": functions})
            attrs |= {"Tin": types[1:], "Tout": results, "branches": branches}
        else:
            attrs = {"Tin": types, "Tout": results, "f": called[0]}
        return node.op, given, node.attrs | {k: attribute(v) for k, v in attrs.items()}

    def _define_inner(
        self, node: Node, inner: Function, free: list[Value], passed_on: list[Value]
    ) -> str:
        """Like operations that run apart for XLA share a function, which is compiled once."""
        inputs, outputs = [*inner.inputs, *free], [*inner.outputs, *passed_on]
        if "_XlaMustCompile" not in node.attrs or inner.nodes[1:]:
            return self._define(inner, inputs, outputs, apart=node.op == CALL)
        (own,) = inner.nodes
        key = own.op, own.device, *((k, v.SerializeToString()) for k, v in own.attrs.items())
        if key not in self._for_xla:
            self._for_xla[key] = self._define(inner, inputs, outputs, apart=True)
        return self._for_xla[key]


def _ports(op: str, attrs: dict[str, AttrValue]) -> list[str]:
    """How a function's body names each output of an operation."""
    ports = []
    for argument in runtime.op_definition(op).output_arg:
        count = attrs[argument.number_attr].i if argument.number_attr else 1
        if argument.type_list_attr:
            count = len(attrs[argument.type_list_attr].list.type)
        ports += [f"{argument.name}:{i}" for i in range(count)]
    return ports
