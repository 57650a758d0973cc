"""The private parts of `fit` in Keras 3 and in tf_keras: its epochs, steps and own backups."""

import abc
import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Protocol

import keras
import tensorflow as tf

from samestep.compat import models, scripts, versions
from samestep.compat.patching import Override, Patch, overriding

if versions.keras_is_recent():
    with versions.private_names():
        from keras.src.backend.common import global_state
        from keras.src.backend.tensorflow import trainer
        from keras.src.random.seed_generator import GLOBAL_SEED_GENERATOR
        from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter

_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


@dataclass
class Execution:
    """One call of `train_function`: `count` batches from an iterator, unless it ends before."""

    step: int
    count: int
    iterator: Any


class Epochs(abc.ABC):
    """The epochs of one `fit`'s training data, as Keras's own loop would go through them."""

    dataset: tf.data.Dataset
    is_one_pass: bool  # An iterator goes on from one epoch into the next.
    has_own_length: bool = False  # Keras has built the number of epochs into the dataset.

    def begin(self) -> bool:
        """What Keras does before `on_epoch_begin`. False if the data has run out for good."""
        return True

    @abc.abstractmethod
    def executions(self) -> Iterator[Execution]: ...

    @abc.abstractmethod
    def ending(self) -> contextlib.AbstractContextManager[None]:
        """Around the reading of an epoch, which StopIteration may end."""

    @abc.abstractmethod
    def abandon(self) -> None:
        """Leave the present epoch, and stop whatever reads ahead."""

    @property
    @abc.abstractmethod
    def counters(self) -> dict[str, Any]:
        """What Keras has counted of the data."""

    @abc.abstractmethod
    def set_counters(self, counters: dict[str, Any]) -> None: ...


class Keras3Epochs(Epochs):
    def __init__(self, iterator: Any) -> None:
        self._own, self.dataset = iterator, iterator._distributed_dataset
        self.is_one_pass = iterator.steps_per_epoch not in (None, iterator._num_batches)

    def executions(self) -> Iterator[Execution]:
        for step, last, iterator in self._own.samestep_enumerate():
            yield Execution(step, last - step + 1, iterator)

    def ending(self) -> contextlib.AbstractContextManager[None]:
        return self._own.catch_stop_iteration()

    def abandon(self) -> None:
        self._own.reset()

    @property
    def counters(self) -> dict[str, Any]:
        own, epoch = self._own, getattr(self._own.data_adapter, "_epoch", None)
        return {"seen": own._steps_seen, "batches": own._num_batches, "epoch": epoch}

    def set_counters(self, counters: dict[str, Any]) -> None:
        self._own._steps_seen, self._own._num_batches = counters["seen"], counters["batches"]
        if counters["epoch"] is not None:
            self._own.data_adapter._epoch = counters["epoch"]


class Keras2Epochs(Epochs):
    def __init__(self, handler: Any) -> None:
        self._own, self._adapter, self.dataset = handler, handler._adapter, handler._dataset
        self.is_one_pass = not self._adapter.should_recreate_iterator()
        self.has_own_length = "TensorLike" in "".join(c.__name__ for c in type(self._adapter).mro())
        self._iterator: Any = None
        self._per_execution = int(handler._steps_per_execution)

    def begin(self) -> bool:
        own = self._own
        if self._iterator is None:
            self._iterator = iter(self.dataset)
        else:
            self.end()
        if own._insufficient_data:
            return False
        if not self.is_one_pass:
            self._iterator = iter(self.dataset)
            steps = own._infer_steps(own._steps_per_epoch, self.dataset)
            own._inferred_steps = own._inferred_steps if steps is None else steps
        return True

    def end(self) -> None:
        if self._iterator is not None:
            self._adapter.on_epoch_end()

    def executions(self) -> Iterator[Execution]:
        for step in self._own.samestep_steps():
            yield Execution(step, self._own.step_increment + 1, self._iterator)

    def ending(self) -> contextlib.AbstractContextManager[None]:
        return self._own.catch_stop_iteration()

    def abandon(self) -> None:
        if (reader := getattr(self._adapter, "_enqueuer", None)) and reader.is_running():
            reader.stop()
        self._iterator, self._own._insufficient_data = None, False
        self._own._steps_per_execution.assign(self._per_execution)

    @property
    def counters(self) -> dict[str, Any]:
        return {"batches": self._own._inferred_steps}

    def set_counters(self, counters: dict[str, Any]) -> None:
        self._own._inferred_steps = counters["batches"]


class Steering(Protocol):
    """What takes over the order of a `fit`'s epochs."""

    first_epoch: int | None  # If the loop is not to start where Keras would.

    def begin(self) -> bool: ...

    def executions(self) -> Iterator[Execution]: ...


Steer = Callable[[Callable[[], Epochs]], Steering | None]
"""Hears of each new reader of data, and answers if it is that of a `fit` which is to be steered."""


def keras_3_epochs(steer: Steer) -> Patch:
    def init(stock: Any, own: Any, *args: Any, **kwargs: Any) -> None:
        stock(own, *args, **kwargs)
        if steering := steer(lambda: Keras3Epochs(own)):
            own.samestep_enumerate = own._enumerate_iterator
            own._enumerate_iterator = lambda: (
                (one.step, one.step + one.count - 1, one.iterator) for one in steering.executions()
            )

    return trainer.TFEpochIterator, "__init__", init


def keras_2_epochs(steer: Steer) -> Patch:
    def init(stock: Any, own: Any, *args: Any, **kwargs: Any) -> None:
        stock(own, *args, **kwargs)
        made: list[Keras2Epochs] = []

        def make() -> Epochs:
            made.append(Keras2Epochs(own))
            return made[0]

        def enumerate_epochs(steering: Steering) -> Iterator[tuple[int, Any]]:
            if steering.first_epoch is not None:
                own._initial_epoch, own._initial_step = steering.first_epoch, 0
            with own._truncate_execution_to_epoch():
                for epoch in range(own._initial_epoch, own._epochs):
                    if not steering.begin():
                        return
                    yield epoch, None
                made[0].end()

        def steps(steering: Steering) -> Iterator[int]:
            for one in steering.executions():
                own._step_increment = one.count - 1
                yield one.step

        if steering := steer(make):
            own.samestep_steps = own.steps
            own.enumerate_epochs = lambda: enumerate_epochs(steering)
            own.steps = lambda: steps(steering)

    return _keras_2("engine.data_adapter").DataHandler, "__init__", init


def keras_3_arrays(override: Override) -> Patch:
    """Where `fit`, `evaluate` and `predict` turn whole arrays into tensors."""
    return ArrayDataAdapter, "get_tf_dataset", override


def keras_2_arrays(override: Override) -> Patch:
    return _keras_2("engine.data_adapter").TensorLikeDataAdapter, "__init__", override


def keras_2_step_functions(tf_keras: ModuleType, override: Override) -> list[Patch]:
    """`override(model, kind, stock, step)` makes `train_function` and `test_function`.

    `stock` reads a batch from an iterator in its own graph. `step(spec)` traces the same for a
    batch that is passed as an argument.
    """

    def maker(kind: str) -> Override:
        def make(stock: Any, model: Any, force: bool = False) -> Any:
            if (present := getattr(model, f"{kind}_function")) is not None and not force:
                return present
            with models.attributes_set(model, _steps_per_execution=None):
                on_iterator = stock(model, force)
            body = getattr(on_iterator, "python_function", on_iterator)

            def on_batch(batch: Any) -> Any:
                return body(iter([batch]))

            traced = tf.function(on_batch, reduce_retracing=True)
            if kind == "train":
                model.train_tf_function = traced  # The TensorBoard callback draws its graph.

            def step(spec: Any) -> Callable[[Any], Any]:
                is_eager = model.run_eagerly or tf.config.functions_run_eagerly()
                return on_batch if is_eager else traced.get_concrete_function(spec)

            setattr(model, f"{kind}_function", override(model, kind, on_iterator, step))
            return getattr(model, f"{kind}_function")

        return make

    return [(tf_keras.Model, f"make_{kind}_function", maker(kind)) for kind in ("train", "test")]


def listeners(callback_list: Any) -> list[Any]:
    """The callbacks that act before or after a training batch."""

    def listens(callback: Any) -> bool:
        if hasattr(callback, "_implements_train_batch_hooks"):  # tf_keras
            return bool(callback._implements_train_batch_hooks())
        if type(callback) is keras.callbacks.ModelCheckpoint:
            return bool(callback.save_freq != "epoch")
        return not all(hasattr(getattr(callback, hook), "_is_default") for hook in _BATCH_HOOKS)

    return list(filter(listens, callback_list.callbacks))


def steps_per_execution(model: Any) -> int:
    if isinstance(model, scripts.KerasTrainer):
        return int(model.steps_per_execution)
    return 1 if model._steps_per_execution is None else int(model._steps_per_execution)


def build(model: Any, batch: Any) -> None:
    """Have Keras 3 make the variables that its first step would, without taking a step."""
    if isinstance(model, scripts.KerasTrainer):
        model._symbolic_build(data_batch=batch)


def start_at(model: Any, epoch: int | None) -> None:
    """Where Keras 3's loop begins, whatever `initial_epoch` is."""
    if isinstance(model, scripts.KerasTrainer):
        model._initial_epoch = epoch


def starts_at(model: Any) -> int | None:
    """The epoch that a callback has made Keras 3's loop begin with."""
    return getattr(model, "_initial_epoch", None)


def begin_without_restoring(backup: Any) -> None:
    """`on_train_begin` of a BackupAndRestore. In Keras 3, that does nothing but restore."""
    if not isinstance(backup.model, scripts.KerasTrainer):
        state = _keras_2("distribute.worker_training_state").WorkerTrainingState
        with overriding([(state, "restore", lambda *_: None)]):
            backup.on_train_begin()


def global_seed_state() -> Any:
    """The variable from which `keras.random` draws when it has no seed, if it has been made."""
    if not versions.keras_is_recent():
        return None
    generator = global_state.get_global_attribute(GLOBAL_SEED_GENERATOR)
    return generator and generator.state


def keras_2_random() -> Any:
    """The `random.Random` that `set_random_seed` gives tf_keras, or None."""
    if models.keras_2_name() not in sys.modules:
        return None
    return getattr(_keras_2("backend")._SEED_GENERATOR, "generator", None)


def _keras_2(module: str) -> Any:
    return importlib.import_module(f"{models.keras_2_name()}.src.{module}")
