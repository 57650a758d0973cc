"""Digests of arrays, batches and traced graphs, which are alike in every process."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.compat import runtime
from samestep.graph.operations import TABLE

# They hold names, which Keras and TensorFlow number as they go.
_INCIDENTAL = {"shared_name", "token", "config_proto", "container"}
_ATTRIBUTE = "samestep_digest"


def of(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def of_array(array: np.ndarray) -> str:
    return of(array.dtype.name, array.shape, hashlib.sha256(_bytes(array)).hexdigest())


def of_batch(batch: Any, before: int = 0) -> int:
    """A CRC, which is several times quicker. It goes on from `before`."""
    for tensor in tensors(batch):
        array = np.asarray(tensor)
        before = zlib.crc32(_bytes(array), zlib.crc32(repr(array.shape).encode(), before))
    return before


def tensors(nest: Any) -> list[tf.Tensor]:
    flat = tf.nest.flatten(nest, expand_composites=True)
    return [x for x in flat if tf.is_tensor(x) and x.dtype not in (tf.resource, tf.variant)]


def of_function(concrete: Any) -> str:
    """Of what its results and its variables depend on. Names and `tf.print` are left out."""
    if not hasattr(concrete, _ATTRIBUTE):
        setattr(concrete, _ATTRIBUTE, _of_graph(concrete.graph))
    return getattr(concrete, _ATTRIBUTE)


def of_capture(concrete: Any, tensor: tf.Tensor) -> str:
    """For a captured constant, or a lookup table, which holds a vocabulary."""
    if tensor.dtype not in (tf.resource, tf.variant):
        return of_array(np.asarray(tensor))
    finds = (op for op in operations(concrete.graph) if op.type == "LookupTableFindV2")
    kinds = {(op.get_attr("Tin"), op.get_attr("Tout")) for op in finds}
    for keys, values in kinds if tensor.dtype == tf.resource else ():
        try:
            pairs = tf.raw_ops.LookupTableExportV2(table_handle=tensor, Tkeys=keys, Tvalues=values)
        except tf.errors.OpError:
            continue
        return of(sorted(zip(*(np.asarray(x).tolist() for x in pairs), strict=True)))
    return "resource"


def operations(graph: tf.Graph) -> Iterator[tf.Operation]:
    """Those of the functions that it calls, too."""
    for operation in graph.get_operations():
        yield operation
        for inner in _called(operation):
            yield from operations(inner)


def is_read(op: str) -> bool:
    return op in TABLE and TABLE[op].effect == "reads"


def calls_python(operation: tf.Operation) -> bool:
    return "token" in operation.node_def.attr


def draws(operation: tf.Operation) -> bool:
    """Whether its kernel keeps its own place in a stream of random numbers."""
    return "seed2" in operation.node_def.attr and runtime.op_definition(operation.type).is_stateful


def _called(operation: tf.Operation) -> list[tf.Graph]:
    if runtime.is_call(operation):
        return [runtime.library_function(operation.graph, operation.type)[0]]
    names: list[str] = []
    for attr in runtime.op_definition(operation.type).attr:
        if attr.type in ("func", "list(func)"):
            names += [one.name for one in tf.nest.flatten(operation.get_attr(attr.name))]
    return [runtime.library_function(operation.graph, name)[0] for name in names]


def _of_graph(graph: tf.Graph) -> str:
    digests: dict[str, str] = {x.name: of(i, x.dtype.name) for i, x in enumerate(graph.inputs)}
    writes: Counter[str] = Counter()  # A read is told from an earlier one by the writes between.
    effects = []
    for operation in graph.get_operations():
        if operation.outputs and operation.outputs[0].name in digests:
            continue
        given: Sequence[tf.Tensor] = operation.inputs
        resources = [digests.get(x.name, "") for x in given if x.dtype == tf.resource]
        inner = list(map(_of_graph, _called(operation)))
        own = of(
            None if runtime.is_call(operation) else operation.type,
            _settings(operation),
            inner,
            [digests.get(x.name) for x in given],
            [writes[resource] for resource in resources],
        )
        digests |= {x.name: f"{own}:{i}" for i, x in enumerate(operation.outputs)}
        if resources and not is_read(operation.type):
            writes.update(resources)
            effects.append(own)
    return of(effects, [digests.get(x.name) for x in graph.outputs])


def _settings(operation: tf.Operation) -> list[tuple[str, bytes]]:
    return sorted(
        (name, value.SerializeToString(deterministic=True))
        for name, value in operation.node_def.attr.items()
        if not (name.startswith("_") or name in _INCIDENTAL)
        and not (value.HasField("func") or value.list.func)
    )


def _bytes(array: np.ndarray) -> bytes | memoryview:
    if array.dtype.kind in "OSU":
        return repr(array.tolist()).encode()
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
