"""From a traced `tf.function` to the engine's graph."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import tensorflow as tf

from samestep.compat import runtime
from samestep.graph import old_control_flow, operations, twins
from samestep.graph.building import attribute
from samestep.graph.nodes import Function, Node, Shape, Value

MARKER = "samestep_marker_"  # Begins the name of an identity operation that must be kept.

Concrete: TypeAlias = tf.types.experimental.ConcreteFunction


def read(concrete: Concrete) -> Function:
    """Its inputs are the function's flattened arguments, and then the tensors that it captured."""
    function = Function()
    for tensor in concrete.graph.inputs:
        function.add_input(tensor.dtype.base_dtype, _shape(tensor))
    reader = _Reader(function, runtime.must_compile(concrete))
    function.outputs = reader.inline(concrete.graph, function.inputs)
    return function


def inline(concrete: Concrete, inputs: Sequence[Value], into: Function) -> list[Value]:
    """Append the nodes of a traced function that captures nothing, and return its outputs."""
    return _Reader(into, xla=False).inline(concrete.graph, inputs)


def replace_nodes(
    function: Function, replace: Callable[[Node, Function], Sequence[Value] | None]
) -> None:
    """Change the graph in place. `replace` appends new nodes and returns the node's new outputs.

    It returns None to keep a node. What replaces a node takes its place in the order.
    """
    values: dict[Value, Value] = {}
    replaced: dict[Node, list[Node]] = {}

    def visit(function: Function) -> None:
        nodes, function.nodes = function.nodes, []
        for node in nodes:
            node.inputs = [values.get(value, value) for value in node.inputs]
            node.after = [new for old in node.after for new in replaced.get(old, [old])]
            for inner in node.functions:
                visit(inner)
            start = len(function.nodes)
            outputs = replace(node, function)
            if outputs is None:
                function.nodes.append(node)
                continue
            made = function.nodes[start:]
            for new in made:
                new.source, new.xla = node.source, node.xla
                if new.is_stateful and new is not node:
                    new.after += node.after
            replaced[node] = [new for new in made if new.has_effect] or node.after
            values.update(zip(node.outputs, outputs, strict=True))
        function.outputs = [values.get(value, value) for value in function.outputs]

    visit(function)


@dataclass
class _Reader:
    into: Function
    xla: bool
    # For a node that follows operations which may raise an error, the last of those.
    stops: dict[Node | None, Node] = field(default_factory=dict)
    _appended: dict[Node | None, int] = field(default_factory=dict)  # In their order.
    _is_old: bool = False  # Whether the present graph has control flow of TensorFlow 1.
    # For the call of a gradient: the twin's gradient, and what that keeps from the forward pass.
    _twins: dict[tf.Operation, tuple[tf.Graph, list[Value]]] = field(default_factory=dict)

    def inline(self, graph: tf.Graph, inputs: Sequence[Value]) -> list[Value]:
        values = {tensor.name: value for tensor, value in zip(graph.inputs, inputs, strict=True)}
        made: dict[str, list[Node]] = {}  # What a control dependency on each operation means.
        ops, start = _in_order(graph), len(self.into.nodes)
        # In TensorFlow 1, identities and control dependencies say what lies in a loop or a branch.
        outer, self._is_old = self._is_old, any(map(_is_old_control_flow, ops))

        for op in ops:
            if op.outputs and op.outputs[0].name in values:  # It is fed, even if it has a default.
                continue
            given = [values[tensor.name] for tensor in op.inputs if not _closes_a_loop(tensor)]
            after = [node for control in op.control_inputs for node in made.get(control.name, [])]
            if runtime.is_call(op) or op.type in ("PartitionedCall", "StatefulPartitionedCall"):
                outputs, made[op.name] = self._call(op, given, after)
            elif self.xla and op.type == "Assert":  # XLA leaves out checks.
                outputs, made[op.name] = [], after
            elif _is_identity(op) or (self.xla and _is_a_check(op)):
                after = self._essential(after)
                outputs = [self._identity(op, value, after) for value in given]
                own_too = [v.node for v in outputs if v.node and v.node in self._appended]
                made[op.name] = own_too if outputs != given else [*after, *own_too]
            else:
                node = Node(op.type, op.name, given, xla=self.xla, source=op)
                outputs = self._fill_in(op, node)
                node.after = after if node.is_stateful else self._essential(after)
                self._append(node)
                made[op.name] = [node]
            values.update(zip((tensor.name for tensor in op.outputs), outputs, strict=True))
        outputs, same = [values[tensor.name] for tensor in graph.outputs], {}
        if self._is_old:
            for op in ops:
                for tensor in filter(_closes_a_loop, op.inputs):
                    made[op.name][0].inputs.append(values[tensor.name])
            same = old_control_flow.modernize(self.into, start)
            self.stops.clear()
        self._is_old = outer
        return [same.get(value, value) for value in outputs]

    def _append(self, node: Node) -> None:
        self.into.nodes.append(node)
        self._appended[node] = len(self._appended)
        if any(leaf.operation.stops for leaf in node.leaves()):
            self.stops[node] = node
        elif self.stops and not self._is_old:
            found = [self.stops[one] for one in node.predecessors() if one in self.stops]
            if found:
                self.stops[node] = self._last(found)

    def _last(self, nodes: list[Node]) -> Node:
        return max(nodes, key=self._appended.__getitem__)

    def _essential(self, after: list[Node]) -> list[Node]:
        """Gradients wait for pure operations only to save memory. That would tie slices."""
        if self._is_old:
            return after
        kept = [
            node if node.after or node.functions or node.is_stateful else self.stops.get(node)
            for node in after
        ]
        return list(dict.fromkeys(node for node in kept if node is not None))

    def _identity(self, op: tf.Operation, value: Value, after: list[Node]) -> Value:
        # The identity of a variable of TensorFlow 1 is its value at that moment.
        needed = (after or self._is_old) and value.dtype != tf.resource
        if needed or runtime.is_reference(op.inputs[0]):
            attrs = {"T": attribute(value.dtype)}
            node = Node("Identity", op.name, [value], attrs, after=list(after), source=op)
            self._append(node)
            return node.add_output(value.dtype, value.shape)
        if value.node in self._appended and len(op.outputs) == 1:  # Keep what `set_shape` adds.
            merged = tf.TensorShape(value.shape).merge_with(op.outputs[0].shape)
            value.shape = None if merged.rank is None else tuple(merged)
        return value

    def _call(
        self, op: tf.Operation, given: list[Value], after: list[Node]
    ) -> tuple[list[Value], list[Node]]:
        name = op.type if runtime.is_call(op) else op.get_attr("f").name
        graph, xla = runtime.library_function(op.graph, name)
        start, outer = len(self.into.nodes), self.xla
        self.xla |= xla
        if op in self._twins:
            graph, kept = self._twins.pop(op)
            given = [*given[: len(graph.inputs) - len(kept)], *kept]
        twin = None if self.xla else twins.for_gpus(op, name)
        outputs = self._inline_twin(op, twin, given) if twin else self.inline(graph, given)
        outputs = outputs[: len(op.outputs)]  # Taking a gradient adds more.
        self.xla = outer
        stateful = [node for node in self.into.nodes[start:] if node.functions or node.is_stateful]
        for node in stateful:
            node.after += after
        if stops := [self.stops[node] for node in after if node in self.stops]:
            # What the function returns comes after an assertion that guards the call.
            outputs = [self._guarded(op, value, self._last(stops)) for value in outputs]
        done = Node("NoOp", op.name, [], after=[*(stateful or after)])
        done.after += dict.fromkeys(self.stops[v.node] for v in outputs if v.node in self.stops)
        self._append(done)
        return outputs, [done]

    def _inline_twin(self, op: tf.Operation, twin: twins.Twin, given: list[Value]) -> list[Value]:
        outputs = self.inline(twin.graph, given)
        if gradient := twin.gradient:
            self._twins[gradient.call] = gradient.graph, [outputs[i] for i in gradient.kept]
        # The others were for the gradient that has just been replaced.
        return [outputs[i if i < twin.results else 0] for i in range(len(op.outputs))]

    def _guarded(self, op: tf.Operation, value: Value, guard: Node) -> Value:
        if value.dtype in (tf.resource, tf.variant) or self.stops.get(value.node) is guard:
            return value
        attrs = {"T": attribute(value.dtype)}
        self._append(node := Node("Identity", op.name, [value], attrs, after=[guard], source=op))
        return node.add_output(value.dtype, value.shape)

    def _fill_in(self, op: tf.Operation, node: Node) -> list[Value]:
        """Return what stands for each output of TensorFlow's operation."""
        if op.type in ("While", "StatelessWhile"):
            return self._loop(op, node)
        for tensor in op.outputs:
            node.add_output(tensor.dtype.base_dtype, _shape(tensor))
        if op.type in ("If", "StatelessIf"):
            return self._branches(op, node, "If", map(op.get_attr, ("then_branch", "else_branch")))
        if op.type in ("Case", "StatelessCase"):
            return self._branches(op, node, "Case", op.get_attr("branches"))
        if node.operation.role == "old control flow":
            node.op = node.op.removeprefix("Ref")
        node.attrs = {k: v for k, v in op.node_def.attr.items() if not k.startswith("_")}
        if op.type == "VariableV2" and not node.attr("shared_name"):  # It goes by its node's name.
            node.attrs["shared_name"] = attribute(op.name)
        return node.outputs

    def _branches(
        self, op: tf.Operation, node: Node, kind: str, branches: Iterable[tf.compat.v1.NameAttrList]
    ) -> list[Value]:
        for branch in branches:
            graph, inner = runtime.library_function(op.graph, branch.name)[0], Function()
            outputs = _Reader(inner, self.xla).inline(graph, node.inputs[1:])
            inner.outputs = outputs[: len(node.outputs)]
            node.functions.append(inner)
        node.op, node.inputs = kind, node.inputs[:1]
        # A variable that every branch hands back is that variable.
        results = zip(node.outputs, *(inner.outputs for inner in node.functions), strict=True)
        return [
            first if own.dtype == tf.resource and set(others) <= {first} and not first.node else own
            for own, first, *others in results
        ]

    def _loop(self, op: tf.Operation, node: Node) -> list[Value]:
        graphs = [
            runtime.library_function(op.graph, op.get_attr(f).name)[0] for f in ("cond", "body")
        ]
        body, given = graphs[1], node.inputs
        changing = [
            i
            for i, (before, after) in enumerate(zip(body.inputs, body.outputs, strict=True))
            if _through_identities(after) is not before and before.dtype != tf.resource
        ]
        for graph in graphs:
            inner, inputs = Function(), list(given)
            for i in changing:
                inputs[i] = inner.add_input(given[i].dtype, _shape(body.inputs[i]))
            outputs = _Reader(inner, self.xla).inline(graph, inputs)
            inner.outputs = [outputs[i] for i in changing] if graph is body else outputs
            node.functions.append(inner)
        node.op, node.inputs, outputs = "While", [given[i] for i in changing], list(given)
        node.attrs = {"parallel_iterations": op.node_def.attr["parallel_iterations"]}
        for i in changing:
            outputs[i] = node.add_output(given[i].dtype, _shape(op.outputs[i]))
        return outputs


def _is_identity(op: tf.Operation) -> bool:
    return operations.of(op.type).role == "identity" and MARKER not in op.name.rpartition("/")[2]


def _is_a_check(op: tf.Operation) -> bool:
    entry = operations.of(op.type)
    return entry.stops and entry.axes == "elementwise"


def _is_old_control_flow(op: tf.Operation) -> bool:
    return not runtime.is_call(op) and operations.of(op.type).role == "old control flow"


def _closes_a_loop(tensor: tf.Tensor) -> bool:
    return bool(tensor.op.type == "NextIteration")


def _in_order(graph: tf.Graph) -> list[tf.Operation]:
    """Taking a loop's gradient gives the loop inputs that were made after it."""
    ordered: dict[tf.Operation, None] = {}
    entered: set[tf.Operation] = set()
    pending = graph.get_operations()[::-1]
    while pending:
        if (op := pending[-1]) in entered:
            ordered[pending.pop()] = None
            continue
        entered.add(op)
        earlier = (*(x.op for x in op.inputs if not _closes_a_loop(x)), *op.control_inputs)
        pending += [one for one in reversed(earlier) if one not in entered]
    return list(ordered)


def _through_identities(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def _shape(tensor: tf.Tensor) -> Shape:
    shape = tensor.shape
    return None if shape.rank is None else tuple(shape)
