"""Making a script's randomness in TensorFlow repeatable, without making it repeat.

A seeded `tf.random` operation in `Dataset.map` draws the same numbers in every epoch, and in a
parallel map the threads race for them. So such a function gets a seed with each element, from a
stream that moves on with each epoch.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from samestep.compat import models, patching, pipelines, tracing
from samestep.compat.patching import Patch
from samestep.passes import samplers
from samestep.runs.seeds import Seeds, hashed
from samestep.script.resume import digests

_ODD = 0x2545F4914F6CDD1D  # Mixes loop counters into a key.


class _Element:
    """The draws of one trace of a dataset's function."""

    def __init__(self, seed: tf.Tensor, draw: Callable[[], int], is_parallel: bool) -> None:
        self._seed, self._draw, self.is_parallel = seed, draw, is_parallel
        self._graph = tf.compat.v1.get_default_graph()
        self._draws: dict[int, int] = {}

    def pair(self, *own: Any) -> tf.Tensor:
        """Operations with the same seeds draw alike, as for a picture and its mask."""
        key = tf.constant(hashed(own if any(own) else self._draw()) % 2**63, tf.int64)
        for counter in tracing.loop_counters(self._graph):
            key = key * _ODD + tf.cast(counter, tf.int64)
        return tf.stack([key, self._seed])

    def patches(self) -> list[Patch]:
        def of_operation(options: dict[str, Any]) -> tf.Tensor:
            return self.pair(options.get("seed"), options.get("seed2"))

        def unless_seeded(override: Any, stock: Any, *args: Any, **kwargs: Any) -> Any:
            is_plain = (kwargs.get("seed") or kwargs.get("seed2")) and not self.is_parallel
            return stock(*args, **kwargs) if is_plain else override(stock, *args, **kwargs)

        own = samplers.stateless(of_operation)
        own = {name: functools.partial(unless_seeded, one) for name, one in own.items()}
        return [
            *tracing.stateful_samplers(own),
            *models.keras_samplers({"draw_seed": self._keras_seed} if self.is_parallel else {}),
            (tf.image, "sample_distorted_bounding_box", self._crop),
            tracing.inlined_functions(autograph=True),
        ]

    def _keras_seed(self, stock: Any, generator: Any) -> tf.Tensor:
        if not hasattr(generator, "state"):
            return self.pair() if generator is None else stock(generator)
        self._draws[id(generator)] = count = self._draws.get(id(generator), 0) + 1
        with tf.init_scope():
            first = int(models.storage(generator.state).numpy()[0])
        return self.pair(first, count)

    def _crop(
        self, stock: Any, size: Any, bounding_boxes: Any, seed: int = 0, **options: Any
    ) -> Any:
        if seed and not self.is_parallel:
            return stock(size, bounding_boxes, seed, **options)
        pair = self.pair(seed)
        return tf.image.stateless_sample_distorted_bounding_box(
            size, bounding_boxes, pair, **options
        )


class Pipelines:
    def __init__(self, seeds: Seeds | None) -> None:
        """With no `seeds`, only what the script has seeded is made repeatable."""
        self._seeds, self._local = seeds, threading.local()

    def patches(self) -> list[Patch]:
        dataset = tf.data.Dataset
        return [
            *((dataset, name, self._transform) for name in ("map", "flat_map", "interleave")),
            (dataset, "shuffle", self._shuffle),
            *([pipelines.operation_seeds(self._operation_seeds)] if self._seeds else []),
        ]

    def _operation_seeds(self, stock: Any, op_seed: Any) -> tuple[Any, Any]:
        assert self._seeds
        if op_seed is not None or pipelines.has_global_seed() or pipelines.is_in_pipeline():
            return stock(op_seed)
        return self._seeds.draw(), self._seeds.draw()

    def _shuffle(
        self,
        stock: Any,
        dataset: Any,
        buffer_size: Any,
        seed: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if (
            seed is None
            and self._seeds
            and not pipelines.has_global_seed()
            and pipelines.is_in_pipeline()
        ):
            self._local.wants_seed = True
            if element := getattr(self._local, "element", None):
                seed = _as_seed(element.pair())
        return stock(dataset, buffer_size, seed, *args, **kwargs)

    def _transform(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        options = inspect.signature(stock).bind(*args, **kwargs).arguments
        dataset, function = options.pop("self"), options.pop("map_func")
        if options.get("deterministic") is False:
            options["deterministic"] = True
        local, outer = self._local, getattr(self._local, "element", None)
        wanted, local.wants_seed, local.element = getattr(local, "wants_seed", False), False, None
        try:
            plain = stock(dataset, function, **options)
        finally:
            wants_seed, local.wants_seed, local.element = local.wants_seed, wanted, outer
        is_parallel = options.get("num_parallel_calls") not in (None, 1) or bool(
            outer and outer.is_parallel
        )
        if not (wants_seed or self._needs_seeds(plain, is_parallel)):
            return plain
        if pipelines.is_in_pipeline() and outer is None:  # The outer function is traced again.
            local.wants_seed = True
            return plain

        def seeded(value: Any, seed: tf.Tensor) -> Any:
            draw = (
                self._seeds.draw if self._seeds else functools.partial(next, iter(range(1, 2**31)))
            )
            before, local.element = outer, _Element(seed, draw, is_parallel)
            try:
                with patching.overriding(self._own_patches(local.element)):
                    body = tracing.converted(function)
                    return body(*value) if type(dataset.element_spec) is tuple else body(value)
            finally:
                local.element = before

        start = _as_seed(outer.pair()) if outer else 1
        stream = tf.data.Dataset.random(start, rerandomize_each_iteration=True)
        seeded = tf.autograph.experimental.do_not_convert(seeded)
        return stock(tf.data.Dataset.zip((dataset, stream)), seeded, **options)

    def _own_patches(self, element: _Element) -> list[Patch]:
        """They leave alone the function of a dataset that is made inside this one."""

        def only_here(override: Any, stock: Any, *args: Any, **kwargs: Any) -> Any:
            is_here = self._local.element is element
            return override(stock, *args, **kwargs) if is_here else stock(*args, **kwargs)

        own = element.patches()
        return [(owner, name, functools.partial(only_here, one)) for owner, name, one in own]

    def _needs_seeds(self, stage: tf.data.Dataset, is_parallel: bool) -> bool:
        for function in pipelines.functions(stage):
            for operation in digests.operations(function.graph):
                attributes = operation.node_def.attr
                if digests.draws(operation):
                    is_seeded = bool(attributes["seed"].i or attributes["seed2"].i)
                    if is_parallel if is_seeded else self._seeds:
                        return True
                elif is_parallel and operation.type == "AssignVariableOp":  # Keras's random layers.
                    return True
        return False


def _as_seed(pair: tf.Tensor) -> tf.Tensor:
    return tf.random.stateless_uniform([], pair, 1, 2**31 - 1, tf.int64)
