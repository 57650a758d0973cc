"""One trace of a `tf.function` of the script or of Keras, as the engine runs it."""

import dataclasses
import secrets
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.compat import scripts
from samestep.errors import InputError, SamestepError
from samestep.partition.facts import CannotSplit
from samestep.partition.rewrite import COSTLY
from samestep.runtime import copies, shards, spread, tuning
from samestep.runtime.spread import Program, Spread
from samestep.script import batches
from samestep.script.session import Session

_SPLIT_ROWS = (
    "Make the step's batch an argument of the tf.function, with its rows on the first axis."
)


class Function:
    """One trace of a function that runs a model."""

    def __init__(
        self, session: Session, concrete: Any, count: int, *, trains: bool, everywhere: bool
    ) -> None:
        """Unless all workers are sure to call it (`everywhere`), each runs it by itself."""
        self._session, self.concrete, self.trains = session, concrete, trains
        placement = session.placement
        if not everywhere:
            placement = dataclasses.replace(
                placement, mesh=placement.mesh.first(len(placement.mesh.devices))
            )
        # The seed serves only a script that has set none, and so is not to be repeated.
        self.engine = Spread(concrete, placement, tuning.choose(placement), secrets.randbits(63))
        self._roles = batches.roles_of(concrete, count)
        self.captured: list[tf.Tensor] = concrete.captured_inputs
        self.is_rewritten = True
        self._programs: dict[Any, tuple[Program | None, int, bool]] = {}

    @classmethod
    def of(
        cls, session: Session, concrete: Any, arguments: list[tf.Tensor], kind: str | None
    ) -> "Function | None":
        """None for a function that only saves, preprocesses, resets or applies gradients."""
        handles = [
            x for x in (*arguments, *concrete.captured_inputs) if spread.describe(x).variable
        ]
        if not handles or any(x.dtype in (tf.resource, tf.variant) for x in concrete.outputs):
            return None
        graph = concrete.graph.as_graph_def()
        nodes = [
            *graph.node,
            *(node for inner in graph.library.function for node in inner.node_def),
        ]
        trains = any(
            node.name.startswith(("gradient_tape", "gradients/")) or "/gradient_tape/" in node.name
            for node in nodes
        )
        if not (
            trains
            or any(node.op.startswith(COSTLY) for node in nodes)
            or (kind and any(x.shape.rank for x in arguments))
        ):
            return None
        trains = kind == "train" or (trains and kind is None)
        return cls(
            session, concrete, len(arguments), trains=trains, everywhere=trains or kind == "test"
        )

    @property
    def handles(self) -> list[tf.Tensor]:
        """Of the variables that it changes."""
        captured, first = self.captured, len(self._roles)
        written = [captured[i - first] for i in self.engine.written if i >= first]
        own = [handle for handle in written if spread.describe(handle).variable]
        return [*own, *(counter.handle for counter in self.engine.counters)]

    def __call__(
        self, arguments: list[tf.Tensor], captured: list[tf.Tensor]
    ) -> list[tf.Tensor] | None:
        """The flat outputs, or None if TensorFlow is to run the function as it is."""
        key = tuple(scripts.shape_and_type(x)[0][:1] for x in arguments)
        if key not in self._programs or "shape" in self._roles:
            self._programs[key] = self._prepare(arguments, captured)
        program, rows, is_spread = self._programs[key]
        self._session.count(trains=self.trains, spread=is_spread)
        if self.engine.placement.mesh.workers.count > 1:
            self.require_same_batch(arguments)
        try:
            return program([*arguments, *captured], rows) if program else None
        except tf.errors.ResourceExhaustedError as error:
            assert program
            error.add_note(spread.out_of_memory(error, program.placement, rows, script=True))
            raise

    def require_same_batch(self, arguments: Sequence[tf.Tensor]) -> None:
        workers = self.engine.placement.mesh.workers
        checksums = workers.gather_numbers([checksum(arguments)])[:, 0]
        if differing := np.flatnonzero(checksums != checksums[0]).tolist():
            raise InputError(
                f"The script gives {workers.name(differing[0])} another batch than the chief. "
                "Every worker must read the same batches, of which samestep gives each its rows. "
                "Do not shard the data, and seed what shuffles it, such as NumPy's `default_rng`."
            )

    def _prepare(
        self, arguments: list[tf.Tensor], captured: list[tf.Tensor]
    ) -> tuple[Program | None, int, bool]:
        session, placement, first = self._session, self.engine.placement, not self._programs
        if first and self.trains and session.sharded_optimizers:
            shards.allow(session.sharded_optimizers)
        of_arguments, found = batches.describe(arguments, self._roles)
        inputs, rows = (*of_arguments, *map(spread.describe, captured)), found or placement.count
        if first and placement.mesh.workers.count > 1:
            self._require_same_variables([*arguments, *captured])
        try:
            try:
                program = self.engine.program(inputs, rows)
            except CannotSplit as error:
                self._warn(
                    str(error), "Change that part of the step to spread it.", error.operation
                )
                return self.engine.program(inputs, rows, on_one_device=True), rows, False
        except SamestepError:
            raise
        except Exception as error:  # The script is valid without samestep, so it must go on.
            self._warn(f"samestep failed to rewrite its graph ({error!r})", "Please report that.")
            self.is_rewritten = False
            return None, rows, False

        used, rewritten = program.placement, program.rewritten
        is_spread = placement.count == 1 or (used.count > 1 and rewritten.is_split)
        if used.count == 1 and not is_spread:
            if first:
                self._warn("its batch has one row", "Give it larger batches.")
        elif not is_spread and (node := rewritten.first_gather) is not None:
            self._warn(
                f"{node.op} needs all rows at once, and what follows cannot be split",
                _SPLIT_ROWS,
                node.source,
            )
        elif not is_spread:
            self._warn("no batch was found in it", _SPLIT_ROWS)
        elif self.trains and found and used.mesh.size > 1:
            session.say_once("split", _how_it_is_split(used, rows))
        return program, rows, is_spread

    def _warn(self, reason: str, way_out: str, operation: Any = None) -> None:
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


def _how_it_is_split(placement: Any, rows: int) -> str:
    bounds, shares = placement.bounds(rows), [0] * placement.mesh.size
    for number in range(placement.count):
        shares[placement.replica_of(number)] += bounds[number + 1] - bounds[number]
    listed = (
        " + ".join(map(str, shares)) if len(set(shares)) > 1 else f"{len(shares)} x {shares[0]}"
    )
    return f"the script's batch of {rows} rows is the global batch. The devices get {listed} rows."
