"""Following the batch axis through a graph: a Fact for each tensor, and a Plan for each node."""

import dataclasses
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from samestep.graph.nodes import Function, Node, Value
from samestep.partition import contents, joining, markers, sharding
from samestep.partition.facts import (
    LOCAL,
    ONCE,
    PARTIAL,
    REPLICATED,
    SHARDED,
    CannotSplit,
    Dims,
    Fact,
    Layout,
)
from samestep.partition.inner_batches import ROWS
from samestep.partition.signature import Signature, signature_of
from samestep.partition.sizes import (
    UNKNOWN,
    Polynomial,
    Size,
    Symbol,
    is_multiple,
    same,
    symbols,
)

EMPTY_CONTAINERS = {"EmptyTensorList", "TensorListReserve", "OptionalNone", "FakeParam"}
# These ask about a TensorList, and any slice's list gives the answer.
LIST_QUERIES = {"TensorListLength", "TensorListElementShape", "OptionalHasValue"}
_HOLDING_CONTENTS = {
    "TensorListPushBack",
    "TensorListPopBack",
    "OptionalFromValue",
    "OptionalGetValue",
}
_ADDITIONS = {"Add", "AddV2", "AddN"}
# The sum of the results is the result for the sum, so the all-reduce can wait until after them.
_LINEAR = {
    "Identity",
    "EnsureShape",
    "Reshape",
    "Squeeze",
    "ExpandDims",
    "Transpose",
    "Neg",
    "Cast",
}
_SUMMABLE = (tf.float16, tf.bfloat16, tf.float32, tf.float64, tf.int32, tf.int64)


@dataclass
class Plan:
    """How a node runs: on each device, once, or on each slice of the batch."""

    runs: Layout
    needs: Sequence[Layout | None]  # How it takes each input. None: only the input's shape is used.
    signature: Signature | None = None
    label: Hashable | None = None  # Of the axis that is split.
    same_as: Value | None = None  # It changes nothing, and its output is this input.
    left_out: bool = False  # Its result follows from constants and shapes.
    branch: int | None = None  # The branch of an If whose condition is known.


@dataclass
class Analysis:
    """`batch` is the number of rows in the inputs, and is at least the number of `slices`."""

    slices: int
    groups: int  # Of slices that share their batch statistics.
    batch: Size
    variables: set[Value]  # The handles of which each device has its own.
    facts: dict[Value, Fact]  # Starts with those of the function's inputs.
    sharded: set[Value]  # The handles of which each device has a piece.
    scattered: set[Dims | None]  # The shapes of the gradients that are reduce-scattered.
    plans: dict[Node, Plan] = field(default_factory=dict)
    home: dict[Value, Function] = field(default_factory=dict)
    # For each batch that the function reads by itself: by its size, where its slices start.
    inner_bounds: dict[Size, list[Size]] = field(default_factory=dict)
    _marks_apply: bool = True  # They do not where a batch is too small to split.
    _symbols: dict[tuple[Value, int], Polynomial] = field(default_factory=dict)
    _uses: Counter[Value] = field(default_factory=Counter)

    def run(self, function: Function) -> None:
        for node in function.walk():
            if node.op not in contents.SHAPE_OPS:
                self._uses.update([*node.inputs, *(v for f in node.functions for v in f.outputs)])
        for value in function.inputs:
            self._set(value, self.facts[value], function)
        self._function(function)

    def split_plan(self, node: Node, signature: Signature, label: Any, rows: Size) -> Plan | None:
        """The plan that splits the axes with this label, if the operation allows that."""
        if label is None or label in signature.whole:
            return None
        sizes = []
        for value, labels in zip(node.outputs, signature.outputs, strict=False):
            if labels is not None and label in labels:
                sizes.append((self.facts[value].dims or ())[list(labels).index(label)])
                if sizes[-1] is UNKNOWN or any(s.value is value for s in symbols(sizes[-1])):
                    return None  # Nobody could tell the whole size from a slice.
            elif labels is not None and not (signature.combine and _can_combine(signature, value)):
                return None
        needs: list[Layout] = []
        for i, value in enumerate(node.inputs):
            labels = list((signature.inputs[i] if i < len(signature.inputs) else None) or ())
            fact = self.facts[value]
            if labels.count(label) > 1 or value.dtype == tf.string:
                return None
            if label not in labels:
                needs.append(LOCAL if fact.layout == LOCAL else REPLICATED)
                continue
            needs.append(Layout("split", labels.index(label), rows))
            sizes += [fact.dims[labels.index(label)]] if fact.dims and not fact.empty else []
        if node.op == "Reshape":  # The one operation in which a split axis changes its length.
            alike = all(is_multiple(size, rows) for size in sizes) or same(*[*sizes, None][:2])
            if not alike or len(sizes) < 2:
                return None
        return Plan(Layout("split", 0, rows), needs, signature, label)

    def exceeds_one(self, size: Size) -> bool:
        if type(size) is int:
            return size > 1
        return self.slices > 1 and self._batch_in(size) is not None

    def _batch_in(self, size: Size) -> Size | None:
        """The size of the batch of which this size is a multiple."""
        batches = (*self.inner_bounds, self.batch)
        return next((rows for rows in batches if size != 0 and is_multiple(size, rows)), None)

    def _function(self, function: Function) -> None:
        for node in function.nodes:
            given = [self.facts[value] for value in node.inputs]
            if node.op == "While":
                self._loop(node, given, function)
            elif node.functions:
                self._branches(node, given[0], function)
            elif node.op == ROWS:
                self._inner_batch(node, given, function)
            elif mark := markers.kind(node):
                self._marker(node, mark, given, function)
            else:
                self._operation(node, given, function)

    def _set(self, value: Value, fact: Fact, function: Function) -> None:
        """Record a fact. TensorFlow's own shape, or else a new symbol, fills each unknown size."""
        self.home[value] = function
        if value.dtype not in (tf.variant, tf.resource):
            static, sizes = value.shape, fact.dims
            if sizes is None or (static is not None and len(static) != len(sizes)):
                sizes = None if static is None else (UNKNOWN,) * len(static)
            if sizes is not None:
                sizes = tuple(
                    self._size(value, axis, size, static[axis] if static else None, function)
                    for axis, size in enumerate(sizes)
                )
            fact = dataclasses.replace(fact, dims=sizes)
        self.facts[value] = fact

    def _size(self, value: Value, axis: int, size: Size, static: Any, function: Function) -> Size:
        if static is not None and not (isinstance(size, Polynomial) and self.exceeds_one(size)):
            return static
        if size is UNKNOWN:
            if (value, axis) not in self._symbols:
                symbol = Symbol(value=value, axis=axis, function=function)
                self._symbols[value, axis] = Polynomial.of(symbol)
            return self._symbols[value, axis]
        return size

    def _operation(self, node: Node, given: list[Fact], function: Function) -> None:
        if any(fact.layout == LOCAL for fact in given) and not self._takes_local(node, given):
            own = ("split", "local")
            needs = [fact.layout if fact.layout.kind in own else REPLICATED for fact in given]
            self.plans[node] = Plan(LOCAL, needs)
            for value in node.outputs:
                self._set(value, Fact(None, LOCAL, from_batch=True), function)
            return
        signature = signature_of(node, given)
        known = contents.evaluate(node, given, self.exceeds_one)
        if node.op in _HOLDING_CONTENTS:
            known = [joining.held_contents(node, given)] * len(node.outputs)
        from_batch = "Random" in node.op or any(fact.from_batch for fact in given)
        for value, sizes in zip(node.outputs, self._dims(node, signature, given), strict=True):
            empty = node.op in EMPTY_CONTAINERS or (
                value.dtype == tf.variant
                and bool(given)
                and node.op in ("ZerosLike", "Identity", "AddN")
                and all(fact.empty for fact in given)
            )
            fact = Fact(sizes, REPLICATED, known[value.index], from_batch, empty)
            self._set(value, fact, function)
        plan = self.plans[node] = self._plan(node, signature, given)
        for value in node.outputs:
            self.facts[value] = self._laid_out(value, plan, given)

    def _takes_local(self, node: Node, given: list[Fact]) -> bool:
        """Whether it is the gradient of an operation that has left it a private workspace."""
        gradients = "CudnnRNNBackpropV3", "FusedBatchNormGradV3"
        return node.op in gradients and given[0].layout != LOCAL and given[1].layout != LOCAL

    def _dims(
        self, node: Node, signature: Signature | None, given: list[Fact]
    ) -> list[Dims | None]:
        if node.op == "ReadVariableOp":
            return [given[0].dims]
        if node.op == "TensorListReserve" and given[1].contents is not None:
            return [(given[1].contents.item(),)]
        if signature is None:
            return [None] * len(node.outputs)
        sizes: dict[Any, list[Size]] = {}
        for labels, fact in zip(signature.inputs, given, strict=False):
            for label, size in zip(labels or (), fact.dims or (), strict=False):
                sizes.setdefault(label, []).append(size)

        def size_of(label: Any, stated: Size) -> Size:
            found = sizes.get(label, []) if label is not None else []
            if stated is not UNKNOWN or (
                signature.dims and (signature.broadcasts or node.op == "Reshape")
            ):
                return stated
            if node.inputs and node.inputs[0].dtype == tf.variant:  # Items may differ in size.
                return found[0] if found and all(same(x, found[0]) for x in found) else UNKNOWN
            if signature.broadcasts and label is not None:
                return contents.broadcast(found, self.exceeds_one)
            return max(
                found, key=lambda x: (self.exceeds_one(x), type(x) is not int), default=UNKNOWN
            )

        stated = signature.dims or [None] * len(node.outputs)
        return [
            None if labels is None else tuple(map(size_of, labels, own or [UNKNOWN] * len(labels)))
            for labels, own in zip(signature.outputs, stated, strict=True)
        ]

    def _plan(self, node: Node, signature: Signature | None, given: list[Fact]) -> Plan:
        outputs = [self.facts[value] for value in node.outputs]
        is_tensor = all(value.dtype != tf.variant for value in node.outputs)
        if outputs and is_tensor and all(fact.is_known for fact in outputs):
            return Plan(REPLICATED, [None] * len(given), left_out=True)
        if node.op == "Assert" and given[0].integers():
            return Plan(REPLICATED, [None] * len(given), left_out=True)
        if node.op in ("ZerosLike", "OnesLike") and is_tensor and outputs[0].dims is not None:
            return Plan(REPLICATED, [None], signature)
        if node.op in LIST_QUERIES and not given[0].layout.is_whole:
            return Plan(REPLICATED, [given[0].layout])
        if self._changes_nothing(node, given):
            return Plan(given[0].layout, [given[0].layout], same_as=node.inputs[0])
        if self.slices == 1:
            return Plan(REPLICATED, [REPLICATED] * len(given), signature)
        return (
            self._partial_plan(node, given)
            or self._sharded_plan(node, given)
            or (signature and self._best_split(node, signature, given))
            or self._whole_plan(node, signature, given)
        )

    def _changes_nothing(self, node: Node, given: list[Fact]) -> bool:
        if node.op not in ("Reshape", "BroadcastTo", "Sum", "EnsureShape"):
            return False
        before, after = given[0].dims, self.facts[node.outputs[0]].dims
        if node.op == "EnsureShape":
            return given[0].layout.kind == "split" or node.inputs[0].shape == node.outputs[0].shape
        if before is None or after is None or len(before) != len(after):
            return False
        return all(map(same, before, after))

    def _partial_plan(self, node: Node, given: list[Fact]) -> Plan | None:
        addends = [v for v, fact in zip(node.inputs, given, strict=True) if fact.layout == PARTIAL]
        if not addends or any(self._uses[value] > 1 for value in addends):
            return None
        result = node.outputs[0] if node.outputs else None
        if node.op in _LINEAR and addends == node.inputs[:1] and result is not None:
            widens = result.dtype.is_floating and result.dtype.size >= addends[0].dtype.size
            if node.op != "Cast" or (widens and addends[0].dtype.is_floating):
                return Plan(PARTIAL, [PARTIAL, *[REPLICATED] * (len(given) - 1)])
        if node.op in _ADDITIONS and given[0].dims is not None:
            alike = all(
                fact.dims == given[0].dims and fact.layout.kind != "split" for fact in given
            )
            return Plan(PARTIAL, [PARTIAL] * len(given)) if alike else None
        return None

    def _sharded_plan(self, node: Node, given: list[Fact]) -> Plan | None:
        if not self.sharded:
            return None
        if node.op == "VarHandleOp" and node.outputs[0] in self.sharded:
            return Plan(REPLICATED, [])
        needs = sharding.needs(node, given, self.sharded, self.scattered)
        return None if needs is None else Plan(SHARDED, needs)

    def _best_split(self, node: Node, signature: Signature, given: list[Fact]) -> Plan | None:
        """Keep the layout of a split input: of the one with most axes, where they conflict."""
        if any(value.dtype == tf.string for value in node.outputs):
            return None
        choices = [
            (labels[fact.layout.axis], fact.layout.rows, len(labels), fact.dims)
            for labels, fact in zip(signature.inputs, given, strict=False)
            if labels and fact.layout.kind == "split"
        ]
        for label, rows, _, _ in sorted(choices, key=lambda choice: -choice[2]):
            if plan := self.split_plan(node, signature, label, rows):
                return plan
        if choices or signature.rows_input is None:
            return None
        # A costly operation splits what is whole: noise for a generator, or rows that were mixed.
        fact, labels = given[signature.rows_input], signature.inputs[signature.rows_input]
        if not labels or labels[0] not in (signature.outputs[0] or ()):
            return None
        layout = self._first_axis_split(fact) if fact.from_batch else None
        return self.split_plan(node, signature, labels[0], layout.rows) if layout else None

    def _first_axis_split(self, fact: Fact) -> Layout | None:
        size = fact.dims[0] if fact.dims else 0
        if (rows := self._batch_in(size)) is not None:
            return Layout("split", 0, rows)
        return Layout("split", 0, size) if type(size) is int and size >= self.slices else None

    def _whole_plan(self, node: Node, signature: Signature | None, given: list[Fact]) -> Plan:
        runs = ONCE if self._runs_once(node, given) else REPLICATED
        if any(value in self.variables for value in node.inputs):
            if any(message.HasField("func") for message in node.attrs.values()):
                raise CannotSplit(f"a tf.data function uses its variables ({node.op})", node)
            runs = REPLICATED
        for value, fact in zip(node.inputs, given, strict=True):
            if fact.layout == LOCAL or (value.dtype == tf.variant and not fact.layout.is_whole):
                raise CannotSplit(f"there is no rule to split {node.op} by rows", node)
        return Plan(runs, [runs] * len(given), signature)

    def _runs_once(self, node: Node, given: list[Fact]) -> bool:
        """What acts on the world runs once, and so does work on the whole batch."""
        if node.op in ("Const", "NoOp") or node.op in EMPTY_CONTAINERS:
            return False
        if node.op != "Assert":
            types = {value.dtype for value in (*node.inputs, *node.outputs)}
            if node.has_effect or types & {tf.string, tf.resource}:
                return True
        return any(
            fact.layout.kind == "split"
            or (fact.layout == ONCE and (fact.dims != () or value.dtype == tf.variant))
            for value, fact in zip(node.inputs, given, strict=True)
        )

    def _laid_out(self, value: Value, plan: Plan, given: list[Fact]) -> Fact:
        fact, layout = self.facts[value], plan.runs
        if plan.same_as is not None:
            return given[0]
        if plan.signature is not None and plan.label is not None:
            labels = plan.signature.outputs[value.index]
            if labels is None:
                layout = LOCAL
            elif plan.label in labels:
                layout = Layout("split", list(labels).index(plan.label), plan.runs.rows)
            else:
                layout = ONCE if plan.signature.combine == "again" else PARTIAL
        if layout == SHARDED and sharding.is_one_number(fact):
            layout = REPLICATED
        if layout == PARTIAL:  # A gradient of weights is not a batch, whatever its first axis.
            return Fact(fact.dims, PARTIAL)
        return dataclasses.replace(fact, layout=layout)

    def _marker(self, node: Node, mark: str, given: list[Fact], function: Function) -> None:
        own, like, plan, result = given[0], given[-1], None, None
        if mark in ("enter", "leave") and self.slices > 1 and self._marks_apply:
            rows_first = like.layout.kind == "split" and like.layout.axis == 0
            if layout := like.layout if rows_first else self._first_axis_split(like):
                plan = Plan(LOCAL, [layout if mark == "enter" else LOCAL, None])
                result = Fact(None, LOCAL) if mark == "enter" else Fact(like.dims, layout)
                result = dataclasses.replace(result, from_batch=True)
            elif self.groups > 1 or not like.layout.is_whole:  # Else it takes all rows as one.
                raise CannotSplit("a batch norm gets too few rows, or an unknown number", node)
        elif own.layout == LOCAL:
            plan, result = Plan(LOCAL, [LOCAL]), Fact(None, PARTIAL if mark == "total" else LOCAL)
        self.plans[node] = plan or Plan(own.layout, [own.layout], same_as=node.inputs[0])
        for value in node.outputs:
            self._set(value, result or own, function)

    def _inner_batch(self, node: Node, given: list[Fact], function: Function) -> None:
        vector, count = node.inputs[0], self.slices
        for i in range(1, count + 1):
            symbol = Symbol(value=vector, axis=i, function=function, is_element=True)
            self._symbols.setdefault((vector, -i), Polynomial.of(symbol))
        bounds = [0, *(self._symbols[vector, -i] for i in range(1, count + 1))]
        self.inner_bounds[bounds[-1]] = bounds
        self.plans[node] = Plan(ONCE, [ONCE] * len(given))
        for value, fact in zip(node.outputs, given[1:], strict=True):
            sizes = (bounds[-1], *(fact.dims or ())[1:])
            self._set(value, Fact(sizes, ONCE, from_batch=True), function)

    def _loop(self, node: Node, given: list[Fact], function: Function) -> None:
        """Go round until what is known of the loop variables holds for every iteration."""
        condition, body = node.functions
        carried = given
        while True:
            for value, fact in zip(body.inputs, carried, strict=True):
                self._set(value, fact, body)
            self._function(body)
            results = [joining.outside(self.facts[value], body) for value in body.outputs]
            joined = list(map(joining.join, carried, results))
            if all(map(joining.equal, joined, carried)):
                break
            carried = joined
        for inner, result, fact in zip(condition.inputs, node.outputs, carried, strict=True):
            self._set(inner, fact, condition)
            self._set(result, fact, function)
        self._function(condition)
        self.plans[node] = Plan(REPLICATED, [fact.layout for fact in carried])

    def _branches(self, node: Node, choice: Fact, function: Function) -> None:
        if choice.layout == LOCAL:
            raise CannotSplit("a branch depends on one slice's batch statistics", node)
        known = choice.integers() if node.op == "If" and choice.dims == () else None
        branch = None if known is None else int(not known)
        taken = node.functions if branch is None else [node.functions[branch]]
        for inner in taken:
            before = self._marks_apply
            self._marks_apply &= node.tag != ROWS or inner is node.functions[0]
            self._function(inner)
            self._marks_apply = before
        for value in node.outputs:
            if value.dtype == tf.resource and self.slices > 1:
                raise CannotSplit("a branch chooses between variables", node)
            fact, *others = (joining.outside(self.facts[f.outputs[value.index]], f) for f in taken)
            for other in others:
                fact = joining.join(fact, other)
            self._set(value, fact, function)
        self.plans[node] = Plan(REPLICATED, [REPLICATED], branch=branch)


def _can_combine(signature: Signature, result: Value) -> bool:
    return signature.combine == "again" or result.dtype in _SUMMABLE
