"""What only Keras knows: which layer an op belongs to, its mode, and whether this is `fit`."""

import contextlib
import inspect
import sys
import threading
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from samestep.check.evidence import Place
from samestep.check.probe import hooks, places, state
from samestep.check.probe.measure import streams
from samestep.check.probe.watch import arrays, feeds, pipelines, steps, variables
from samestep.check.probe.world import pacing
from samestep.compat import patching


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[tuple[Any, Any, Any]] = []  # the layers being called, with arguments
        self.called: Place | None = None  # from where the outermost one was


_thread = _Thread()
_made: dict[int, tuple[Any, Place | None]] = {}
_model_stacks: dict[int, list[Place]] = {}
_compiled: dict[int, Place | None] = {}
_running: list[Any] = []  # the models in `fit`, `evaluate` or `predict`


def _made_at(thing: Any) -> Place | None:
    return _made.get(id(thing), (None, None))[1]


def _built_at(model: Any) -> Place | None:
    """The outermost line that made the model and is not still running: `model = build()`."""
    running = places.stack()
    return next((p for p in reversed(_model_stacks.get(id(model), [])) if p not in running), None)


@hooks.on("make layer")
def _on_layer(original: Any, layer: Any, *args: Any, **kwargs: Any) -> None:
    origin = places.origin()
    # A loss that was named by a string is made later, by `fit`.
    named = _running and not hasattr(layer, "add_weight") and _compiled.get(id(_running[-1]))
    _made[id(layer)] = layer, named or origin.place
    if hasattr(type(layer), "fit"):
        _model_stacks[id(layer)] = places.stack()
    state.evidence.uses_keras = True
    original(layer, *args, **kwargs)


@hooks.on("call layer")
def _on_call(original: Any, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _thread.calls:
        _thread.called = places.here()
    _thread.calls.append((layer, args, dict(kwargs)))
    try:
        with places.owned_by(_made_at(layer)):
            return original(layer, *args, **kwargs)
    finally:
        _thread.calls.pop()


@hooks.on("call loss")
def _on_loss(original: Any, loss: Any, *args: Any, **kwargs: Any) -> Any:
    with places.owned_by(_made_at(loss)):
        return original(loss, *args, **kwargs)


@hooks.on("add weight")
def _on_weight(original: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    weight = original(layer, *args, **kwargs)
    regularizer = getattr(weight, "regularizer", None) or kwargs.get("regularizer")
    variables.describe(weight, layer, _made_at(layer), regularizer)
    return weight


@hooks.on("add loss")
def _on_add_loss(original: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    steps.note("added loss", tf.nest.flatten([args, kwargs]))
    return original(layer, *args, **kwargs)


@hooks.on("mean metric")
def _on_mean(original: Any, metric: Any, *args: Any, **kwargs: Any) -> Any:
    values = args[0] if args else kwargs.get("values")
    if places.origin().owner is None and getattr(metric, "count", None) is not None:
        steps.note("mean", [values], metric=id(metric), stock=bool(_running and not _custom_step()))
    return original(metric, *args, **kwargs)


def _custom_step() -> bool:
    model = type(_running[-1])
    return any(places.of_function(getattr(model, n, None)) for n in ("train_step", "test_step"))


def _training_argument(layer: Any, args: Any, kwargs: Any) -> Any:
    if "training" in kwargs:
        return kwargs["training"]
    with contextlib.suppress(TypeError, ValueError):
        return inspect.signature(layer.call).bind_partial(*args).arguments.get("training")
    return None


@hooks.on("mode layer")
def _on_mode_layer(original: Any, layer: Any, *args: Any, **kwargs: Any) -> Any:
    output = original(layer, *args, **kwargs)
    statistics = hasattr(layer, "moving_mean")
    if layer.trainable if statistics else getattr(layer, "rate", 1) != 0:
        mode = kwargs.get("training", args[1] if len(args) > 1 else None)
        model, *arguments = _thread.calls[0] if _thread.calls else (layer, args, kwargs)
        asked = _training_argument(model, *arguments)
        steps.note(
            "mode",
            [output, mode],
            layer=layer,
            model=model,
            mode=mode if isinstance(mode, bool | int) else None,
            asked=None if asked is None else tf.is_tensor(asked) or bool(asked),
            called=_thread.called if _thread.calls else places.here(),
            made=_made_at(layer),
        )
    return output


@hooks.on("policy")
def _on_policy(original: Any, *args: Any, **kwargs: Any) -> Any:
    if places.caller():
        policy = next(iter([*args, *kwargs.values()]), None)
        half = getattr(policy, "name", policy) in ("float16", "bfloat16")
        state.evidence.policy = places.here() if half else state.evidence.policy
        if getattr(policy, "name", policy) == "mixed_float16":
            state.evidence.mixed_policy = places.here()
    return original(*args, **kwargs)


@hooks.on("set weights")
def _on_set_weights(original: Any, *args: Any, **kwargs: Any) -> Any:
    steps.flush()
    streams.weights_replaced()
    state.evidence.rewritten |= any(site.updates for site in pacing.sites)
    return original(*args, **kwargs)


@hooks.on("compile")
def _on_compile(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    _compiled[id(model)] = place = places.here("loss")
    with places.owned_by(place):
        return original(model, *args, **kwargs)


@contextlib.contextmanager
def _role(name: str, model: Any) -> Iterator[None]:
    steps.flush()
    state.roles.append(name)
    _running.append(model)
    try:
        yield
        steps.flush()
    finally:
        state.roles.pop()
        _running.pop()


@hooks.on("fit")
def _on_fit(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    stopped = False

    def stop() -> None:
        nonlocal stopped
        stopped = state.evidence.shortened = True
        (model if hasattr(model, "layers") else model.model).stop_training = True

    streams.new_fit()
    arrays.fitted(args[0] if args else kwargs.get("x"), places.here())
    feeds.record("fit", args[0] if args else kwargs.get("x"), _built_at(model))
    feeds.record("validation", kwargs.get("validation_data"), _built_at(model))
    pacing.fitting.append(stop)
    try:
        with _role("fit", model):
            history = original(model, *args, **kwargs)
    finally:
        pacing.fitting.pop()
    for name in ("acc", "val_acc") if state.job.dialect else ():  # their names before Keras 2.3
        if f"{name}uracy" in history.history:
            history.history.setdefault(name, history.history[f"{name}uracy"][:])
    if stopped:  # the code after `fit` expects an entry for each epoch
        given = inspect.signature(original).bind(model, *args, **kwargs).arguments
        epochs = (given.get("epochs") or 1) - given.get("initial_epoch", 0)
        for values in history.history.values():
            values += values[-1:] * (epochs - len(values))
        if done := getattr(history, "epoch", None):
            done += range(done[-1] + 1, done[0] + epochs)
    return history


@hooks.on("evaluate")
def _on_evaluate(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if not state.roles:
        feeds.record("evaluate", args[0] if args else kwargs.get("x"), _built_at(model))
    with _role("evaluate", model):
        return original(model, *args, **kwargs)


@hooks.on("predict")
def _on_predict(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    pipelines.record("predict", [args[0] if args else kwargs.get("x")])
    feeds.record("predict", args[0] if args else kwargs.get("x"), _built_at(model))
    with _role("predict", model):
        return original(model, *args, **kwargs)


def _on_trainer(module: Any) -> None:
    """Called only if the script itself imports `samestep.Trainer`, which is shortened like Keras.

    Its steps are the same on one device. So the probe follows the one-device function that it has
    traced, with Keras's own optimizers and batch norm, in place of the engine's rewritten graph.
    """
    replica = sys.modules["samestep.trainer.step.tracing"]

    def on_one_device(original: Any, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs | {"devices": 1, "micro_batches": 1, "virtual_devices": None})

    def as_traced(_original: Any, _steps: Any, traced: Any, number: Any, chunk: Any) -> Any:
        return module.keras.tree.flatten(traced.concrete(number, chunk.parts[0]))

    patching.wrap(module.Steps, "_execute", as_traced)
    for quicker in (replica.fused_optimizers, replica.batch_norm):
        patching.wrap(quicker, "patches", lambda *_, **__: [])
    patching.wrap(module.Trainer, "__init__", on_one_device)
    for name, around in (("fit", _on_fit), ("evaluate", _on_evaluate), ("predict", _on_predict)):
        patching.wrap(module.Trainer, name, around)


patching.after_import("samestep.trainer.trainer", _on_trainer)
