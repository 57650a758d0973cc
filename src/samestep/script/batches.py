"""Finding the batch among the arguments of a `tf.function`. A wrong guess only costs speed."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from samestep.partition.rewrite import Input
from samestep.runtime import spread


def roles_of(concrete: Any, count: int) -> list[str]:
    """For each flat argument: "dense", a sparse tensor's "shape", ragged "splits", or "other"."""
    roles: list[str] = []
    for spec in tf.nest.flatten(concrete.structured_input_signature):
        if isinstance(spec, tf.SparseTensorSpec):
            roles += ["other", "other", "shape"]
        elif isinstance(spec, tf.RaggedTensorSpec):
            roles += ["other", "splits", *["other"] * (spec.ragged_rank - 1)]
        elif isinstance(spec, tf.TypeSpec):
            parts = len(tf.nest.flatten(spec, expand_composites=True))
            roles += ["dense" if isinstance(spec, tf.TensorSpec) else "other"] * parts
    return roles if len(roles) == count else ["dense"] * count


def describe(
    arguments: Sequence[tf.Tensor], roles: Sequence[str]
) -> tuple[tuple[Input, ...], int | None]:
    """How the arguments are passed, and the batch size: the most common number of rows."""
    lengths = list(map(_rows, arguments, roles))
    counts = Counter(length for length in lengths if length is not None)
    rows = max(counts, key=counts.__getitem__, default=None)

    def how(tensor: tf.Tensor, role: str, length: int | None) -> Input:
        if length is None or length != rows:
            return spread.describe(tensor)
        if role == "shape":
            return Input(contents=("rows", *[None] * (tensor.shape[0] - 1)))
        return Input(extra_rows=1) if role == "splits" else Input(batch_axis=0)

    return tuple(map(how, arguments, roles, lengths)), rows


def _rows(tensor: tf.Tensor, role: str) -> int | None:
    if role == "other" or not tensor.shape.rank or not tensor.shape[0]:
        return None
    if role == "shape":
        return int(tensor[0])
    return int(tensor.shape[0]) - (role == "splits")
