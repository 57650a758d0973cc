"""The engine's front: a function traced for one device, called on all of them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from samestep.cluster.workers import Workers
from samestep.compat import runtime
from samestep.graph import reading
from samestep.graph.nodes import CannotSplit, Function, Node, Value
from samestep.graph.pruning import prune
from samestep.graph.verifying import verify
from samestep.graph.writing import Executable
from samestep.partition import rewrite, sharding
from samestep.partition.placement import Placement
from samestep.partition.plan.memory import Memory
from samestep.partition.plan.plan import Plan
from samestep.partition.rewrite import Input
from samestep.partition.sharding import Sharded
from samestep.passes import (
    batch_norm_kernels,
    embeddings,
    host_calls,
    inner_batches,
    markers,
    pinned,
    recomputing,
    repeats,
    stateless,
)
from samestep.passes.kept_kernels import KeptKernel
from samestep.runtime import copies, shards, tuning
from samestep.runtime.tuning import Tuning


class Spread:
    """Gives what the function gives on one device, and changes its variables as it would.

    `seed` stands in for the seeds that `tf.random` operations in it lack. `graph` is the result of
    `try_to_read`, if the caller has that. A function that cannot be read fails in `program`.
    """

    def __init__(
        self,
        concrete: reading.Concrete,
        placement: Placement,
        choices: Tuning,
        seed: int = 0,
        graph: Function | Exception | None = None,
    ) -> None:
        self.placement, self.tuning = placement, choices
        self._concrete = concrete  # Also keeps alive the functions that its graph names.
        self.seed = seed
        self._programs: dict[_Key, Program] = {}
        self._refusals: dict[_Key, CannotSplit] = {}
        self._kernels: dict[int, KeptKernel] = {}
        graph = graph or try_to_read(concrete)
        self._unused: Function | Exception | None = graph  # Compiling uses a graph up.
        if isinstance(graph, Exception):
            graph = Function([Value(tensor.dtype) for tensor in concrete.graph.inputs])
            self.written = [i for i, one in enumerate(graph.inputs) if one.dtype == tf.resource]
        else:
            self.written = _written_inputs(graph)
        self._shapes = [value.shape for value in graph.inputs]
        self.operations = {node.op for node in graph.walk()}
        tables = (runtime.variable_spec(x) is None for x in concrete.captured_inputs)
        captured = dict(enumerate(tables, len(graph.inputs) - len(concrete.captured_inputs)))
        self.writes_tables = any(map(captured.get, self.written))  # Or other resources.
        self.normalizes = any(markers.normalizes(node) for node in graph.walk())
        self.convolves = any(node.operation.convolves for node in graph.walk())
        # How far each `tf.random` operation has come in its stream of numbers.
        self.counters = [tf.Variable(0, False, dtype=tf.int64) for _ in stateless.samplers(graph)]
        # A convolution on one row needs a graph of its own, which is for one batch size.
        self._least_rows = 2 if self.convolves and not placement.mesh.on_gpus else 1

    def program(
        self, inputs: tuple[Input, ...], rows: int, *, on_one_device: bool = False
    ) -> "Program":
        """For a batch of `rows`, with the arguments and captured tensors passed as `inputs` say."""
        placement = self.placement.for_rows(1 if on_one_device else rows)
        fixed = rows < self._least_rows * placement.count or any(
            given.batch_axis is not None and shape and shape[given.batch_axis]
            for shape, given in zip(self._shapes, inputs, strict=True)
        )
        key = _Key(inputs, placement, rows if fixed else None)
        if key in self._refusals:
            raise self._refusals[key].with_traceback(None)
        if key not in self._programs:
            try:
                with tuning.no_garbage_collection():
                    self._programs[key] = self._compile(*key)
            except CannotSplit as error:
                self._refusals[key] = error
                raise
        return self._programs[key]

    def _compile(
        self, inputs: tuple[Input, ...], placement: Placement, rows: int | None
    ) -> "Program":
        graph, self._unused = self._unused or try_to_read(self._concrete), None
        if isinstance(graph, Exception):
            raise graph
        calls_python = any(node.operation.effect == "python" for node in graph.walk())
        if calls_python and len(placement.mesh.devices) > 1:
            host_calls.rewrite(graph, copies.refresher())
        stateless.rewrite(graph, self.seed, self._kernels)
        recomputing.rewrite(graph)
        prune(graph)
        size = sum(1 for _ in graph.walk())
        inputs += (Input(variable=tf.TensorSpec([], tf.int64)),) * len(self.counters)
        given = dict(zip(graph.inputs, inputs, strict=True))
        everything = placement.shards == "weights" and not calls_python
        state = {
            value: how.variable
            for value, how in given.items()
            if how.variable and how.may_be_sharded and placement.shards != "nothing"
            if everything or how.of_an_optimizer
        }
        sharded = sharding.choose(graph, state, placement, self.tuning.sparse_bytes)
        for value in sharded.variables & given.keys():
            given[value] = dataclasses.replace(given[value], pinned=False)
        inputs = tuple(given.values())
        if placement.count > 1:
            self._prepare_to_split(graph, given, placement, sharded)
        pinned.mark(graph, {v for v, how in given.items() if how.pinned}, placement.mesh.host)
        verify(graph, "after the passes")
        written = [i for i in _written_inputs(graph) if inputs[i].variable]
        plan = rewrite.plan(graph, inputs, placement, rows=rows, sharded=sharded)
        xla = functools.partial(_compiled_by_xla, self.tuning, placement.mesh.on_gpus)
        lowered = rewrite.lower(plan, inputs, bucket_bytes=self.tuning.bucket_bytes, xla=xla)
        config = tuning.graph_settings(optimize=size <= self.tuning.grappler_up_to)
        return Program(
            Executable(lowered, config),
            plan,
            lowered,
            inputs,
            written,
            {i for i, value in enumerate(graph.inputs) if value in sharded.variables},
            [counter.handle for counter in self.counters],
            self.placement.mesh.workers,
            calls_python,
        )

    def _prepare_to_split(
        self, graph: Function, given: dict[Value, Input], placement: Placement, sharded: Sharded
    ) -> None:
        batch_norm_kernels.rewrite(
            graph, slices=placement.count, groups=placement.groups, on_gpus=placement.mesh.on_gpus
        )
        shapes = {
            v: how.variable.shape for v, how in given.items() if how.variable and not how.pinned
        }
        embeddings.rewrite(graph, shapes, self.tuning.sparse_bytes, sharded.tables)
        repeats.rewrite(graph)
        inner_batches.rewrite(graph, placement.count)


class _Key(NamedTuple):
    inputs: tuple[Input, ...]
    placement: Placement
    rows: int | None


class Collective(NamedTuple):
    op: str
    bytes: float  # That each replica gives. Infinite if only the running graph knows.


class Repeat(NamedTuple):
    """A program's call for each new batch, while nothing else uses its variables."""

    call: Callable[[list[tf.Tensor]], list[tf.Tensor]]
    guard: Callable[[], contextlib.AbstractContextManager[None]]  # Around whatever waits for it.


def try_to_read(concrete: reading.Concrete) -> Function | Exception:
    try:
        verify(graph := reading.read(concrete), "after reading")
    except Exception as error:  # The function is valid without samestep, and can run as it is.
        return error
    return graph


@dataclass
class Program:
    executable: Executable
    plan: Plan
    lowered: Function  # The graph of all of this worker's devices.
    inputs: tuple[Input, ...]
    written: list[int]  # The inputs that are variables which it changes.
    sharded: set[int]  # The inputs that are variables of which each replica has a piece.
    counters: list[tf.Tensor]
    workers: Workers  # All that call it. For a batch of few rows, each runs it by itself.
    calls_python: bool

    def __post_init__(self) -> None:
        self.placement = self.plan.placement
        self._others = self.placement.mesh.devices[1:]
        self._current = frozenset(self._others)
        self._bounds = functools.lru_cache(maxsize=256)(self._bounds_tensor)
        self.memory = functools.lru_cache(maxsize=2)(self._memory)
        if self._others:
            copies.watch_for_changes()

    @property
    def collectives(self) -> list[Collective]:
        """Those that each device takes part in. One in a loop or a branch is listed once."""
        return [
            Collective(node.op, node.tag)
            for node in self.lowered.walk()
            if isinstance(node.tag, int | float) and node.device == self.placement.mesh.devices[0]
        ]

    @functools.cached_property
    def variable_bytes(self) -> float:
        """On each device."""
        return sum(
            (how.variable.shape.num_elements() or 0)
            * how.variable.dtype.size
            / (self.placement.mesh.size if i in self.sharded else 1)
            for i, how in enumerate(self.inputs)
            if how.variable and not how.pinned
        )

    def __call__(self, given: Sequence[tf.Tensor | list[tf.Tensor]], rows: int) -> list[tf.Tensor]:
        """An input that comes in slices is a list of tensors."""
        given, mesh = [*given, *self.counters], self.placement.mesh
        if mesh.on_gpus and mesh.workers.count < self.workers.count and not self.placement.virtual:
            with copies.following_the_chief(self.workers, [given[i] for i in self.written]):
                return self._run(given, rows)
        return self._run(given, rows)

    def repeat(self, given: Sequence[tf.Tensor], rows: int, arguments: int) -> Repeat:
        """The call with this input, for other values of its first `arguments` tensors."""
        given = [*given, *self.counters]
        bounds, *flat = self._flat(given, rows)
        rest = flat[arguments:]
        return Repeat(
            lambda batch: self.executable([bounds, *batch, *rest]),
            functools.partial(self._guard, given),
        )

    def _run(self, given: Sequence[tf.Tensor | list[tf.Tensor]], rows: int) -> list[tf.Tensor]:
        flat = self._flat(given, rows)
        noting = copies.noting_changes() if self.calls_python else contextlib.nullcontext()
        with self._guard(given), noting:
            outputs = self.executable(flat)
        for i in self.written:  # Copies on any other devices are out of date.
            copies.of(given[i]).current &= self._current
        return outputs

    def _flat(self, given: Sequence[tf.Tensor | list[tf.Tensor]], rows: int) -> list[tf.Tensor]:
        flat, needed = [self._bounds(rows)], self._current
        for i, (tensor, how) in enumerate(zip(given, self.inputs, strict=True)):
            if i in self.sharded:
                flat += shards.handles(tensor, self.placement.mesh)
                continue
            if how.variable is not None:
                shards.join(tensor)
            if how.variable is not None and needed and not how.pinned:
                flat += copies.of(tensor).handles(tensor, self._others, needed)
            else:
                flat += tensor if how.in_slices else [tensor]
        return flat

    @contextlib.contextmanager
    def _guard(self, given: Sequence[tf.Tensor | list[tf.Tensor]]) -> Iterator[None]:
        try:
            with self.placement.mesh.meeting():
                yield
        except BaseException as error:
            for i in self.written:
                copies.of(given[i]).current = frozenset()
            if isinstance(error, tf.errors.OpError):
                self.executable.explain(error)
            raise

    def _memory(self, rows: int, shapes: Sequence[Sequence[int | None]], parts: int) -> Memory:
        placement = dataclasses.replace(self.placement, parts=parts)
        return Memory(dataclasses.replace(self.plan, placement=placement), rows, shapes)

    def _bounds_tensor(self, rows: int) -> tf.Tensor:
        with tf.device(self.placement.mesh.host):
            return tf.constant(self.placement.bounds(rows), tf.int32)


def describe(tensor: tf.Tensor) -> Input:
    """For an input that is not part of the batch."""
    spec = runtime.variable_spec(tensor)
    is_pinned = bool(spec and spec.dtype.is_floating and _is_pinned(tensor))
    return Input(
        variable=spec,
        pinned=is_pinned,
        of_an_optimizer=shards.is_of_an_optimizer(tensor),
        may_be_sharded=not is_pinned or shards.was_made_on_the_host(tensor),
    )


def _is_pinned(handle: tf.Tensor) -> bool:
    return "CPU" in handle.device and bool(tf.config.get_visible_devices("GPU"))


def _written_inputs(graph: Function) -> list[int]:
    written = graph.written()
    return [i for i, value in enumerate(graph.inputs) if value in written]


def _compiled_by_xla(choices: Tuning, on_gpus: bool, node: Node) -> bool:
    if choices.xla == "never" or not (node.xla or choices.xla == "always"):
        return False
    if node.operation.sized_by_data:
        return False
    return on_gpus or not node.operation.convolves  # On a CPU, oneDNN's convolutions beat XLA's.
