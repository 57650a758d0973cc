"""Optimizer variables of which each replica keeps a piece.

While a variable is sharded, the user's own holds no entries. Any eager operation on it, such as a
read by `model.save`, first puts it together again, and the next step shards it anew.
"""

import functools
from collections.abc import Iterable
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

from samestep.cluster.mesh import Mesh
from samestep.compat import models, runtime
from samestep.partition import sharding
from samestep.runtime import copies
from samestep.runtime.deferred import Deferred

# Both are attributes of a variable's handle.
_ALLOWED, _PIECES = "samestep_may_be_sharded", "samestep_pieces"


@dataclass
class _Pieces:
    mesh: Mesh
    variables: list[tf.Variable]  # One for each of this worker's devices.


def allow(optimizers: Iterable[keras.Optimizer]) -> None:
    """Let the steps that are compiled from now on shard these optimizers' variables."""
    _watch_for_uses()
    for optimizer in optimizers:
        for variable in optimizer.variables:
            setattr(models.storage(variable).handle, _ALLOWED, True)


def is_allowed(handle: tf.Tensor) -> bool:
    return hasattr(handle, _ALLOWED)


def spans_workers(handle: tf.Tensor) -> bool:
    """If so, all workers must read the variable together."""
    return hasattr(handle, _PIECES) and getattr(handle, _PIECES).mesh.workers.count > 1


def handles(handle: tf.Tensor, mesh: Mesh) -> list[tf.Tensor]:
    """Those of this worker's pieces. The variable is sharded now, if it was not."""
    if not hasattr(handle, _PIECES) or getattr(handle, _PIECES).mesh is not mesh:
        with tf.device(handle.device):
            flat, variables = tf.reshape(copies.read(handle), [-1]), []
        for device, replica in zip(mesh.devices, mesh.local, strict=True):
            own = sharding.piece(flat.shape[0], mesh, replica)
            with tf.device(handle.device):  # A slice alone would keep the whole tensor in memory.
                entries = tf.raw_ops.DeepCopy(x=flat[own.start : own.stop])
            with tf.device(device):
                variables.append(tf.Variable(entries, False, shape=tf.TensorShape(None)))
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
            place = sharding.piece(whole.size, mesh, worker * len(own) + device)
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
        with tf.init_scope():
            tf.raw_ops.AssignVariableOp(resource=handle, value=whole)


@functools.cache
def _watch_for_uses() -> None:
    runtime.watch_resources(lambda _op, handle: join(handle))
