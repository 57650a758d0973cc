"""Running a recorded trace: through the engine once it has repeated, and otherwise as it is."""

import functools
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from samestep.cluster import topology
from samestep.compat.pending import Pending
from samestep.errors import InputError
from samestep.graph import operations
from samestep.runtime import spread
from samestep.script.calls import Functions
from samestep.script.eager.trace import Trace
from samestep.script.functions import Function
from samestep.script.resume.fits import Fits
from samestep.script.resume.keeper import Call
from samestep.script.session import Session

_STEPS_BEFORE_A_WARNING, _STEPS_BEFORE_GIVING_UP = 10, 100  # That were not spread, in a row.
_MOST_TRACES = 1000
# Below this arithmetic for each operation, Python takes longer than the devices. By "on GPUs".
_LEAST_FLOPS = {False: 1e5, True: 1e7}
_ALWAYS_RECORDED_BYTES = 1 << 10
_USE_A_FUNCTION = "To spread it, put the whole step, with its GradientTape, in a @tf.function."


@dataclass
class Step:
    """From a tape that is not inside another, until the weights of its gradients are updated."""

    is_recorded: bool
    is_new: bool = False  # It has an operation that has not been seen before.
    weights: list[tf.Variable] = field(default_factory=list)
    to_update: set[int] = field(default_factory=set)  # The handles of those that have not been.
    loss: tf.Tensor | None = None
    why_whole: str = ""  # If a costly part of it could not be put off.
    was_replayed: bool = False
    was_spread: bool | None = None  # None until the engine has really run its gradient.

    def note_gradient(self, target: Any, weights: list[tf.Variable]) -> None:
        self.weights += weights
        self.to_update.update(id(weight.handle) for weight in weights)
        if weights and self.loss is None and getattr(target, "shape", None) == ():
            self.loss = target

    def note_whole(self, op: str | None) -> None:
        """`op` is None for a function."""
        cause = f"has {op}, which cannot be put off" if op else "calls a tf.function under its tape"
        self.why_whole = self.why_whole or f"its eager step {cause}"


@dataclass
class _Replay:
    function: Function
    weights: list[weakref.ref[tf.Variable]]
    is_read: set[int] | None = None  # The outputs that the script has read or kept so far.


@dataclass
class _ReplayCall(Call):
    """A run folder records only the outputs that the script uses, and so no gradients."""

    is_read: set[int] | None = None
    on_outputs: Callable[[list[tf.Tensor]], None] = lambda _: None
    is_eager = True

    def to_record(self, outputs: list[tf.Tensor]) -> list[tf.Tensor]:
        def is_needed(place: int, x: tf.Tensor) -> bool:
            is_small = x.shape.num_elements() * x.dtype.size <= _ALWAYS_RECORDED_BYTES
            return self.is_read is None or place in self.is_read or is_small

        return [x if is_needed(i, x) else tf.constant("") for i, x in enumerate(outputs)]

    def run(self, arguments: list[tf.Tensor]) -> list[tf.Tensor]:
        self.on_outputs(outputs := super().run(arguments))
        return outputs


class Replays:
    def __init__(self, session: Session, functions: Functions, fits: Fits | None) -> None:
        self._session, self._functions, self._fits = session, functions, fits
        self._replays: dict[Any, _Replay] = {}
        self._seen: Counter[int] = Counter()
        self._misses = 0
        self._left_eager: weakref.ref[tf.Variable] | None = None  # The first weight of that loop.
        self._last: list[weakref.ref[Pending]] = []  # The outputs of the latest replay.
        self.may_fuse_norms = True

    def begin(self) -> Step:
        is_alone = len(topology.from_environment().addresses) == 1
        if is_recorded := is_alone and self._left_eager is None:
            Pending.default_device = self._session.placement.mesh.devices[0]
        return Step(is_recorded)

    def run(self, trace: Trace, step: Step) -> None:
        """Give the trace's tensors their values."""
        tensors = trace.wanted()
        numbers = [tensor.number for tensor in tensors]
        if (replay := None if step.is_new else self._replay_of(trace, numbers, step)) is None:
            for tensor, value in zip(tensors, trace.run(numbers), strict=True):
                tensor.value = value
            return
        function, references = replay.function, list(map(weakref.ref, tensors))
        if function.trains:
            self._read_what_is_kept()
            step.was_replayed = True
            function.on_call = functools.partial(setattr, step, "was_spread")
        give = functools.partial(_give, references)
        call = functools.partial(_ReplayCall, is_read=replay.is_read, on_outputs=give)
        outputs = self._functions.run(function, trace.arguments, function.captured, call)
        give(trace.run(numbers) if outputs is None else outputs)
        if self._fits is not None:
            replay.is_read, self._last = (
                replay.is_read or set(),
                [*self._last[-_MOST_TRACES:], *references],
            )
            for place, tensor in enumerate(tensors, len(function.concrete.outputs) - len(tensors)):
                tensor.compute = self._make_the_calls
                tensor.on_read = functools.partial(replay.is_read.add, place)

    def finish(self, step: Step) -> None:
        if not step.weights:
            return
        if self._fits and not step.was_replayed:
            self._fits.note_eager_step(step.loss)
        is_spread = bool(step.was_spread) and not step.why_whole
        if step.was_replayed and step.was_spread is None:  # An earlier run has done it.
            return
        self._session.count(trains=True, spread=is_spread)
        self._misses = 0 if is_spread else self._misses + 1
        if len(topology.from_environment().addresses) > 1:
            self._tell("an eager step is spread only over the devices of one worker")
        elif self._left_eager is not None:
            if not step.is_recorded and self._left_eager() is not step.weights[0]:
                self._left_eager, self._misses = None, 0
        elif self._misses == _STEPS_BEFORE_A_WARNING and step.was_spread is not False:
            changing = "its eager step keeps changing its operations or its shapes"
            self._tell(changing if step.is_new or not step.why_whole else step.why_whole)
        elif self._misses == _STEPS_BEFORE_GIVING_UP and not step.was_replayed:
            self._left_eager = weakref.ref(step.weights[0])

    def note_step_on_a_thread(self) -> None:
        self._session.count(trains=True, spread=False)
        self._tell("an eager step is spread only on the main thread")

    def _tell(self, reason: str) -> None:
        self._session.warn_of_one_device(reason, _USE_A_FUNCTION)
        if self._fits and not self._fits.is_under_way:
            self._session.warn_once(f"A rerun will train this loop again, because {reason}.")

    def _replay_of(self, trace: Trace, wanted: list[int], step: Step) -> _Replay | None:
        key = tuple(trace.entries), tuple(wanted)
        if (replay := self._replays.get(key)) is not None:
            return replay
        trains = bool(step.weights) and any(entry.is_gradient for entry in trace.entries)
        if not (trains or any(operations.of(entry.form.op).cost for entry in trace.entries)):
            return None
        if len(self._seen) > _MOST_TRACES:
            self._seen.clear()
        self._seen[hash(key)] += 1
        self._replays = {
            k: v for k, v in self._replays.items() if all(w() is not None for w in v.weights)
        }
        # Compiling takes as long as many steps, so each further trace must repeat more often.
        first = list(map(weakref.ref, step.weights[:1]))
        others = sum(_ids(one.weights[:1]) == _ids(first) for one in self._replays.values())
        if self._seen[hash(key)] <= others // 4:
            return None
        if not trace.is_closed(wanted):
            if not self.may_fuse_norms:
                step.why_whole = "its eager step is read between a fused kernel and its gradient"
            self.may_fuse_norms = False
            return None
        if trains and self._is_too_small(trace):
            self._left_eager = weakref.ref(step.weights[0])
            self._session.say_once(
                "small eager step",
                "this eager step is too small to gain from being spread, so it runs as it is. "
                "--devices N spreads it all the same.",
            )
            return None
        loss = (
            step.loss.number if trains and step.loss is not None and trace.has(step.loss) else None
        )
        concrete, roles = trace.function(wanted, loss, step.weights), trace.roles()
        graph = spread.try_to_read(concrete)
        function = Function(self._session, concrete, graph, roles, trains=trains, kind=None)
        function.on_call = lambda _: None
        self._replays[key] = _Replay(function, list(map(weakref.ref, step.weights)))
        return self._replays[key]

    def _is_too_small(self, trace: Trace) -> bool:
        if self._fits or self._session.has_a_chosen_layout:
            return False
        least = _LEAST_FLOPS[self._session.placement.mesh.on_gpus]
        return trace.flops() < least * len(trace.entries)

    def _read_what_is_kept(self) -> None:
        """The script may read it at any time, also when its step can no longer be computed."""
        references, self._last = self._last, []
        for reference in references:
            if (tensor := reference()) is not None:
                tensor.computed()

    def _make_the_calls(self) -> None:
        """For an output that the run folder does not have."""
        assert self._fits
        if not self._fits.keeper.variables.make_the_calls():
            raise InputError(
                "The script now reads a result of a step that was left out, and the run folder "
                "does not hold it. Run it again with --fresh (in Python, fresh=True)."
            )


def _ids(weights: Sequence[weakref.ref[tf.Variable]]) -> list[int]:
    return [id(weight()) for weight in weights]


def _give(references: Sequence[weakref.ref[Pending]], outputs: list[tf.Tensor]) -> None:
    """Any first output beyond the references is the loss, for the log."""
    for reference, value in zip(reversed(references), reversed(outputs), strict=False):
        if (tensor := reference()) is not None and value.dtype != tf.string:
            tensor.value = value
