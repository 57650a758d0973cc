"""A copy of each variable on every other device.

The user's own variable serves the first device, so reading, saving and assigning it work as ever.
When anything but the engine may have changed it, its copies are refreshed before their next use.
"""

import contextlib
import functools
import hashlib
import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from samestep.cluster.mesh import Mesh
from samestep.cluster.workers import Workers
from samestep.compat import runtime
from samestep.compat.variable_creation import OURS
from samestep.errors import SamestepError
from samestep.graph import operations, reading

_ATTRIBUTE = "samestep_copies"
_changed: list[list[tf.Tensor]] = []  # For each step under way, the variables that Python changed.


class Copies:
    """Those of one variable. They are kept on its handle, and so live as long as it does."""

    def __init__(self) -> None:
        self.variables: dict[str, tf.Variable] = {}
        self.current: frozenset[str] = frozenset()  # The devices whose copies are up to date.
        self.volatile = False  # A tf.data pipeline has the variable, and may change it at any time.

    def handles(
        self, handle: tf.Tensor, devices: Sequence[str], needed: frozenset[str]
    ) -> list[tf.Tensor]:
        """The variable's own, and then its copies'. `needed` is the set of the `devices`."""
        if not needed <= self.current:
            self._refresh(handle, devices)
        return [handle, *(self.variables[device].handle for device in devices)]

    def _refresh(self, handle: tf.Tensor, devices: Sequence[str]) -> None:
        value, spec = read(handle), runtime.variable_spec(handle)
        for device in devices:
            if device not in self.variables:
                # A variable that is about to get its first value holds no entries yet.
                fits = spec is not None and spec.shape.is_compatible_with(value.shape)
                shape = spec.shape if spec and fits else tf.TensorShape(None)
                with tf.device(device):
                    self.variables[device] = tf.Variable(
                        tf.identity(value), False, name=OURS, shape=shape
                    )
            elif device not in self.current:
                tf.raw_ops.AssignVariableOp(resource=self.variables[device].handle, value=value)
        self.current = frozenset() if self.volatile else self.current.union(devices)


def read(handle: tf.Tensor) -> tf.Tensor:
    spec = runtime.variable_spec(handle)
    return tf.raw_ops.ReadVariableOp(resource=handle, dtype=spec and spec.dtype)


def of(handle: tf.Tensor) -> Copies:
    if not hasattr(handle, _ATTRIBUTE):
        setattr(handle, _ATTRIBUTE, Copies())
    return getattr(handle, _ATTRIBUTE)


@functools.cache
def watch_for_changes() -> None:
    def heard(op: str, handle: tf.Tensor) -> None:
        if runtime.makes_a_dataset(op):
            of(handle).volatile = True
        if (copies := getattr(handle, _ATTRIBUTE, None)) is not None:
            copies.current = frozenset()
            for handles in _changed:
                handles.append(handle)

    runtime.watch_resources(heard, unless=lambda op: operations.of(op).effect == "reads")


@contextlib.contextmanager
def noting_changes() -> Iterator[None]:
    """Around a step that calls Python. In it, `refresher` passes on what Python has assigned."""
    _changed.append([])
    try:
        yield
    finally:
        _changed.pop()


@functools.cache
def refresher() -> reading.Concrete:
    def refresh() -> list[np.ndarray]:
        while _changed and _changed[-1]:
            handle = _changed[-1].pop()
            for copy in of(handle).variables.values():
                tf.raw_ops.AssignVariableOp(resource=copy.handle, value=read(handle))
        return []

    def call() -> None:
        tf.numpy_function(refresh, [], [])

    return tf.function(call, autograph=False).get_concrete_function()


@contextlib.contextmanager
def following_the_chief(workers: Workers, handles: Sequence[tf.Tensor]) -> Iterator[None]:
    """Around a step that each worker runs alone, with kernels that may round differently each time.

    Variables that differed beforehand are left so, for the next checkpoint to find.
    """

    def differing() -> np.ndarray:
        checksums = [zlib.crc32(np.asarray(read(handle)).tobytes()) for handle in handles]
        table = workers.gather_numbers(checksums)
        return np.any(table != table[0], axis=0)

    before = differing()
    yield
    for handle in itertools.compress(handles, differing() & ~before):
        own = np.asarray(read(handle))
        chiefs = np.frombuffer(workers.on_chief(own.tobytes), own.dtype).reshape(own.shape)
        tf.raw_ops.AssignVariableOp(resource=handle, value=chiefs)


def digest(variables: Iterable[tf.Variable]) -> str:
    """The SHA-256 of the variables' bytes."""
    hashed = hashlib.sha256()
    for variable in variables:
        value = np.asarray(variable.read_value())
        if value.dtype == object:
            hashed.update(repr(value.tolist()).encode())
        else:
            hashed.update(value.reshape(-1).view(np.uint8).data)
    return hashed.hexdigest()


def common_digest(mesh: Mesh, variables: Sequence[tf.Variable], step: int) -> str:
    """The variables' digest. Replicas apply the same sums, so all must have it."""

    def on(device: str, variable: tf.Variable) -> tf.Variable:
        copies = of(variable.handle)
        return copies.variables[device] if device in copies.current else variable

    own = [digest(on(device, variable) for variable in variables) for device in mesh.devices]
    digests = [one for worker in mesh.workers.gather(own) for one in worker]
    usual = max(digests, key=digests.count)
    if parted := [i for i, one in enumerate(digests) if one != usual]:
        worker, local = divmod(parted[0], len(mesh.devices))
        raise SamestepError(
            f"At step {step}, the weights of replica {parted[0]} (device {local} of "
            f"{mesh.workers.name(worker)}) differ from those of replica {digests.index(usual)}. "
            "Nothing was saved. Look for a callback that acts differently on each worker, unlike "
            "processors, or faulty memory; the same command resumes from the last checkpoint."
        )
    return usual
