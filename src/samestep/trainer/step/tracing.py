"""Tracing the user's one-device code for the Trainer."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from samestep.compat import models, patching, tracing
from samestep.errors import InputError
from samestep.graph.reading import Concrete
from samestep.kernels import batch_norm, batched_gathers, convolutions, fused_optimizers
from samestep.trainer.step.randomness import Randomness

_LATE = ("cannot add new elements of state", "singleton tf.Variables", "only supports singleton")


@dataclass
class Tracer:
    seed: int
    statistics_apart: bool  # Whether batch norm takes its statistics from parts of the batch.
    tapes: int  # How many GradientTapes the step's own gradient needs.
    autograph: bool = False

    def trace(self, function: Callable[..., Any], *specs: Any) -> Concrete:
        """Return a concrete function. AutoGraph is slow, so it is used only if it is needed."""
        try:
            return tf.function(function, autograph=False).get_concrete_function(*specs)
        except tf.errors.OperatorNotAllowedInGraphError:
            if self.autograph:
                raise
            self.autograph = True
            return self.trace(function, *specs)
        except ValueError as error:
            # What Keras says to a layer that is made in `call`, and TensorFlow to a variable.
            if any(words in str(error) for words in _LATE):
                raise late_variables("while the step was traced") from error
            raise

    def user_code(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return tracing.converted(function) if self.autograph else function

    @contextlib.contextmanager
    def step(self, number: tf.Tensor) -> Iterator[None]:
        """In here, random numbers follow from the step's number, and quicker kernels are used."""
        with patching.overriding(
            [
                tracing.inlined_functions(autograph=self.autograph),
                *Randomness(self.seed, number).patches(),
                *batch_norm.patches(apart=self.statistics_apart, tapes=self.tapes),
                *convolutions.patches(),
                *batched_gathers.patches(),
                *fused_optimizers.patches(),
            ]
        ):
            yield


def late_variables(which: str) -> InputError:
    return InputError(
        f"The model creates variables after its first call ({which}), so they would be neither "
        "trained nor saved. Create layers in `__init__` and weights in `build`, and build a layer "
        "that is only used in training before the factory returns."
    )


def refuse_unknown_variables(function: Concrete, model: keras.Model, known: Sequence[Any]) -> None:
    """Every variable that the step uses must be one that a checkpoint holds."""
    ids = {id(models.storage(variable)) for variable in known}
    if late := [v.path for v in model.variables if id(models.storage(v)) not in ids]:
        raise late_variables(", ".join(late[:5]))
    captured = {id(tensor) for tensor in function.captured_inputs}
    used = [v for v in function.variables if id(v.handle) in captured and id(v) not in ids]
    if outside := [variable.name.removesuffix(":0") for variable in used]:
        raise InputError(
            f"The step uses variables that are no part of the model ({', '.join(outside[:5])}), "
            "so they would be neither trained nor saved. Make each a weight of a layer with "
            "`add_weight`; Keras 3 does not track a `tf.Variable` or a `tf.random.Generator`."
        )
