"""The user's own function, as TensorFlow runs it on one device, but leaving no trace.

It is a copy of TensorFlow's definition and not of the engine's graph, so a fault in reading the
graph shows too.
"""

import functools
import itertools
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from samestep.compat import checking, runtime
from samestep.graph.reading import Concrete
from samestep.runtime import shards, tuning

# They only tell the world something, so the copy goes without them.
TELLING = {"PrintV2", "FlushSummaryWriter", "WriteSummary", "WriteRawProtoSummary"}
TELLING |= {f"Write{kind}Summary" for kind in ("Scalar", "Histogram", "Image", "Audio", "Graph")}
_numbers = itertools.count()


class Whole:
    """Its random operations start at the beginning of their streams in each call."""

    def __init__(
        self,
        concrete: Concrete,
        seeds: Mapping[tuple[str, str], int],
        *,
        draws: bool,
        taps: Sequence[tf.Tensor] = (),
    ) -> None:
        """`seeds` are for unseeded operations, by their function's name and their own.

        If it `draws` from a kernel's stream, it runs without XLA, which would ignore the seeds.
        The `taps` are tensors of its outermost graph, which it returns after its own outputs.
        """
        self._definitions = checking.definitions(concrete, taps)
        self._draws, self._name = draws, ""
        self._defined: list[str] = []
        weakref.finalize(self, runtime.remove_functions, self._defined).atexit = False
        for definition in self._definitions:
            for node in definition.node_def:
                if node.op in TELLING:
                    node.op = "NoOp"
                    node.input[:] = [name for name in node.input if name.startswith("^")]
                    node.attr.clear()
                elif (key := (definition.signature.name, node.name)) in seeds:
                    node.attr["seed"].i = seeds[key]
            for attributes in (definition.attr, *(node.attr for node in definition.node_def)):
                if draws and "_XlaMustCompile" in attributes:
                    del attributes["_XlaMustCompile"]

    def __call__(self, inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        if self._draws or not self._name:
            self._define()
        for tensor in inputs:
            shards.join(tensor)
        config = tuning.graph_settings(optimize=False).SerializeToString()
        count = len(self._definitions[-1].signature.output_arg)
        return runtime.call_function(self._name, inputs, count, config)

    def move_norms(self, times: float) -> bool:
        """Move each batch norm's output by so many times its kernel's error. False if none is."""
        added = {}
        for definition in self._definitions:
            moved, nodes = {}, list(definition.node_def)
            for node in nodes:
                if node.op == "FusedBatchNormV3" and _setting(node, "is_training").b:
                    layout, epsilon = _setting(node, "data_format").s, _setting(node, "epsilon").f
                    called = _moved_norm(node.attr["T"].type, layout.decode(), epsilon, times)
                    op, (output,) = called.signature.name, called.signature.output_arg
                    name, y, added[op] = f"{node.name}_moved", f"{node.name}:y:0", called
                    definition.node_def.add(name=name, op=op, input=[y, *node.input[:3]])
                    moved[y] = f"{name}:{output.name}:0"
            for node in nodes:
                node.input[:] = [moved.get(name, name) for name in node.input]
        self._definitions[:0], self._name = added.values(), ""
        return bool(added)

    def _define(self) -> None:
        """Under new names, so that no kernel is shared with the user's function."""
        runtime.remove_functions(self._defined)
        self._defined.clear()
        suffix = f"_whole_{next(_numbers)}"
        known = {definition.signature.name for definition in self._definitions}
        for original in self._definitions:
            definition = type(original)()
            definition.CopyFrom(original)
            self._name = definition.signature.name = original.signature.name + suffix
            for node in definition.node_def:
                node.op += suffix * (node.op in known)
                for called in _called(node):
                    called.name += suffix * (called.name in known)
            runtime.add_function(definition)
            self._defined.append(self._name)


def _setting(node: Any, name: str) -> Any:
    defaults = {attr.name: attr.default_value for attr in runtime.op_definition(node.op).attr}
    return node.attr.get(name, defaults[name])


@functools.cache
def _moved_norm(dtype: int, layout: str, epsilon: float, times: float) -> Any:
    """The definition of a function that measures the error against float64."""

    def move(*inputs: tf.Tensor) -> tf.Tensor:
        y, x, gamma, beta = (tf.cast(one, tf.float64) for one in inputs)
        axes = [axis for axis, letter in enumerate(layout) if letter != "C"]
        mean, variance = tf.nn.moments(x, axes, keepdims=True)
        gamma, beta = (tf.reshape(one, tf.shape(mean)) for one in (gamma, beta))
        exact = tf.nn.batch_normalization(x, mean, variance, beta, gamma, epsilon)
        return tf.cast(y + times * (exact - y), inputs[0].dtype)

    images, vector = tf.TensorSpec([None] * len(layout), tf.as_dtype(dtype)), tf.TensorSpec([None])
    traced = tf.function(move, autograph=False).get_concrete_function(
        images, images, vector, vector
    )
    return checking.definitions(traced)[-1]


def _called(node: Any) -> Iterator[Any]:
    for value in node.attr.values():
        yield from [value.func] if value.HasField("func") else value.list.func
