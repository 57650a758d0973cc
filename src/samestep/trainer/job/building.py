"""Calling the user's factories with the right dtypes and seeds, and checking what they return."""

import contextlib
import random
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np

from samestep.compat import models, patching, tracing
from samestep.errors import InputError

LOSS = "loss"  # With one optimizer, the name of the loss that it lowers.


@contextlib.contextmanager
def precision(name: str) -> Iterator[None]:
    """Make `name` Keras's default for a while. Float64 also needs `floatx`, for losses' sake."""
    with contextlib.ExitStack() as undo:
        undo.callback(keras.config.set_dtype_policy, keras.config.dtype_policy())
        undo.callback(keras.config.set_floatx, keras.config.floatx())
        keras.config.set_floatx("float64" if name == "float64" else "float32")
        keras.config.set_dtype_policy(name)
        if name == "float64":
            undo.enter_context(models.everything_in_float64())
        yield


@contextlib.contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed every generator that initial weights can come from, then put them all back."""
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        random.seed(seed)
        np.random.seed(seed % 2**32)
        with tracing.global_seed(seed, rewind=True), models.new_global_seed_generator():
            yield


@contextlib.contextmanager
def seeded_on_this_thread(seed: int, *, rewind: bool) -> Iterator[None]:
    """As `seeded`, while other threads read the user's data and may be drawing numbers for it."""

    def from_own(method: Callable[..., Any]) -> patching.Override:
        return lambda _stock, *args, **kwargs: method(*args, **kwargs)

    generators = {random: random.Random(seed), np.random: np.random.RandomState(seed % 2**32)}
    patches = [
        (module, name, from_own(getattr(own, name)))
        for module, own in generators.items()
        for name in module.__all__
        if hasattr(own, name)
    ]
    with (
        patching.overriding(patches),
        tracing.global_seed(seed, rewind=rewind),
        models.new_global_seed_generator(),
    ):
        yield


class Models(keras.Model):
    """Several named models as one, which is how callbacks and checkpoints see them."""

    def __init__(self, parts: Mapping[str, keras.Model]) -> None:
        super().__init__(name="models")
        self.parts = list(parts.values())
        self.built = True


def call_factory(option: str, factory: Callable[[], Any], kind: type, example: str) -> Any:
    """Return what the factory makes: one `kind`, or a dict of them."""
    if isinstance(factory, Mapping):
        return {name: call_factory(option, one, kind, example) for name, one in factory.items()}
    if isinstance(factory, kind) or not callable(factory):
        raise InputError(
            f"`{option}` is a {type(factory).__name__}, but must be a function that makes one, so "
            f"that the trainer can set its seed and precision: {option}={example}"
        )
    made = factory()
    several = isinstance(made, Mapping) and made
    if not all(isinstance(one, kind) for one in (made.values() if several else [made])):
        raise InputError(
            f"The `{option}` factory returned {made!r}; it must return a Keras 3 {option}, or a "
            "dict of them. Use `import keras`, not tf_keras."
        )
    return made


def own_metrics(metrics: Any) -> Any:
    """Metrics for this trainer alone, in its precision: objects are made again from configs."""
    if callable(metrics) and not isinstance(metrics, keras.Metric):
        made = metrics()
        return made if isinstance(made, list | tuple | dict) else [made]
    if isinstance(metrics, keras.Metric | str):
        metrics = [metrics]

    def rebuild(metric: Any) -> Any:
        if not isinstance(metric, keras.Metric):
            return metric
        try:
            return type(metric).from_config({**metric.get_config(), "dtype": None})
        except (TypeError, ValueError, NotImplementedError):
            raise InputError(
                f"The metric {metric.name} cannot be rebuilt from its config. Pass a factory: "
                f"metrics=lambda: [{type(metric).__name__}(...)]"
            ) from None

    return keras.tree.map_structure(rebuild, metrics) if metrics else None


def overrides(model: keras.Model, method: str) -> bool:
    return getattr(getattr(model, method), "__func__", None) is not getattr(keras.Model, method)


def refuse_half_weights(model: keras.Model) -> None:
    for variable in model.trainable_variables:
        if variable.dtype in ("float16", "bfloat16"):
            raise InputError(
                f"{variable.path} is stored in {variable.dtype}, where small updates are rounded "
                f'away. Remove the layer\'s `dtype` and pass precision="mixed_{variable.dtype}".'
            )
