"""What can be known without a GPU about a rewritten graph's fitness for GPUs.

Each guard takes an engine's program, and returns its complaints.
"""

import functools
import itertools

import tensorflow as tf

from samestep.compat import runtime

ON_THE_HOST = {
    "Assert": "it only reads a flag, and its kernel for GPUs is registered for every device",
    "Unpack": "of the slices' bounds, which are int32 and stay in host memory",
}
STALLS = {  # By a part of the complaint. Stock Keras has the same.
    "GatherV2_grad/Reshape": "an embedding's gradient reshapes its int32 ids, on the host",
    "while_grad": "TensorFlow keeps a loop's counter for the backward pass in a list on the GPU",
    "StatelessRandomGetKeyCounter": "in a script, Keras keeps a random layer's seed in a variable",
    "BitwiseAnd(int32) to Less": "Keras's argmax, as in its accuracy, looks at sign bits in int32",
    "bincount": "its result's size depends on the largest id",
}
_WITHOUT_KERNELS = ("While", "If", "Case", "NoOp", "StatefulPartitionedCall")  # They are lowered.


@tf.function(jit_compile=True)
def _register_xla_kernels():
    return tf.constant(0) + 1


def _gpu_kernels(node):
    def fits(constraint):
        attr = node.attrs.get(constraint.name)
        types = [] if attr is None else attr.list.type or [attr.type] * attr.HasField("type")
        return set(types) <= set(constraint.allowed_values.list.type)

    kernels = [
        kernel for kernel in runtime.kernels_of(node.op) if all(map(fits, kernel.constraint))
    ]
    own, default = ([k for k in kernels if k.device_type == kind] for kind in ("GPU", "DEFAULT"))
    return own or default


def _on_devices(program):
    return [n for n in program.lowered.walk() if n.op not in _WITHOUT_KERNELS]


def without_a_gpu_kernel(program):
    return sorted(
        {
            f"{node.op}({', '.join(value.dtype.name for value in node.inputs)})"
            for node in _on_devices(program)
            if not _gpu_kernels(node) and node.op not in ON_THE_HOST
        }
    )


def crossing_devices(program):
    """Tensors that one device makes and another reads. What the caller passes in may be copied."""

    def is_passed_in(value):
        node = value.node
        return node is None or (node.op in ("Identity", "Slice") and is_passed_in(node.inputs[0]))

    def is_the_largest_id(node):
        """One number, by which `bincount` sizes its result."""
        return (node.inputs[0].node if node.op == "ExpandDims" else node).name.endswith(
            "bincount/Max"
        )

    return [
        f"{value.node.name} to {node.name}"
        for node in _on_devices(program)
        for value in node.inputs
        if not is_passed_in(value) and value.node.device not in ("", node.device)
        if not is_the_largest_id(value.node)
    ]


def stalling(program):
    """Operations that wait for a tensor to come back from a GPU into the host's memory."""

    def on_host(node, arguments, position):
        names = [
            argument.name
            for argument in arguments
            for _ in range(node.attr(argument.number_attr, 1) if argument.number_attr else 1)
        ]
        name = names[min(position, len(names) - 1)]
        return all(name in kernel.host_memory_arg for kernel in _gpu_kernels(node))

    def is_on_a_gpu(value):
        if value.node is None or value.node.op in _WITHOUT_KERNELS:
            return False
        return not on_host(value.node, runtime.op_definition(value.node.op).output_arg, value.index)

    found = {
        f"{value.node.op}({value.dtype.name}) to {node.op}: {node.name}"
        for node in _on_devices(program)
        for i, value in enumerate(node.inputs)
        if is_on_a_gpu(value) and on_host(node, runtime.op_definition(node.op).input_arg, i)
    }
    return sorted(one for one in found if not any(part in one for part in STALLS))


def out_of_order(program):
    """NCCL needs each device to wait for one collective before the next, in the same order."""
    complaints = []

    def meets(node):
        inner = (one for function in node.functions for one in function.walk())
        return any(one.op.startswith("Collective") for one in (node, *inner))

    def key_of(node):
        if node.functions:  # A loop or a branch that all devices share.
            return node
        key = node.inputs[3].node
        return (key if key.op == "Const" else key.inputs[0].node).attrs["value"]

    def visit(function):
        list(map(visit, (inner for node in function.nodes for inner in node.functions)))
        meetings, orders = list(filter(meets, function.nodes)), []
        for device in program.placement.mesh.devices:
            own = [node for node in meetings if node.device in ("", device)]
            if any(a not in b.after for a, b in itertools.pairwise(own)):
                complaints.append("collectives that do not wait for each other")
            orders.append(list(map(key_of, own)))
        complaints.extend("another order" for order in orders if order != orders[0])

    visit(program.lowered)
    return complaints


def not_lowered(concrete, arguments):
    """Why XLA cannot turn the one-device step, whose operations are handed to it, into HLO."""
    inputs = [*tf.nest.flatten(arguments), *concrete.captured_inputs]
    call = functools.partial(concrete._inference_function.call_flat, *inputs)
    function = tf.function(lambda: call(), jit_compile=True, autograph=False)
    try:
        function.experimental_get_compiler_ir()(stage="hlo")
    except ValueError as error:
        return [str(error)[:600]]
    return []


def complaints(program):
    guards = without_a_gpu_kernel, crossing_devices, stalling, out_of_order, without_an_xla_kernel
    return {guard.__name__: found for guard in guards if (found := guard(program))}


def without_an_xla_kernel(program):
    """Operations that are marked for XLA, and that it has no way to lower."""
    _register_xla_kernels()
    marked = {node.op for node in _on_devices(program) if "_XlaCompile" in node.attrs}
    return sorted(
        op for op in marked if not any("XLA" in k.device_type for k in runtime.kernels_of(op))
    )
