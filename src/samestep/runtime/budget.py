"""How much memory a device has for a job, and where large variables are made."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import psutil
import tensorflow as tf

from samestep.cluster.mesh import Mesh
from samestep.compat import models, runtime, variable_creation, versions
from samestep.compat.patching import Patch
from samestep.partition import sharding
from samestep.partition.placement import Placement
from samestep.runtime import shards

_SHARE_FOR_VARIABLES = 0.5  # Past this, there would be no room for their gradients.


class Budget:
    """One for a script, or for a Trainer."""

    def __init__(
        self, given: int | None, placement: Callable[[], Placement], say: Callable[[str], None]
    ) -> None:
        """`given` is the user's limit for each device, in bytes."""
        self.given, self._placement = given, placement
        self._say, self._said = say, set[str]()
        self.needs_sharded_weights = False  # Once one function does, the others must follow.
        self._held = 0  # The bytes of the large variables that were made on the first GPU.
        self._limits: dict[Mesh, float] = {}

    def say(self, text: str) -> None:
        """Once for each first sentence, since a model's other functions tend to need the same."""
        if (start := text.partition(". ")[0]) not in self._said:
            self._said.add(start)
            self._say(text)

    def limit(self, mesh: Mesh) -> float:
        """The least of the devices' limits. The mesh's workers must first ask together."""
        if mesh not in self._limits:
            self._limits[mesh] = self.given or mesh.workers.gather_numbers([_own(mesh)]).min()
        return self._limits[mesh]

    def patches(self) -> list[Patch]:
        placing = variable_creation.placing_variables(self._create)
        if not versions.keras_is_recent():
            return placing
        return [*placing, models.variables_made_eagerly(self._has_several_gpus)]

    def _has_several_gpus(self) -> bool:
        return bool(tf.config.get_visible_devices("GPU")) and self._placement().mesh.size > 1

    def _create(self, first_value: Any, create: Callable[[Any], tf.Variable]) -> None:
        """A variable that is to be sharded over GPUs is made on the host, which has more room."""
        if not self._has_several_gpus():
            create(first_value)
            return
        with tf.init_scope():  # As TensorFlow does, if a function is being traced.
            self._create_beside_gpus(first_value, create)

    def _create_beside_gpus(self, first_value: Any, create: Callable[[Any], tf.Variable]) -> None:
        placement = self._placement()
        make_value = first_value if callable(first_value) else lambda: first_value
        try:
            value = make_value()
        except tf.errors.ResourceExhaustedError:
            self.needs_sharded_weights = True
            with tf.device(placement.mesh.host):
                value = make_value()
        is_array = isinstance(value, tf.Tensor | np.ndarray) and "float" in str(value.dtype)
        if not is_array or (entries := math.prod(value.shape)) < sharding.LEAST_ENTRIES:
            create(value)
            return
        size, limit = entries * tf.as_dtype(value.dtype).size, self.given or _own(placement.mesh)
        self.needs_sharded_weights |= self._held + size > _SHARE_FOR_VARIABLES * limit
        if self.needs_sharded_weights or placement.shards == "weights":
            with tf.device(placement.mesh.host):
                shards.note_made_on_the_host(create(tf.identity(value)).handle)
        else:
            self._held += size
            weakref.finalize(create(value), self._release, size).atexit = False

    def _release(self, size: int) -> None:
        self._held -= size


@functools.cache
def _own(mesh: Mesh) -> float:
    if mesh.on_gpus:
        # With TF_GPU_ALLOCATOR=cuda_malloc, TensorFlow has no limit, and says 0.
        return min(runtime.gpu_memory_limits()[: len(mesh.devices)]) or math.inf
    return psutil.virtual_memory().total / len(mesh.devices)
