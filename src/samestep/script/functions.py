"""One trace of a `tf.function` of the script or of Keras, as the engine runs it."""

import contextlib
import dataclasses
import secrets
import zlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from samestep import callers
from samestep.compat import checking, scripts
from samestep.errors import InputError, SamestepError
from samestep.graph import nodes, operations
from samestep.graph.nodes import CannotSplit
from samestep.graph.reading import Concrete
from samestep.partition.placement import Placement
from samestep.runs import environment
from samestep.runtime import copies, shards, spread, tuning
from samestep.runtime.checking import reports, whole
from samestep.runtime.room import Room
from samestep.runtime.spread import Program, Repeat, Spread
from samestep.script import batches, checks
from samestep.script.accounts import Account
from samestep.script.session import Session

_KINDS: dict[str | None, str] = {"test": "evaluation", "predict": "prediction"}
_CHANGE_IT = "Change that part of the step to spread it."
_SPLIT_ROWS = (
    "Make the step's batch an argument of the tf.function, with its rows on the first axis."
)


class Prepared(NamedTuple):
    """How a function runs for arguments of some sizes."""

    program: Program | None  # None if TensorFlow is to run the function as it is.
    rows: int
    is_spread: bool  # Whether most of its arithmetic is split.


class Function:
    """One trace of a function that runs a model."""

    def __init__(
        self,
        session: Session,
        concrete: Concrete,
        graph: nodes.Function | Exception,
        roles: list[str],
        *,
        trains: bool,
        kind: str | None,
    ) -> None:
        """`roles` are the arguments', as `batches.roles_of` gives them.

        `kind` is that of Keras's step, if it is one: "train", "test" or "predict".
        """
        self._session, self.concrete, self.trains = session, concrete, trains
        placement = session.placement
        if not trains and kind != "test":  # The other workers may not call it.
            placement = dataclasses.replace(
                placement, mesh=placement.mesh.first(len(placement.mesh.devices))
            )
        # The seed serves only a script that has set none, and so is not to be repeated.
        seed = secrets.randbits(63)
        self.engine = Spread(concrete, placement, tuning.choose(placement), seed, graph)
        self._room, self._prepared_for = Room(self.engine, session.budget), placement
        self._roles = roles
        # Hears whether a call was spread.
        self.on_call: Callable[[bool], None] = lambda is_spread: session.count(
            trains=trains, spread=is_spread
        )
        self.captured: list[tf.Tensor] = concrete.captured_inputs
        self.is_rewritten = True
        self._prepared: dict[tuple[tuple[int, ...], ...], Prepared] = {}
        self._axis: int | None = 0  # Of the arguments, along which the batch lies.
        self._axis_is_sure = kind is not None
        self._is_to_be_checked = session.verifies
        self.for_any_rows: Callable[[], Concrete] | None = None  # Traces the same step again.
        self._kind = kind
        self.account = Account("training" if trains else _KINDS.get(kind, "other"), callers.place())
        if not session.verifies:
            self.account.check_reason = "the check is turned off"

    @classmethod
    def of(
        cls, session: Session, concrete: Concrete, arguments: list[tf.Tensor], kind: str | None
    ) -> "Function | None":
        """None for a function that only initializes, saves, preprocesses or applies gradients."""
        handles = [
            x for x in (*arguments, *concrete.captured_inputs) if spread.describe(x).variable
        ]
        if not handles or any(x.dtype in (tf.resource, tf.variant) for x in concrete.outputs):
            return None
        graph = spread.try_to_read(concrete)
        if isinstance(graph, Exception):
            found = [
                (op.name, operations.TABLE.get(op.type)) for op in concrete.graph.get_operations()
            ]
        else:
            found = [(node.name, node.operation) for node in graph.walk()]
            if not any(node.operation.effect == "reads" for node in graph.walk()):
                return None  # It reads no weights. An orthogonal initializer is costly, too.
        trains = any(nodes.names_a_gradient(name) for name, _ in found)
        costly = any(operation and operation.cost for _, operation in found)
        if not (trains or costly or (kind and any(x.shape.rank for x in arguments))):
            return None
        trains = kind == "train" or (trains and kind is None)
        return cls(
            session,
            concrete,
            graph,
            batches.roles_of(concrete, len(arguments)),
            trains=trains,
            kind=kind,
        )

    def __call__(
        self, arguments: list[tf.Tensor], captured: list[tf.Tensor]
    ) -> list[tf.Tensor] | None:
        """The flat outputs, or None if TensorFlow is to run the function as it is."""
        is_new, inputs = self._key(arguments) not in self._prepared, [*arguments, *captured]
        prepared = self.prepared(arguments, captured)
        if self.engine.placement.mesh.workers.count > 1:
            self.require_same_batch(arguments)
        if not self.account.calls:
            self._session.accounts.append(self.account)
        self.account.calls += 1

        def run(program: Program | None) -> list[tf.Tensor] | None:
            if program and self._is_to_be_checked:
                return self._first_call(program, prepared.rows, inputs)
            with self._session.timing(self.trains, is_new):
                return program(inputs, prepared.rows) if program else None

        def in_this_layout() -> Program | None:
            is_current = placement is self.engine.placement
            return (prepared if is_current else self.prepared(arguments, captured)).program

        placement = self.engine.placement
        try:
            return self._room.call(in_this_layout, run, inputs, prepared.rows)
        finally:
            self.on_call(prepared.is_spread and self.is_rewritten)

    def repeat(self, arguments: list[tf.Tensor]) -> Repeat | None:
        """The call that has just been made, if it may run while Python goes on."""
        program, rows, is_spread = self.prepared(arguments, self.captured)
        if (
            program is None
            or program.workers.count > 1  # They compare each batch first.
            or self._session.is_profiled
            or not self.engine.operations.isdisjoint(whole.TELLING)
            or any(operations.of(op).effect == "python" for op in self.engine.operations)
            or any(operations.of(op).role == "iterator" for op in self.engine.operations)
            or any(copies.of(tensor).volatile for tensor in self.captured)
        ):
            return None
        own = program.repeat([*arguments, *self.captured], rows, len(arguments))

        def call(batch: list[tf.Tensor]) -> list[tf.Tensor]:
            outputs = own.call(batch)
            self.account.calls += 1
            self.on_call(is_spread)
            return outputs

        return own._replace(call=call)

    def split(self, engine: Spread, inputs: list[tf.Tensor]) -> list[tf.Tensor]:
        """Call it through this engine, which is its own or one of the check's."""
        count = len(self._roles)
        hows, rows = batches.describe(inputs[:count], self._roles, self._axis)
        hows, rows = (
            hows + tuple(map(spread.describe, inputs[count:])),
            rows or engine.placement.count,
        )
        try:
            program = engine.program(hows, rows)
        except CannotSplit:
            program = engine.program(hows, rows, on_one_device=True)
        return program(inputs, rows)

    def _first_call(
        self, program: Program, rows: int, inputs: list[tf.Tensor]
    ) -> list[tf.Tensor] | None:
        twin, fits = (
            self.for_any_rows and self._twin,
            self._room.may_run_whole(program, inputs, rows),
        )
        verdict, call = checks.check(self, program, rows, inputs, twin, may_run_whole=fits)
        self._is_to_be_checked = False
        self.account.check, self.account.check_reason = verdict.kind, verdict.reason
        inputs = call.inputs() if call else inputs
        if verdict.kind == "different":
            versions = environment.arithmetic(on_gpus=program.placement.mesh.on_gpus)
            self._session.warn_once(reports.warning(verdict, program, versions), verdict.operation)
            self.account.run_whole("its split step was wrong")
            self.is_rewritten, self._prepared = False, {}
            return checking.call_as_it_is(self.concrete, inputs)
        if verdict.kind == "not checked" and self.trains:
            text = f"{self.account.line}: this step was not checked, because {verdict.reason}."
            self._session.say_once(text, text)
        return call.outputs if call and call.outputs is not None else program(inputs, rows)

    def _twin(self) -> "Function":
        assert self.for_any_rows
        concrete = self.for_any_rows()
        graph, roles = spread.try_to_read(concrete), self._roles
        twin = Function(self._session, concrete, graph, roles, trains=self.trains, kind=self._kind)
        twin.engine.placement = self.engine.placement
        return twin

    def prepared(self, arguments: list[tf.Tensor], captured: list[tf.Tensor]) -> Prepared:
        """It is compiled, and any warning is given, when such arguments first come."""
        if self._prepared_for is not self.engine.placement:
            self._prepared_for, self._prepared, self.account.batch = self.engine.placement, {}, None
        if (key := self._key(arguments)) not in self._prepared or "shape" in self._roles:
            prepared = self._prepare(arguments, captured)
            self._prepared[key := self._key(arguments)] = prepared
        return self._prepared[key]

    def _key(self, arguments: list[tf.Tensor]) -> tuple[tuple[int, ...], ...]:
        return tuple(scripts.shape_and_type(x)[0][: 1 + (self._axis or 0)] for x in arguments)

    def require_same_batch(self, arguments: Sequence[tf.Tensor]) -> None:
        workers = self.engine.placement.mesh.workers
        checksums = workers.gather_numbers([checksum(arguments)])[:, 0]
        if differing := np.flatnonzero(checksums != checksums[0]).tolist():
            raise InputError(
                f"The script gives {workers.name(differing[0])} another batch than the chief. "
                "Every worker must read the same batches, of which samestep gives each its rows. "
                "Do not shard the data, and seed what shuffles it, such as NumPy's `default_rng`."
            )

    def _prepare(self, arguments: list[tf.Tensor], captured: list[tf.Tensor]) -> Prepared:
        session, placement, first = self._session, self.engine.placement, not self._prepared
        if not self.is_rewritten:
            return Prepared(None, 0, False)
        if first and self.trains:
            shards.note_optimizers(session.optimizers)
        if first and placement.mesh.workers.count > 1:
            self._require_same_variables([*arguments, *captured])
        try:
            prepared = self._spread_or_whole(arguments, captured)
            assert prepared.program
            with contextlib.suppress(Exception):  # The step does not depend on its description.
                self.account.describe(prepared.program, prepared.rows, [*arguments, *captured])
            return prepared
        except SamestepError:
            raise
        except CannotSplit as error:
            self._warn(reason := str(error), _CHANGE_IT, error.operation)
        except Exception as error:  # The script is valid without samestep, so it must go on.
            reason = f"samestep failed to rewrite its graph ({error!r})"
            self._warn(reason, "Please report that.")
        self.account.run_whole(reason)
        self.account.check_reason = "it is the script's own function that runs"
        self.is_rewritten = False
        return Prepared(None, 0, False)

    def _spread_or_whole(self, arguments: list[tf.Tensor], captured: list[tf.Tensor]) -> Prepared:
        def compiled(axis: int | None, *, on_one_device: bool = False) -> tuple[Program, int]:
            inputs, found = batches.describe(arguments, self._roles, axis)
            inputs += tuple(map(spread.describe, captured))
            rows = found or self.engine.placement.count
            return self.engine.program(inputs, rows, on_one_device=on_one_device), rows

        try:
            if not self._axis_is_sure and self.engine.placement.count > 1:
                self._axis, self._axis_is_sure = self._batch_axis(compiled, arguments), True
            program, rows = compiled(self._axis)
        except CannotSplit as error:
            program, rows = compiled(self._axis, on_one_device=True)
            self._warn(str(error), _CHANGE_IT, error.operation)
            return Prepared(program, rows, False)
        return Prepared(program, rows, self._judge(program, rows))

    def _batch_axis(
        self, compiled: Callable[[int], tuple[Program, int]], arguments: list[tf.Tensor]
    ) -> int | None:
        """The first axis, unless the plan shows that the second is better, or neither a batch."""
        slices, (program, rows) = self.engine.placement.count, compiled(0)
        merit = batches.merit(program, rows, slices)
        # A few images are a small batch, and another plan for them would take long to no end.
        few_images = self.engine.convolves and rows < slices and (merit[1] or rows == 1)
        doubtful = (merit[0] < 0.9 or not merit[1]) and not few_images
        if doubtful and batches.describe(arguments, self._roles, 1)[1]:
            with contextlib.suppress(CannotSplit):
                other = batches.merit(*compiled(1), slices)
                if other > merit and other[1]:
                    return 1
        return None if batches.holds_features(program.plan) else 0

    def _judge(self, program: Program, rows: int) -> bool:
        """Whether the function counts as spread. The user is told how, or why not."""
        used, estimate = program.placement, program.plan.estimate(rows)
        if self.engine.placement.mesh.size == 1:
            return True
        if estimate.split > 0.5:
            has_batch = any(one.batch_axis is not None or one.extra_rows for one in program.inputs)
            if self.trains and has_batch and used.mesh.size > 1:
                self._session.say_once("split", _how_it_is_split(used, rows))
            return True
        if used.count == 1:
            # An epoch's last batch may have one row, and be traced anew.
            same_line = (one for one in self._session.accounts if one.line == self.account.line)
            if not self._prepared and not any(one.split for one in same_line):
                self._warn("its batch has one row", "Give it larger batches.")
        elif gathers := estimate.gathers:
            reason = f"{gathers[0].cause}, and what follows cannot be split"
            self._warn(reason, _SPLIT_ROWS, gathers[0].node.source)
        else:
            self._warn("no batch was found in it", _SPLIT_ROWS)
        return False

    def _warn(self, reason: str, way_out: str, operation: tf.Operation | None = None) -> None:
        if self.trains:
            self._session.warn_of_one_device(reason, way_out, operation)

    def _require_same_variables(self, tensors: list[tf.Tensor]) -> None:
        workers = self.engine.placement.mesh.workers
        variables = [x for x in tensors if spread.describe(x).variable]
        values = [copies.read(x) for x in variables if not shards.spans_workers(x)]
        checksums = workers.gather_numbers([checksum(values)])[:, 0]
        if differing := np.flatnonzero(checksums != checksums[0]).tolist():
            raise InputError(
                f"The script gives {workers.name(differing[0])} other weights than the chief. Load "
                "the same files on every worker, and give each the same seeds."
            )


def checksum(tensors: Any) -> int:
    total = 0
    for tensor in tf.nest.flatten(tensors, expand_composites=True):
        if tf.is_tensor(tensor) and tensor.dtype not in (tf.resource, tf.variant):
            array = np.asarray(tensor)
            total = zlib.crc32(
                repr(array.tolist()).encode() if array.dtype.kind in "OS" else array.tobytes(),
                total,
            )
    return total


def _how_it_is_split(placement: Placement, rows: int) -> str:
    shares = placement.rows_of_each_replica(rows)
    listed = (
        " + ".join(map(str, shares)) if len(set(shares)) > 1 else f"{len(shares)} x {shares[0]}"
    )
    return f"the script's batch of {rows} rows is the global batch. The devices get {listed} rows."
