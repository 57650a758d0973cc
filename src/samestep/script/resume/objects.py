"""Finding all that a callback or an input can reach: variables, plain values and code.

The walk follows attributes, items, closures, and the globals that the script's functions name. It
stops at the objects of other libraries.
"""

import collections
import contextlib
import functools
import inspect
import io
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from samestep import callers
from samestep.compat import models, pipelines, runtime
from samestep.script.resume import code, digests, values, variables

MISSING: Any = object()
_KERAS = ("keras.", "tf_keras.")
_ENTERED = (*_KERAS, "keras_hub.", "tensorflow.python.checkpoint.", "argparse.", "types.")
# Keras sets these itself in each `fit`.
_OF_KERAS = {"name", "built", "history", "params", "model", "_model", "stop_training"}
_OF_KERAS |= {"stop_evaluating", "stop_predicting", "validation_data"}
_DEEPEST = 24


@dataclass(frozen=True)
class Slot:
    """A place that holds a value: an attribute, an item, a global or a closure's cell."""

    owner: Any
    key: Any
    get: Callable[[], Any]  # MISSING, if it holds nothing.
    set: Callable[[Any], None]
    is_users: bool  # Then whatever it comes to hold matters, and not only plain values.

    @property
    def id(self) -> tuple[int, Any]:
        return id(self.owner), self.key


class Objects:
    """What was found, by paths that are the same when the script runs again."""

    def __init__(self, roots: Mapping[str, Any], leaving_out: Iterable[int] = ()) -> None:
        self.slots: dict[str, Slot] = {}
        self.digests: dict[str, str | None] = {}  # Of the slots; None if a value is not plain.
        self.variables: dict[str, tf.Tensor] = {}  # Their handles.
        self.datasets: dict[str, tf.data.Dataset] = {}
        self.code: list[tuple[code.Code, bool]] = []  # And whether it is the user's.
        self.facts: list[str] = []  # What cannot change: classes, constants, graphs.
        self.names: list[Any] = []  # Strings and arrays of them, which may name files.
        self.has_iterator = False  # Its position can be neither stored nor put back.
        self.calls_python = False  # From inside a graph.
        self.seen = set(leaving_out)
        self._owners: dict[str, Callable[[str], Slot]] = {}
        self._kept: list[Any] = []  # So that no id is used twice.
        for name, root in roots.items():
            self._constant(name, root)

    def slot(self, path: str) -> Slot | None:
        """Also for an attribute or a global that has not been set yet."""
        owner, _, key = path.rpartition("/")
        return self.slots.get(path) or (self._owners[owner](key) if owner in self._owners else None)

    def tallies(self) -> set[tuple[int, Any]]:
        """The slots that the code only adds to, so that they can change nothing else."""
        names = {name for one, _ in self.code for name in one.tallied}
        names -= {name for one, _ in self.code for name in one.read}
        return {slot.id for slot in self.slots.values() if slot.key in names}

    def _constant(self, path: str, value: Any) -> None:
        if (digest := values.digest(value)) is None:
            self._enter(path, value)
        else:
            self.facts.append(digest)
            self.names.append(value)

    def _add(self, path: str, slot: Slot) -> None:
        if path not in self.slots and (value := slot.get()) is not MISSING:
            self.slots[path], self.digests[path] = slot, values.digest(value)
            if self.digests[path] is None:
                self.has_iterator |= slot.is_users and _is_iterator(value)
                self._enter(path, value)
            else:
                self.names.append(value)

    def _add_all(self, path: str, make: Callable[[Any], Slot], keys: Iterable[Any]) -> None:
        self._owners[path] = make
        for key in list(keys):
            self._add(f"{path}/{key}", make(key))

    def _enter(self, path: str, value: Any) -> None:
        if isinstance(value, models.Variable | tf.Variable):
            value = getattr(models.storage(value), "handle", None)
        if id(value) in self.seen or path.count("/") > _DEEPEST:
            return
        self.seen.add(id(value))
        self._kept.append(value)
        try:
            self._look_inside(path, value)
        except Exception:  # Any attribute may be a property that raises. The object is then opaque.
            self.facts.append(f"{path} is opaque")

    def _look_inside(self, path: str, value: Any) -> None:
        if isinstance(value, tf.Tensor):
            if runtime.variable_spec(value) and not variables.of(value).is_ours:
                self.variables[path] = value
        elif generator := _generator(value):
            self._add(f"{path}/state", Slot(value, "state", *generator, is_users=False))
        elif isinstance(value, dict):
            self._add_all(path, functools.partial(_item, value, is_users=False), value)
        elif isinstance(value, list | tuple | collections.deque):
            for i, item in enumerate(value):
                self._constant(f"{path}/{i}", item)
        elif isinstance(value, tf.data.Dataset):
            self.datasets[path] = value
            self.facts.append(type(value).__name__)
            for name, setting in pipelines.settings(value).items():
                self._constant(f"{path}/{name}", setting)
        elif isinstance(value, tf.types.experimental.ConcreteFunction):
            self._concrete(path, value)
        elif isinstance(value, tf.RaggedTensor | tf.SparseTensor):
            self._constant(path, digests.tensors(value))
        elif hasattr(value, "to_numpy") and hasattr(value, "iloc"):
            self._constant(path, [np.asarray(value.to_numpy()), list(map(str, value.axes[-1]))])
        elif isinstance(value, types.FunctionType):
            self._function(path, value)
        elif isinstance(value, types.GeneratorType):
            if frame := value.gi_frame:
                self._code(value.gi_code, frame.f_globals)
                self._constant(path, list(frame.f_locals.values()))
        elif isinstance(value, type):
            self._class(value)
        elif (parts := _parts(value)) is not None:
            self._constant(path, parts)
        else:
            self._object(path, value)

    def _concrete(self, path: str, function: Any) -> None:
        self.facts.append(digests.of_function(function))
        for i, tensor in enumerate(function.captured_inputs):
            if runtime.variable_spec(tensor):
                self._enter(f"{path}/{i}", tensor)
            else:
                self.facts.append(digests.of_capture(function, tensor))
        for i, called in enumerate(python_functions(function)):
            self.calls_python = True
            self._enter(f"{path}/python {i}", called)

    def _function(self, path: str, function: types.FunctionType) -> None:
        if is_users := callers.is_users(function.__code__.co_filename):
            self._code(function.__code__, function.__globals__)
            self._constant(f"{path}/defaults", [function.__defaults__, function.__kwdefaults__])
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            if id(cell) not in self.seen:
                self.seen.add(id(cell))
                self._add(f"{path}/{name}", _cell(cell, name, is_users))

    def _code(self, own: types.CodeType, scope: dict[str, Any]) -> None:
        if callers.is_users(own.co_filename):
            self.code.append((read := code.read(own), True))
            make = functools.partial(_item, scope, is_users=True)
            self._add_all(f"module {scope.get('__name__')}", make, read.globals)

    def _class(self, kind: type) -> None:
        """A callback's methods say what it may do, whoever wrote them."""
        for base in kind.__mro__:
            if _is_users_class(base):
                path = f"class {base.__module__}.{base.__qualname__}"
                keys = [k for k in vars(base) if k[:2] != "__" or k in _SPECIAL]
                self._add_all(path, functools.partial(_class_attribute, base), keys)
            elif is_callback(base) and base.__name__ != "Callback":
                methods = [m for k, m in vars(base).items() if k not in ("__init__", "set_model")]
                self.code += [
                    (code.read(inspect.unwrap(m).__code__), False)
                    for m in methods
                    if isinstance(m, types.FunctionType)
                ]

    def _object(self, path: str, value: Any) -> None:
        kind = type(value)
        self.facts.append(kind.__name__)
        is_users, is_layer = _is_users_class(kind), hasattr(kind, "_flatten_layers")
        modules = [f"{base.__module__}." for base in kind.__mro__]
        if isinstance(value, types.ModuleType) or not hasattr(value, "__dict__"):
            return
        if not (is_users or isinstance(value, tf.Module) or any(map(_is_entered, modules))):
            return
        self._enter(path, kind)
        if isinstance(value, tf.train.Checkpoint):
            self._enter(f"{path}/save_counter", value.save_counter)  # This makes it.
        # The private attributes of Keras's other objects are not state, but follow from tracing.
        is_whole = is_of_keras(kind, "Callback", "PyDataset", "Sequence")
        is_whole |= is_users and not (is_layer or hasattr(kind, "variables"))
        of_keras = _OF_KERAS if is_layer or is_callback(kind) else {"name"}
        if is_callback(kind) and kind.__name__ == "History":
            of_keras = of_keras - {"history"}
        elif is_users and not is_layer:
            of_keras = of_keras & {"params", "model", "_model"}
        keys = [
            key
            for key, item in vars(value).items()
            if key not in of_keras
            and (is_whole or key[0] != "_" or isinstance(item, tf.Variable))
            and not (is_layer and key.endswith("_function"))
        ]
        make = functools.partial(_item, vars(value), is_users=is_users and not is_layer)
        if is_layer:
            self._layer(path, value)
        elif hasattr(kind, "variables"):
            self._variables(path, value.variables)
        self._add_all(path, make, keys)

    def _layer(self, path: str, layer: Any) -> None:
        freeze = functools.partial(setattr, layer, "trainable")
        self._add(
            f"{path}/trainable", Slot(layer, "trainable", lambda: layer.trainable, freeze, False)
        )
        with contextlib.suppress(ValueError):  # A tf_keras model that is not built refuses.
            self._variables(path, layer.variables)
        for i, inner in enumerate(models.layers_of(layer)[1:]):
            self._enter(f"{path}/layer {i}", inner)
        self._variables(f"{path}/metrics", [v for one in metrics_of(layer) for v in one.variables])

    def _variables(self, path: str, own: Any) -> None:
        """In the order in which they were made, since freezing a layer changes Keras's order."""
        found = own() if callable(own) else own
        handles = [
            h for v in found if (h := getattr(models.storage(v), "handle", None)) is not None
        ]
        for i, handle in enumerate(sorted(handles, key=lambda h: variables.of(h).serial)):
            self._enter(f"{path}/variable {i}", handle)


_SPECIAL = ("__call__", "__getitem__", "__len__", "__iter__", "__next__")


def is_callback(kind: type) -> bool:
    return is_of_keras(kind, "Callback")


def is_of_keras(kind: type, *names: str) -> bool:
    """Whether it is, or derives from, a class of either Keras that has one of these names."""
    return any(b.__name__ in names and b.__module__.startswith(_KERAS) for b in kind.__mro__)


def metrics_of(layer: Any) -> list[Any]:
    return list(getattr(layer, "metrics", ()))


def python_functions(concrete: Any) -> list[Any]:
    found = (op for op in digests.operations(concrete.graph) if digests.calls_python(op))
    return [pipelines.python_function(op.get_attr("token")) for op in found]


def is_harmless(value: Any) -> bool:
    """Open files and functions are made again when they are needed."""
    return isinstance(value, io.IOBase | types.FunctionType | types.MethodType)


def _is_entered(module: str) -> bool:
    return module.startswith(_ENTERED)


def _is_users_class(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None)
    return kind.__module__ in ("__main__", "<run_path>") or bool(file and callers.is_users(file))


def _is_iterator(value: Any) -> bool:
    return isinstance(value, Iterator) and not hasattr(value, "__getitem__")


def _parts(value: Any) -> list[Any] | None:
    """Of what only wraps a function."""
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, staticmethod | classmethod):
        return [value.__func__]
    if isinstance(value, property):
        return [value.fget, value.fset]
    if isinstance(value, tf.types.experimental.PolymorphicFunction):
        return [value.python_function]
    return [generator] if (generator := pipelines.generator_of(value)) else None


def _generator(value: Any) -> tuple[Callable[[], Any], Callable[[Any], None]] | None:
    """How to get and set the state of a generator of random numbers."""
    if isinstance(value, random.Random) and not isinstance(value, random.SystemRandom):
        return value.getstate, value.setstate
    if isinstance(value, np.random.RandomState):
        return functools.partial(value.get_state, legacy=False), value.set_state
    if isinstance(value, np.random.Generator):
        bits = value.bit_generator
        return lambda: bits.state, functools.partial(setattr, bits, "state")
    return None


def _item(owner: dict[Any, Any], key: Any, *, is_users: bool) -> Slot:
    get, set_ = (
        functools.partial(owner.get, key, MISSING),
        functools.partial(owner.__setitem__, key),
    )
    return Slot(owner, key, get, set_, is_users)


def _class_attribute(kind: type, key: str) -> Slot:
    set_ = functools.partial(setattr, kind, key)
    return Slot(kind, key, lambda: vars(kind).get(key, MISSING), set_, is_users=True)


def _cell(cell: types.CellType, name: str, is_users: bool) -> Slot:
    def get() -> Any:
        try:
            return cell.cell_contents
        except ValueError:
            return MISSING

    return Slot(cell, name, get, functools.partial(setattr, cell, "cell_contents"), is_users)
