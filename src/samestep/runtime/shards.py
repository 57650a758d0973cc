"""Variables of which each replica keeps a piece.

While a variable is sharded, the user's own holds no entries. Any eager operation on it, such as a
read by `model.save`, first puts it together again, and the next step shards it anew.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.cluster.mesh import Mesh
from samestep.compat import models, runtime
from samestep.compat.variable_creation import OURS
from samestep.partition import sharding
from samestep.runtime import copies
from samestep.runtime.deferred import Deferred

# These are attributes of a variable's handle.
_OF_AN_OPTIMIZER, _ON_THE_HOST, _PIECES = "samestep_slot", "samestep_on_host", "samestep_pieces"
_specs_on_the_host: set[tf.TensorSpec | None] = set()


@dataclass
class _Pieces:
    mesh: Mesh
    variables: list[tf.Variable]  # One for each of this worker's devices.


def note_optimizers(optimizers: Iterable[Any]) -> None:
    """Let the steps that are compiled from now on know these optimizers' variables."""
    for optimizer in optimizers:
        own = getattr(optimizer, "variables", ())  # A method, in Keras 2.
        own = own() if callable(own) else own
        for variable in filter(lambda one: hasattr(one, "handle"), map(models.storage, own)):
            setattr(variable.handle, _OF_AN_OPTIMIZER, True)


def is_of_an_optimizer(handle: tf.Tensor) -> bool:
    return hasattr(handle, _OF_AN_OPTIMIZER)


def note_made_on_the_host(handle: tf.Tensor) -> None:
    setattr(handle, _ON_THE_HOST, True)
    _specs_on_the_host.add(runtime.variable_spec(handle))


def was_made_on_the_host(handle: tf.Tensor) -> bool:
    """For want of room, and not since the script asked for it. A slot is made beside its weight."""
    is_its_slot = is_of_an_optimizer(handle) and runtime.variable_spec(handle) in _specs_on_the_host
    return hasattr(handle, _ON_THE_HOST) or is_its_slot


def spans_workers(handle: tf.Tensor) -> bool:
    """If so, all workers must read the variable together."""
    return hasattr(handle, _PIECES) and getattr(handle, _PIECES).mesh.workers.count > 1


def handles(handle: tf.Tensor, mesh: Mesh) -> list[tf.Tensor]:
    """Those of this worker's pieces. The variable is sharded now, if it was not."""
    if not hasattr(handle, _PIECES) or getattr(handle, _PIECES).mesh is not mesh:
        _watch_for_uses()
        with tf.device(handle.device):
            whole = copies.read(handle)
            flat, variables = tf.reshape(whole, [-1]), []
        for device, replica in zip(mesh.devices, mesh.local, strict=True):
            own = sharding.piece(whole.shape, mesh, replica)
            with tf.device(handle.device):  # A slice alone would keep the whole tensor in memory.
                entries = tf.raw_ops.DeepCopy(x=flat[own.start : own.stop])
            with tf.device(device):
                variables.append(tf.Variable(entries, False, name=OURS, shape=tf.TensorShape(None)))
        tf.raw_ops.AssignVariableOp(resource=handle, value=tf.zeros([0], flat.dtype))
        copies.of(handle).variables.clear()
        setattr(handle, _PIECES, _Pieces(mesh, variables))
    return [variable.handle for variable in getattr(handle, _PIECES).variables]


def value(handle: tf.Tensor) -> np.ndarray:
    """Any variable's value, on the host. One that is sharded stays so."""
    if not hasattr(handle, _PIECES):
        return np.asarray(copies.read(handle))
    pieces, spec = getattr(handle, _PIECES), runtime.variable_spec(handle)
    assert spec
    mesh, own = pieces.mesh, [np.asarray(variable.read_value()) for variable in pieces.variables]
    whole = np.empty(spec.shape.num_elements(), own[0].dtype)
    for device, entries in enumerate(own):
        parts = [entries] if mesh.workers.count == 1 else mesh.workers.gather_bytes(entries.data)
        for worker, part in enumerate(parts):
            place = sharding.piece(spec.shape, mesh, worker * len(own) + device)
            whole[place.start : place.stop] = np.frombuffer(part, whole.dtype)
    return whole.reshape(spec.shape)


def deferred_value(handle: tf.Tensor, *, frozen: bool = False) -> Deferred:
    spec = runtime.variable_spec(handle)
    assert spec
    shape = tuple(spec.shape) if spec.shape.is_fully_defined() else None
    return Deferred(shape, spec.dtype.name, lambda: value(handle), frozen, spans_workers(handle))


def join(handle: tf.Tensor) -> None:
    """Give the user's own variable its value back, if it is sharded."""
    if hasattr(handle, _PIECES):
        whole = value(handle)
        delattr(handle, _PIECES)
        with tf.init_scope(), tf.device("CPU:0"):
            runtime.assign_unheard(handle, tf.constant(whole))


def assign(handle: tf.Tensor, whole: np.ndarray) -> None:
    """To any variable. One that is sharded is not put together first."""
    spec = runtime.variable_spec(handle)
    assert spec
    if not hasattr(handle, _PIECES):
        tf.raw_ops.AssignVariableOp(resource=handle, value=tf.constant(whole, spec.dtype))
        return
    pieces = getattr(handle, _PIECES)
    for variable, replica in zip(pieces.variables, pieces.mesh.local, strict=True):
        own = sharding.piece(spec.shape, pieces.mesh, replica)
        variable.assign(whole.reshape(-1)[own.start : own.stop])


@functools.cache
def _watch_for_uses() -> None:
    runtime.watch_resources(lambda _op, handle: join(handle))
