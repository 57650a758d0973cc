"""Cutting what a `Session.run` computes into three parts.

    before   the session reads the variables and the batch
    middle   the engine computes the losses and the gradients, which changes nothing
    after    the session is fed those, and does the rest: the optimizer, summaries, printing

So the script's graph stays as it is, and so do its variables and what a Saver writes.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import tensorflow as tf

from samestep.compat import runtime
from samestep.graph import operations
from samestep.graph.operations import Operation

_SWITCHES, _MERGES = ("Switch", "RefSwitch"), ("Merge", "RefMerge")
_PURE_CALLS = ("PartitionedCall", "StatelessIf", "StatelessWhile")
_PASS_ON = ("Identity", "RefIdentity", "Enter", "RefEnter", *_SWITCHES)
_STAY = (tf.resource, tf.variant, tf.string)  # Tensors of these types do not leave the session.

Guard = tuple[str, int]  # A condition's name and the side of it, or a loop's name and -1.


class CannotCut(Exception):
    """The message says why, as the end of a sentence."""


@dataclass
class _Place:
    """Where an operation can run."""

    side: Literal["before", "anywhere", "after"] = "anywhere"
    follows_work: bool = False  # It is a costly operation, or uses the result of one.
    waits: bool = False  # For one of those, or for what runs after.
    written: frozenset[tf.Operation] = frozenset()  # The variables, before it or by it.
    guards: frozenset[Guard] = frozenset()  # The branches and loops that it lies in.


@dataclass
class Cut:
    before: list[tf.Tensor] = field(default_factory=list)  # What the first run fetches.
    inputs: list[tf.Tensor] = field(default_factory=list)  # Those, or feeds.
    middle: list[tf.Operation] = field(default_factory=list)
    outputs: list[tf.Tensor] = field(default_factory=list)
    passed_on: list[tf.Tensor] = field(default_factory=list)  # From the first run to the last.
    unused: list[tf.Tensor] = field(default_factory=list)  # Only a branch not taken needs them.
    targets: list[tf.Operation] = field(default_factory=list)  # Of the last run.
    same: dict[str, tf.Tensor] = field(default_factory=dict)  # For the ends of decided branches.


def needed(roots: Iterable[tf.Operation], fed: Collection[str]) -> list[tf.Operation]:
    """All that runs for them, each after its inputs. A loop's back edges are left out of that."""
    ordered: dict[tf.Operation, None] = {}
    entered, pending, later = set[tf.Operation](), list(roots), list[tf.Operation]()
    while pending or later:
        pending = pending or [later.pop()]
        if (op := pending[-1]) in entered:
            ordered[pending.pop()] = None
            continue
        entered.add(op)
        for one in (*(x.op for x in op.inputs if x.name not in fed), *op.control_inputs):
            if one not in entered:
                (later if one.type == "NextIteration" else pending).append(one)
    return list(ordered)


def conditions(ops: Sequence[tf.Operation], fed: Collection[str]) -> list[tf.Tensor]:
    """Those of `tf.cond` that follow from feeds and variables alone, as `is_training` does."""
    free: set[tf.Operation] = set()
    for op in ops:
        entry = _entry(op)
        is_plain = entry.effect in ("none", "reads") and entry.role != "old control flow"
        earlier = (*(x.op for x in op.inputs if x.name not in fed), *op.control_inputs)
        if (is_plain or _is_handle(op)) and not entry.cost and free.issuperset(earlier):
            free.add(op)
    found = {op.inputs[1].name: op.inputs[1] for op in ops if op.type in _SWITCHES}
    return [x for name, x in found.items() if name in fed or x.op in free]


def is_work(op: tf.Operation) -> bool:
    return _entry(op).cost is not None


def draws(op: tf.Operation) -> bool:
    entry = _entry(op)
    return entry.random == "stateful" and entry.stateless is not None


def variable_of(tensor: tf.Tensor) -> tf.Operation | None:
    """If the tensor is a variable, its handle, or its value."""
    op = tensor.op
    while op.type in (*_PASS_ON, "ReadVariableOp"):
        op = op.inputs[0].op
    return op if op.type in ("VariableV2", "Variable", "VarHandleOp") else None


class Cutter:
    def __init__(
        self, ops: Sequence[tf.Operation], fed: Collection[str], decided: Mapping[str, bool]
    ) -> None:
        """`ops` are all that are needed, and `decided` has the conditions' values by name."""
        self._ops, self._fed, self._decided = ops, fed, decided
        self._places: dict[tf.Operation, _Place] = {}  # Those in a branch not taken have none.
        self._same: dict[str, tf.Tensor] = {}
        for op in ops:
            self._place(op)

    def cut(self, targets: Sequence[tf.Operation], fetches: Sequence[tf.Tensor]) -> Cut | None:
        """None if there is nothing for the engine to do."""
        cut = Cut(targets=list(targets), same=self._same)
        while True:  # The middle may wait for effects, which the last run then has to bring about.
            after = self._from_the_end(cut, fetches)
            if not (more := [op for op in self._middle(cut) if op not in after]):
                break
            cut.targets += more
        left, taken = (sum(map(is_work, own)) for own in (after, cut.middle))
        if left > taken:
            loops = any(op.type == "Enter" for op in self._ops)
            cause = "lies in or behind a tf.while_loop" if loops else "follows an effect"
            raise CannotCut(f"most of its work {cause} of the session's")
        if not taken:
            return None
        sources = [x for x in cut.inputs if x.name not in self._fed]
        cut.before = list({x.name: x for x in (*sources, *cut.passed_on)}.values())
        for op in needed((x.op for x in cut.before), self._fed):
            if _happens(op) and (op in after or self._places.get(op, _Place()).written):
                raise CannotCut(f"its operation {op.type} would have to run twice")
        return cut

    def _place(self, op: tf.Operation) -> None:
        given = [x for x in op.inputs if x.op.type != "NextIteration"]
        alive = [x for x in given if self._is_alive(x)]
        if op.type in _MERGES:
            if not alive:
                return
            if len(alive) < len(given):
                self._same[op.outputs[0].name] = self._original(alive[0])
        elif len(alive) < len(given) or not all(one in self._places for one in op.control_inputs):
            return
        if op.type in _SWITCHES and op.inputs[1].name in self._decided:
            side, alive = self._decided[op.inputs[1].name], alive[:1]
            self._same[op.outputs[side].name] = self._original(op.inputs[0])

        made = [x for x in map(self._original, alive) if x.name not in self._fed]
        inputs = [self._places[x.op] for x in made]
        earlier = [
            *inputs,
            *(self._places[one] for one in op.control_inputs if one in self._places),
        ]
        place = self._places[op] = _Place(
            follows_work=is_work(op) or any(one.follows_work for one in inputs),
            waits=any(one.waits or one.follows_work or one.side == "after" for one in earlier),
            written=_union(one.written for one in earlier),
            guards=self._guards(op, made),
        )
        variables = {one for x in alive if (one := variable_of(x)) is not None}
        is_stale = not place.written.isdisjoint(variables)
        changed = filter(None, map(variable_of, filter(_is_state, alive))) if _happens(op) else ()
        if writes := frozenset(changed):
            place.written |= writes
        if writes or is_stale or any(one.side == "after" for one in inputs):
            place.side = "after"
        elif not self._is_pure(op, place) or not all(map(self._can_leave, made)):
            place.side = "after" if place.follows_work or place.waits else "before"

    def _is_alive(self, tensor: tf.Tensor) -> bool:
        op = tensor.op
        if tensor.name in self._fed or op not in self._places:
            return tensor.name in self._fed
        side = self._decided.get(op.inputs[1].name) if op.type in _SWITCHES else None
        return side in (None, tensor.value_index)

    def _original(self, tensor: tf.Tensor) -> tf.Tensor:
        return tensor if tensor.name in self._fed else self._same.get(tensor.name, tensor)

    def _guards(self, op: tf.Operation, inputs: Sequence[tf.Tensor]) -> frozenset[Guard]:
        found = list(map(self._guards_of, inputs))
        if op.type in _MERGES and len(found) > 1:
            return frozenset.intersection(*found)
        found += (self._places[one].guards for one in op.control_inputs if one in self._places)
        guards = _union(found)
        if op.type in ("Enter", "RefEnter"):
            return guards | {(op.get_attr("frame_name").decode(), -1)}
        if op.type in ("Exit", "RefExit"):
            loops = sorted(guard for guard in guards if guard[1] < 0)  # An inner name is longer.
            return guards - {*loops[-1:], (op.inputs[0].op.inputs[1].name, 0)}
        return guards

    def _guards_of(self, tensor: tf.Tensor) -> frozenset[Guard]:
        op, guards = tensor.op, self._places[tensor.op].guards
        is_open = op.type in _SWITCHES and op.inputs[1].name not in self._decided
        return guards | {(op.inputs[1].name, tensor.value_index)} if is_open else guards

    @staticmethod
    def _is_pure(op: tf.Operation, place: _Place) -> bool:
        entry = _entry(op)
        if op.type in (*_SWITCHES, *_MERGES, *_PURE_CALLS, "NoOp"):
            return True
        if op.type == "GatherV2" and variable_of(op.inputs[0]) and not place.follows_work:
            return False  # The rows of an embedding are less to fetch than its table.
        if draws(op):
            return place.follows_work  # It needs a shape that only the engine will have.
        is_plain = entry.effect == "none" and entry.role != "old control flow" and not entry.once
        is_check = entry.stops and entry.role != "iterator"
        return (is_plain or is_check) and op.type != "Placeholder"

    def _can_leave(self, tensor: tf.Tensor) -> bool:
        """Whether the middle can have it."""
        if self._places[tensor.op].side == "anywhere":
            return True
        return tensor.dtype.base_dtype not in _STAY and not self._guards_of(tensor)

    def _from_the_end(self, cut: Cut, fetches: Sequence[tf.Tensor]) -> set[tf.Operation]:
        """Return what the last run computes, and note in `cut` what it is fed."""
        outputs, passed_on, unused = (dict[str, tf.Tensor]() for _ in range(3))
        seen: set[tuple[tf.Operation, bool]] = set()
        pending = [(op, True) for op in cut.targets]

        def take(tensor: tf.Tensor, is_used: bool) -> None:
            op, place = tensor.op, self._places.get(tensor.op)
            if tensor.name in self._fed:
                return
            is_used = is_used and self._is_alive(tensor)
            can_feed = place and not self._guards_of(tensor) and op.type not in _SWITCHES
            if not (place and can_feed) or tensor.dtype.base_dtype in (tf.resource, tf.variant):
                pending.append((op, is_used))
            elif place.side == "anywhere" and place.follows_work and tensor.dtype != tf.string:
                (outputs if is_used else unused)[tensor.name] = tensor
            elif place.side == "before" and _happens(op):
                passed_on[tensor.name] = tensor
            else:
                pending.append((op, is_used))

        for tensor in fetches:
            take(tensor, True)
        while pending:
            if (item := pending.pop()) not in seen:
                seen.add(item)
                op, is_used = item
                for i, tensor in enumerate(op.inputs):
                    take(tensor, is_used or (op.type in _SWITCHES and i == 1))
                pending += ((one, is_used and one in self._places) for one in op.control_inputs)
        cut.outputs, cut.passed_on = list(outputs.values()), list(passed_on.values())
        cut.unused = [tensor for name, tensor in unused.items() if name not in outputs]
        return {op for op, _ in seen if op in self._places}

    def _middle(self, cut: Cut) -> list[tf.Operation]:
        """Note it in `cut`, and return the session's operations that it would have waited for."""
        inputs: dict[str, tf.Tensor] = {}
        middle, waited_for, pending = (
            set[tf.Operation](),
            list[tf.Operation](),
            list[tf.Operation](),
        )

        def take(tensor: tf.Tensor) -> None:
            tensor = self._original(tensor)
            if tensor.name in self._fed or self._places[tensor.op].side == "before":
                inputs[tensor.name] = tensor
            else:
                pending.append(tensor.op)

        for tensor in cut.outputs:
            take(tensor)
        while pending:
            if (op := pending.pop()) not in middle:
                middle.add(op)
                for tensor in op.inputs:
                    take(tensor)
                for one in op.control_inputs:
                    is_own = self._places[one].side == "anywhere" and not self._is_decided(one)
                    (pending if is_own else waited_for).append(one)
        cut.inputs = sorted(inputs.values(), key=lambda tensor: tensor.name)
        cut.middle = [op for op in self._ops if op in middle]
        return [op for op in dict.fromkeys(waited_for) if not self._is_decided(op)]

    def _is_decided(self, op: tf.Operation) -> bool:
        return any(tensor.name in self._same for tensor in op.outputs)


def _entry(op: tf.Operation) -> Operation:
    return Operation(effect="writes") if runtime.is_call(op) else operations.of(op.type)


def _is_handle(op: tf.Operation) -> bool:
    """It only names a variable, a table, a queue or an iterator."""
    return not op.inputs and bool(op.outputs) and all(map(_is_state, op.outputs))


def _is_state(tensor: tf.Tensor) -> bool:
    return bool(tensor.dtype == tf.resource) or runtime.is_reference(tensor)


def _happens(op: tf.Operation) -> bool:
    """Whether running it a second time would change anything."""
    is_harmless = _is_handle(op) or op.type in ("Assert", "IsVariableInitialized", *_PASS_ON)
    return _entry(op).effect in ("writes", "python") and not is_harmless


def _union(sets: Iterable[frozenset[Any]]) -> frozenset[Any]:
    """Most operations add nothing, and then share the set of one before them."""
    result: frozenset[Any] = frozenset()
    for one in sets:
        if one is not result and not one <= result:
            result = one if result <= one else result | one
    return result
