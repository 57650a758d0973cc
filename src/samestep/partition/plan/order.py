"""Keeping the order of the trace where nodes are folded away, and where errors are raised."""

import itertools

from samestep.graph.nodes import JOIN, Function, Node
from samestep.partition.plan.decisions import Decision, Record
from samestep.partition.shapes.facts import REPLICATED


def settle(record: Record, function: Function) -> None:
    _inline_known_branches(record, function)
    for node in function.nodes:
        for inner in node.functions:
            settle(record, inner)
    _between_host_calls(function)
    _around_errors(record, function)
    _past_folded_nodes(record, function)


def _inline_known_branches(record: Record, function: Function) -> None:
    nodes, function.nodes = function.nodes, []
    for node in nodes:
        if (taken := record.decisions[node].branch) is None:
            function.nodes.append(node)
            continue
        branch = node.functions[taken]
        _inline_known_branches(record, branch)
        stateful = [inner for inner in branch.nodes if inner.is_stateful]
        for inner in stateful:
            inner.after = [*inner.after, *node.after]
        function.nodes += branch.nodes
        for value, result in zip(node.outputs, branch.outputs, strict=True):
            function.nodes.append(same := Node("_Same", node.name, [result], source=node.source))
            same.adopt(value)
            layout = record.facts[result].layout
            record.decisions[same] = Decision(layout, [layout], same_as=result)
        # What waited for the branch waits for all that it did.
        node.op, node.inputs, node.outputs, node.functions = "NoOp", [], [], []
        node.after = [*node.after, *stateful]
        record.decisions[node] = Decision(REPLICATED, [], left_out=True)
        function.nodes.append(node)


def _between_host_calls(function: Function) -> None:
    """TensorFlow leaves a call of Python in a loop or a branch to race with those outside it."""
    calls = (n for n in function.nodes if any(x.operation.effect == "python" for x in n.leaves()))
    for earlier, later in itertools.pairwise(calls):
        later.after = [*later.after, earlier]


def _around_errors(record: Record, function: Function) -> None:
    """After an error, TensorFlow on one device has done all that did not wait for the failed node.

    On several it would give up in the middle. So a node that is meant to fail, as an assertion or
    the end of the data is, first waits for those effects. All other effects wait for it.
    """

    def counts(node: Node) -> bool:
        return not record.decisions[node].left_out

    def stops(node: Node) -> bool:
        return any(leaf.operation.stops and counts(leaf) for leaf in node.leaves())

    if not any(map(stops, function.nodes)):
        return
    levels: dict[Node, int] = {}
    stages: list[list[Node]] = [[]]  # Each but the first begins with a node that may fail.
    for node in function.nodes:
        if stops(node):
            levels[node] = len(stages)
            stages.append([])
        else:
            levels[node] = max((levels.get(one, 0) for one in node.predecessors()), default=0)
        stages[levels[node]].append(node)
    function.nodes, done = [], list[Node]()
    for level, stage in enumerate(stages):
        if level and done:
            function.nodes.append(join := Node(JOIN, "before_an_error", [], after=done))
            record.decisions[join] = Decision(REPLICATED, [])
            stage[0].after = [*stage[0].after, join]
        done = [node for node in stage if node.has_effect and counts(node)]
        for node in done:
            if level and node is not stage[0]:
                node.after = [*node.after, stage[0]]
        function.nodes += stage


def _past_folded_nodes(record: Record, function: Function) -> None:
    """What waits for a node that will not run waits for what that node would have waited for."""
    instead: dict[Node, list[Node]] = {}
    own = set(function.nodes)
    for node in function.nodes:
        after = (new for old in node.after for new in instead.get(old, [old]))
        node.after = list(dict.fromkeys(after))
        decision = record.decisions[node]
        if decision.left_out or decision.same_as:
            source = decision.same_as and decision.same_as.node
            earlier = instead.get(source, [source]) if source in own else []
            instead[node] = [*node.after, *earlier]
