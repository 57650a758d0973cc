"""Making a step fit a device's memory, with the result that it would have had anyway.

Of the layouts that fit by the estimate, the cheapest is taken: the optimizer is sharded first, then
the batch runs in micro-batches, and then the weights are sharded.
"""

import dataclasses
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import tensorflow as tf

from samestep.compat import scripts
from samestep.errors import SamestepError
from samestep.graph import operations
from samestep.partition.placement import Placement
from samestep.partition.plan.memory import Memory
from samestep.runtime import shards
from samestep.runtime.budget import Budget
from samestep.runtime.spread import Program, Spread

T = TypeVar("T")
Prepare = Callable[[], Program | None]  # None if TensorFlow is to run the function as it is.
Given = Sequence[tf.Tensor | list[tf.Tensor]]

_SURE_SHARE = 0.8  # Of the limit. The estimate can be off by a quarter.
_RISKY_SHARE = 0.25  # From here on, the variables are saved before the first call of a new size.
_WORTH_A_CHANGE = 0.95
_SHARE_AFTER_FAILING = 0.6  # Of the estimate with which a device ran out of memory.
_OWN_STATISTICS = (
    "each of the {} virtual devices has its own batch-norm statistics, so the result is not that "
    "of one device. Micro-batches save the same memory and keep the result."
)


class OutOfMemory(SamestepError):
    pass


class Room:
    """It changes the engine's placement, so that the programs compiled afterwards need less."""

    def __init__(self, engine: Spread, budget: Budget) -> None:
        self._engine, self._budget = engine, budget
        self._chosen = self._told = engine.placement
        self._largest = -1  # The most entries in the arguments of a call so far.
        if engine.placement.virtual and engine.placement.count > 1 and engine.normalizes:
            budget.say(_OWN_STATISTICS.format(engine.placement.count))

    def call(self, prepare: Prepare, run: Callable[[Any], T], given: Given, rows: int) -> T:
        """`run` gets what `prepare` gives for the engine's placement. `given` is its input."""
        if self._budget.needs_sharded_weights and self._engine.placement.shards != "weights":
            self._engine.placement = dataclasses.replace(self._engine.placement, shards="weights")
        program = prepare()
        size = _entries(given, program) if program else 0
        if program and size > self._largest:
            program = self._fit(prepare, given, rows, self._allowed(program))
        while program:
            saved = self._save(program, given, rows) if size > self._largest else None
            try:
                result = run(program)
            except tf.errors.ResourceExhaustedError as error:
                failed, allowed = program, _SHARE_AFTER_FAILING * _need(program, given, rows)
                for handle, value in saved or ():
                    shards.assign(handle, value)
                if saved is None or (program := self._fit(prepare, given, rows, allowed)) is failed:
                    error.add_note(_advice(failed, given, rows, error, has_tried=saved is not None))
                    raise
            else:
                self._largest = max(size, self._largest)
                return result
        return run(None)

    def may_run_whole(self, program: Program, given: Given, rows: int) -> bool:
        """Whether the whole batch may be tried on one device. A GPU itself says if it is full."""
        placement, mesh = program.placement, self._engine.placement.mesh
        if mesh.on_gpus and not self._budget.given:
            return True
        tensors = (_need(program, given, rows) - program.variable_bytes) * placement.count
        limit = self._budget.given or self._budget.limit(mesh) * len(mesh.devices)
        return self._engine.placement == self._chosen and program.variable_bytes + tensors <= limit

    def _allowed(self, program: Program) -> float:
        """Where a call can be tried again, a layout that may fit is worth the try."""
        limit = self._budget.limit(self._engine.placement.mesh)
        is_a_wall = self._budget.given or not program.placement.mesh.on_gpus
        return limit * (_SURE_SHARE if is_a_wall or not self._can_repeat() else 1 / _SURE_SHARE)

    def _fit(self, prepare: Prepare, given: Given, rows: int, allowed: float) -> Program | None:
        """The first that fits, or else the smallest."""
        engine, program = self._engine, prepare()
        assert program
        first = need = _need(program, given, rows)
        best = need, engine.placement
        while need > allowed and (smaller := self._next(program, given, rows, allowed)):
            engine.placement = smaller
            if (program := prepare()) is None:
                return None
            need = _need(program, given, rows)
            best = (need, smaller) if need < _WORTH_A_CHANGE * best[0] else best
        if need > allowed:
            need, engine.placement = best
            program = prepare()
            assert program
        if self._budget.given and need > self._budget.given:
            raise OutOfMemory(_advice(program, given, rows, self._budget.given, has_tried=True))
        self._budget.needs_sharded_weights |= engine.placement.shards == "weights"
        if engine.placement != self._told:
            self._told = engine.placement
            self._budget.say(_what_is_done(self._chosen, engine.placement, first, need))
        return program

    def _next(self, program: Program, given: Given, rows: int, allowed: float) -> Placement | None:
        now, used = self._engine.placement, program.placement
        most = 1 if now.virtual else max(1, rows // now.mesh.size)
        if used.mesh.size < now.mesh.size:  # The batch has few rows, or the step cannot be split.
            return None
        state = any(how.of_an_optimizer for how in program.inputs)
        if now.shards == "nothing" and now.mesh.size > 1 and state:
            return dataclasses.replace(now, shards="optimizer")
        has_room = program.variable_bytes < allowed or now.shards == "weights" or now.mesh.size == 1
        if now.parts < most and has_room and used.parts == now.parts:
            tries = [
                min(now.parts << n, most)
                for n in range(1, math.ceil(math.log2(most / now.parts)) + 1)
            ]
            fitting = (
                n for n in tries if not used.loops or _need(program, given, rows, n) <= allowed
            )
            return dataclasses.replace(now, parts=next(fitting, most))
        if now.shards != "weights" and now.mesh.size > 1:
            return dataclasses.replace(now, shards="weights", parts=self._chosen.parts)
        return None

    def _can_repeat(self) -> bool:
        """Whether giving the variables their old values undoes a call that has failed."""
        entries = map(operations.of, self._engine.operations)
        acts = any(entry.effect == "python" or entry.role == "iterator" for entry in entries)
        return (
            not (acts or self._engine.writes_tables)
            and self._engine.placement.mesh.workers.count == 1
        )

    def _save(
        self, program: Program, given: Given, rows: int
    ) -> list[tuple[tf.Tensor, np.ndarray]] | None:
        limit = self._budget.limit(self._engine.placement.mesh)
        if not self._can_repeat() or _need(program, given, rows) < _RISKY_SHARE * limit:
            return None if program.written or not self._can_repeat() else []
        handles = [[*given, *program.counters][i] for i in program.written]
        return [(handle, np.array(shards.value(handle))) for handle in handles]


def _entries(given: Given, program: Program) -> int:
    tensors = (x for x, how in zip(given, program.inputs, strict=False) if how.variable is None)
    firsts = (x[0] if isinstance(x, list) else x for x in tensors)
    return sum(math.prod(scripts.shape_and_type(x)[0]) for x in firsts)


def memory_of(program: Program, given: Given, rows: int, parts: int | None = None) -> Memory:
    """With `parts`, for a program that loops, what it would need with so many micro-batches."""
    shapes = tuple(tuple((x[0] if isinstance(x, list) else x).shape) for x in given)
    return program.memory(rows, shapes, parts or program.placement.parts)


def _need(program: Program, given: Given, rows: int, parts: int | None = None) -> float:
    try:
        return program.variable_bytes + max(memory_of(program, given, rows, parts).on_each_device)
    except Exception:  # A step does not depend on its estimate.
        return program.variable_bytes


def _what_is_done(chosen: Placement, now: Placement, before: float, after: float) -> str:
    ways = []
    if now.shards != chosen.shards:
        ways.append(
            "the optimizer's state is sharded"
            if now.shards == "optimizer"
            else "the weights are sharded"
        )
    if now.parts != chosen.parts:
        ways.append(f"each batch runs in {now.parts} micro-batches")
    less = f"about {in_bytes(after)}" + f", and not {in_bytes(before)}" * (before > after)
    return f"to fit in memory, {' and '.join(ways)}. A device needs {less}. The result is the same."


def _advice(
    program: Program, given: Given, rows: int, cause: tf.errors.OpError | int, *, has_tried: bool
) -> str:
    placement, memory = program.placement, memory_of(program, given, rows)
    if isinstance(cause, int):
        lines = [f"The step does not fit the {in_bytes(cause)} that each device may use."]
    else:
        found = re.search(r"shape ?(\[[\d,]*\]) and type (\w+)", cause.message)
        tensor = f", when it needed a {found[2]} tensor of shape {found[1]}" if found else ""
        lines = [f"A device ran out of memory{tensor}."]
    own = math.ceil(rows / placement.count)
    lines[0] += (
        f" It runs {own:,} of the batch's {rows:,} rows at a time. By the estimate, that takes "
        f"{in_bytes(program.variable_bytes)} for variables and "
        f"{in_bytes(max(memory.on_each_device))} for other tensors. The largest of those are:"
    )
    for one in memory.largest(3):
        place = f", from {one.line}" if one.line else ""
        lines.append(f"  {in_bytes(one.bytes)} of a {one.dtype} tensor of shape {one.shape}{place}")
    if own > 1 and not has_tried:
        name = "virtual-devices" if placement.virtual else "micro-batches"
        count = min(2 * placement.parts, rows // (1 if placement.virtual else placement.mesh.size))
        effect = (
            "Each has its own batch-norm statistics"
            if placement.virtual
            else "That keeps the result"
        )
        lines.append(
            f"Use --{name} {count} (in Python, {name.replace('-', '_')}={count}). {effect}."
        )
    else:
        lines.append("Use more devices, mixed precision, or a smaller model or input.")
    return "\n".join(lines)


def in_bytes(size: float) -> str:
    power = min(int(math.log(max(size, 1), 1024)), 4)
    scaled = size / 1024**power
    return f"{scaled:.{3 if scaled < 999.5 else 4}g} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
