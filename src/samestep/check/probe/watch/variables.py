"""Keeps track of every variable: where it was made, what it is for, and how it started."""

import copy
import math
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.check.evidence import Place, Variable
from samestep.check.probe import hooks, places, state
from samestep.compat import probe_ops


@dataclass(eq=False)
class Var:
    """One buffer. Each replica's copy of a mirrored variable is a Var, and all share one `fact`."""

    source: Any
    fact: Variable
    born: int
    index: int = -1
    primary: bool = True
    restored: bool = False
    wrapper: Any = None  # the Keras 3 variable
    layer: Any = None
    regularizer: Any = None
    initial: set[int] = field(default_factory=set)
    session: Any = None  # TF1: the session that last held a value for it
    last: Any = None  # TF1: that value, once the session is closed

    @property
    def floating(self) -> bool:
        return "float" in self.fact.dtype

    @property
    def trainable(self) -> bool:
        if self.wrapper is not None:
            return bool(self.wrapper.trainable)
        return self.fact.trainable and (self.layer is None or self.layer.trainable)

    @property
    def weight(self) -> bool:
        """Whether it is a parameter of a model, frozen or not."""
        shaped = self.fact.trainable or len(self.fact.shape) > 1
        return self.floating and self.fact.role == "model" and shaped

    def value(self) -> Any:
        """The current value as an array, or None if there is none."""
        handle = probe_ops.handle_of(self.source)
        try:
            if isinstance(handle, probe_ops.EagerTensor):
                return read(handle, self).numpy()
            if self.session is None:
                return self.last
            with state.unobserved():
                return self.session.run(self.source)
        except (tf.errors.OpError, RuntimeError):
            return None


everything: list[Var] = []
_by_handle: dict[int, Var] = {}
_undescribed: dict[int, tuple[Any, Any, Place | None, Any]] = {}
_wants_references = False


def digest(array: Any) -> int:
    array = np.asarray(array)
    if array.dtype == object:
        return zlib.crc32(repr(array.tolist()).encode())
    data: Any = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return zlib.crc32(data) << 32 | zlib.crc32(repr(array.shape).encode())


def read(handle: Any, var: Var) -> Any:
    dtype = tf.as_dtype(var.fact.dtype).as_datatype_enum
    return probe_ops.execute("ReadVariableOp", [handle], ("dtype", dtype), 1)[0]


def by_handle(handle: Any) -> Var | None:
    return _by_handle.get(id(handle))


def copies(variable: Any) -> list[Var]:
    """The Vars behind a TensorFlow or Keras variable; none for anything else."""
    if not isinstance(variable, tf.Variable):
        variable = variable.value if hasattr(type(variable), "regularizer") else None
    variable = probe_ops.unwrap_autocast(variable)
    parts = variable.values if isinstance(variable, tf.distribute.DistributedValues) else [variable]
    handles = [probe_ops.handle_of(part) for part in parts if is_resource(part)]
    return [var for handle in handles if (var := by_handle(handle))]


def is_resource(variable: Any) -> bool:
    return isinstance(variable, tf.Variable) and hasattr(type(variable), "handle")


def primaries() -> list[Var]:
    return [var for var in everything if var.primary]


def register(variable: Any, origin: places.Origin) -> None:
    handle = probe_ops.handle_of(variable)
    if id(handle) in _by_handle or variable.shape.rank is None or not variable.dtype.size:
        return
    shape = [size or 0 for size in variable.shape.as_list()]
    role: Any = next((tag for tag in ("metric", "optimizer") if tag in origin.tags), "model")
    dtype = variable.dtype.base_dtype
    fact = Variable(
        variable.name.removesuffix(":0"), shape, dtype.name, dtype.size, origin.place, role
    )
    fact.trainable = bool(variable.trainable) and role == "model"
    fact.device = "" if isinstance(handle, probe_ops.EagerTensor) else handle.device
    var = _by_handle[id(handle)] = Var(variable, fact, state.now(), len(state.evidence.variables))
    everything.append(var)
    state.evidence.variables.append(fact)
    if math.prod(shape) < 2**27 and (value := var.value()) is not None:
        var.initial.add(digest(value))


def register_graph(graph: Any) -> None:
    """Variables that came from a MetaGraph were never constructed."""
    for variable in graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES):
        if is_resource(variable) and not isinstance(variable, tf.distribute.DistributedValues):
            register(variable, places.Origin(places.here()))


def describe(variable: Any, layer: Any, made: Place | None, regularizer: Any) -> None:
    if not copies(variable):  # Keras 3 makes its value later, if it is only finding shapes now
        _undescribed[id(variable)] = variable, layer, made, regularizer
    for var in copies(variable):
        var.layer, var.fact.layer = layer, layer.name
        if var.primary and "/" not in var.fact.name:
            var.fact.name = f"{layer.name}/{var.fact.name}"
        if regularizer is not None:
            var.regularizer, var.fact.regularizer = regularizer, made or var.fact.place


def summarise() -> None:
    for var in primaries():
        # A regularizer that is set on a layer that is already built has no effect.
        of_layer = getattr(var.layer, var.fact.name.rpartition("/")[2] + "_regularizer", None)
        if given := [one for one in (var.regularizer, of_layer) if one]:
            is_off = all(_adds_nothing(regularizer, var) for regularizer in given)
            var.fact.regularizer = None if is_off else var.fact.regularizer or var.fact.place
        if var.initial and (value := var.value()) is not None:
            var.fact.changed |= digest(value) not in var.initial
            var.fact.identical_units = var.weight and _has_identical_units(value)


def _adds_nothing(regularizer: Any, var: Var) -> bool:
    """Whether a regularizer is switched off, as "l1l2" is, whose factors are 0 by default."""
    # Large weights of both signs, which a penalty with a threshold counts too.
    weights = np.resize(np.array([3, -5, 7], np.float32), var.fact.shape)
    try:
        with state.unobserved(), tf.init_scope():
            penalty = regularizer(tf.cast(weights, var.fact.dtype))
            return bool(np.all(tf.get_static_value(penalty) == 0))
    except Exception:  # It is the user's code, and may need a real variable.
        return False


def _has_identical_units(kernel: Any) -> bool:
    if kernel.ndim < 2 or kernel.shape[-1] < 2 or not kernel.any():
        return False
    # A matrix product may round its columns differently, so allow half of float32's digits.
    tolerance = math.sqrt(np.finfo("float32").eps) * float(np.abs(kernel).max())
    return bool(np.ptp(kernel.astype("float32"), axis=-1).max() <= tolerance)


@hooks.on("make variable")
def _on_variable(original: Any, variable: Any, *args: Any, **kwargs: Any) -> None:
    original(variable, *args, **kwargs)
    if not state.busy and not probe_ops.exporting():
        with state.measuring("not-updated"):
            register(variable, places.origin())


@hooks.on("mirror variable")
def _on_mirror(original: Any, variable: Any, *args: Any, **kwargs: Any) -> None:
    original(variable, *args, **kwargs)
    parts = copies(variable)
    for part in parts:
        part.fact.mirrored = True
    for part in parts[1:]:
        if part.primary and part.fact is state.evidence.variables[part.index]:
            part.primary, part.fact, part.index = False, parts[0].fact, parts[0].index
    if parts:  # the copies were the last to be registered
        del state.evidence.variables[max(var.index for var in everything) + 1 :]


@hooks.on("keras variable")
def _on_keras_variable(original: Any, variable: Any, value: Any) -> None:
    original(variable, value)
    for var in copies(variable):
        var.wrapper, var.fact.name = variable, variable.path
    if description := _undescribed.pop(id(variable), None):
        describe(*description)


@hooks.on("v1 control flow")
def _keep_structured_control_flow(original: Any) -> None:
    """TF1 code means the same with If and While ops, and can then be traced."""
    probe_ops.keep_structured_control_flow()


@hooks.on("ref variables")
def _keep_resource_variables(original: Any) -> None:
    global _wants_references
    _wants_references = True


@hooks.on("import graph")
def _keep_imports_apart(original: Any, graph_def: Any, *args: Any, **kwargs: Any) -> Any:
    """Unlike a reference variable, an imported resource would share storage with its namesake."""
    if _wants_references:
        graph_def = copy.deepcopy(graph_def)
        for node in graph_def.node:
            if node.op == "VarHandleOp":
                node.attr["shared_name"].s += b"/%d" % state.now()
    return original(graph_def, *args, **kwargs)
