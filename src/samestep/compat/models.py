"""The private parts of Keras's models, layers, losses, optimizers and callbacks."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from types import ModuleType
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from samestep.compat import versions
from samestep.compat.patching import Override, Patch, after_import, install, overriding


class _Absent:
    """In place of a class that this Keras does not have."""


Variable: Any = getattr(keras, "Variable", _Absent)  # Keras 3's. Keras 2 uses TensorFlow's.
Keras3Model: Any = _Absent if versions.keras_is_version_2() else keras.Model
MonitorCallback: Any = _Absent
if versions.keras_is_recent():
    with versions.private_names():
        from keras.src import backend, dtype_policies
        from keras.src.backend.common import global_state, masking
        from keras.src.backend.tensorflow import random as samplers
        from keras.src.backend.tensorflow.optimizer import TFOptimizer
        from keras.src.callbacks import monitor_callback
        from keras.src.layers.preprocessing.image_preprocessing import (
            base_image_preprocessing_layer,
        )
        from keras.src.losses import loss as loss_module
        from keras.src.random.seed_generator import GLOBAL_SEED_GENERATOR, global_seed_generator

        MonitorCallback = monitor_callback.MonitorCallback
        # Keras 3.16 moved the backend's operations into a package of their own.
        _backend_ops = getattr(backend.tensorflow, "ops", backend.tensorflow)
        _ImageLayer = base_image_preprocessing_layer.BaseImagePreprocessingLayer

__all__ = ["global_seed_generator"]


def keras_2_name() -> str:
    """Of the package that `tf.keras` means when it is Keras 2."""
    is_apart = os.environ.get("TF_USE_LEGACY_KERAS", "").lower() in ("1", "true")
    return "keras" if versions.keras_is_version_2() and not is_apart else "tf_keras"


def after_keras_2(patches: Callable[[ModuleType], Iterable[Patch]]) -> None:
    """Apply them once Keras 2 has been imported."""
    after_import(keras_2_name(), lambda own: install(patches(own)))


def patch_optimizers(in_keras_3: tuple[str, Override], in_keras_2: tuple[str, Override]) -> None:
    """Each is the name of a method, and what takes its place."""

    def of_both_kinds(own: ModuleType) -> list[Patch]:
        kinds = own.optimizers.Optimizer, own.optimizers.legacy.Optimizer
        return [(kind, *in_keras_2) for kind in kinds]

    if not versions.keras_is_version_2():
        install([(keras.Optimizer, *in_keras_3)])
    after_keras_2(of_both_kinds)


def keras_samplers(overrides: dict[str, Override]) -> list[Patch]:
    """The functions behind `keras.random` and every stock random layer."""
    return [(samplers, name, override) for name, override in overrides.items()]


def remat(override: Override) -> Patch:
    """The function behind `keras.remat` and `keras.RematScope`."""
    return _backend_ops if hasattr(_backend_ops, "remat") else _backend_ops.core, "remat", override


def variables_made_eagerly(when: Callable[[], bool]) -> Patch:
    """Also inside a `tf.function`. Keras's own initializers give the same numbers either way."""

    def initialize(stock: Any, variable: Any, initializer: Any) -> None:
        is_stock = type(initializer).__module__.startswith("keras.")
        with tf.init_scope() if is_stock and when() else contextlib.nullcontext():
            stock(variable, initializer)

    return backend.tensorflow.Variable, "_initialize_with_initializer", initialize


def with_mask_of(source: tf.Tensor, tensor: tf.Tensor) -> tf.Tensor:
    if (mask := masking.get_keras_mask(source)) is not None:
        masking.set_keras_mask(tensor, mask)
    return tensor


def optimizer_steps(*, update: Override, weight_decay: Override) -> list[Patch]:
    """`update(stock, optimizer, gradients, weights, rate)`; `weight_decay(.., weights)`."""
    return [
        (TFOptimizer, "_backend_update_step", update),
        (TFOptimizer, "_apply_weight_decay", weight_decay),
    ]


def weights_along_the_batch_axis() -> Patch:
    """Let a row's weight apply to all of its tokens. Keras would align the last axes."""

    def align(stock: Any, *pair: Any, **options: Any) -> Any:
        pair = stock(*pair, **options)
        ranks = [x.shape.rank or 0 for x in pair]
        return tuple(
            x[(..., *[None] * (max(ranks) - n))] if 0 < n < max(ranks) else x
            for x, n in zip(pair, ranks, strict=True)
        )

    return loss_module, "squeeze_or_expand_to_same_rank", align


def slots(optimizer: keras.Optimizer, weight: keras.Variable) -> list[tf.Variable]:
    """SGD's momentum, if it has one, or Adam's two moments."""
    if isinstance(optimizer, keras.optimizers.SGD):
        kinds = [optimizer.momentums] if optimizer.momentum else []
    else:
        kinds = [optimizer._momentums, optimizer._velocities]
    return [storage(kind[optimizer._get_variable_index(weight)]) for kind in kinds]


def decays(optimizer: keras.Optimizer, weight: keras.Variable) -> bool:
    return bool(optimizer._use_weight_decay(storage(weight)))


def weights_of(optimizer: keras.Optimizer) -> list[keras.Variable]:
    """Those that it was built on."""
    return list(optimizer._trainable_variables)


def learning_rate_source(optimizer: keras.Optimizer) -> Any:
    """The variable, schedule or function that the optimizer reads its learning rate from."""
    return optimizer._learning_rate


def has_own_moments(layer: keras.layers.BatchNormalization) -> bool:
    return type(layer)._moments is not keras.layers.BatchNormalization._moments


def everything_in_float64() -> contextlib.AbstractContextManager[None]:
    """Overrule the float dtype that a layer or a loss was given, or that a saved model records."""

    def get(original: Callable[[Any], Any], identifier: Any) -> Any:
        policy = original(identifier)
        return original("float64") if "float" in policy.compute_dtype else policy

    def call_loss(original: Callable[..., Any], loss: keras.Loss, *args: Any, **kwargs: Any) -> Any:
        before, loss._dtype = loss._dtype, "float64"
        try:
            return original(loss, *args, **kwargs)
        finally:
            loss._dtype = before

    def affine_matrix(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """RandomRotation and its kin would multiply float64 angles by a float32 constant."""

        def convert(stock: Callable[..., Any], x: Any, *args: Any, **kwargs: Any) -> Any:
            return stock(np.float64(x) if type(x) is float else x, *args, **kwargs)

        with overriding([(_backend_ops, "convert_to_tensor", convert)]):
            return original(*args, **kwargs)

    def l1_penalty(original: Callable[..., Any], regularizer: Any, x: Any) -> Any:
        """Keras 3.13 keeps the factor as a float32 tensor."""
        if not tf.is_tensor(regularizer.l1):
            return original(regularizer, x)
        return tf.cast(regularizer.l1, x.dtype) * tf.reduce_sum(tf.abs(x))

    return overriding(
        [
            (keras.regularizers.L1, "__call__", l1_penalty),
            (dtype_policies, "get", get),
            (keras.Loss, "__call__", call_loss),
            (_ImageLayer, "_compute_affine_matrix", affine_matrix),
        ]
    )


@contextlib.contextmanager
def new_global_seed_generator() -> Iterator[None]:
    """Set aside the generator that `keras.random` uses when it is given no seed."""
    before = global_state.get_global_attribute(GLOBAL_SEED_GENERATOR)
    global_state.set_global_attribute(GLOBAL_SEED_GENERATOR, None)
    try:
        yield
    finally:
        global_state.set_global_attribute(GLOBAL_SEED_GENERATOR, before)


def storage(variable: Any) -> tf.Variable:
    """The TensorFlow variable behind a Keras variable, whatever scope is open."""
    return variable._value if isinstance(variable, Variable) else variable


def layers_of(model: keras.Layer) -> list[keras.Layer]:
    """The model and every layer inside it, at any depth."""
    return list(model._flatten_layers())


def takes_training(model: keras.Layer) -> bool:
    return bool(model._call_has_training_arg)


class Compilation:
    """What `compile` sets on a model, kept apart, so that the model is saved without it."""

    def __init__(self, model: keras.Model, **arguments: Any) -> None:
        """With no arguments, it is what the model's own call of `compile` has set."""
        self._model, self._attributes = model, {}
        if arguments:
            before = dict(vars(model))
            vars(model).update(
                _self_setattr_tracking=False, _compile_loss=None, _compile_metrics=None
            )
            try:
                keras.Model.compile(model, optimizer=None, jit_compile=False, **arguments)
                del vars(model)["_compile_config"], vars(model)["stop_training"]
                self._attributes = {
                    k: v for k, v in vars(model).items() if v is not before.get(k, ...)
                }
            finally:
                vars(model).clear()
                vars(model).update(before)
        settled = vars(model) | self._attributes
        self.metrics = settled.get("_compile_metrics")  # One Keras metric that holds them all.
        self._loss, self._tracker = settled.get("_compile_loss"), settled.get("_loss_tracker")

    @property
    def loss_trackers(self) -> list[keras.Metric]:
        """The running means of the total loss and, with several outputs, of each one's loss."""
        return [self._tracker, *(self._loss.metrics if self._loss else [])]

    def applied(self, **more: Any) -> contextlib.AbstractContextManager[None]:
        return attributes_set(self._model, **self._attributes | more)


@contextlib.contextmanager
def attributes_set(model: keras.Model, **attributes: Any) -> Iterator[None]:
    """Set attributes for a while, without Keras or TensorFlow tracking them."""
    own = vars(model)
    before = {name: own[name] for name in attributes if name in own}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            own.pop(name, None)
        own.update(before)


def settle_direction(callback: Any, metrics: list[keras.Metric]) -> None:
    """Tell a callback that monitors a figure whether more is better, before it has seen any.

    Keras would ask the compiled model, at the first epoch's end, and flip the sign of `min_delta`
    then: a second time, in a run that has been resumed.
    """
    if not isinstance(callback, MonitorCallback) or callback.monitor_op is not None:
        return
    if callback.mode == "auto":
        name = callback.monitor.removeprefix("val_")
        inner = (one for metric in metrics for one in getattr(metric, "metrics", [metric]))
        known = {metric.name: getattr(metric, "_direction", None) for metric in inner}
        direction = known.get(name) or {"loss": "down", "accuracy": "up"}.get(name.split("_")[-1])
        if direction is None:
            return  # Keras asks for a `mode`, if the figure is ever compared.
        callback.mode = "max" if direction == "up" else "min"
    callback._set_monitor_op()
