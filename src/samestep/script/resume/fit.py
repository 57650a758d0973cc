"""A call of `fit` in a script with a run folder: its log and its checkpoints."""

import contextlib
import itertools
import time
import types
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

import tensorflow as tf

from samestep.compat import fit_loops, models, runtime
from samestep.compat.fit_loops import Epochs, Execution
from samestep.runs import callback_memory
from samestep.runs.checkpoints import Snapshot
from samestep.runs.run_folder import SECONDS_BETWEEN_CHECKPOINTS
from samestep.runtime import copies, shards
from samestep.script import look_ahead
from samestep.script.journal import Description
from samestep.script.resume import (
    describing,
    digests,
    feed,
    objects,
    python_state,
    values,
    variables,
)
from samestep.script.resume.feed import Feed
from samestep.script.resume.keeper import Call, Keeper
from samestep.script.resume.objects import Objects
from samestep.script.resume.python_state import CannotStore, Watched
from samestep.script.resume.saved_files import SavedFiles

SHORT_EPOCHS = 5  # Up to this many, a `fit` may be one turn of a loop, and need not keep weights.
_DISPLAYS = ("CSVLogger", "TensorBoard", "ProgbarLogger", "BackupAndRestore")
_SMALL_BYTES, _LARGE_BATCH = 4096, 1 << 18
_hashing = ThreadPoolExecutor(1, thread_name_prefix="samestep-digests")


class Steps(Protocol):
    """A model's `train_function`."""

    def step(self, batch: Any, spec: Any) -> Any: ...


@dataclass
class Progress:
    epochs: list[feed.Epoch] = field(default_factory=list)
    is_over: bool = True  # The last of them has had its `on_epoch_end`.
    logs: Any = None  # Of the last step, or of the last epoch if that is over.
    traces: list[dict[str, Any]] = field(default_factory=list)  # The shapes that each graph is for.
    is_remade: bool = False  # A callback has had the step traced again.
    iterators: dict[str, list[int]] = field(default_factory=dict)  # In all, and in the last epoch.
    counters: list[dict[str, Any]] = field(default_factory=list)
    # What others gave to variables before each step. None if that is too much to keep.
    assignments: list[Any] | None = field(default_factory=list)


class Fit:
    first_epoch: int | None = None  # Where Keras's loop is to go on, if this `fit` was resumed.

    def __init__(self, keeper: Keeper, model: Any, arguments: dict[str, Any]) -> None:
        self.keeper, self.journal, self.model, self.arguments = (
            keeper,
            keeper.journal,
            model,
            arguments,
        )
        self.epochs: Epochs | None = None
        self.callback_list: Any = None
        self.in_a_callback = False
        self.progress = Progress()
        self.number: int | None = None  # Of its job, on the chief or if it was stored before.
        self.is_logging = False  # It trains, and its job has begun.
        self.can_be_dropped = False  # A rerun could do without its weights.
        self.scope = contextlib.ExitStack()  # Closes when `fit` returns.
        self.why_anew: Callable[[], None] = lambda: None
        self.calls: list[Call] = []  # The first of each trace of the training step.
        self.repeat: Execution | None = None  # Keras is to pass this step without training.
        self.after_repeat: list[tuple[tf.Tensor, tf.Tensor]] = []
        self.changed: weakref.WeakValueDictionary[int, tf.Tensor] = weakref.WeakValueDictionary()
        self._sure: set[int] = set()  # Of those, the ones that were not only passed to a function.
        self._between: dict[int, tf.Tensor] = {}  # Changed since the last step.
        self._random: dict[int, Call] = {}  # A call of each function that has `tf.random` in it.
        self.iterators: Counter[int] = Counter()
        self._iterators_before: Counter[int] = Counter()
        self._steps: Any = None
        self._batch: Any = None  # While it is being trained on.
        self._digest: Future[int] | int = 0
        self._epoch = 0
        self._saved_at = time.monotonic()

    def prepare(self, callback_list: Any) -> None:
        """Once the callbacks have begun, but for those that resume or log by themselves."""
        assert self.epochs
        everyone = callback_list.callbacks
        self.displays = [c for c in everyone if objects.is_of_keras(type(c), *_DISPLAYS)]
        named = callback_memory.named([c for c in everyone if c not in self.displays])
        self.callbacks = dict(
            sorted(named.items(), key=lambda x: not describing.acts(Objects({"": x[1]})))
        )
        self.files = SavedFiles(self.callbacks, self.of_kind("CSVLogger"))
        self.feed = Feed(self.epochs, self.arguments["x"], self.keeper.variables)
        self.describe()
        seeds = self.keeper.session.seeds
        self._seeds = types.SimpleNamespace(counts=seeds.counts_from_now() if seeds else None)
        self.is_untraced = not getattr(self.model.train_function, "is_traced", True)
        self.state = Watched(self._roots)
        self._serial = variables.State().serial
        self.keeper.variables.on_change = self._on_change

    def describe(self) -> None:
        described = describing.describe(self.keeper, self.model, self.arguments, self.callbacks)
        self.description, self._covered = described
        is_eager = self.model.run_eagerly or tf.config.functions_run_eagerly()
        self._python = (
            describing.digest(self.keeper, Objects({"": self.model})) if is_eager else None
        )

    def has_other_weights(self) -> bool:
        return describing.weights_digest(self.keeper, self.model) != self.description["weights"]

    def of_kind(self, name: str) -> list[Any]:
        return [c for c in self.callback_list.callbacks if objects.is_of_keras(type(c), name)]

    def _roots(self) -> dict[str, Any]:
        validation = self.arguments["validation_data"]
        return {
            "model": self.model,
            **self.callbacks,
            "validation": validation
            if feed.kind_of(validation) in ("dataset", "sequence")
            else None,
            **python_state.global_generators(),
            "keras.random": fit_loops.global_seed_state(),
            "seeds": self._seeds,
        }

    # Keras's loop calls the following.

    def begin(self) -> bool:
        return self.feed.begin()

    def executions(self) -> Iterator[Execution]:
        assert self.epochs
        if self.callback_list is None:  # Keras looks at a batch, to build the model.
            yield from self.epochs.executions()
            return
        progress = self.progress
        if self.repeat is not None:
            self._digest = progress.epochs[-1]["digest"]
            yield self.repeat
        else:
            progress.epochs.append({"batches": 0, "first": None, "digest": 0, "ended": False})
            progress.is_over, self._digest = False, 0
            self._iterators_before = self.iterators.copy()
        yield from self.feed.executions(len(progress.epochs) - 1, self._meet_the_end)
        progress.epochs[-1]["ended"] = True

    def execute(self, steps: Steps) -> Any:
        """In place of `train_function`."""
        progress, one = self.progress, self.feed.current
        if self.repeat is not None:
            for handle, value in self.after_repeat:  # Keras has reset the metrics.
                self.keeper.variables.assign(handle, value)
            return values.decode(progress.logs)
        assert one and self.epochs
        if steps is not self._steps:
            if self._steps is not None:
                progress.is_remade, progress.traces, self.calls = True, [], []
            self._steps = steps
        take = look_ahead.next_batch if self.feed.may_look_ahead else next
        logs = None
        for _ in range(one.count):
            try:
                with self.keeper.session.waiting_for_input(True):
                    self._batch = take(one.iterator)
            except StopIteration:
                if logs is not None:
                    break
                progress.epochs[-1]["ended"] = True
                self._meet_the_end()
                raise
            logs = self._step(steps, self._batch)
        self._batch = None
        return logs

    def call(self, call: Call) -> list[tf.Tensor] | None:
        """Any call of a traced function while this `fit` is under way."""
        keeper = self.keeper
        if call.counters:
            self._random[id(call.function)] = call
        if self._batch is None or call.is_eager or not call.function.trains:
            keeper.variables.read(call.read)
            return keeper.execute(call)
        if not any(call.function is known.function for known in self.calls):
            self.calls.append(call)
            self.progress.traces.append({"graph": call.graph, "shapes": shapes_of(self._batch)})
            if not self.is_logging:
                self.description |= self.describe_step(call)
        self._note_assignments()
        outputs = keeper.execute(call)
        self._between.clear()
        self._norms, call.arguments = call.captured, []  # The batch is not to be kept.
        return outputs

    def hook(self, name: str, call: Callable[[], None], arguments: Sequence[Any]) -> None:
        """Any of the callbacks' hooks between `on_train_begin` and `on_train_end`."""
        if name == "on_epoch_begin":
            self._epoch = arguments[0]
        if self.repeat is not None:
            if name == "on_epoch_begin":
                for display in self.displays:
                    display.on_epoch_begin(self._epoch, {})
            elif name == "on_train_batch_end":
                self.repeat = None
            return
        if name == "on_epoch_end":
            self.journal.write_log()
        with self.calling_back():
            call()
        if name == "on_epoch_end" and self.is_logging:
            self.progress.is_over = True
            self.journal.epoch(arguments[1])
            self.save(arguments[1])
            self._stop_if(*self.keeper.agree(bool(self.keeper.interruption.number)))
        elif name == "on_train_batch_end":
            is_due = time.monotonic() - self._saved_at > SECONDS_BETWEEN_CHECKPOINTS
            is_due, stops = self.keeper.agree(is_due, bool(self.keeper.interruption.number))
            if is_due or stops:
                self.save(arguments[1])
            self._stop_if(stops)

    @contextlib.contextmanager
    def calling_back(self) -> Iterator[None]:
        before, self.in_a_callback = self.in_a_callback, True
        try:
            yield
        finally:
            self.in_a_callback = before

    # What a checkpoint holds.

    def describe_step(self, call: Call | None) -> Description:
        """With no `call`, the step runs eagerly, and is known by its Python."""
        if call is None:
            return {"graph": self._python, "captured": None}
        others = [handle for handle in call.read if id(handle) not in self._covered]
        versions = list(map(self.keeper.variables.version, others))
        return {"graph": call.graph, "captured": digests.of(call.constants(), versions)}

    def names(self, found: Objects) -> dict[str, tf.Tensor]:
        """The variables that a checkpoint can name."""
        own = {f"weight {i}": h for i, h in enumerate(describing.weights_of(self.model))}
        for i, call in enumerate(self.calls):
            counters = {id(handle) for handle in call.counters}
            own |= {f"step {i}/{j}": h for j, h in enumerate(call.read) if id(h) not in counters}
        return own | found.variables

    def _step(self, steps: Steps, batch: Any) -> Any:
        assert self.epochs
        epoch, self._norms = self.progress.epochs[-1], []
        self._add_to_digest(batch)
        if not epoch["batches"]:
            epoch["first"] = self._epoch_digest()
        facts: dict[str, float] = {"epoch": self._epoch + 1}
        with self.keeper.variables.unwatched():
            if (rate := learning_rate(self.model)) is not None:
                facts["learning_rate"] = rate
        logs = steps.step(batch, self.epochs.dataset.element_spec)
        if not self.is_logging:
            self._begin_job()
        epoch["batches"] += 1
        shape = digests.tensors(batch)[0].shape
        with self.keeper.variables.unwatched():
            facts |= self.keeper.norms.of(self._norms)
        self.journal.step(logs, shape[0] if len(shape) else None, **facts)
        return logs

    def _meet_the_end(self) -> None:
        self.model.train_function.meet_the_end(self.feed.epochs.dataset.element_spec)

    def _begin_job(self) -> None:
        if "graph" not in self.description:
            self.description |= self.describe_step(None)
            self.progress.assignments = None
        self.description["shapes"] = shapes_of(self._batch)
        self.description["initial_epoch"] = first = self._epoch
        self.description["goes_on"] |= first > 0
        self.why_anew()

        def earlier_epochs(records: list[dict[str, Any]]) -> int | None:
            return sum(record.get("epoch", 0) <= first for record in records) if first else None

        self.journal.begin(self.description, goes_on_after=earlier_epochs)
        self.number, self.is_logging = self.journal.number, True

    def _add_to_digest(self, batch: Any) -> None:
        """A large batch is read while the devices train on it."""
        before = self._epoch_digest()
        if sum(x.shape.num_elements() for x in digests.tensors(batch)) > _LARGE_BATCH:
            self._digest = _hashing.submit(digests.of_batch, batch, before)
        else:
            self._digest = digests.of_batch(batch, before)

    def _epoch_digest(self) -> int:
        return self._digest if isinstance(self._digest, int) else self._digest.result()

    def _on_change(self, handle: tf.Tensor, is_sure: bool) -> None:
        key = id(handle)
        if key not in self.changed:
            self.changed[key] = handle
            self._sure.discard(key)
        if is_sure:
            self._sure.add(key)
        if self.progress.assignments is not None:
            self._between[key] = handle

    def _note_assignments(self) -> None:
        progress = self.progress
        if len(progress.epochs) > SHORT_EPOCHS or progress.is_remade:
            progress.assignments = None
        for handle in self._between.values() if progress.assignments is not None else ():
            if variables.of(handle).writes == 1:  # It has only just been made.
                continue
            value = self.keeper.variables.value(handle) if _is_small(handle) else None
            if value is None or len(progress.assignments or ()) > 10_000:
                progress.assignments = None
                break
            step = sum(epoch["batches"] for epoch in progress.epochs)
            progress.assignments.append([step, handle, values.encode(value)])  # type: ignore[union-attr]
        self._between.clear()

    def _stop_if(self, is_interrupted: bool) -> None:
        if is_interrupted:
            self.journal.end_job()
            self.keeper.session.say(
                f"stopped at step {self.journal.steps:,}. Run the same command again to resume."
            )
            self.keeper.interruption.end_process()

    def save(self, logs: Mapping[str, Any] | None) -> None:
        keeper, epoch, self._saved_at = self.keeper, self.progress.epochs[-1], time.monotonic()
        snapshot = None
        if self._digest:
            epoch["digest"] = self._epoch_digest()
        with keeper.variables.unwatched():
            weights = [v for v in map(models.storage, self.model.weights) if hasattr(v, "handle")]
            digest = copies.common_digest(
                keeper.session.placement.mesh, weights, self.journal.steps
            )
            epoch |= {"weights": digest, "rate": learning_rate(self.model)}
            try:
                snapshot = self._snapshot(logs or {})
            except CannotStore as problem:
                keeper.session.warn_once(
                    f"This `fit` gets no more checkpoints, and a rerun will train again from its "
                    f"last, because {problem}. Keep such state in variables, numbers, arrays, "
                    "lists or dicts that the callback holds."
                )
            if not keeper.agree(snapshot is None)[0] and snapshot is not None:
                recorded = keeper.recordings.take_new(self.journal.steps)
                self.journal.checkpoint(snapshot, recorded, weights_sha256=digest)
            else:
                self.progress.assignments = None

    def _snapshot(self, logs: Mapping[str, Any]) -> Snapshot:
        progress, found = self.progress, self.state.look()
        changes = self.state.changes(found, self.feed.tallies)
        self._note_assignments()
        named = {id(h): (name, h) for name, h in reversed(self.names(found).items())}
        counters = {id(handle) for call in self._random.values() for handle in call.counters}
        for key, handle in self.changed.items():
            is_old = variables.of(handle).serial < self._serial
            if is_old and key in self._sure and key not in named and key not in counters:
                raise CannotStore("a callback changes a variable that it reaches through a library")
        weights = describing.weights_of(self.model)
        frozen = {
            id(getattr(models.storage(v), "handle", 0)) for v in self.model.non_trainable_weights
        }
        own = set(map(id, weights))
        other = [h for key, h in self.changed.items() if key in named and key not in own]
        other.sort(key=lambda handle: named[id(handle)][0])
        self._count_iterators(found)
        progress.logs = values.encode({k: v for k, v in logs.items() if values.digest(v)})
        progress.counters = list(self._counters(named))
        assignments, progress.assignments = progress.assignments, None
        stored, progress.assignments = asdict(progress), assignments
        if assignments is not None:
            stored["assignments"] = [
                [step, named[id(handle)][0], value]
                for step, handle, value in assignments
                if id(handle) in named
            ]
        shared = {slot.id for slot in self.feed.state.first.slots.values()}
        generators = {id(one) for one in python_state.global_generators().values()}
        changed = [found.slots[path] for path in changes]
        return stored | {
            "stopped": bool(self.model.stop_training),
            "names": [named[id(handle)][0] for handle in (*weights, *other)],
            "variables": {
                "model": [shards.deferred_value(h, frozen=id(h) in frozen) for h in weights],
                "other": list(map(shards.deferred_value, other)),
            },
            "callbacks": list(self.callbacks),
            "python": changes,
            "steers_input": any(s.id in shared and id(s.owner) not in generators for s in changed)
            or any(id(h) in self._sure for h in self.feed.state.first.variables.values()),
            "openings": [[number, one] for number, one in self.feed.openings.items()],
            "files": self.files.snapshot(),
        }

    def _count_iterators(self, found: Objects) -> None:
        """Each new iterator of a shuffled dataset, such as the validation's, moves its order on."""
        for path, dataset in found.datasets.items():
            if (count := self.iterators[id(dataset)]) and dataset is not self.arguments["x"]:
                self.progress.iterators[path] = [count, count - self._iterators_before[id(dataset)]]

    def _counters(self, named: Mapping[int, tuple[str, tf.Tensor]]) -> Iterator[dict[str, Any]]:
        """How far the `tf.random` operations of each function have come."""
        own = {(one["graph"], one["variable"]): one["values"] for one in self.progress.counters}
        for call in self._random.values():
            for name in itertools.islice((named[id(h)][0] for h in call.read if id(h) in named), 1):
                own[call.graph, name] = [copies.read(h).numpy().tolist() for h in call.counters]
        return ({"graph": g, "variable": v, "values": x} for (g, v), x in own.items())


def learning_rate(model: Any) -> float | None:
    rate = getattr(getattr(model, "optimizer", None), "learning_rate", None)
    if callable(rate):  # The older optimizers of tf_keras give the schedule itself.
        rate = rate(model.optimizer.iterations) if hasattr(rate, "get_config") else rate()
    return None if rate is None else float(rate)


def shapes_of(batch: Any) -> list[Any]:
    """Enough to make a blank batch that is traced alike. A sparse tensor's shape is a value."""
    return [
        {"values": x.numpy().tolist()}
        if x.dtype == tf.int64 and x.shape.rank == 1 and x.shape[0] <= 4
        else x.shape.as_list()
        for x in digests.tensors(batch)
    ]


def _is_small(handle: tf.Tensor) -> bool:
    spec = runtime.variable_spec(handle)
    size = spec and spec.shape.num_elements()
    return spec is not None and size is not None and size * spec.dtype.size <= _SMALL_BYTES
