"""Turning the loops and branches of TensorFlow 1, which its SavedModels hold, into today's.

There, a loop is a cycle of Enter, Merge, Switch, the body and NextIteration, left by Exit. A branch
is what lies behind one side of some Switches, up to the Merges that take whichever side ran.
"""

from collections import defaultdict
from typing import NamedTuple

from samestep.graph.building import attribute
from samestep.graph.nodes import Function, Node, Value, ancestors


class _Region(NamedTuple):
    name: str
    side: int | None  # Of a branch: 1 if its condition holds, else 0. None for a loop.


_Path = tuple[_Region, ...]  # The loops and branches around a node, from the outermost.


def modernize(function: Function, start: int) -> dict[Value, Value]:
    """Change the nodes from `start` on. Return what stands for the values that are gone."""
    nodes, same = function.nodes[start:], dict[Value, Value]()
    own = Function(nodes=_nested(nodes, _paths(nodes), 0, same))
    _connect(own, same)
    function.nodes[start:] = own.nodes
    return {value: _final(value, same) for value in same}


def _is_of_a_loop(node: Node) -> bool:
    """Of a Switch or a Merge."""
    source = node.inputs[-1].node
    return source is not None and source.op in ("LoopCond", "NextIteration")


def _branch_name(switch: Node) -> str:
    """The Switches of one `tf.cond` have its "pred_id", apart from the one that is in its scope."""
    condition = switch.inputs[1].node
    named = condition if condition and switch.inputs[0] is not switch.inputs[1] else switch
    return named.name.rpartition("/")[0]


def _paths(nodes: list[Node]) -> dict[Node, _Path]:
    """The nodes that form a loop or a branch count as lying in it."""
    paths: dict[Node, _Path] = {}
    of_values: dict[Value, _Path] = {}
    for node in nodes:
        found = [of_values.get(value, ()) for value in node.uses()]
        found += (
            of_values[n.outputs[0]] if n.outputs else paths[n] for n in node.after if n in paths
        )
        path = max(found, key=len, default=())
        results = [path] * len(node.outputs)
        if node.op == "Enter":
            results = [path := (*path, _Region(node.attr("frame_name"), None))]
        elif node.op == "Switch" and not _is_of_a_loop(node):
            results = [(*path, _Region(_branch_name(node), side)) for side in (0, 1)]
            path = results[0]
        elif node.op == "Exit" or (node.op == "Merge" and not _is_of_a_loop(node)):
            results = [path[:-1]] * len(node.outputs)
        paths[node] = path
        of_values.update(zip(node.outputs, results, strict=True))
    return paths


def _nested(
    nodes: list[Node], paths: dict[Node, _Path], depth: int, same: dict[Value, Value]
) -> list[Node]:
    own, regions = [], defaultdict(list)
    for node in nodes:
        if len(paths[node]) == depth:
            own.append(node)
        else:
            regions[paths[node][depth].name].append(node)
    owners = {}
    for members in regions.values():
        frame = [n for n in members if len(paths[n]) == depth + 1 and _is_old(n)]
        inside = [node for node in members if node not in frame]
        if paths[members[0]][depth].side is None:
            new = _loop(frame, _nested(inside, paths, depth + 1, same), same)
        else:
            sides = ([n for n in inside if paths[n][depth].side == side] for side in (1, 0))
            new = _branch(frame, [_nested(side, paths, depth + 1, same) for side in sides], same)
        new.after = [other for node in frame for other in node.after if other not in members]
        owners.update(dict.fromkeys(members, new))
        own.append(new)
    for node in own:
        node.after = [owners.get(other, other) for other in node.after]
    return own


def _is_old(node: Node) -> bool:
    return node.operation.role == "old control flow"


def _loop(frame: list[Node], inside: list[Node], same: dict[Value, Value]) -> Node:
    (test,) = (node for node in frame if node.op == "LoopCond")
    exits = {node.inputs[0]: node for node in frame if node.op == "Exit"}
    switches = {node.inputs[0]: node for node in frame if node.op == "Switch"}
    condition, body = Function(outputs=test.inputs), Function()
    loop = Node("While", test.name, [], functions=[condition, body], source=test.source)
    loop.attrs = {"parallel_iterations": attribute(10)}
    for node in frame:
        if node.op == "Enter":
            same[node.outputs[0]] = node.inputs[0]
        elif node.op == "Merge":
            (first, later), value = node.inputs, node.outputs[0]
            assert later.node
            loop.inputs.append(first)
            body.outputs.append(later.node.inputs[0])
            same[value] = condition.add_input(value.dtype, value.shape)
            ended, going_on = switches[value].outputs
            same[going_on] = body.add_input(value.dtype, value.shape)
            result = loop.add_output(value.dtype, value.shape)
            same.update(dict.fromkeys(exits[ended].outputs if ended in exits else (), result))
    whole = Function(nodes=inside, outputs=test.inputs)
    _connect(whole, same)
    before_the_test = ancestors([value.node for value in whole.outputs if value.node])
    for node in whole.nodes:
        (condition if node in before_the_test else body).nodes.append(node)
    return loop


def _branch(frame: list[Node], sides: list[list[Node]], same: dict[Value, Value]) -> Node:
    switches = [node for node in frame if node.op == "Switch"]
    branch = Node("If", switches[0].name, switches[0].inputs[1:], source=switches[0].source)
    branch.functions = [Function(nodes=side) for side in sides]
    same.update((value, node.inputs[0]) for node in switches for value in node.outputs)
    if_true = {v for node in sides[0] for v in node.outputs} | {n.outputs[1] for n in switches}
    for merge in (node for node in frame if node.op == "Merge"):
        ordered = sorted(
            merge.inputs, key=lambda value: value not in if_true and same.get(value) not in if_true
        )
        for inner, value in zip(branch.functions, ordered, strict=True):
            inner.outputs.append(value)
        same[merge.outputs[0]] = branch.add_output(merge.outputs[0].dtype, merge.outputs[0].shape)
    return branch


def _final(value: Value, same: dict[Value, Value]) -> Value:
    while value in same:
        value = same[value]
    return value


def _connect(function: Function, same: dict[Value, Value]) -> None:
    own = set(function.nodes)
    for node in function.nodes:
        node.inputs = [_final(value, same) for value in node.inputs]
        node.after = [other for other in node.after if other in own and other is not node]
        for inner in node.functions:
            _connect(inner, same)
    function.outputs = [_final(value, same) for value in function.outputs]
    function.sort()
