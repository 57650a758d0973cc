"""One loaded version of a model.

It is run as TensorFlow Serving runs it: as a graph in its own session, without any of the model's
Python code. So models from TensorFlow 1 and 2 load in the same way, and a version's memory is freed
with its `Servable`.
"""

import contextlib
import math
import re
import shutil
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf import json_format

from samestep.compat import saved_model as internals
from samestep.compat import text_ops
from samestep.serve import storage, warmup
from samestep.serve.codec import DEFAULT_SIGNATURE, Arrays, quote
from samestep.serve.config import Settings
from samestep.serve.status import Code, RequestError
from samestep.storage.remote import Folder, RemotePath

_BULKY_BYTES = 1 << 20
_STRINGS_SEEN = 1024


class Signature:
    """One function of a model, from named arrays to named arrays."""

    def __init__(self, session: tf.compat.v1.Session, definition: Any, timeout_ms: int) -> None:
        self._session = session
        self._timeout_ms = timeout_ms
        self._functions: dict[int, Callable[..., list[Any]]] = {}
        self._optimizing = threading.Lock()
        self._inputs = dict(sorted(definition.inputs.items()))
        self._outputs = dict(sorted(definition.outputs.items()))
        self.input_dtypes = {name: _dtype(info) for name, info in self._inputs.items()}
        self.output_names = list(self._outputs)
        self.defaults = {
            name: tf.make_ndarray(value) for name, value in definition.defaults.items()
        }
        tensors = [*self._inputs.values(), *self._outputs.values()]
        self.is_batchable = bool(self._inputs) and all(map(_has_free_first_axis, tensors))
        self._bytes_per_row = self._bytes_per_value = 0
        for info in self._outputs.values() if self.is_batchable else ():
            sizes = [dim.size for dim in info.tensor_shape.dim]
            known = tf.as_dtype(info.dtype).size * math.prod(size for size in sizes if size > 0)
            if sizes.count(-1) == 1:
                self._bytes_per_row += known
            else:
                self._bytes_per_value += known

    def __call__(self, inputs: Arrays) -> Arrays:
        try:
            function = self._function(thread_pool=int(is_bulky(inputs)))
            results = function(*(inputs[name] for name in self._inputs))
        except tf.errors.OpError as error:
            code, hint = Code(error.error_code), self._wrong_shape_hint(inputs)
            if hint and code in (Code.INTERNAL, Code.UNKNOWN):
                code = Code.INVALID_ARGUMENT
            raise RequestError(hint + describe(error), code) from None
        except UnicodeDecodeError as error:
            # An op's error quoted bytes that are not UTF-8, so Python could not decode it.
            raise RequestError(_tidy(error.object.decode(errors="replace"))) from None
        return {
            name: np.asarray(result, object if isinstance(result, bytes) else None)
            for name, result in zip(self._outputs, results, strict=True)
        }

    def largest_likely_reply(self, inputs: Arrays) -> int:
        """Its bytes, if the outputs' free axes are the inputs'. 0 unless all begin with one."""
        if not self.is_batchable:
            return 0
        rows = max(len(inputs[name]) for name in self._inputs)
        values = max(inputs[name].size for name in self._inputs)
        return rows * self._bytes_per_row + values * self._bytes_per_value

    def prepare(self) -> None:
        """Optimize the graph now, which otherwise delays the first request."""
        with contextlib.suppress(RequestError, tf.errors.OpError):  # A request will report it.
            self._function(thread_pool=0)

    def _wrong_shape_hint(self, inputs: Arrays) -> str:
        """Shapes are not checked, as in TensorFlow Serving, but a wrong one explains a failure."""
        for name, info in self._inputs.items():
            declared = tf.TensorShape(info.tensor_shape)
            if not declared.is_compatible_with(shape := inputs[name].shape):
                return f"Input '{name}' has the shape {shape}, and the model declares {declared}: "
        return ""

    def _function(self, *, thread_pool: int) -> Callable[..., list[Any]]:
        if thread_pool not in self._functions:
            with self._optimizing:
                if thread_pool not in self._functions:
                    self._functions[thread_pool] = self._optimize(thread_pool)
        return self._functions[thread_pool]

    def _optimize(self, thread_pool: int) -> Callable[..., list[Any]]:
        feeds = [info.name for info in self._inputs.values()]
        fetches = [info.name for info in self._outputs.values()]
        if not all(feeds + fetches):
            raise RequestError("Signatures with sparse or ragged tensors cannot be served")
        return internals.session_callable(
            self._session, feeds, fetches, self._timeout_ms, thread_pool
        )


def _load(path: Path, settings: Settings, *, gpus: bool) -> tuple[tf.compat.v1.Session, Any]:
    with tf.Graph().as_default(), internals.without_deprecation_notes():
        session = tf.compat.v1.Session(config=_session_config(settings, gpus=gpus))
        tags = settings.saved_model_tags.split(",")
        return session, tf.compat.v1.saved_model.load(session, tags, str(path))


class Servable:
    """A SavedModel, loaded and warmed up."""

    def __init__(self, version: Folder, settings: Settings, *, gpus: bool = True) -> None:
        if isinstance(version, RemotePath):
            # The copy is kept, because a model may read its assets at any time.
            path = storage.download(version)
            weakref.finalize(self, shutil.rmtree, path, ignore_errors=True)
        else:
            path = version
        try:
            session, graph = _load(path, settings, gpus=gpus)
        except (tf.errors.NotFoundError, KeyError) as error:
            if "not registered" not in str(error):
                raise
            if not text_ops.load():
                raise ValueError(
                    f"{describe(error)} If that is an op of TF Text, install tensorflow-text."
                ) from None
            session, graph = _load(path, settings, gpus=gpus)
        if isinstance(version, RemotePath):
            for asset in graph.asset_file_def:
                if not (path / "assets" / asset.filename).exists():
                    raise ValueError(f"it has no assets/{asset.filename}")
        definitions = graph.signature_def
        self.metadata = {
            name: json_format.MessageToDict(
                definition,
                always_print_fields_with_no_presence=True,
                preserving_proto_field_name=True,
            )
            for name, definition in definitions.items()
        }
        self.serialized_signatures = {
            name: definition.SerializeToString() for name, definition in definitions.items()
        }
        self._signatures = {
            name: Signature(session, definition, settings.rest_api_timeout_in_ms)
            for name, definition in definitions.items()
            if not name.startswith("__saved_model_")
        }
        if settings.enable_model_warmup:
            if DEFAULT_SIGNATURE in self._signatures:
                self._signatures[DEFAULT_SIGNATURE].prepare()
            for name, inputs in warmup.read(path):
                self.signature(name)(inputs)

    def signature(self, name: str, code_if_missing: Code = Code.INVALID_ARGUMENT) -> Signature:
        if name not in self._signatures:
            raise RequestError(
                f"Serving signature name: {quote(name)} not found in signature def. "
                f"The model has {quote(sorted(self._signatures))}.",
                code_if_missing,
            )
        return self._signatures[name]


def is_bulky(inputs: Arrays) -> bool:
    """Whether a request has a string so long that it should be kept apart from the others."""
    strings = (array.flat[:_STRINGS_SEEN] for array in inputs.values() if array.dtype == object)
    return any(len(string) > _BULKY_BYTES for some in strings for string in some)


def describe(error: Exception) -> str:
    """The cause of a failure in one line, without TensorFlow's trail of nodes and stack frames."""
    text = error.message if isinstance(error, tf.errors.OpError) else str(error)
    return _tidy(text) or type(error).__name__


def _session_config(settings: Settings, *, gpus: bool) -> tf.compat.v1.ConfigProto:
    config = tf.compat.v1.ConfigProto(
        allow_soft_placement=True,
        device_count={} if gpus else {"GPU": 0},
        intra_op_parallelism_threads=settings.tensorflow_intra_op_parallelism,
    )
    config.gpu_options.allow_growth = True
    # A request keeps its thread from op to op, so a few slow ones could hold all of a pool. Bulky
    # requests get a second pool, which is faster than one large pool. All models share the two.
    threads = settings.tensorflow_inter_op_parallelism
    for name in ("usual", "bulky"):
        config.session_inter_op_thread_pool.add(
            num_threads=threads, global_name=f"{name}-{threads}"
        )
    return config


def _tidy(text: str) -> str:
    text = re.sub(r"\{\{function_node [^}]*\}\}|\[\[.*?\]\]\n?", "", text[:4000])
    text = re.split(r"Original stack trace|=== Source Location|\d+ successful operations", text)[0]
    return " ".join(text.split())[:600]


def _dtype(info: Any) -> str:
    return tf.as_dtype(info.dtype).base_dtype.name if info.name else "sparse or ragged"


def _has_free_first_axis(info: Any) -> bool:
    shape = info.tensor_shape
    return shape.unknown_rank or (len(shape.dim) > 0 and shape.dim[0].size == -1)
