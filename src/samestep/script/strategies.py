"""A script's own strategy stands in as one replica, and its device settings leave ours alone."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from samestep.compat import older_apis, patching, scripts, tracing

_NAMES = (
    "MirroredStrategy",
    "MultiWorkerMirroredStrategy",
    "OneDeviceStrategy",
    "CentralStorageStrategy",
)


class OneReplica(tf.distribute.Strategy):
    """TensorFlow's default strategy, in a form that can be made and entered anywhere."""

    def __init__(self, *_: Any, **__: Any) -> None:
        self.__dict__.update(tf.distribute.get_strategy().__dict__)

    @contextlib.contextmanager
    def scope(self) -> Iterator["OneReplica"]:
        yield self

    def run(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        options: Any = None,
    ) -> Any:
        return tracing.converted_as_its_caller(fn)(*args, **kwargs or {})

    run.autograph_info__ = None  # type: ignore[attr-defined]
    experimental_run_v2 = run

    def make_dataset_iterator(self, dataset: tf.data.Dataset) -> Any:
        return _restartable(super().make_dataset_iterator(dataset))

    def make_input_fn_iterator(self, *args: Any, **kwargs: Any) -> Any:
        return _restartable(super().make_input_fn_iterator(*args, **kwargs))

    @property
    def extended(self) -> Any:
        return _Extended(super().extended)

    @property
    def cluster_resolver(self) -> Any:
        """Scripts ask it which worker is the chief."""
        return tf.distribute.cluster_resolver.TFConfigClusterResolver()


class _Extended:
    """The default strategy refuses to name its device."""

    def __init__(self, extended: Any) -> None:
        self._extended = extended
        first = (tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU"))[0]
        self.worker_devices = self.parameter_devices = (first.name,)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._extended, name)


def _restartable(iterator: Any) -> Any:
    """The default strategy's own `initialize` works only in a graph."""

    def initialize() -> list[tf.Operation]:
        scripts.start_again(iterator)
        return []

    if tf.executing_eagerly():
        iterator.initialize = initialize
    return iterator


def stand_in() -> None:
    classes = {name: type(name, (OneReplica,), {}) for name in _NAMES}
    for module in scripts.strategy_modules():
        for name in _NAMES:
            if hasattr(module, name):
                setattr(module, name, classes[name])
    patching.wrap(tf.compat.v1.Session, "__init__", _on_the_devices_there_are)
    patching.after_import(
        "tensorflow_estimator.python.estimator.run_config",
        lambda module: patching.install(
            (module.RunConfig, name, _without_our_strategies) for name in ("__init__", "replace")
        ),
    )


def _without_our_strategies(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """An Estimator with no strategy is one replica, and runs in an ordinary session."""
    kwargs = {name: None if isinstance(x, OneReplica) else x for name, x in kwargs.items()}
    return stock(*args, **kwargs)


def _on_the_devices_there_are(
    stock: Any, session: Any, target: Any = "", graph: Any = None, config: Any = None
) -> None:
    """A graph may name "/gpu:3" on a machine with fewer GPUs."""
    own = tf.compat.v1.ConfigProto()
    own.CopyFrom(older_apis.default_session_config() if config is None else config)
    own.allow_soft_placement = True
    stock(session, target, graph, own)
