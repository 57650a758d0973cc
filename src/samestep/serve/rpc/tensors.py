"""TensorProto messages to arrays and back."""

import math
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.serve.status import Code, RequestError

MAX_RANK = 32
MAX_FILLED_BYTES = 1 << 22
"""A tensor may list fewer values than its shape has, and the last is repeated, up to this size."""

_STRING_OVERHEAD_BYTES = 32
_LISTED_AT_ONCE = 1 << 18
# For each dtype: the field that lists its values, and their type there.
_FIELDS: dict[str, tuple[str, type]] = {
    "float32": ("float_val", np.float32),
    "float64": ("double_val", np.float64),
    **dict.fromkeys(("int8", "int16", "int32", "uint8", "uint16"), ("int_val", np.int32)),
    "int64": ("int64_val", np.int64),
    "uint32": ("uint32_val", np.uint32),
    "uint64": ("uint64_val", np.uint64),
    "bool": ("bool_val", np.bool_),
    "string": ("string_val", object),
    **dict.fromkeys(("float16", "bfloat16"), ("half_val", np.int32)),
    "complex64": ("scomplex_val", np.float32),
    "complex128": ("dcomplex_val", np.float64),
}
_DTYPES = {tf.as_dtype(name).as_datatype_enum: tf.as_dtype(name) for name in _FIELDS}


def dtype_name(tensor: Any) -> str:
    return _DTYPES[tensor.dtype].name if tensor.dtype in _DTYPES else f"DataType {tensor.dtype}"


def listed_values(tensor: Any) -> int:
    """How many values have to be converted one by one, which those in tensor_content do not."""
    field = _FIELDS.get(dtype_name(tensor))
    return len(getattr(tensor, field[0])) if field else 0


def to_array(tensor: Any, name: str, max_filled_bytes: float = MAX_FILLED_BYTES) -> np.ndarray:
    """The array of the input `name`. Its shape is checked before any memory is taken for it."""
    if tensor.dtype not in _DTYPES:
        raise RequestError(f"Input '{name}' has the unsupported dtype {tensor.dtype}")
    dtype = np.dtype(_DTYPES[tensor.dtype].as_numpy_dtype)
    if tensor.tensor_shape.unknown_rank or len(tensor.tensor_shape.dim) > MAX_RANK:
        raise RequestError(f"Input '{name}' must have a known shape of at most {MAX_RANK} axes")
    shape = [dim.size for dim in tensor.tensor_shape.dim]
    if min(shape, default=0) < 0:
        raise RequestError(f"Input '{name}' has a negative size in its shape {shape}")
    size = math.prod(shape)

    if content := tensor.tensor_content:
        if dtype.kind == "O":
            raise RequestError(f"Input '{name}' must have its strings in string_val")
        if len(content) != size * dtype.itemsize:
            raise RequestError(
                f"Input '{name}' has {len(content)} bytes of tensor_content, and {dtype.name} of "
                f"shape {shape} takes {size * dtype.itemsize}"
            )
        if dtype.kind == "b":
            return (np.frombuffer(content, np.uint8) != 0).reshape(shape)
        return np.frombuffer(content, dtype).reshape(shape)

    values = _listed(tensor, dtype, name)
    if size and len(values) == size:
        return values.reshape(shape)
    last = values[-1] if len(values) else b"" if dtype.kind == "O" else 0
    item_bytes = len(last) + _STRING_OVERHEAD_BYTES if isinstance(last, bytes) else dtype.itemsize
    # An empty tensor counts by its other axes, since a model may allocate for each of its rows.
    if len(values) > size or math.prod(filter(None, shape)) * item_bytes > max_filled_bytes:
        raise RequestError(
            f"Input '{name}' declares the shape {shape} but has {len(values)} values"
        )
    array = np.empty(size, dtype)
    array.fill(last)
    array[: len(values)] = values
    return array.reshape(shape)


def from_array(array: np.ndarray, tensor: Any, *, as_content: bool) -> None:
    """Write an array into an empty message, as raw bytes or else in its dtype's own field."""
    name = "string" if array.dtype.kind in "OSU" else array.dtype.name
    if name not in _FIELDS:
        raise RequestError(f"A tensor of dtype {name} cannot be sent", Code.UNIMPLEMENTED)
    tensor.dtype = tf.as_dtype(name).as_datatype_enum
    tensor.tensor_shape.SetInParent()
    for size in array.shape:
        tensor.tensor_shape.dim.add(size=size)
    field, listed_type = _FIELDS[name]
    values = array.ravel()
    if name == "string":
        tensor.string_val.extend(map(tf.compat.as_bytes, values.tolist()))
    elif as_content:
        tensor.tensor_content = values.tobytes()
    else:
        if field == "half_val" or values.dtype.kind == "c":
            values = values.view(np.uint16 if field == "half_val" else listed_type)
        for start in range(0, len(values), _LISTED_AT_ONCE):  # A Python number takes 32 bytes.
            getattr(tensor, field).extend(values[start : start + _LISTED_AT_ONCE].tolist())


def _listed(tensor: Any, dtype: np.dtype, name: str) -> np.ndarray:
    field, listed_type = _FIELDS[dtype_name(tensor)]
    listed = getattr(tensor, field)
    values: np.ndarray = np.fromiter(listed, listed_type, len(listed))
    if field == "half_val":  # These are the numbers' bits.
        return values.astype(np.uint16).view(dtype)
    if dtype.kind == "c":
        if len(values) % 2:
            raise RequestError(f"Input '{name}' must list pairs of real and imaginary parts")
        return values.view(dtype)
    converted = values.astype(dtype, copy=False)
    if converted is not values and np.any(converted != values):
        raise RequestError(f"Input '{name}' has a number outside the range of {dtype.name}")
    return converted
