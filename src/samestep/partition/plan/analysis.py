"""Following the batch through a graph: a Fact for each tensor, and a Decision for each node."""

import dataclasses
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from samestep.graph.nodes import JOIN, CannotSplit, Function, Node, Value
from samestep.partition import sharding
from samestep.partition.plan import containers, splitting
from samestep.partition.plan.decisions import Check, Decision, Record
from samestep.partition.rules.signature import Label, Signature, signature_of
from samestep.partition.shapes import contents, joining
from samestep.partition.shapes.facts import (
    LOCAL,
    ONCE,
    PARTIAL,
    REPLICATED,
    SHARDED,
    BroadcastAxes,
    Dims,
    Fact,
    Layout,
)
from samestep.partition.shapes.sizes import UNKNOWN, Polynomial, Size, Symbol, same
from samestep.passes import inner_batches, markers


@dataclass
class Analysis:
    record: Record
    groups: int  # Of slices that share their batch statistics.
    variables: set[Value]  # The handles of which each device has its own.
    sharded: sharding.Sharded
    _whole: set[Value] = field(default_factory=set)  # The containers that are not to be split.
    _marks_apply: bool = True  # They do not where a batch is too small to split.
    _symbols: dict[tuple[Value, int], Polynomial] = field(default_factory=dict)
    _uses: Counter[Value] = field(default_factory=Counter)

    def __post_init__(self) -> None:
        self.facts, self.decisions = self.record.facts, self.record.decisions

    def fill_in(self, function: Function) -> None:
        for node in function.walk():
            if node.operation.role != "shape":
                self._uses.update([*node.inputs, *(v for f in node.functions for v in f.outputs)])
        for value in function.inputs:
            self._set(value, self.facts[value], function)
        self._function(function, function)
        while more := containers.to_keep_whole(self.record, function) - self._whole:
            self._whole |= more
            self._function(function, function)

    def _function(self, function: Function, home: Function) -> None:
        """A branch that is sure to be taken has the function around it as its `home`."""
        for node in function.nodes:
            given = [self.facts[value] for value in node.inputs]
            if node.op == "While":
                self._loop(node, given, home)
            elif node.functions:
                self._branches(node, given[0], home)
            elif node.op == "_Turn":
                self.decisions[node] = Decision(given[0].layout, [given[0].layout])
                self._set(node.outputs[0], given[0], home)
            elif node.op == inner_batches.ROWS:
                self._inner_batch(node, given, home)
            elif mark := markers.kind(node):
                self._marker(node, mark, given, home)
            else:
                self._operation(node, given, home)

    def _set(self, value: Value, fact: Fact, home: Function) -> None:
        """Record a fact. TensorFlow's own shape, or else a new symbol, fills each unknown size."""
        self.record.home[value] = home
        if value.dtype not in (tf.variant, tf.resource):
            static, sizes = value.shape, fact.dims
            if fact.contents is not None:
                static = sizes = fact.contents.shape
            if sizes is None or (static is not None and len(static) != len(sizes)):
                sizes = None if static is None else (UNKNOWN,) * len(static)
            if sizes is not None:
                sizes = tuple(
                    self._size(value, axis, size, static[axis] if static else None)
                    for axis, size in enumerate(sizes)
                )
            fact = dataclasses.replace(fact, dims=sizes)
        self.facts[value] = fact

    def _size(self, value: Value, axis: int, size: Size, static: int | None) -> Size:
        if static is not None and not (isinstance(size, Polynomial) and self._is_dealt(size)):
            return static
        if size is UNKNOWN:
            if (value, axis) not in self._symbols:
                self._symbols[value, axis] = Polynomial.of(Symbol(value=value, axis=axis))
            return self._symbols[value, axis]
        return size

    def _is_dealt(self, size: Size) -> bool:
        return self.record.exceeds_one(size) or self.record.dealt_in(size) is not None

    def _operation(self, node: Node, given: list[Fact], home: Function) -> None:
        entry = node.operation
        # A gradient that gets a private workspace from its operation is split as that was.
        if any(fact.layout == LOCAL for fact in (given[:2] if entry.workspace else given)):
            needs = list(map(_beside_local, node.inputs, given))
            self.decisions[node] = Decision(LOCAL, needs)
            for value in node.outputs:
                self._set(value, Fact(None, LOCAL, from_batch=True), home)
            return
        signature = signature_of(node, given)
        known = contents.evaluate(node, given, self.record.exceeds_one)
        if entry.role == "holds":
            known = [joining.held_contents(node, given)] * len(node.outputs)
        from_batch = bool(entry.random) or node.has_effect or any(f.from_batch for f in given)
        empty = entry.role == "empty" or (
            node.op in ("ZerosLike", "Identity", "AddN", "TensorListResize")
            and all(self.facts[v].empty for v in node.inputs if v.dtype == tf.variant)
        )
        for value, sizes in zip(node.outputs, self._dims(node, signature, given), strict=True):
            held = known[value.index]
            fact = Fact(
                sizes,
                contents=held if isinstance(held, np.ndarray) else None,
                axes=held if isinstance(held, BroadcastAxes) else None,
                from_batch=from_batch,
                empty=empty and value.dtype == tf.variant,
            )
            self._set(value, fact, home)
        decision = self.decisions[node] = self._decide(node, signature, given)
        for value in node.outputs:
            self.facts[value] = self._laid_out(node, value, decision, given)

    def _dims(
        self, node: Node, signature: Signature | None, given: list[Fact]
    ) -> list[Dims | None]:
        if node.op == "ReadVariableOp":
            return [given[0].dims]
        if node.op == "TensorListReserve" and given[1].contents is not None:
            return [(given[1].contents.item(),)]
        if signature is None:
            return [None] * len(node.outputs)
        sizes: dict[Label, list[Size]] = {}
        for labels, fact in zip(signature.inputs, given, strict=False):
            for label, size in zip(labels or (), fact.dims or (), strict=False):
                sizes.setdefault(label, []).append(size)

        def size_of(label: Label, stated: Size) -> Size:
            found = sizes.get(label, []) if label is not None else []
            changes = signature.broadcasts or signature.repeats != 1 or node.op == "Reshape"
            if stated is not UNKNOWN or (signature.dims and changes):
                return stated
            if node.inputs and node.inputs[0].dtype == tf.variant:  # Items may differ in size.
                return found[0] if found and all(same(x, found[0]) for x in found) else UNKNOWN
            if signature.broadcasts and label is not None:
                return contents.broadcast(found, self.record.exceeds_one)
            return max(found, key=self._preference, default=UNKNOWN)

        stated = signature.dims or [None] * len(node.outputs)
        return [
            None if labels is None else tuple(map(size_of, labels, own or [UNKNOWN] * len(labels)))
            for labels, own in zip(signature.outputs, stated, strict=True)
        ]

    def _preference(self, size: Size) -> tuple[bool, bool]:
        """Among sizes that must be equal, for the one that says most."""
        return self._is_dealt(size), not isinstance(size, int)

    def _decide(self, node: Node, signature: Signature | None, given: list[Fact]) -> Decision:
        outputs, role = [self.facts[value] for value in node.outputs], node.operation.role
        is_tensor = all(value.dtype != tf.variant for value in node.outputs)
        if outputs and is_tensor and all(fact.is_known for fact in outputs):
            return Decision(REPLICATED, [None] * len(given), left_out=True)
        if node.op == "Assert" and given[0].integers() == 1:
            return Decision(REPLICATED, [None] * len(given), left_out=True)
        if role == "filled" and is_tensor and outputs[0].dims is not None:
            return Decision(REPLICATED, [None], signature)
        if role == "query" and given[0].layout.by_slice:
            return Decision(REPLICATED, [given[0].layout])
        if self._changes_nothing(node, given):
            return Decision(given[0].layout, [given[0].layout], same_as=node.inputs[0])
        if self.record.slices == 1:
            return Decision(REPLICATED, [REPLICATED] * len(given), signature)
        if node.device:
            cause = "its variable is pinned to the CPU"
            return Decision(ONCE, [ONCE] * len(given), signature, cause=cause)
        if node.op == "EnsureShape" and given[0].layout.kind == "split":
            return self._ensuring(node, signature, given[0])
        if not self._whole.isdisjoint((*node.inputs, *node.outputs)):
            cause = "what a loop or a branch keeps here cannot be split alike everywhere"
            return dataclasses.replace(self._as_a_whole(node, None, given), cause=cause)
        return (
            self._on_addends(node, given)
            or self._on_pieces(node, given)
            or (signature and splitting.best(self.record, node, signature))
            or self._as_a_whole(node, signature, given)
        )

    def _changes_nothing(self, node: Node, given: list[Fact]) -> bool:
        if node.op not in ("Reshape", "BroadcastTo", "Sum", "EnsureShape"):
            return False
        before, after = given[0].dims, self.facts[node.outputs[0]].dims
        if node.op == "EnsureShape":
            return _unproved(node, before) == []
        if before is None or after is None or len(before) != len(after):
            return False
        if node.op == "Reshape":
            stated = zip(contents.entries(given[1]) or [UNKNOWN], before, strict=False)
            if not all(same(size, -1) or same(size, own) for size, own in stated):
                return False
        return all(map(same, before, after))

    def _ensuring(self, node: Node, signature: Signature | None, given: Fact) -> Decision:
        if (checks := _unproved(node, given.dims)) is None:
            return self._as_a_whole(node, signature, [given])
        self.facts[node.outputs[0]] = given
        return Decision(given.layout, [given.layout], checks=checks)

    def _on_addends(self, node: Node, given: list[Fact]) -> Decision | None:
        """The all-reduce can wait until after what is linear, unless the sum may overflow there."""
        addends = [v for v, fact in zip(node.inputs, given, strict=True) if fact.layout == PARTIAL]
        if not addends or any(self._uses[value] > 1 for value in addends):
            return None
        if self.sharded.sums and any(fact.layout == SHARDED for fact in given):
            return None
        role, overflows = node.operation.role, addends[0].dtype == tf.float16
        if role in ("linear", "identity") and addends == node.inputs[:1]:
            before, after = addends[0].dtype, node.outputs[0].dtype
            widens = before.is_floating and after.is_floating and after.size >= before.size
            if node.op != "Cast" or (widens and not overflows and after != tf.float16):
                return Decision(PARTIAL, [PARTIAL, *[REPLICATED] * (len(given) - 1)])
        if role == "addition" and given[0].dims is not None and not overflows:
            alike = all(
                fact.dims == given[0].dims and fact.layout.kind != "split" for fact in given
            )
            return Decision(PARTIAL, [PARTIAL] * len(given)) if alike else None
        return None

    def _on_pieces(self, node: Node, given: list[Fact]) -> Decision | None:
        if not self.sharded.variables:
            return None
        if node.op == "VarHandleOp" and node.outputs[0] in self.sharded.variables:
            return Decision(REPLICATED, [])
        needs = sharding.needs(node, given, self.sharded)
        return None if needs is None else Decision(SHARDED, needs)

    def _as_a_whole(self, node: Node, signature: Signature | None, given: list[Fact]) -> Decision:
        runs = ONCE if self._runs_once(node, given) else REPLICATED
        cause = _why_whole(node, signature)
        if any(value in self.variables for value in node.inputs):
            if any(message.HasField("func") for message in node.attrs.values()):
                raise CannotSplit(f"a tf.data function uses its variables ({node.op})", node)
            runs, cause = REPLICATED, f"{node.op} needs all rows for each device's variable"
        if any(fact.layout == LOCAL for fact in given):
            raise CannotSplit(f"there is no rule to split {node.op} by rows", node)
        return Decision(runs, [runs] * len(given), signature, cause=cause)

    def _runs_once(self, node: Node, given: list[Fact]) -> bool:
        """What acts on the world runs once, and so does work on the whole batch."""
        if node.op in ("Const", "NoOp", JOIN) or node.operation.role == "empty":
            return False
        if node.op != "Assert":
            types = {value.dtype for value in (*node.inputs, *node.outputs)}
            if node.has_effect or node.operation.once or types & {tf.string, tf.resource}:
                return True
        return any(
            fact.layout.kind == "split"
            or (fact.layout == ONCE and (fact.dims != () or value.dtype == tf.variant))
            for value, fact in zip(node.inputs, given, strict=True)
        )

    def _laid_out(self, node: Node, value: Value, decision: Decision, given: list[Fact]) -> Fact:
        if decision.same_as is not None:
            return given[0]
        fact, layout = self.facts[value], splitting.layout_of(value, decision)
        if layout == SHARDED and (sharding.is_one_number(fact) or node.op == "GatherV2"):
            layout = REPLICATED
        if layout == PARTIAL:  # A gradient of weights is not a batch, whatever its first axis.
            passed_on = decision.runs == PARTIAL and any(one.from_batch for one in given)
            return Fact(fact.dims, PARTIAL, from_batch=node.operation.scatters or passed_on)
        return dataclasses.replace(fact, layout=layout)

    def _marker(self, node: Node, mark: str, given: list[Fact], home: Function) -> None:
        own, like, decision, result = given[0], given[-1], None, None
        if mark in ("enter", "leave") and self.record.slices > 1 and self._marks_apply:
            rows_first = like.layout.kind == "split" and like.layout.axis == 0
            anew = None if rows_first else splitting.first_axis(self.record, like, any_size=True)
            if layout := like.layout if rows_first else anew:
                decision = Decision(LOCAL, [layout if mark == "enter" else LOCAL, None])
                result = Fact(None, LOCAL) if mark == "enter" else Fact(like.dims, layout)
                result = dataclasses.replace(result, from_batch=True)
                decision.size = (like.dims or ())[0]
            elif self.groups > 1 or not like.layout.is_whole:  # Else it takes all rows as one.
                raise CannotSplit("a batch norm gets too few rows, or an unknown number", node)
        elif own.layout == LOCAL:
            decision = Decision(LOCAL, [LOCAL])
            result = Fact(None, PARTIAL if mark == "total" else LOCAL)
        self.decisions[node] = decision or Decision(
            own.layout, [own.layout], same_as=node.inputs[0]
        )
        for value in node.outputs:
            self._set(value, result or own, home)

    def _inner_batch(self, node: Node, given: list[Fact], home: Function) -> None:
        rows = self._size(node.outputs[0], 0, UNKNOWN, None)
        if rows not in self.record.inner_batches:
            self.record.inner_batches.append(rows)
        self.decisions[node] = Decision(ONCE, [ONCE] * len(given))
        for value, fact in zip(node.outputs, given, strict=True):
            self._set(value, Fact((rows, *(fact.dims or ())[1:]), ONCE, from_batch=True), home)

    def _outside(self, value: Value, inner: Function) -> Fact:
        def is_inside(symbol: Symbol) -> bool:
            return symbol.value is not None and self.record.home[symbol.value] is inner

        return joining.outside(self.facts[value], is_inside)

    def _loop(self, node: Node, given: list[Fact], home: Function) -> None:
        """Go round until what is known of the loop variables holds for every iteration."""
        condition, body = node.functions
        carried, settled = given, set[int]()
        while True:
            for value, fact in zip(body.inputs, carried, strict=True):
                self._set(value, fact, body)
            self._function(body, body)
            results = [self._outside(value, body) for value in body.outputs]
            joined = list(map(joining.join, carried, results))
            for i, (old, new) in enumerate(zip(carried, joined, strict=True)):
                # What could not stay split does not become so again, or this might never end.
                if not old.layout.is_whole and new.layout == ONCE:
                    settled.add(i)
                if i in settled and new.layout != LOCAL:
                    joined[i] = dataclasses.replace(new, layout=ONCE)
            if all(map(joining.equal, joined, carried)):
                break
            carried = joined
        for inner, result, fact in zip(condition.inputs, node.outputs, carried, strict=True):
            self._set(inner, fact, condition)
            self._set(result, fact, home)
        self._function(condition, condition)
        cause = "a loop changes how this is split from one iteration to the next"
        self.decisions[node] = Decision(REPLICATED, [fact.layout for fact in carried], cause=cause)

    def _branches(self, node: Node, choice: Fact, home: Function) -> None:
        if choice.layout == LOCAL:
            raise CannotSplit("a branch depends on one slice's batch statistics", node)
        known = choice.integers() if node.op == "If" and choice.dims == () else None
        branch = None if known is None else int(not known)
        cause = "the branches do not split this alike"
        self.decisions[node] = Decision(REPLICATED, [REPLICATED], branch=branch, cause=cause)
        if branch is not None:
            self._function(node.functions[branch], home)
            for value, result in zip(node.outputs, node.functions[branch].outputs, strict=True):
                self._set(value, self.facts[result], home)
        for inner in node.functions if branch is None else ():
            before = self._marks_apply
            self._marks_apply &= node.name != inner_batches.CHOICE or inner is node.functions[0]
            self._function(inner, inner)
            self._marks_apply = before
        for value in node.outputs:
            if value.dtype == tf.resource and self.record.slices > 1:
                raise CannotSplit("a branch chooses between variables", node)
            if branch is None:
                fact, *others = (self._outside(f.outputs[value.index], f) for f in node.functions)
                for other in others:
                    fact = joining.join(fact, other)
                self._set(value, fact, home)


def _beside_local(value: Value, fact: Fact) -> Layout:
    """A slice's own code takes its rows. What is split by channels, say, it needs whole."""
    by_rows = value.dtype == tf.variant or (fact.layout.axis == 0 and len(fact.dims or ()) > 1)
    own = fact.layout == LOCAL or (fact.layout.kind == "split" and by_rows)
    return fact.layout if own else REPLICATED


def _unproved(ensure_shape: Node, sizes: Dims | None) -> list[Check] | None:
    """What is left for an EnsureShape to check. None if even the rank is in doubt."""
    wanted = tf.TensorShape(ensure_shape.attrs["shape"].shape)
    if wanted.rank is None:
        return []
    if sizes is None or len(sizes) != wanted.rank:
        return None
    pairs = zip(sizes, wanted, strict=True)
    return [Check(size, n) for size, n in pairs if n is not None and not same(size, n)]


def _why_whole(node: Node, signature: Signature | None) -> str:
    if node.has_effect or node.operation.once:
        return f"{node.op} runs once, with all rows"
    if any(value.dtype == tf.string for value in (*node.inputs, *node.outputs)):
        return f"{node.op} works on strings, which stay on the host"
    if node.operation.axes is None:
        return f"there is no rule to split {node.op}"
    if signature is None:
        return f"{node.op} cannot be split without knowing its inputs' ranks and axes"
    return f"{node.op} needs all rows at once"
