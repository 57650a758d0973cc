"""Which of the lowered graph's nodes XLA compiles together.

Replicas must round their shared work alike, or their weights would part. XLA's own clustering would
fuse that work with each slice's, and differently on each device. So it gets only what flows into a
slice or a sum. The update, which follows the last sum, is cut out here as a function that is the
same on every device.
"""

import dataclasses
from collections.abc import Callable, Sequence

import tensorflow as tf

from samestep.graph import pruning
from samestep.graph.building import Builder, attribute
from samestep.graph.nodes import CALL, Exchange, Function, Node, Slice, Value, ancestors

Twins = tuple[Node, ...]  # One operation on each device.
CLUSTERED = {"_XlaCompile": attribute(True), "_XlaScope": attribute("samestep")}

_UPDATE = "update"
_AXES = ("elementwise", "reduction", "select", "reshape", "expand_dims", "squeeze", "pack", "fill")
_ROLES = ("access", "fused update", "norm", "identity")
_TYPES = (tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.int32, tf.int64, tf.bool, tf.resource)


def is_simple(node: Node) -> bool:
    """Whether XLA is sure to take it, and has no choice of algorithms for it."""
    entry = node.operation
    if entry.stops or any(value.dtype not in _TYPES for value in (*node.inputs, *node.outputs)):
        return False
    if entry.role == "access":  # TensorFlow keeps an int32 variable on the host.
        return bool(node.attr("dtype") != tf.int32)
    return entry.axes in _AXES or entry.role in _ROLES or node.op in ("Const", "NoOp")


def prune_and_cut_out_updates(function: Function, groups: Sequence[Twins]) -> None:
    """`groups` are the simple operations that all replicas share, and that are meant for XLA."""
    if not groups:
        pruning.prune(function)
        return
    twins = {node: group for group in groups for node in group}
    live = pruning.needed(function)
    also: list[Node | Value] = [
        node for group in groups if not live.isdisjoint(group) for node in group
    ]
    for values in (v for group in groups for v in zip(*(n.outputs for n in group), strict=True)):
        also += () if live.isdisjoint(values) else values
    pruning.prune(function, also)
    shared = [node for node in function.walk() if not node.device]  # Loops over all devices.
    for own in (function, *(inner for node in shared for inner in node.functions)):
        _cut_out(own, twins)
    updates = (node for node in function.walk() if node.op == CALL and node.name == _UPDATE)
    pruning.prune(function, [value for node in updates for value in node.outputs])


def _cut_out(function: Function, twins: dict[Node, Twins]) -> None:
    update = _update(function, twins)
    if sum(leaf.has_effect for group in update for leaf in group[0].leaves()) < 2:
        return
    members = {node for group in update for node in group}
    others = [node for node in function.nodes if node not in members]
    used = {value for node in others for value in node.uses()}.union(function.outputs)
    results = [
        values
        for group in update
        for values in zip(*(node.outputs for node in group), strict=True)
        if used.intersection(values)
    ]
    repeated, calls = _repeated(update, twins), dict[Node, Node]()
    for device, nodes in enumerate(zip(*update, strict=True)):
        again = [group[device] for group in repeated]
        others.append(call := _call(again, nodes, [values[device] for values in results]))
        calls |= dict.fromkeys(nodes, call)
    for node in others:
        node.after = [calls.get(earlier, earlier) for earlier in node.after]
    function.nodes = others
    function.sort()


def _update(function: Function, twins: dict[Node, Twins]) -> list[Twins]:
    """The shared work that no slice or sum waits for, as far as it can run in one piece."""
    early = ancestors([node for node in function.nodes if isinstance(node.tag, Slice | Exchange)])
    found, members, late = list[Twins](), set[Node](), set[Node]()
    for node in function.nodes:
        group = twins.get(node, ())
        if node in members or late.intersection(group):
            late.update(set(group) - members)
            continue
        before = {earlier for one in group or [node] for earlier in one.predecessors()}
        # A loop's counter is on the host. From a kernel, each turn would have to wait for it.
        is_a_count = {value.dtype for value in node.outputs} == {tf.int32}
        if is_a_count and members.isdisjoint(value.node for value in node.uses()):
            group = ()
        if group and early.isdisjoint(group) and late.isdisjoint(before):
            found.append(group)
            members.update(group)
        elif not (late.isdisjoint(before) and members.isdisjoint(before)):
            late.add(node)
    return found


def _repeated(update: list[Twins], twins: dict[Node, Twins]) -> list[Twins]:
    """What the update computes again, so that XLA may round the slices' copy as it likes."""
    seen, found = set(update), list[Twins]()

    def visit(group: Twins) -> None:
        for value in group[0].uses():
            earlier = twins.get(value.node) if value.node else None
            if earlier and earlier not in seen and not (earlier[0].functions or earlier[0].after):
                seen.add(earlier)
                if not earlier[0].is_stateful:
                    visit(earlier)
                    found.append(earlier)

    for group in update:
        visit(group)
    return found


def _call(repeated: Sequence[Node], moved: Sequence[Node], results: list[Value]) -> Node:
    inner, members, own = Function(), set(moved), dict[Value, Value]()
    call = Node(CALL, _UPDATE, [], {"_XlaMustCompile": attribute(True)}, functions=[inner])
    call.device = moved[0].device
    makers = (value.node for node in (*repeated, *moved) for value in node.uses())
    constants = [node for node in makers if node and node.op == "Const" and node not in members]
    builder = Builder(inner, call.device)
    for node in dict.fromkeys([*constants, *repeated]):
        new = builder.copy(node, [own.get(value, value) for value in node.inputs])
        own.update(zip(node.outputs, new.outputs, strict=True))
    for value in results:  # Other nodes refer to it, and now get it from the call.
        assert value.node
        own[value] = value.node.outputs[value.index] = dataclasses.replace(value)
        call.adopt(value)
    inner.nodes += moved
    inner.outputs = [own[value] for value in results]
    for node in inner.walk():
        node.inputs = [own.get(value, value) for value in node.inputs]
        for branch in node.functions:
            branch.outputs = [own.get(value, value) for value in branch.outputs]
    for node in moved:
        call.after += (earlier for earlier in node.after if earlier not in members)
        node.after = [earlier for earlier in node.after if earlier in members]
    return call


def cluster_the_rest(function: Function, wanted: Callable[[Node], bool]) -> None:
    """Give XLA the simple operations whose results reach shared state only through a sum."""
    shared = set(function.outputs)
    for node in reversed(function.nodes):
        for inner in node.functions if node.op != CALL else ():
            cluster_the_rest(inner, wanted)
        if node.operation.role == "collective":
            continue
        is_shared = node.has_effect or not shared.isdisjoint(node.outputs)
        if is_shared and not isinstance(node.tag, Slice):
            shared.update(node.uses())
        elif _may_join(node) and (node.source is None or wanted(node)):
            node.attrs |= CLUSTERED


def _may_join(node: Node) -> bool:
    """Sizes are worked out on the host, where they cost no kernel."""
    computes = node.inputs and all(value.dtype.is_floating for value in node.outputs)
    if not computes or node.functions or node.is_stateful or isinstance(node.tag, Exchange):
        return False
    return is_simple(node) or node.operation.axes in ("concat", "unpack", "tile")
