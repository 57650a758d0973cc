"""Finding a script's variables and training steps, in the same way with and without samestep.

A step is a call of Keras's `train_function`, or else whatever takes a gradient of variables: a
`tf.function`, an eager `GradientTape`, or a `Session.run`.
"""

import functools
import sys
import traceback
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.compat import models, patching, scripts, variable_creation, versions
from samestep.runtime import budget
from samestep.verification.recorder import Recorder

_PLUMBING = ("tensorflow.", "samestep.compat.patching", variable_creation.__name__, budget.__name__)
_FRAMEWORKS = ("tensorflow", "keras", "tf_keras")
# What an optimizer keeps shows in the weights. A metric such as accuracy jumps on a tie.
_NOT_WEIGHTS = {"optimizers", "optimizer", "slot_creator", "metrics"}
# These trace a function as part of another's step, and cannot have an assignment added to it.
_INNER_TRACES = {"parallel_for", "custom_gradient"}


class Watcher:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._keys: dict[int, str] = {}  # By the id of a variable's handle.
        # A traced step leaves its losses and gradients in variables of ours, by kind and key.
        self._outlets: dict[tuple[str, str], tf.Variable] = {}
        self._in_keras_step = self._is_making_an_outlet = False

    def install(self) -> None:
        patching.install(
            [
                variable_creation.new_variables(self._on_new_variable),
                scripts.function_calls(self._call),
                (tf.GradientTape, "__enter__", self._enter_tape),
                (tf.GradientTape, "gradient", self._tape_gradient),
                (tf, "gradients", self._graph_gradients),
            ]
        )
        of_a_model = "make_train_function", self._make_train_function
        if not versions.keras_is_version_2():
            patching.wrap(scripts.KerasTrainer, *of_a_model)
        models.after_keras_2(lambda own: [(own.Model, *of_a_model)])

    def _on_new_variable(self, variable: tf.Variable) -> None:
        if not variable.dtype.is_floating or not tf.compat.v1.executing_eagerly_outside_functions():
            return
        frames = list(_frames())
        maker = next(name for frame in frames if not (name := _module(frame)).startswith(_PLUMBING))
        if self._is_making_an_outlet or maker.startswith("samestep.") or _is_inside(_NOT_WEIGHTS):
            return
        for frame in frames:
            if frame.f_code.co_name == "add_weight":
                layer = frame.f_locals.get("self")
                self._recorder.note_precision(str(getattr(layer, "compute_dtype", "")))
        self._keys[id(variable.handle)] = self._recorder.add(
            variable,
            lambda: np.asarray(variable.numpy()),
            functools.partial(variable.assign, read_value=False),
        )

    def _make_train_function(self, stock: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        result = stock(model, *args, **kwargs)
        if getattr(model.train_function, "func", None) != self._keras_step:
            model.train_function = functools.partial(self._keras_step, model.train_function)
        return result and model.train_function

    def _keras_step(self, stock: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = self._recorder
        if self._in_keras_step or not tf.executing_eagerly():
            return stock(*args, **kwargs)
        if recorder.has_gradients:
            recorder.finish()
        self._in_keras_step = True
        recorder.start_the_clock()
        try:
            logs = stock(*args, **kwargs)
        finally:
            self._in_keras_step = False

        def note() -> None:
            self._read_outlets(list(self._outlets))
            named = logs.items() if isinstance(logs, Mapping) else ()
            if losses := {name: value for name, value in named if "loss" in name}:
                recorder.note("loss", losses, alone=True)

        recorder.finish(note)
        return logs

    def _call(self, stock: Any, concrete: Any, arguments: Any, captured: Any) -> Any:
        given = set(map(id, captured))
        own = [place for place, outlet in self._outlets.items() if id(outlet.handle) in given]
        if not own or not tf.executing_eagerly():
            return stock(concrete, arguments, captured)
        self._recorder.begin(within_a_step=self._in_keras_step)
        result = stock(concrete, arguments, captured)
        if not self._in_keras_step:
            self._read_outlets(own)
        return result

    def _read_outlets(self, places: list[tuple[str, str]]) -> None:
        for kind, key in places:
            self._recorder.note(kind, {key: self._outlets[kind, key].numpy()})

    def _enter_tape(self, stock: Any, tape: tf.GradientTape) -> Any:
        if tf.executing_eagerly():
            self._recorder.begin(within_a_step=self._in_keras_step)
        return stock(tape)

    def _tape_gradient(
        self, stock: Any, tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any
    ) -> Any:
        return self._note_gradients(target, sources, stock(tape, target, sources, *args, **kwargs))

    def _graph_gradients(self, stock: Any, ys: Any, xs: Any, *args: Any, **kwargs: Any) -> Any:
        return self._note_gradients(ys, xs, stock(ys, xs, *args, **kwargs))

    def _note_gradients(self, target: Any, sources: Any, result: Any) -> Any:
        """Returns the gradients, which a nudged run moves."""
        variables, gradients = tf.nest.flatten(sources), tf.nest.flatten(result)
        keys = {
            place: key
            for place, (one, gradient) in enumerate(zip(variables, gradients, strict=False))
            if isinstance(one, models.Variable | tf.Variable)
            and gradient is not None
            and (key := self._keys.get(id(getattr(one, "handle", None))))
        }
        if not keys or _is_inside(_INNER_TRACES):
            return result
        if not tf.executing_eagerly():
            for operation in tf.compat.v1.get_default_graph().get_operations():
                for output in operation.outputs:
                    if output.dtype in (tf.float16, tf.bfloat16):
                        self._recorder.note_precision(output.dtype.name)
        parts = [tf.reduce_sum(x) for x in tf.nest.flatten(target) if x is not None]
        loss = tf.add_n([tf.cast(part, tf.float64) for part in parts])
        self._let_out("loss", next(iter(keys.values())), loss, ())
        for place, key in keys.items():
            dense = tf.convert_to_tensor(gradients[place])
            self._let_out("gradient", key, dense, variables[place].shape)
        if not self._recorder.nudge:
            return result
        places = [place for place in keys if isinstance(gradients[place], tf.Tensor)]
        moved = _nudged([gradients[place] for place in places], self._recorder.nudge)
        for place, gradient in zip(places, moved, strict=True):
            gradients[place] = gradient
        return tf.nest.pack_sequence_as(result, gradients)

    def _let_out(self, kind: str, key: str, value: tf.Tensor, shape: Any) -> None:
        if tf.executing_eagerly():
            self._recorder.note(kind, {key: value})
            return
        if (kind, key) not in self._outlets:
            self._is_making_an_outlet = True
            self._outlets[kind, key] = variable_creation.zeros(shape, value.dtype)
            self._is_making_an_outlet = False
        self._outlets[kind, key].assign(value, read_value=False)


def _nudged(gradients: Sequence[tf.Tensor], share: float) -> Iterator[tf.Tensor]:
    """Add the rounding of a sum, which goes by the size of its terms and not of its result.

    The gradient of a bias before a batch norm is nothing but such rounding, and Adam makes real
    steps of it. The gradients beside it show how large the terms are.
    """
    sizes = [tf.sqrt(tf.reduce_mean(tf.square(tf.cast(one, tf.float64)))) for one in gradients]
    for place, gradient in enumerate(gradients):
        size = share * tf.reduce_max(sizes[max(place - 1, 0) : place + 2])
        size = tf.cast(tf.where(tf.math.is_finite(size), size, 0), gradient.dtype)
        noise = tf.random.stateless_normal(tf.shape(gradient), [place, 0])
        noise = tf.cast(noise, gradient.dtype) * size * tf.abs(tf.sign(gradient))
        yield gradient + tf.stop_gradient(noise)


def _frames() -> Iterator[FrameType]:
    """Those outside this file, from the innermost."""
    stack = traceback.walk_stack(sys._getframe())
    return (frame for frame, _ in stack if _module(frame) != __name__)


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_inside(packages: set[str]) -> bool:
    """Whether a part of TensorFlow or Keras that has one of these names is running."""
    paths = (_module(frame).split(".") for frame in _frames())
    return any(path[0] in _FRAMEWORKS and packages.intersection(path) for path in paths)
