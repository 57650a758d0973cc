"""Checking the first call of a script's function, on a few rows if its batch is large."""

from collections.abc import Callable, Sequence
from typing import Protocol

import tensorflow as tf

from samestep.graph import operations
from samestep.graph.reading import Concrete
from samestep.runtime import heap, room
from samestep.runtime.checking import first_call
from samestep.runtime.checking.first_call import FirstCall, Inputs, Verdict
from samestep.runtime.checking.surveying import CannotCheck
from samestep.runtime.spread import Program, Spread

_LARGE_BYTES = 128 << 20  # Of a whole batch's activations.


class Checked(Protocol):
    """A function, as `functions.Function` has it."""

    engine: Spread
    concrete: Concrete
    captured: list[tf.Tensor]

    def split(self, engine: Spread, inputs: Inputs) -> list[tf.Tensor]: ...


def check(
    function: Checked,
    program: Program,
    rows: int,
    inputs: Inputs,
    for_any_rows: Callable[[], Checked] | None,
    *,
    may_run_whole: bool,
) -> tuple[Verdict, FirstCall | None]:
    """`for_any_rows` traces the same step for batches of any size, if that can be done."""
    few: Inputs | None = None

    def prepare() -> FirstCall:
        nonlocal few
        own, arguments = function, inputs[: len(inputs) - len(function.captured)]
        if not any(operations.of(op).role == "iterator" for op in own.engine.operations):
            few = _few_rows(program, rows, arguments)
        if few is not None and not _takes(own.concrete, few):
            own, few = (for_any_rows(), few) if for_any_rows else (own, None)
        if few is None and not may_run_whole:
            raise CannotCheck(first_call.DOES_NOT_FIT)
        few = few and [*few, *own.captured]
        return FirstCall(own.engine, own.concrete, few or inputs, own.split)

    call = first_call.unless_it_cannot(prepare)
    if isinstance(call, Verdict):
        return call, None
    verdict = call.compare(few)
    if few is None:
        return verdict, call
    del call  # It may hold a second trace of the step, and the whole batch needs the room.
    heap.release_memory()
    return verdict, None


def _few_rows(program: Program, rows: int, arguments: Sequence[tf.Tensor]) -> Inputs | None:
    """The whole batch would need more memory on one device than the split step does."""
    slices, hows = program.placement.count, program.inputs[: len(arguments)]
    few = first_call.few_rows(rows, program.placement)
    is_dense = all(how.contents is None and how.extra_rows is None for how in hows)
    if slices == 1 or few == rows or not is_dense or all(how.batch_axis is None for how in hows):
        return None
    own = room.memory_of(program, arguments, rows).on_each_device[-1]
    if own * slices < _LARGE_BYTES and not program.placement.loops:
        return None
    return [
        x if how.batch_axis is None else tf.gather(x, tf.range(few), axis=how.batch_axis)
        for x, how in zip(arguments, hows, strict=True)
    ]


def _takes(concrete: Concrete, arguments: Sequence[tf.Tensor]) -> bool:
    pairs = zip(concrete.graph.inputs, arguments, strict=False)
    return all(own.shape.is_compatible_with(x.shape) for own, x in pairs)
