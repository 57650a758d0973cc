"""A tensor that passes for an eager one, though its value has not been computed yet."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.compat import versions

with versions.private_names():
    from tensorflow.python.framework import ops

    _EagerTensorBase = ops._EagerTensorBase

Kind = tuple[tuple[int, ...], int]  # A tensor's shape, and the number of its type.


class Pending(_EagerTensorBase):  # type: ignore[valid-type, misc]
    """Whatever asks for its numbers has them computed first.

    Python takes it for an EagerTensor. TensorFlow's C code does not, so that can never read it
    without going through Python.
    """

    _handle_data, is_packed = None, False
    default_device = ""

    def __init__(self, kind: Kind, number: int, compute: Callable[[], None]) -> None:
        """`compute` gives it its `value`. `number` is its place among its maker's tensors."""
        self.kind, self.number, self.compute = kind, number, compute
        self.value: tf.Tensor | None = None
        self.on_read: Callable[[], None] | None = None
        self._id, self._tensor_shape = ops.uid(), None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return ops.EagerTensor

    def computed(self) -> tf.Tensor:
        if self.on_read is not None:
            self.on_read()
        if self.value is None:
            self.compute()
        if self.value is None:
            raise RuntimeError("This tensor has no value, since the step that made it failed.")
        return self.value

    @property
    def device(self) -> str:
        return self.default_device if self.value is None else self.value.device

    backing_device = device

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self._numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self.computed().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.computed().__dlpack_device__()

    def _numpy_internal(self) -> Any:
        return self.computed()._numpy_internal()

    def _copy_to_device(self, name: str) -> tf.Tensor:
        return self.computed()._copy_to_device(name)

    def _shape_tuple(self) -> tuple[int, ...]:
        return self.kind[0]

    def _datatype_enum(self) -> int:
        return self.kind[1]

    def _rank(self) -> int:
        return len(self.kind[0])

    def _num_elements(self) -> int:
        return int(np.prod(self.kind[0], dtype=np.int64))

    def _prefer_custom_summarizer(self) -> bool:
        return False


def computed(tensors: Any) -> Any:
    """A flat sequence, with values in place of its pending tensors."""
    if Pending not in map(type, tensors):
        return tensors
    return [x.computed() if type(x) is Pending else x for x in tensors]
