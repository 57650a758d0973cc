"""The order in which devices meet, and in which each runs its slices.

A node's height is the most meetings of all slices that can follow it. Meetings of one height do not
depend on each other, so they can share a collective. Going through the heights from the top gives
every device the same order of collectives, which NCCL needs.
"""

import itertools
import math
from collections import defaultdict

from samestep.graph.building import Builder
from samestep.graph.nodes import Exchange, Function, Node, Slice

Key = tuple[float, ...]


def keys(function: Function) -> dict[Node, Key]:
    """For each exchange and each node of a slice, a key that never falls along an edge."""
    heights: dict[Node, tuple[int, int]] = defaultdict(lambda: (0, 0))  # All slices; one group.
    earlier = {node: node.predecessors() for node in function.nodes}
    for node in reversed(function.nodes):
        height, within = heights[node]
        if isinstance(node.tag, Exchange):
            height, within = (
                (height + 1, within) if node.tag.group is None else (height, within + 1)
            )
        for before in earlier[node]:
            heights[before] = max(heights[before][0], height), max(heights[before][1], within)

    found: dict[Node, Key] = {}
    turns: dict[Node, int] = {}  # A node that waits for a later turn belongs to that turn.
    for node in function.nodes:
        (height, within), tag = heights[node], node.tag
        if isinstance(tag, Exchange) and tag.group is None:
            found[node] = (-height - 1, math.inf)
            continue
        own = tag.slices[0] if isinstance(tag, Exchange) else tag
        waited_for = [turns.get(one, 0) for one in earlier[node] if heights[one][0] == height]
        turns[node] = max([own.turn if isinstance(own, Slice) else 0, *waited_for])
        if tag is not None:
            found[node] = (-height, turns[node], *([-within] if isinstance(tag, Exchange) else []))
    return found


def take_turns(function: Function, order: dict[Node, Key]) -> None:
    """Between two meetings, make a device finish a turn before it starts the next.

    That frees one slice's activations before the next slice's are made.
    """
    blocks: dict[tuple[str, Key], list[Node]] = defaultdict(list)
    for node in function.nodes:
        if isinstance(node.tag, Slice) and node.op != "Const":
            blocks[node.device, order[node]].append(node)
    if not any(key[1] for _, key in blocks):
        return
    for earlier, later in itertools.pairwise(sorted(blocks)):
        if earlier[0] == later[0] and earlier[1][0] == later[1][0]:
            used = {before for node in blocks[earlier] for before in node.predecessors()}
            ends = [node for node in blocks[earlier] if node not in used]
            done, members = Builder(function, later[0]).node("NoOp", after=ends), set(blocks[later])
            for node in blocks[later]:
                if members.isdisjoint(node.predecessors()):
                    node.after.append(done)
