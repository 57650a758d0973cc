"""The private parts of TensorFlow that taking over a `Session.run` needs."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.compat import versions
from samestep.compat.patching import Patch

with versions.private_names():
    from tensorflow.python.client.session import BaseSession
    from tensorflow.python.eager import context
    from tensorflow.python.framework import tensor_shape

Feeds = Mapping[Any, np.ndarray]  # By `tensor.ref()`.
Run = Callable[..., list[Any]]  # Takes targets, fetches and feeds. The last gets the RunMetadata.


def runs(override: Callable[..., list[Any]]) -> list[Patch]:
    """Every run of a session, as `override(stock, session, targets, fetches, feeds)`.

    `stock` is a `Run`. It can feed and fetch inside a branch, which `Session.run` refuses.
    """

    def run(stock: Any, session: Any, handle: Any, *arguments: Any) -> Any:
        if handle is not None:  # A partial run.
            return stock(session, handle, *arguments)
        *own, options, metadata = arguments

        def stock_run(targets: Any, fetches: Any, feeds: Feeds, *, is_last: bool = True) -> Any:
            others = [x for x in fetches if x.ref() not in feeds]
            settings = options, metadata if is_last else None
            found = (
                stock(session, None, targets, others, feeds, *settings) if targets or others else []
            )
            values = iter(found)
            return [
                np.asarray(feeds[x.ref()])[()] if x.ref() in feeds else next(values)
                for x in fetches
            ]

        return override(stock_run, session, *own)

    def make_callable(stock: Any, session: Any, options: Any) -> Any:
        """Keras 2 calls one of these for each batch, in graph mode."""
        if options.tensor_connection or options.HasField("run_options"):
            return stock(session, options)
        find = session.graph.as_graph_element
        targets = [find(name) for name in options.target]
        fetches, fed = ([_tensor(find(x)) for x in own] for own in (options.fetch, options.feed))

        def call(*values: Any, **_: Any) -> Any:
            feeds = {tensor.ref(): value for tensor, value in zip(fed, values, strict=True)}
            return session._do_run(None, list(map(_operation, targets)), fetches, feeds, None, None)

        return call

    return [
        (BaseSession, "_do_run", run),
        (BaseSession, "_make_callable_from_options", make_callable),
    ]


def _tensor(element: Any) -> tf.Tensor:
    return element.outputs[0] if isinstance(element, tf.Operation) else element


def _operation(element: Any) -> tf.Operation:
    return getattr(element, "op", element)


@contextlib.contextmanager
def as_in_tensorflow_2() -> Iterator[None]:
    """Eager execution and today's shapes, away from the script's own graph."""
    before, tensor_shape._TENSORSHAPE_V2_OVERRIDE = tensor_shape._TENSORSHAPE_V2_OVERRIDE, True
    try:
        with _empty_graph().as_default(), context.eager_mode():
            yield
    finally:
        tensor_shape._TENSORSHAPE_V2_OVERRIDE = before


_empty_graph = functools.cache(tf.Graph)
