"""Running one call both whole and split, from the same state, and comparing what comes of it.

What is compared is the outputs, and what the call has added to each variable. The weights alone
would not do: a healthy first step of Adam turns the rounding of a tiny gradient into a whole step.
"""

import contextlib
import functools
import itertools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import tensorflow as tf

from samestep.compat import checking, runtime
from samestep.errors import SamestepError
from samestep.graph import reading
from samestep.partition.placement import Placement
from samestep.runtime import heap, shards
from samestep.runtime.checking import rounding, surveying
from samestep.runtime.checking.batches import Batches
from samestep.runtime.checking.surveying import CannotCheck, Survey
from samestep.runtime.checking.whole import Whole
from samestep.runtime.spread import Spread

Inputs = list[tf.Tensor]  # A function's flat arguments, and then what it has captured.
Split = Callable[[Spread, Inputs], list[tf.Tensor]]
Run = Callable[[Inputs], list[tf.Tensor]]
DOES_NOT_FIT = "its batch does not fit one device"


def is_wanted(option: bool) -> bool:
    return option and os.environ.get("SAMESTEP_VERIFY") != "0"


@dataclass
class Verdict:
    kind: Literal["the same", "different", "not checked"]
    reason: str = ""  # As the end of a sentence.
    operation: tf.Operation | None = None  # The first that differs.
    # For each result that differs, its distance and rounding's, as shares of its size.
    figures: dict[str, tuple[float, float]] = field(default_factory=dict)


@dataclass
class _Result:
    values: list[np.ndarray]  # The outputs, and then the variables that it writes.
    before: list[np.ndarray | None]  # What each of those variables held.
    outputs: list[tf.Tensor]

    def change(self, i: int) -> np.ndarray:
        """One at a time, since all of them would be one more copy of the model."""
        return rounding.change(self.values[i], self.before[i])


class FirstCall:
    """All the workers that call the function use this together. Snapshots stay on the host."""

    def __init__(
        self, engine: Spread, concrete: reading.Concrete, inputs: Inputs, split: Split
    ) -> None:
        """Raises CannotCheck. Otherwise the call must from now on be made with `inputs()`."""
        self._engine, self._concrete, self._split = engine, concrete, split
        self._survey: Survey = surveying.survey(concrete, inputs, engine.placement, engine.seed)
        self._inputs, self._batches = inputs, Batches(inputs, self._survey.reads)
        self._written = [i for i in engine.written if runtime.variable_spec(inputs[i])]
        self.outputs: list[tf.Tensor] | None = None  # If the split call has been made for real.

    def inputs(self) -> Inputs:
        return self._batches.again(self._inputs)

    def compare(self, trial: Inputs | None = None) -> Verdict:
        """With `trial`, on other arguments than the call's own, such as a few of its rows."""
        engine, given = self._engine, trial or self._inputs
        counters = [counter.numpy() for counter in engine.counters]
        is_real = trial is None and not any(counters)
        self._start = {i: _value(given[i]) for i in self._written}
        try:
            verdict = self._compare(given, is_real)
        except (SamestepError, tf.errors.ResourceExhaustedError):
            raise
        except Exception as error:  # The step is valid without its check.
            verdict = _failed(error)
        finally:
            if self.outputs is None:
                _assign(given, self._start)
                for counter, value in zip(engine.counters, counters, strict=True):
                    counter.assign(value)
        self._start = {}
        heap.trim()
        return verdict

    def _compare(self, given: Inputs, is_real: bool) -> Verdict:
        survey, failure = self._survey, ""
        whole = Whole(self._concrete, survey.seeds, draws=survey.draws)
        try:
            theirs = self._run(whole, given)
        except tf.errors.ResourceExhaustedError:
            failure = DOES_NOT_FIT
        except tf.errors.OpError as error:
            failure = f"it raised {type(error).__name__} when it was run whole"
        heap.trim()
        if self._any(bool(failure)):
            return Verdict("not checked", failure or "another worker could not run it whole")
        try:
            # As a rule this is the last run, so its variables need no room of their own.
            ours = self._run(self._real if is_real else self._again, given, read=shards.value)
        except tf.errors.ResourceExhaustedError:
            raise
        except tf.errors.OpError as error:
            return Verdict("different", f"only the split step raises {type(error).__name__}")

        gaps = list(map(rounding.distance, ours.values, theirs.values))
        allowed = [
            rounding.allowance(value, theirs.change(i), survey.epsilon)
            for i, value in enumerate(theirs.values)
        ]

        def beyond() -> list[int]:
            return [i for i, gap in enumerate(gaps) if gap > allowed[i]]

        def allow(times: float, moved: _Result, result: _Result) -> None:
            for i in beyond():
                effect = rounding.distance(moved.change(i), result.change(i))
                allowed[i] = max(allowed[i], times * effect)

        counters, has_moved = [counter.numpy() for counter in self._engine.counters], False
        sides: list[tuple[Run, _Result]] = [(whole, theirs), (self._again, ours)]
        tries = itertools.product(rounding.nudges(survey.epsilon), sides)
        for (size, times), (run, result) in tries:
            if not self._any(bool(beyond())):
                break
            has_moved = True
            with contextlib.suppress(tf.errors.InvalidArgumentError):
                allow(times, self._run(run, given, size), result)
        # A long sum of equal terms, as after a ReLU, is rounded the same way under any nudge.
        for size, times in rounding.MOVES_OF_NORMS:
            if not self._any(bool(beyond())):
                break
            other = Whole(self._concrete, survey.seeds, draws=survey.draws)
            if not other.move_norms(size):
                break
            with contextlib.suppress(tf.errors.OpError):
                allow(times, self._run(other, given), theirs)

        if self._any(bool(beyond())):
            sizes = {i: rounding.size_of(theirs.change(i)) or 1.0 for i in beyond()}
            figures = {self._name(i): (gaps[i] / s, allowed[i] / s) for i, s in sizes.items()}
            return self._explain(given, figures)
        if is_real and has_moved:
            after = ours.values[len(ours.values) - len(self._written) :]
            _assign(given, dict(zip(self._written, after, strict=True)))
            for counter, value in zip(self._engine.counters, counters, strict=True):
                counter.assign(value)
        self.outputs = ours.outputs if is_real else None
        return Verdict("the same")

    def _run(
        self,
        run: Run,
        given: Inputs,
        nudge: float = 0,
        read: Callable[[tf.Tensor], np.ndarray] | None = None,
    ) -> _Result:
        """From the state in which the call found things, or one that is nudged by this share."""
        start, others = self._start, {}
        if nudge:
            is_variable = [runtime.variable_spec(x) is not None for x in given]
            others = {
                i: _value(x) for i, x in enumerate(given) if is_variable[i] and i not in start
            }
            start = {i: rounding.nudged(x, nudge, i) for i, x in (start | others).items()}
            given = [
                tf.constant(rounding.nudged(x.numpy(), nudge, i)) if x.dtype.is_floating else x
                for i, x in enumerate(given)
            ]
        try:
            _assign(given, start)
            outputs = run(self._batches.again(given))
            kept = [np.array(x) for x in outputs if x.dtype not in (tf.variant, tf.resource)]
            after = {i: (read or _value)(given[i]) for i in self._written}
        finally:
            _assign(given, others)
        before = [None] * len(kept) + [start[i] for i in after]
        return _Result([*kept, *after.values()], before, outputs)

    def _real(self, given: Inputs) -> list[tf.Tensor]:
        return self._split(self._engine, given)

    def _again(self, given: Inputs) -> list[tf.Tensor]:
        """The split call, in a way that may be repeated."""
        engine = self._silent if self._survey.tells else self._engine
        for counter in engine.counters:
            counter.assign(0)
        return self._split(engine, given)

    @functools.cached_property
    def _silent(self) -> Spread:
        return self._like_the_engine(surveying.silent(self._concrete))

    def _like_the_engine(self, graph: reading.Function) -> Spread:
        engine = self._engine
        return Spread(self._concrete, engine.placement, engine.tuning, engine.seed, graph)

    def _explain(self, given: Inputs, figures: dict[str, tuple[float, float]]) -> Verdict:
        name, (gap, allowed) = next(iter(figures.items()), ("a result on another worker", (1, 0)))
        reason = f"{name} is off by {gap:.1e} of its size, where rounding explains {allowed:.1e}"
        operation = None
        with contextlib.suppress(Exception):  # The verdict stands without it.
            operation = self._first_difference(given)
        if operation is not None:
            reason += f", and the first operation that differs is {operation.type}"
        return Verdict("different", reason, operation, figures)

    def _first_difference(self, given: Inputs) -> tf.Operation | None:
        """Run both again, and have them return every tensor of the outermost graph."""
        graph, survey = surveying.silent(self._concrete), self._survey
        count, taps = len(graph.outputs), []
        for node in graph.nodes:
            own = node.source
            if own is not None and own.graph is self._concrete.graph and own.type == node.op:
                for value, tensor in list(zip(node.outputs, own.outputs, strict=True))[:3]:
                    if node.inputs and (value.dtype.is_floating or value.dtype.is_integer):
                        graph.outputs.append(value)
                        taps.append(tensor)
        whole = Whole(self._concrete, survey.seeds, draws=survey.draws, taps=taps)
        split = functools.partial(self._split, self._like_the_engine(graph))
        theirs, moved = (self._run(whole, given, size) for size in (0, 4 * survey.epsilon))
        runs = (one.outputs[count:] for one in (theirs, moved, self._run(split, given)))
        for tensor, *values in zip(taps, *runs, strict=True):
            right, near, ours = map(np.asarray, values)
            allowed = rounding.allowance(right, right, survey.epsilon)
            if rounding.distance(ours, right) > max(allowed, 16 * rounding.distance(near, right)):
                return tensor.op
        return None

    def _name(self, i: int) -> str:
        outputs = [x for x in self._concrete.outputs if x.dtype not in (tf.variant, tf.resource)]
        if i < len(outputs):
            return f"output {i}"
        handle = self._inputs[place := self._written[i - len(outputs)]]
        names = (v.name for v in checking.variables(self._concrete) if v.handle is handle)
        return f"the change of {next(names, 'input').removesuffix(':0')} (input {place})"

    def _any(self, is_so: bool) -> bool:
        return bool(self._engine.placement.mesh.workers.gather_numbers([is_so]).any())


def few_rows(rows: int, placement: Placement) -> int:
    """Enough for every device to have two, and some to have more, and about one slice's share."""
    least = 2 * (placement.count if placement.virtual else placement.mesh.size) + 1
    return min(rows, max(least, min(rows // placement.count, 32) | 1))


def unless_it_cannot(make: Callable[[], FirstCall]) -> FirstCall | Verdict:
    try:
        return make()
    except CannotCheck as problem:
        return Verdict("not checked", str(problem))
    except (SamestepError, tf.errors.OpError):  # Reading the batch failed, as the call would have.
        raise
    except Exception as error:
        return _failed(error)


def _failed(error: Exception) -> Verdict:
    return Verdict("not checked", f"the check itself failed ({error!r}); please report that")


def _value(handle: tf.Tensor) -> np.ndarray:
    """A copy, so that the variable can still be updated in place. Zeros take no memory."""
    value = shards.value(handle)
    if value.dtype.kind == "f" and not value.any() and not np.signbit(value).any():
        return np.broadcast_to(np.zeros((), value.dtype), value.shape)
    return np.array(value)


def _assign(given: Sequence[tf.Tensor], values: dict[int, np.ndarray]) -> None:
    for i, value in values.items():
        shards.assign(given[i], value)
