"""Runs a graph one op at a time, so that every value in it can be seen."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from samestep.check.probe.places import Origin
from samestep.check.probe.trace.record import (
    ITERATOR_READS,
    Node,
    Note,
    Trace,
    Value,
    is_random,
    notes_of,
    origin_of,
)
from samestep.compat import probe_ops

Held = tuple[Value, Any]  # with its tensor, which the Value itself may have let go of

_CALLS = {"PartitionedCall": ("f",), "If": ("then_branch", "else_branch")}
_CALLS |= {"While": ("cond", "body"), "Case": ("branches",)}
_ALIASES = {"Identity", "IdentityN", "PlaceholderWithDefault"}
_READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd"}
# These wait for each other, or need TF1's executor.
_UNSUPPORTED = ("Collective", "Nccl", "Switch", "RefSwitch", "Enter", "VariableV2", "TPU")
_PLAN = "samestep_plan"


@dataclass
class Instruction:
    kind: str
    attrs: tuple[Any, ...]
    inputs: list[str]
    outputs: list[str]
    origin: Origin
    device: str
    needed: bool
    graphs: list[Any]
    constant: Any = None
    dead: Sequence[str] = ()  # the tensors that nothing after this op uses


class Schedule:
    """Ops in an order in which they can run. Those that only `extras` need may fail unnoticed."""

    def __init__(
        self,
        graph: Any,
        roots: Iterable[Any],
        keep: Iterable[str],
        given: Iterable[str] = (),
        extras: Iterable[Any] = (),
    ) -> None:
        self.graph = graph
        given = set(given)
        roots = list(roots)
        needed = {op.name for op in ancestors(roots, given)}
        position = {op.name: index for index, op in enumerate(graph.get_operations())}
        found = sorted(ancestors([*roots, *extras], given), key=lambda op: position[op.name])
        self.ops = ancestors(found, given)
        self.instructions = [
            _compile(graph, op, op.name in needed)
            for op in self.ops
            if op.name in needed or not op.op_def.is_stateful or op.type in _READS
            if op.type != "NoOp" and not (op.outputs and {t.name for t in op.outputs} <= given)
        ]
        used = set(keep)
        for instruction in reversed(self.instructions):
            instruction.dead = [name for name in instruction.inputs if name not in used]
            used.update(instruction.inputs)

    def walk(self) -> Iterator[Instruction]:
        """Every instruction, those of called functions included."""
        for instruction in self.instructions:
            yield instruction
            for graph in instruction.graphs:
                yield from plan_of(graph).walk()

    def graphs(self) -> list[Any]:
        return [self.graph, *(graph for step in self.walk() for graph in step.graphs)]

    def obstacle(self) -> str | None:
        return next((s.kind for s in self.walk() if s.kind.startswith(_UNSUPPORTED)), None)


def ancestors(roots: Sequence[Any], given: set[str]) -> list[Any]:
    """The roots and the ops they need, each after its inputs."""
    order: list[Any] = []
    seen: set[str] = set()
    pending = [(op, False) for op in reversed(roots)]
    while pending:
        op, ready = pending.pop()
        if ready:
            order.append(op)
        elif op.name not in seen:
            seen.add(op.name)
            pending.append((op, True))
            if not (op.outputs and all(tensor.name in given for tensor in op.outputs)):
                before = [t.op for t in op.inputs if t.name not in given] + op.control_inputs
                pending += [(other, False) for other in reversed(before)]
    return order


def plan_of(graph: Any) -> Schedule:
    """The plan of a function's graph. Taking a gradient may add to the graph later."""
    version, plan = getattr(graph, _PLAN, (None, None))
    if plan is None or version != (graph.version, len(graph.outputs)):
        controls = [getattr(control, "op", control) for control in graph.control_outputs]
        plan = Schedule(
            graph,
            [tensor.op for tensor in graph.outputs] + controls,
            keep=[tensor.name for tensor in graph.outputs],
            given=[tensor.name for tensor in graph.inputs],
            extras=graph.get_operations(),
        )
        setattr(graph, _PLAN, ((graph.version, len(graph.outputs)), plan))
    return plan


def _compile(graph: Any, op: Any, needed: bool) -> Instruction:
    kind, attrs = op.type, op.node_def.attr
    inputs, outputs = [t.name for t in op.inputs], [t.name for t in op.outputs]
    step = Instruction(kind, (), inputs, outputs, origin_of(op), op.device, needed, [])
    plain = kind.removeprefix("Stateful").removeprefix("Stateless")
    if kind == "Const":
        step.constant = probe_ops.constant(
            tf.make_ndarray(attrs["value"].tensor), op.outputs[0].dtype
        )
    elif kind == "FakeParam":
        step.kind, step.constant = "Const", probe_ops.constant(0.0)
    elif plain in _CALLS:
        functions = [
            f for name in _CALLS[plain] for f in attrs[name].list.func or [attrs[name].func]
        ]
        step.kind = plain
        step.graphs = [probe_ops.function_graph(graph, function.name) for function in functions]
    elif probe_ops.op_definition(kind) is None:
        step.kind, step.graphs = "PartitionedCall", [probe_ops.function_graph(graph, kind)]
    else:
        for attr in op.op_def.attr:
            if attr.name in attrs:
                step.attrs += (attr.name, _attribute(attr.type, attrs[attr.name]))
    return step


def _attribute(kind: str, value: Any) -> Any:
    many = kind.startswith("list(")
    kind = kind.removeprefix("list(").removesuffix(")")
    name = {"string": "s", "int": "i", "float": "f", "bool": "b"}.get(kind, kind)
    items = list(getattr(value.list, name)) if many else [getattr(value, name)]
    if kind == "shape":
        items = [None if s.unknown_rank else [dim.size for dim in s.dim] for s in items]
    elif kind == "func":
        items = [function.name for function in items]
    return items if many else items[0]


class Interpreter:
    def __init__(self, trace: Callable[[], Trace], after_turn: Callable[[bool], bool]) -> None:
        """`after_turn` is told whether the turn of a loop fetched input. True ends the loop."""
        self._trace, self._after_turn = trace, after_turn

    def call(self, graph: Any, arguments: Sequence[Held], caller: Node) -> list[Held]:
        held = {t.name: argument for t, argument in zip(graph.inputs, arguments, strict=False)}
        self.run(plan_of(graph), held, caller)
        return [held[tensor.name] for tensor in graph.outputs]

    def run(self, plan: Schedule, held: dict[str, Held], caller: Node) -> dict[str, Value]:
        """Add the plan's results to `held`. Returns the Value of every tensor that was computed."""
        values = {name: value for name, (value, _) in held.items()}
        for step in plan.instructions:
            try:
                inputs = [held[name] for name in step.inputs]
                results = self._execute(step, inputs, caller)
            except (KeyError, tf.errors.OpError):
                if step.needed:
                    raise
                continue
            for name, result in zip(step.outputs, results, strict=False):
                if name not in values:  # else it was fed
                    held[name], values[name] = result, result[0]
            for name in step.dead:
                held.pop(name, None)
        for note in notes_of(plan.graph):
            self._resolve(note, values, caller)
        return values

    def _resolve(self, note: Note, values: dict[str, Value], caller: Node) -> None:
        found = [None if tensor is None else values.get(tensor.name) for tensor in note.values]
        ran = found[note.details["targets"] :] if note.kind == "gradient" else found
        if any(ran) or (any(found) and plan_is_function(note)):
            self._trace().note(replace(note, values=found, origin=note.origin.under(caller.origin)))

    def _execute(self, step: Instruction, inputs: list[Held], caller: Node) -> list[Held]:
        if step.kind in _ALIASES:
            return inputs
        origin, device = step.origin.under(caller.origin), step.device or caller.device
        node = Node(step.kind, step.attrs, [value for value, _ in inputs], origin, device)
        if step.graphs:
            return self._control(step, inputs, node)
        tensors = [tensor for _, tensor in inputs]
        if step.constant is not None:
            results = [step.constant]
        elif device and is_random(step.kind):
            results = probe_ops.execute_on(device, step.kind, tensors, step.attrs)
        else:
            results = probe_ops.execute(step.kind, tensors, step.attrs, len(step.outputs))
        if step.kind == "OptionalGetValue" and node.inputs[0].kind == "OptionalFromValue":
            packed: Any = node.inputs[0].node
            return list(zip(packed.inputs, results, strict=True))
        return list(zip(self._trace().add(node, results), results, strict=True))

    def _control(self, step: Instruction, inputs: list[Held], node: Node) -> list[Held]:
        if step.kind == "PartitionedCall":
            return self.call(step.graphs[0], inputs, node)
        if step.kind == "While":
            condition, body = step.graphs
            fetches = any(s.kind in ITERATOR_READS for s in plan_of(body).walk())
            if fetches:
                self._after_turn(fetches)  # what came before the loop is a pass of its own
            while self._goes_on(self.call(condition, inputs, node)[0], node):
                inputs = self.call(body, inputs, node)
                if self._after_turn(fetches):
                    break
            return inputs
        choice, node.inputs = inputs[0][1], node.inputs[:1]
        self._trace().add(node, [])  # the decision; the branch's own ops follow
        branch = int(not _true(choice)) if step.kind == "If" else int(choice.numpy())
        known = 0 <= branch < len(step.graphs)
        return self.call(step.graphs[branch if known else -1], inputs[1:], node)

    def _goes_on(self, condition: Held, loop: Node) -> bool:
        self._trace().add(Node("While", (), [condition[0]], loop.origin, loop.device), [])
        return _true(condition[1])


def plan_is_function(note: Note) -> bool:
    """In a function, unlike a session, a loss is differentiated even if no gradient comes of it."""
    return hasattr(next(t for t in note.values if t is not None).graph, "structured_outputs")


def _true(tensor: Any) -> bool:
    value = tensor.numpy()
    return bool(value) if not probe_ops.shape_of(tensor) else bool(value.size)
