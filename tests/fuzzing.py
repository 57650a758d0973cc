"""Random training steps with state, branches, loops, randomness and errors, in float64.

A step is a list of statements, each of which turns a [rows, 4] tensor into another. It is called a
few times by TensorFlow on one device, and by the engine. A step that fails is shrunk.
"""

import contextlib
import dataclasses
import random
import re
from collections.abc import Iterator
from typing import NamedTuple
from unittest import mock

import numpy as np
import tensorflow as tf

from samestep.cluster import mesh
from samestep.graph.nodes import CannotSplit
from samestep.graph.verifying import verify
from samestep.partition import sharding
from samestep.partition.placement import Placement
from samestep.runtime import spread, tuning
from samestep.runtime.checking import first_call
from samestep.runtime.checking.first_call import FirstCall
from samestep.script import batches

F = tf.float64


class Statement(NamedTuple):
    name: str
    number: int  # Chooses its variables, constants and seeds.
    blocks: tuple[tuple["Statement", ...], ...] = ()

    def __repr__(self):
        return f"{self.name}:{self.number}" + "".join(repr(list(one)) for one in self.blocks)


@dataclasses.dataclass(frozen=True)
class Step:
    statements: tuple[Statement, ...]
    afterwards: tuple[Statement, ...]  # These follow the update.
    second_order: bool
    static: bool  # Whether the graph knows the number of rows.
    rows: tuple[int, ...]  # Of each call.
    devices: int
    parts: int
    virtual: bool
    steps: int  # How long the run is said to be, which turns Grappler on or off.
    shards: str = "nothing"


class State:
    def __init__(self):
        values = np.random.default_rng(0)
        self.weights = [tf.Variable(values.normal(size=(4, 4)) / 2) for _ in range(2)]
        self.table = tf.Variable(values.normal(size=(5, 4)))
        self.vector = tf.Variable(values.normal(size=4), trainable=False)
        self.scalar = tf.Variable(0.25, dtype=F, trainable=False)
        self.count = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.generator = tf.random.Generator.from_seed(1)
        self.trained = [*self.weights, self.table]
        self.variables = [*self.trained, self.vector, self.scalar, self.count, self.generator.state]
        self.log, self.y = [], None

    def w(self, k):
        return self.weights[k % 2]


def _n(h):
    return tf.shape(h)[0]


def _ids(h):
    return tf.argmax(h, 1)


def _keeping(h, *_effects):
    return h


def _note(s, k):
    def note(x):
        s.log.append((k, x.shape, float(np.sum(x))))
        return np.sin(x)

    return note


def _picked(s, h, k):
    keep = h[:, k % 4] > 0.01
    error = tf.tanh(tf.boolean_mask(h, keep) @ s.w(k)) - tf.boolean_mask(s.y, keep)
    return h + tf.reduce_sum(error, 0) / 8


def _experts(s, h, k):
    which = tf.cast(h[:, k % 4] > 0.01, tf.int32)
    parts = [x @ s.w(i) for i, x in enumerate(tf.dynamic_partition(h, which, 2))]
    return tf.dynamic_stitch(tf.dynamic_partition(tf.range(_n(h)), which, 2), parts)


def _guarded(_, h, k):
    with tf.control_dependencies([tf.debugging.assert_less(h[0, 0], tf.constant(0.9 + k, F))]):
        return tf.identity(h)


def _collected(s, h, k):
    def body(i, state, items):
        state = tf.tanh(state @ s.w(k))
        return i + 1, state, items.write(i, state)

    start = 0, h, tf.TensorArray(F, 0 if k % 2 else 3, dynamic_size=bool(k % 2))
    return tf.reduce_mean(tf.while_loop(lambda i, *_: i < 3, body, start)[2].stack(), 0)


PLAIN = {
    "dense": lambda s, h, k: tf.tanh(h @ s.w(k)),
    "softmax": lambda s, h, k: tf.nn.softmax(h) + h * s.y,
    "centre": lambda s, h, k: (h - tf.reduce_mean(h, 0)) / (1 + tf.reduce_mean(h * h)),
    "largest": lambda s, h, k: h - tf.reduce_max(h, k % 2, keepdims=True) / 2,
    "embed": lambda s, h, k: h + tf.gather(s.table, _ids(h)),
    "flatten": lambda s, h, k: tf.reshape(tf.reshape(h, [-1, 2]) @ s.w(k)[:2, :2], tf.shape(h)),
    "size": lambda s, h, k: h * (1 + 1 / tf.cast(tf.size(h, tf.int64) * 10**9 % 7 + 1, F)),
    "pairs": lambda s, h, k: tf.nn.softmax(tf.matmul(h, h, transpose_b=True)) @ h,
    "roll": lambda s, h, k: tf.roll(h, k, 0) + tf.cumsum(h, 0) / 8,
    "joined": lambda s, h, k: tf.add_n(tf.split(tf.concat([h, s.y], 0) @ s.w(k), 2)),
    "halves": lambda s, h, k: tf.concat([h[: _n(h) // 2] @ s.w(k), h[_n(h) // 2 :]], 0),
    "picked": _picked,
    "experts": _experts,
    "segments": lambda s, h, k: (
        h + tf.gather(tf.math.unsorted_segment_mean(h, _ids(h), 4), _ids(h))
    ),
    "collected": _collected,
    "each row": lambda s, h, k: tf.map_fn(lambda row: tf.sin(row) * s.vector, h),
    "read": lambda s, h, k: h * tf.cos(s.scalar) + s.vector / 4,
    "read count": lambda s, h, k: h + tf.cast(s.count % 3, F) / 4,
    "count": lambda s, h, k: _keeping(h, s.count.assign_add(k + 1)),
    "decay": lambda s, h, k: _keeping(h, s.scalar.assign(s.scalar / 2 + k)),
    "average": lambda s, h, k: _keeping(h, s.vector.assign(s.vector / 2 + tf.reduce_mean(h, 0))),
    "total": lambda s, h, k: _keeping(h, s.scalar.assign_add(tf.reduce_sum(h) / 8)),
    "scatter": lambda s, h, k: _keeping(h, s.vector.scatter_nd_add(_ids(h)[:, None], h[:, 0] / 8)),
    "note": lambda s, h, k: _keeping(h, tf.numpy_function(_note(s, k), [h], F)),
    "host": lambda s, h, k: (
        h + tf.ensure_shape(tf.numpy_function(_note(s, k), [tf.stop_gradient(h)], F), h.shape)
    ),
    "generator": lambda s, h, k: h + s.generator.normal(tf.shape(h), dtype=F) / 4,
    "keyed": lambda s, h, k: h * tf.random.stateless_uniform(tf.shape(h), [s.count, k], dtype=F),
    "dropout": lambda s, h, k: tf.nn.dropout(h, 0.25, seed=k + 1),
    "noise": lambda s, h, k: h + tf.random.normal(tf.shape(h), dtype=F, seed=k + 1) / 4,
    "truncated": lambda s, h, k: h + tf.random.truncated_normal(tf.shape(h), dtype=F, seed=k + 1),
    "shuffle": lambda s, h, k: tf.gather(h, tf.random.shuffle(tf.range(_n(h)), seed=k + 1)),
    "gamma": lambda s, h, k: h * tf.random.gamma(tf.shape(h), 2, 2, dtype=F, seed=k + 1),
    "poisson": lambda s, h, k: h + tf.random.poisson(tf.shape(h), 1.5, dtype=F, seed=k + 1) / 4,
    "sample": lambda s, h, k: (
        h + tf.one_hot(tf.random.categorical(h, 1, seed=k + 1)[:, 0], 4, dtype=F)
    ),
    "assert": lambda s, h, k: _keeping(h, tf.debugging.assert_less(s.count, np.int64(4 + 8 * k))),
    "guarded": _guarded,
    "numerics": lambda s, h, k: h + tf.debugging.check_numerics(tf.sqrt(h + 1 + k), "h") / 8,
    "eight rows": lambda s, h, k: [tf.ensure_shape, tf.reshape][k % 2](h, [8, 4]) if k < 2 else h,
}
# In a loop, TensorFlow itself does not say which iteration gets which of a sampler's numbers.
NOT_IN_LOOPS = {"dropout", "noise", "truncated", "shuffle", "gamma", "poisson", "sample"}
LOOPS = {"collected", "each row"}
BLOCKS = {"cond": 2, "case": 3, "loop": 1, "call": 1}


def _condition(s, h, k):
    return [
        lambda: tf.reduce_mean(h) > 0.01,  # Not 0, where rounding would decide.
        lambda: s.count % 2 == 0,
        lambda: s.scalar > 0.5,
        lambda: _n(h) == _n(s.y),
        lambda: _n(h) > 6,
    ][k % 5]()


def _apply(s, h, statements):
    shape = h.shape
    for name, k, blocks in statements:
        calls = [lambda x=h, block=block: _apply(s, x, block) for block in blocks]
        if name == "cond":
            h = tf.cond(_condition(s, h, k), *calls)
        elif name == "case":
            h = tf.switch_case(tf.cast(s.count + k, tf.int32) % 3, calls)
        elif name == "call":
            h = tf.function(calls[0], autograph=False)(h)
        elif name == "loop":
            h = tf.while_loop(
                lambda i, x, k=k: (i < 2) if k % 2 else (i < 1) | (tf.reduce_max(x) > 0.8),
                lambda i, x, call=calls[0]: (i + 1, call(x)),
                (0, h),
                parallel_iterations=1 if k > 3 else 10,
                maximum_iterations=3,
            )[1]
        else:
            h = PLAIN[name](s, h, k)
        if name != "eight rows":
            h.set_shape(shape)
    return h


def _function(step, s):
    def train(x, y):
        s.y = y
        with tf.GradientTape() as outer:
            with tf.GradientTape() if step.second_order else contextlib.nullcontext() as inner:
                if inner:
                    inner.watch(x)
                h = _apply(s, x @ s.weights[0], step.statements) @ s.weights[1]
                loss = tf.reduce_mean(tf.square(tf.tanh(h) - y))
            if step.second_order:
                loss += tf.reduce_sum(tf.square(inner.gradient(loss, x)))
        for variable, gradient in zip(s.trained, outer.gradient(loss, s.trained), strict=True):
            if gradient is not None:
                variable.assign_sub(0.1 * tf.tanh(tf.convert_to_tensor(gradient)))
        return loss, _apply(s, h, step.afterwards)

    spec = tf.TensorSpec([step.rows[0] if step.static else None, 4], F)
    return tf.function(train, autograph=False).get_concrete_function(spec, spec)


def generate(seed):
    choose = random.Random(seed)
    second_order = choose.random() < 0.2

    def block(depth, size, barred):
        made = []
        for _ in range(size):
            if depth and choose.random() < 0.3:
                name = choose.choice(["cond", "cond", "cond", "loop", "loop", "case", "call"])
                # TensorFlow takes minutes to trace the second derivative of nested loops.
                more = (NOT_IN_LOOPS if name == "loop" else set()) | (
                    LOOPS if second_order else set()
                )
                sizes = [choose.randint(0, 2) for _ in range(BLOCKS[name])]
                blocks = tuple(block(depth - 1, n, barred | more) for n in sizes)
            else:
                names = [name for name in PLAIN if name not in barred]
                name, blocks = choose.choice([*names, *["dense", "read"] * 3]), ()
            made.append(Statement(name, choose.randrange(6), blocks))
        return tuple(made)

    static, first = choose.random() < 0.4, choose.choice([4, 7, 8, 8, 12, 13])
    later = [first if static else choose.choice([1, 2, 4, 5, 8, 8, 9, 11]) for _ in range(2)]
    return Step(
        block(1 if second_order else 2, choose.randint(2, 4), set()),
        block(1, choose.randint(0, 2), set()),
        second_order,
        static,
        (first, *later),
        choose.randint(2, 4),
        *choose.choice([(1, False)] * 4 + [(2, False), (3, False), (4, True), (7, True)]),
        choose.choice([1, 1, 1, 1000]),
        choose.choice(["nothing"] * 3 + ["weights"]),
    )


def _calls(step, s, call):
    """What the calls return or raise, and the state after each. An error ends them."""
    values, seen = np.random.default_rng(len(step.statements)), []
    for rows in step.rows:
        try:
            seen += call([tf.constant(values.normal(size=(rows, 4))) for _ in range(2)])
        except tf.errors.InvalidArgumentError as error:
            # After a check of the user's, the state is defined. After a kernel's, it is a race.
            meant = any(words in error.message for words in ("Condition x < y", "had NaN"))
            return [*seen, *(v.numpy() for v in s.variables if meant)], "raised"
        seen += [variable.numpy() for variable in s.variables]
    # TensorFlow does not order a host call in a loop or a branch with those outside it.
    inner = repr([one.blocks for one in (*step.statements, *step.afterwards)])
    log = sorted(s.log) if "host" in inner or "note" in inner else s.log
    return [*seen, *(np.array([k, *shape, total]) for k, shape, total in log)], "returned"


@mock.patch.multiple(sharding, LEAST_ENTRIES=1, _ALIGNED_ENTRIES=1)  # Its weights are small.
def outcome(step):
    """Gives "spread", "one device", "wrong", "crashed", "false alarm" or "invalid", and why.

    Or "undefined", if it differs from TensorFlow only where that has no one answer itself.
    """
    s = State()
    try:
        concrete = _function(step, s)
        start = [variable.numpy() for variable in s.variables]
        expected, ending = _calls(step, s, lambda arguments: concrete(*arguments))
    except (LookupError, TypeError, ValueError, tf.errors.OpError) as error:
        return "invalid", repr(error)  # TensorFlow itself cannot trace it or run it.
    for variable, value in zip(s.variables, start, strict=True):
        variable.assign(value)
    s.log.clear()
    placement = Placement(mesh.connect(step.devices), step.parts, step.virtual, shards=step.shards)
    engine = spread.Spread(concrete, placement, tuning.choose(placement, steps=step.steps))
    alone, verdicts = [], []

    def split(own, given):
        inputs, rows = batches.describe(given[:2], ["dense"] * 2, 0)
        inputs += tuple(map(spread.describe, given[2:]))
        try:
            program = own.program(inputs, rows)
        except CannotSplit as error:
            alone.append(str(error))
            program = own.program(inputs, rows, on_one_device=True)
        verify(program.lowered, "after lowering")
        if program.placement.count > 1 and program.plan.estimate(rows).split <= 0.5:
            alone.append("most of its arithmetic is not split")
        return program(given, rows)

    def call(arguments):
        """The first is checked, as under `samestep run`, and that must leave no trace."""
        given = [*arguments, *concrete.captured_inputs]
        if not verdicts:
            own = first_call.unless_it_cannot(lambda: FirstCall(engine, concrete, given, split))
            verdicts.append(own.compare() if isinstance(own, FirstCall) else own)
            if getattr(own, "outputs", None) is not None:
                return own.outputs
        return split(engine, given)

    try:
        actual, own_ending = _calls(step, s, call)
    except Exception as error:
        return "crashed", repr(error)
    if own_ending != ending or len(actual) != len(expected):
        why = f"TensorFlow {ending} {len(expected)} values, and it {own_ending} {len(actual)}"
        other, other_ending = _without_grappler(step)
        if (other_ending, len(other)) == (own_ending, len(actual)) and not _unlike(actual, other):
            return "undefined", f"{why}, as TensorFlow does without Grappler"
        return "wrong", why
    if unlike := _unlike(actual, expected):
        why = f"value {unlike[0]} is {actual[unlike[0]]}, and not {expected[unlike[0]]}"
        if ending == "raised" and {i - len(actual) for i in unlike} <= _racing(step):
            return "undefined", f"{why}, after an error that races with a branch's assignment"
        return "wrong", why
    if verdicts and (verdicts[0].kind == "different" or "itself failed" in verdicts[0].reason):
        return "false alarm", verdicts[0].reason
    return ("one device", alone[0]) if alone else ("spread", verdicts[0].kind if verdicts else "")


def _unlike(actual, expected):
    return [
        i
        for i, (a, b) in enumerate(zip(actual, expected, strict=True))
        if np.shape(a) != np.shape(b) or not np.allclose(a, b, 1e-9, 1e-9, equal_nan=True)
    ]


def _without_grappler(step):
    """Grappler may delete an operation that would have failed."""
    tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": True})
    try:
        concrete = _function(step, s := State())
        return _calls(step, s, lambda arguments: concrete(*arguments))
    finally:
        tf.config.optimizer.set_experimental_options({"disable_meta_optimizer": False})


def _racing(step):
    """The variables that a branch or a loop assigns, by their places from the end of the state.

    TensorFlow may begin such an assignment before an operation that precedes the branch fails.
    """
    places = {"average": -4, "scatter": -4, "decay": -3, "total": -3, "count": -2, "generator": -1}
    inner = repr([one.blocks for one in (*step.statements, *step.afterwards)])
    return {place for name, place in places.items() if re.search(rf"([(\[]|, ){name}:", inner)}


def _smaller(statements) -> Iterator[tuple[Statement, ...]]:
    for i, one in enumerate(statements):
        before, after = statements[:i], statements[i + 1 :]
        for instead in ((), *one.blocks):
            yield *before, *instead, *after
        for j, block in enumerate(one.blocks):
            for less in _smaller(block):
                blocks = (*one.blocks[:j], less, *one.blocks[j + 1 :])
                yield *before, one._replace(blocks=blocks), *after


def shrink(step, fails):
    """A step of which `fails` holds too, and from which no statement or option can be taken."""
    while True:
        changes = [
            {"afterwards": ()},
            {"second_order": False},
            {"parts": 1, "virtual": False},
            {"shards": "nothing"},
            *({"statements": less} for less in _smaller(step.statements)),
            *({"afterwards": less} for less in _smaller(step.afterwards)),
            {"rows": step.rows[:-1] or step.rows},
        ]
        simpler = (dataclasses.replace(step, **change) for change in changes)
        if (found := next((one for one in simpler if one != step and fails(one)), None)) is None:
            return step
        step = found


def report(step, kind):
    small = shrink(step, lambda one: outcome(one)[0] == kind)
    return f"{kind}: {small}\n{outcome(small)[1][:600]}"
