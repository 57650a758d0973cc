"""What the jobs of a script share while it runs with a run folder."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.compat import checking
from samestep.runs import identity, loops
from samestep.runs.signals import Interruption
from samestep.runtime.deferred import Deferred
from samestep.script.functions import Function
from samestep.script.gradient_norms import GradientNorms
from samestep.script.journal import Description, Journal
from samestep.script.resume import digests, variables
from samestep.script.resume.recordings import Recordings
from samestep.script.resume.variables import Variables
from samestep.script.session import Session

# They say where a job stands in the script, and not what it computes.
INCIDENTAL = ("place", "goes_on", "seed", "listeners", "epochs", "shapes")


@dataclass
class Call:
    """Of one of the script's traced functions."""

    function: Function
    arguments: list[tf.Tensor]
    captured: list[tf.Tensor]
    is_eager = False  # Whether the function was made from a step that ran eagerly.

    def __post_init__(self) -> None:
        given, engine = [*self.arguments, *self.captured], self.function.engine
        self.counters = [counter.handle for counter in engine.counters]
        self.read = [*variables.among(given), *self.counters]
        self.written = [*variables.among(given[i] for i in engine.written), *self.counters]

    @property
    def graph(self) -> str:
        return digests.of_function(self.function.concrete)

    def constants(self) -> str:
        """A digest of the captured tensors and tables."""
        own = {id(handle) for handle in self.read}
        others = [x for x in self.captured if id(x) not in own]
        return digests.of([digests.of_capture(self.function.concrete, x) for x in others])

    def blank_outputs(self) -> list[tf.Tensor]:
        outputs = self.function.concrete.outputs
        return [tf.zeros([size or 0 for size in x.shape or ()], x.dtype) for x in outputs]

    def to_record(self, outputs: list[tf.Tensor]) -> list[tf.Tensor]:
        return outputs

    def run(self, arguments: list[tf.Tensor]) -> list[tf.Tensor]:
        if (outputs := self.function(arguments, self.captured)) is None:
            return checking.call_as_it_is(self.function.concrete, [*arguments, *self.captured])
        return outputs


class Keeper:
    def __init__(self, session: Session, journal: Journal) -> None:
        self.session, self.journal = session, journal
        self.recordings = Recordings(journal)
        self.variables = Variables(self._stored, self._on_read, session.say)
        self.norms = GradientNorms()
        self.interruption = Interruption()
        self.values: dict[str, Deferred] = {}  # By version, from the checkpoint that lies ahead.
        self.on_read: Callable[[tf.Tensor], None] | None = None
        self.used_parts: set[str] = set()  # Of a folder of format 1.
        self._functions: weakref.WeakSet[Function] = weakref.WeakSet()
        self._counters: list[tuple[str, tf.Tensor, Sequence[Any]]] = []
        self.interruption.catch_for_good()

    def execute(self, call: Call, key: str | None = None) -> list[tf.Tensor] | None:
        """Really make a call, as `Function` does."""
        with self.variables.unwatched():
            outputs = call.function(call.arguments, call.captured)
        self.variables.written(call.written, key if outputs is not None else None)
        return outputs

    def meet(self, function: Function) -> None:
        if function not in self._functions:
            self._functions.add(function)
            self._counters = [one for one in self._counters if not self._set(function, *one)]

    def restore_counters(self, graph: str, variable: tf.Tensor, values: Sequence[Any]) -> None:
        """Of the `tf.random` operations in the function with this graph and this variable.

        One that only validation calls is traced later.
        """
        if not any(self._set(one, graph, variable, values) for one in list(self._functions)):
            self._counters = [o for o in self._counters if o[0] != graph or o[1] is not variable]
            self._counters.append((graph, variable, values))

    def forget_counters(self) -> None:
        self._counters.clear()

    def agree(self, *wishes: bool) -> list[bool]:
        """Whether any worker has each wish."""
        workers = self.journal.workers
        return list(
            wishes if workers.count == 1 else map(bool, workers.gather_numbers(wishes).max(0))
        )

    def place(self, weights: Sequence[tf.Tensor]) -> Description:
        """Where a job stands in the script, and whether its weights were loaded or trained."""
        return {
            "place": identity.plain(loops.values()),
            "goes_on": any(variables.of(handle).writes > 1 for handle in weights),
            "virtual_devices": self.session.placement.count
            if self.session.placement.virtual
            else None,
        }

    def say_why_anew(
        self, what: str, ours: Description, others: Sequence[tuple[int, Description]]
    ) -> None:
        """Name the stored job that is most like this one, and what sets them apart."""
        compared = [(differences(theirs, ours), number, theirs) for number, theirs in others]
        compared = [one for one in compared if one[0]]
        if compared:
            found, number, _ = min(
                compared, key=lambda c: (c[2]["place"] != ours["place"], len(c[0]))
            )
            listed = ", ".join(map(_in_words, found[:5])) + ", ..." * (len(found) > 5)
            self.session.say(f"{what} trains anew. It differs from job {number} in: {listed}.")

    def _set(
        self, function: Function, graph: str, variable: tf.Tensor, values: Sequence[Any]
    ) -> bool:
        counters = function.engine.counters
        if not (counters and any(x is variable for x in function.captured)):
            return False
        if is_it := digests.of_function(function.concrete) == graph:
            for counter, value in zip(counters, values, strict=False):
                self.variables.assign(counter.handle, np.array(value, counter.dtype.name))
        return is_it

    def _stored(self, version: str) -> Any:
        if found := self.recordings.find(version):
            return found.tensors()[0]
        return self.values[version].read() if version in self.values else None

    def _on_read(self, handle: tf.Tensor) -> None:
        if self.recordings.are_whole:
            version, value = self.variables.version(handle), self.variables.value
            self.recordings.record(version, self.journal.steps, lambda: [value(handle)])
        if self.on_read is not None:
            self.on_read(handle)


def differences(theirs: Description, ours: Description) -> list[tuple[str, Any, Any]]:
    """What `ours` does not know yet, such as its graph, is not compared."""
    names = [name for name in ours if name not in INCIDENTAL]
    found = identity.differences({n: theirs.get(n) for n in names}, {n: ours[n] for n in names})
    listeners = theirs.get("listeners", {})  # Those that only listen may be taken out.
    new = [name for name, code in ours.get("listeners", {}).items() if listeners.get(name) != code]
    return found + [(f"callbacks.{name}", None, "") for name in new]


def _in_words(difference: tuple[str, Any, Any]) -> str:
    path, before, now = difference
    name = path.replace("callbacks.", "the callback ")
    if any(type(value) in (int, float, bool) for value in (before, now)):
        values = (f"{value:.6g}" if type(value) is float else value for value in (before, now))
        return "{} ({} there, {} now)".format(name, *values)
    return {
        "weights": "the initial weights",
        "graph": "the step's code",
        "captured": "the constants and variables that the step uses",
        "optimizer_state": "the optimizer's state",
        "data": "the data",
        "validation_data": "the validation data",
    }.get(path, name)
