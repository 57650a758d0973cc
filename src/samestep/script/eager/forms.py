"""Which eager operations may wait until the end of their step, and what they will give.

An operation waits only if it is sure not to raise, since a `try` may be around it. So it must have
run before with the same attributes, shapes, axes and the like, and its indices must be in range.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import tensorflow as tf

from samestep.compat import eager, runtime, scripts
from samestep.compat.pending import Kind, Pending
from samestep.graph import operations

RESOURCE = tf.resource.as_datatype_enum
_INTEGERS = tf.int32.as_datatype_enum, tf.int64.as_datatype_enum
_OF_DATA = {"T", "SrcT", "dtype", "Tparams", "TI", "Tseed"}  # TensorFlow's names for types.
_OF_INDICES = {"Tindices", "Tlabels"}
_MOST_SETTINGS, _MOST_FORMS = 32, 200_000

# What an input is, if it holds integers. A setting is a shape, an axis or the like.
Role = Literal["data", "indices", "setting"]


@dataclass(eq=False)
class Form:
    """An operation with its attributes, its settings, its variables and its inputs' shapes."""

    op: str
    attrs: Sequence[Any]
    device: str
    settings: dict[int, tf.Tensor]  # By their place among the inputs.
    indices: list[int]  # The places of those.
    results: list[Kind] | None = None  # Known once it has run.
    may_wait: bool | None = None  # Known once it has come a second time.


class Forms:
    def __init__(self) -> None:
        self._known: dict[Any, Form] = {}

    def of(self, op: str, device: str, inputs: Sequence[Any], attrs: Any) -> Form | None:
        """None if such an operation never waits."""
        if (roles := _roles(op, len(inputs))) is None:
            return None
        key, settings, indices = [op, device, repr(attrs)], {}, []
        for place, (given, role) in enumerate(zip(inputs, roles, strict=True)):
            is_pending = type(given) is Pending
            kind: Any = given.kind if is_pending else scripts.shape_and_type(given)
            if kind[1] == RESOURCE:
                kind = eager.identity_of(given)
            elif role != "data" and kind[1] in _INTEGERS:
                if is_pending:
                    return None
                if role == "indices":
                    indices.append(place)
                elif (array := np.asarray(given)).size > _MOST_SETTINGS:
                    return None
                else:
                    kind, settings[place] = (kind, array.tobytes()), given
            key.append(kind)
        if (form := self._known.get(own := tuple(key))) is None:
            if len(self._known) > _MOST_FORMS:
                self._known.clear()
            form = self._known[own] = Form(op, attrs or (), device, settings, indices)
        return form


def may_wait(form: Form, inputs: Sequence[Any]) -> bool:
    """Of a form that has run."""
    if form.may_wait is None:
        form.may_wait = _is_harmless(form, inputs) and _has_fixed_results(form, inputs)
    return form.may_wait and all(_is_in_range(form, inputs, place) for place in form.indices)


@functools.cache
def _roles(op: str, count: int) -> list[Role] | None:
    if (definition := runtime.op_definition(op)) is None:
        return None
    entry, arguments = operations.of(op), definition.input_arg
    takes_variables = any(argument.type == RESOURCE for argument in arguments)
    if entry.effect in ("writes", "python"):
        if not takes_variables or definition.output_arg:
            return None
    elif op not in operations.TABLE or entry.sized_by_data or entry.raises_for == "any":
        return None
    lists = [one for one in arguments if one.number_attr or one.type_list_attr]
    roles: list[Role] = []
    for one in arguments:
        role: Role = "data" if one.type_attr in _OF_DATA or one.type_list_attr else "setting"
        if one.type_attr in _OF_INDICES and one.name != "shape":
            role = "indices"
        roles += [role] * (count - len(arguments) + 1 if one in lists else 1)
    return roles if len(lists) < 2 else None


def _is_harmless(form: Form, inputs: Sequence[Any]) -> bool:
    handles = [x for x in inputs if x.dtype == tf.resource]
    types = {x.dtype for x in inputs} | {tf.as_dtype(kind[1]) for kind in form.results or ()}
    if types & {tf.string, tf.variant} or not all(map(eager.is_variable, handles)):
        return False
    if "CPU" in form.device and tf.config.get_visible_devices("GPU"):
        return False
    return not (operations.of(form.op).raises_for == "integers" and inputs[0].dtype.is_integer)


def _has_fixed_results(form: Form, inputs: Sequence[Any]) -> bool:
    """Whether the outputs' shapes are the same whatever the numbers in the inputs are."""
    entry = operations.of(form.op)
    if entry.axes == "elementwise" or not form.results:
        return True
    if form.op == "ReadVariableOp":
        spec = runtime.variable_spec(inputs[0])
        return bool(spec and spec.shape.is_fully_defined())

    def stand_in(place: int, given: Any) -> tf.Tensor:
        if place in form.settings:
            return tf.constant(form.settings[place].numpy())
        if given.dtype == tf.resource:
            return graph.capture(given)
        return tf.compat.v1.placeholder(given.dtype, given.shape)

    with eager.unseen_by_tapes(), (graph := eager.scratch_graph()).as_default():
        try:
            given = [stand_in(place, x) for place, x in enumerate(inputs)]
            outputs = eager.add_operation(form.op, given, form.attrs)
        except (TypeError, ValueError):  # A graph refuses a little that eager execution takes.
            return False
    return all(x.shape.is_fully_defined() for x in outputs[: entry.private_from])


def _is_in_range(form: Form, inputs: Sequence[Any], place: int) -> bool:
    indices, first = np.asarray(inputs[place]), inputs[0]
    shape = (runtime.variable_spec(first) or first).shape.as_list()
    attrs = dict(zip(form.attrs[::2], form.attrs[1::2], strict=True))
    axes = operations.of(form.op).axes
    limit: Any = 0  # For any other operation, no index is known to be safe.
    if form.op == "GatherV2":
        limit = shape[int(inputs[2])]
    elif form.op == "SparseSoftmaxCrossEntropyWithLogits":
        limit = shape[-1]
    elif axes == "segments":
        limit = int(inputs[2])
    elif form.op == "ScatterNd":
        limit = np.asarray(inputs[2])[: indices.shape[-1]]
    elif axes in ("gather_nd", "scatter_into"):
        limit = np.array(shape[: indices.shape[-1]])
    elif first.dtype == tf.resource and (axes == "gather" or indices.ndim == 1 < len(shape)):
        limit = shape[attrs.get("batch_dims", 0)] or 0
    return bool(np.all((indices >= 0) & (indices < limit)))
