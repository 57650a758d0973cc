"""Write an endpoint as a SavedModel that TensorFlow Serving can run on a CPU."""

import contextlib
import gc
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from google.protobuf.message import DecodeError

from samestep.compat import text_ops
from samestep.compat.saved_model import CUDNN_SWITCHES, SavedModel, layers_within
from samestep.errors import InputError
from samestep.exporting import names
from samestep.exporting.endpoint import Endpoint
from samestep.serve.codec import DEFAULT_SIGNATURE
from samestep.serve.servable import describe
from samestep.serve.storage import GRAPH_FILE

_PYTHON_OPS = ("PyFunc", "EagerPyFunc")
_DISTRIBUTED_OPS = ("Collective", "Nccl")


@contextlib.contextmanager
def without_cudnn(owners: Sequence[Any]) -> Iterator[None]:
    """While a GPU is visible, Keras runs a GRU or LSTM as a cuDNN op, which has no CPU kernel."""
    layers = (layer for owner in owners for layer in layers_within(owner))
    switches = [(one, name) for one in layers for name in CUDNN_SWITCHES if hasattr(one, name)]
    before = [getattr(layer, name) for layer, name in switches]
    try:
        for layer, name in switches:
            setattr(layer, name, False)
        yield
    finally:
        for (layer, name), setting in zip(switches, before, strict=True):
            setattr(layer, name, setting)


def save(endpoint: Endpoint, path: Path, aliases: Mapping[str, str]) -> list[Any]:
    """Write the SavedModel, and return the nodes of its graph.

    Args:
        aliases: Further names for outputs, each with the output that it stands for.
    """

    def serve(*tensors: tf.Tensor) -> Mapping[str, tf.Tensor]:
        outputs = endpoint.function(dict(zip(endpoint.specs, tensors, strict=True)))
        return {**outputs, **{alias: outputs[name] for alias, name in aliases.items()}}

    op_names = dict(zip(endpoint.specs, names.for_tensorflow(list(endpoint.specs)), strict=True))
    specs = [tf.TensorSpec.from_spec(endpoint.specs[name], op) for name, op in op_names.items()]
    archive = keras.export.ExportArchive()
    try:
        traced = archive.add_endpoint(DEFAULT_SIGNATURE, serve, specs).get_concrete_function()
        for owner in [*endpoint.owners, *_tables_used_by(traced)]:
            if getattr(owner, "built", True):
                archive.track(owner)
        archive.write_out(str(path), verbose=False)
    except (ValueError, TypeError, AssertionError, AttributeError, NotImplementedError) as error:
        raise InputError(
            "The model runs eagerly but cannot be saved as a graph for any number of rows. Use "
            "tensor ops rather than NumPy or Python branches, and create layers and lookup tables "
            f"outside `preprocess` and `postprocess`. The cause: {describe(error)}"
        ) from error

    saved = SavedModel.FromString((path / GRAPH_FILE).read_bytes())
    graph = saved.meta_graphs[0]
    if any(name != op for name, op in op_names.items()):
        # Servers look an input up by its key in the signature, which may be any text.
        inputs = graph.signature_def[DEFAULT_SIGNATURE].inputs
        tensors = {name: inputs[op].SerializeToString() for name, op in op_names.items()}
        inputs.clear()
        for name, tensor in tensors.items():
            inputs[name].ParseFromString(tensor)
        (path / GRAPH_FILE).write_bytes(saved.SerializeToString())
    functions = {f.signature.name: f.node_def for f in graph.graph_def.library.function}
    nodes = [*graph.graph_def.node, *(node for body in functions.values() for node in body)]
    return [node for node in nodes if node.op not in functions]


def _tables_used_by(function: Any) -> list[Any]:
    """The lookup tables that a traced function uses, which must be saved with it.

    A trace keeps only a table's handle, and the user's code can reach the table through any dict,
    attribute or helper. So the tables are found among all live objects, by their handles.
    """
    handles = {id(tensor) for tensor in function.captured_inputs if tensor.dtype == tf.resource}
    if not handles - {id(variable.handle) for variable in function.variables}:
        return []
    kind = tf.saved_model.experimental.TrackableResource
    tables = (found for found in gc.get_objects() if issubclass(type(found), kind))
    return [table for table in tables if any(id(v) in handles for v in vars(table).values())]


def require_stock_ops(nodes: Sequence[Any]) -> None:
    """Refuse ops that the `tensorflow/serving` image cannot run."""
    ops = sorted({node.op for node in nodes})
    if on_gpu := [op for op in ops if op.startswith("Cudnn")]:
        raise InputError(
            f"The model uses {', '.join(on_gpu)}, which a server without a GPU cannot run. Create "
            "that GRU or LSTM with use_cudnn=False, or export with CUDA_VISIBLE_DEVICES set to ''."
        )
    refused = _PYTHON_OPS + _DISTRIBUTED_OPS
    known = {*vars(tf.raw_ops), *text_ops.names()}
    if foreign := [op for op in ops if op.startswith(refused) or op.replace(">", "_") not in known]:
        raise InputError(
            f"The model uses {', '.join(foreign)}, which a stock TensorFlow Serving cannot "
            "run. Rewrite that part (tf.py_function, tf.numpy_function, a plug-in op or an "
            "all-reduce) in ordinary TensorFlow ops."
        )


def output_names(version: Path) -> set[str]:
    """The outputs of a version that is already exported. Empty if it cannot be read."""
    try:
        graph = SavedModel.FromString((version / GRAPH_FILE).read_bytes()).meta_graphs[0]
    except (OSError, DecodeError, IndexError):
        return set()
    return set(graph.signature_def[DEFAULT_SIGNATURE].outputs)
