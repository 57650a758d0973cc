"""`tf.contrib`, which TensorFlow 2 removed, as far as its parts have a home today.

The layers are in TF-Slim, and the recurrent cells in `tf.compat.v1`.
"""

import contextlib
import functools
import importlib
import types
from collections.abc import Callable
from typing import Any

import tensorflow as tf

v1 = tf.compat.v1


class ExponentialUpdateLossScaleManager(tf.compat.v1.mixed_precision.LossScale):
    """Unlike `DynamicLossScale`, it falls by a ratio of its own, and not at each overflow."""

    def __init__(
        self,
        init_loss_scale: float,
        incr_every_n_steps: int,
        decr_every_n_nan_or_inf: int = 2,
        incr_ratio: float = 2,
        decr_ratio: float = 0.8,
    ) -> None:
        super().__init__()
        self._config = {
            "init_loss_scale": init_loss_scale,
            "incr_every_n_steps": incr_every_n_steps,
            "decr_every_n_nan_or_inf": decr_every_n_nan_or_inf,
            "incr_ratio": incr_ratio,
            "decr_ratio": decr_ratio,
        }
        self._scale = self._add_weight("loss_scale", float(init_loss_scale), tf.float32)
        self._good = self._add_weight("good_steps", 0, tf.int32)
        self._bad = self._add_weight("bad_steps", 0, tf.int32)

    def __call__(self) -> tf.Tensor:
        return tf.convert_to_tensor(self._scale)

    get_loss_scale = __call__

    def get_config(self) -> dict[str, Any]:
        return dict(self._config)

    def update(self, grads: Any) -> tuple[Any, tf.Tensor]:
        """The op that changes the scale, and whether the gradients are to be applied."""
        config, scale = self._config, self()
        finite = _are_finite(grads)
        good = tf.where(finite, self._good + 1, 0)
        bad = tf.where(finite, self._bad, self._bad + 1)
        rises = finite & (good >= config["incr_every_n_steps"])
        falls = ~finite & (bad >= config["decr_every_n_nan_or_inf"])
        higher = scale * config["incr_ratio"]
        scale = tf.where(rises & tf.math.is_finite(higher), higher, scale)
        scale = tf.where(falls, tf.maximum(1.0, scale * config["decr_ratio"]), scale)
        counts = [
            count.assign(tf.where(rises | falls, 0, value))
            for count, value in ((self._good, good), (self._bad, bad))
        ]
        return tf.group(self._scale.assign(scale), *counts), finite


class FixedLossScaleManager(tf.compat.v1.mixed_precision.FixedLossScale):
    def __init__(self, loss_scale: float) -> None:
        super().__init__(loss_scale)

    def get_loss_scale(self) -> tf.Tensor:
        return self()

    def update(self, grads: Any) -> tuple[Any, tf.Tensor]:
        return tf.no_op(), _are_finite(grads)


class LossScaleOptimizer(tf.compat.v1.mixed_precision.MixedPrecisionLossScaleOptimizer):
    """It skips a step whose gradients overflow, whichever the manager."""

    def __init__(self, opt: Any, loss_scale_manager: Any) -> None:
        super().__init__(opt, loss_scale_manager)

    def _doing_dynamic_loss_scaling(self) -> bool:
        return True


def _are_finite(gradients: Any) -> tf.Tensor:
    values = [getattr(one, "values", one) for one in tf.nest.flatten(gradients) if one is not None]
    return tf.reduce_all([tf.reduce_all(tf.math.is_finite(one)) for one in values])


def _sequence_loss(
    logits: Any,
    targets: Any,
    weights: Any,
    average_across_timesteps: bool = True,
    average_across_batch: bool = True,
    name: Any = None,
) -> Any:
    losses = tf.nn.sparse_softmax_cross_entropy_with_logits(targets, logits) * weights
    axes = [0] * average_across_batch + [1] * average_across_timesteps
    if not axes:
        return losses
    return tf.math.divide_no_nan(tf.reduce_sum(losses, axes), tf.reduce_sum(weights, axes))


def _all_sum(tensors: list[Any]) -> list[Any]:
    total = tf.add_n(tensors)
    return [tf.identity(total) for _ in tensors]


class _Module(types.ModuleType):
    """It looks in its homes, which are imported only then, for the names that have moved."""

    def __init__(self, name: str, *homes: Callable[[], Any], **members: Any) -> None:
        super().__init__(f"tensorflow.{name}")
        vars(self).update(members, _homes=homes)

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            names = [name for home in self._homes for name in dir(home())]
            return [name for name in (*vars(self), *names) if not name.startswith("_")]
        if not name.startswith("__"):
            for home in self._homes:
                with contextlib.suppress(AttributeError):
                    return getattr(home(), name)
        raise AttributeError(
            f"TensorFlow 2 has removed {self.__name__}.{name}, and samestep knows no package "
            "that has it now. Replace it in the script."
        )


@functools.cache
def _slim() -> Any:
    try:
        slim = importlib.import_module("tf_slim")
    except ModuleNotFoundError:
        raise ImportError(
            "This part of tf.contrib is now the package tf-slim. Install it: pip install tf-slim"
        ) from None
    return slim


def _in_slim(name: str) -> Callable[[], Any]:
    return lambda: _slim() and importlib.import_module(f"tf_slim.{name}")


def package() -> types.ModuleType:
    """What a TensorFlow 1 script knows as `tf.contrib`."""
    nets = ("alexnet", "inception", "overfeat", "resnet_utils", "resnet_v1", "resnet_v2", "vgg")
    net_homes = [
        lambda name=name: _in_slim(f"nets.{name}")() and _in_slim("nets")() for name in nets
    ]
    slim = _Module("contrib.slim", _slim, nets=_Module("contrib.slim.nets", *net_homes))
    layers = _Module("contrib.layers", _slim)
    framework = _Module("contrib.framework", _slim, nest=tf.nest)
    rnn = _Module("contrib.rnn", lambda: v1.nn.rnn_cell, lambda: v1.nn)
    # Scripts also name the modules in which contrib defined things: contrib.layers.python.layers.
    for room, inner in ((slim, "slim"), (layers, "layers"), (framework, "ops")):
        room.python = _Module(f"{room.__name__[11:]}.python", **{inner: room})  # type: ignore[attr-defined]
    return _Module(
        "contrib",
        slim=slim,
        layers=layers,
        framework=framework,
        rnn=rnn,
        losses=_Module("contrib.losses", lambda: _slim().losses),
        metrics=_Module("contrib.metrics", lambda: _slim().metrics),
        mixed_precision=_Module(
            "contrib.mixed_precision",
            LossScaleOptimizer=LossScaleOptimizer,
            FixedLossScaleManager=FixedLossScaleManager,
            ExponentialUpdateLossScaleManager=ExponentialUpdateLossScaleManager,
        ),
        seq2seq=_Module("contrib.seq2seq", sequence_loss=_sequence_loss),
        nccl=_Module("contrib.nccl", all_sum=_all_sum),
        data=_Module("contrib.data", lambda: v1.data.experimental, lambda: v1.data),
        distribute=_Module("contrib.distribute", lambda: v1.distribute),
        keras=v1.keras,
    )
