"""Keras's `fit`, `evaluate` and `predict` keep their own loops. Only each batch's call changes."""

import contextlib
import functools
import random
import weakref
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from samestep.cluster import progress
from samestep.compat import fit_loops, models, scripts
from samestep.compat.patching import Patch
from samestep.script import look_ahead
from samestep.script.calls import Functions
from samestep.script.functions import Function
from samestep.script.resume.fits import Fits
from samestep.script.session import Session

ForSpec = Callable[
    [Any], Callable[[Any], Any]
]  # From the spec of a batch to the step that takes it.


class Fitting:
    def __init__(self, session: Session, functions: Functions, fits: Fits | None) -> None:
        """`fits` is None for a script without a run folder."""
        self.session, self.functions, self.fits = session, functions, fits
        self._seeds: weakref.WeakKeyDictionary[Any, tuple[dict[str, int], int]] = (
            weakref.WeakKeyDictionary()
        )

    def keras_3_patches(self) -> list[Patch]:
        def make_function(stock: Any, model: Any, step: Any) -> _Steps:
            kind, on_iterator = "train" if step == model.train_step else "test", stock(model, step)
            return _Steps(
                self, model, kind, on_iterator, lambda _: lambda x: on_iterator(iter([x]))
            )

        patches = [
            scripts.step_functions(make_function),
            fit_loops.keras_3_arrays(_on_the_host),
            *self._common(keras, scripts.KerasTrainer),
        ]
        return patches + ([fit_loops.keras_3_epochs(self.fits.steer)] if self.fits else [])

    def keras_2_patches(self, tf_keras: ModuleType) -> list[Patch]:
        patches = fit_loops.keras_2_step_functions(tf_keras, functools.partial(_Steps, self))
        patches += [fit_loops.keras_2_arrays(_on_the_host), *self._common(tf_keras, tf_keras.Model)]
        return patches + ([fit_loops.keras_2_epochs(self.fits.steer)] if self.fits else [])

    def seeds_for(
        self, model: Any, kind: str
    ) -> Callable[[], contextlib.AbstractContextManager[None]]:
        """A model's `tf.random` operations get the same seeds whenever its steps are traced."""
        if (seeds := self.session.seeds) is None:
            return contextlib.nullcontext
        if model not in self._seeds:
            self._seeds[model] = {}, seeds.draw()
        counts, own = self._seeds[model]
        return functools.partial(seeds.apart, counts, f"{kind} {own}")

    def _common(self, library: ModuleType, trainer: type) -> list[Patch]:
        def predict(stock: Any, *args: Any, **kwargs: Any) -> Any:
            with self.functions.of_keras("predict"):
                return stock(*args, **kwargs)

        def fit(stock: Any, *args: Any, **kwargs: Any) -> Any:
            with self.functions.one_fit_at_a_time(), progress.training(), overlap.fit():
                return stock(*args, **kwargs)

        overlap = self.functions.overlap
        return [
            *(self.fits.patches(library, trainer) if self.fits else overlap.patches(library)),
            (trainer, "fit", fit),
            *((trainer, name, predict) for name in ("predict", "predict_on_batch")),
        ]


class _Steps:
    """A model's `train_function` or `test_function`, which takes its batches on the host."""

    def __init__(
        self,
        fitting: Fitting,
        model: Any,
        kind: str,
        stock: Callable[[Any], Any],
        for_spec: ForSpec,
    ) -> None:
        self._fitting, self._model, self._kind = fitting, model, kind
        self._stock, self._for_spec, self._seeds = stock, for_spec, fitting.seeds_for(model, kind)
        # For batches of a shape that has been seen, the function that Keras chose. Choosing it
        # again takes as long as a small model's step.
        self._known: dict[Any, Function] = {}
        self.is_traced = False

    def __call__(self, iterator: Iterator[Any]) -> Any:
        if not tf.executing_eagerly():
            return self._stock(iterator)
        fits = self._fitting.fits
        if fits and self._kind == "train" and (fit := fits.of(self._model)):
            return fit.execute(self)
        spec = getattr(iterator, "element_spec", None)
        overlap = self._fitting.functions.overlap

        def step(batch: Any) -> Any:
            overlaps = self._kind == "train" and overlap.is_allowed
            overlaps = overlaps and look_ahead.may_run_far_ahead(iterator, of=overlap.uses)
            return self.step(batch, spec, overlaps=overlaps)

        try:
            with self._fitting.session.waiting_for_input(self._kind == "train"):
                batch = look_ahead.next_batch(iterator, goes_on=not overlap.is_busy)
        except StopIteration:
            self.meet_the_end(spec)
            raise
        logs = step(batch)
        with contextlib.suppress(StopIteration):
            for _ in range(fit_loops.steps_per_execution(self._model) - 1):
                logs = step(look_ahead.next_batch(iterator, goes_on=not overlap.is_busy))
        return logs

    def meet_the_end(self, spec: Any) -> None:
        """In tf_keras, the call that finds no batch still does all that needs none.

        It advances the optimizer's `iterations`, for one, and so changes Adam's later steps.
        """
        if self._kind == "train" and not isinstance(self._model, models.Keras3Model):
            nothing = tf.data.Dataset.from_generator(tuple, output_signature=spec)
            states = random.getstate(), np.random.get_state()  # Tracing may draw seeds.
            with (
                self._fitting.functions.untouched(),
                self._fitting.seeds_for(self._model, "end")(),
                contextlib.suppress(StopIteration, tf.errors.OutOfRangeError),
            ):
                self._stock(iter(nothing))
            random.setstate(states[0])
            np.random.set_state(states[1])

    def step(self, batch: Any, spec: Any, *, overlaps: bool = False) -> Any:
        progress.step()
        functions, flat = self._fitting.functions, tf.nest.flatten(batch)
        plain = (
            all(isinstance(x, tf.Tensor) for x in flat) and not tf.config.functions_run_eagerly()
        )
        key = (_structure(batch), *map(scripts.shape_and_type, flat)) if plain else None
        if (known := self._known.get(key)) is not None:
            run = functools.partial(functions.run, known, flat, known.captured)
            outputs = functions.overlap.step(known, key, flat, run) if overlaps else run()
            if outputs is not None:
                return scripts.pack_outputs(known.concrete, outputs)
        self.is_traced = True
        with functions.of_keras(self._kind) as calls, self._seeds():
            if plain and isinstance(self._model, models.Keras3Model):
                calls.for_any_rows = functools.partial(self._for_any_rows, batch)
            logs = self._for_spec(spec)(batch)
        if plain and len(calls.made) == 1:
            ((function, arguments, result),) = calls.made
            if (
                result is logs
                and list(map(id, arguments)) == list(map(id, flat))
                and function.is_rewritten
            ):
                self._known[key] = function
        return logs

    def _for_any_rows(self, batch: Any) -> Any:
        """Keras 3 traces its first step for one batch size. The check needs fewer rows."""
        specs = tf.nest.map_structure(lambda x: tf.TensorSpec([None, *x.shape[1:]], x.dtype), batch)
        step = tf.autograph.experimental.do_not_convert(getattr(self._model, f"{self._kind}_step"))
        with self._fitting.seeds_for(self._model, "check")():
            return tf.function(step, jit_compile=self._model.jit_compile).get_concrete_function(
                specs
            )


def _on_the_host(stock: Any, *args: Any, **kwargs: Any) -> Any:
    """Keras would copy all the data to the first GPU, where it may not fit, and back."""
    with tf.device("CPU:0"):
        return stock(*args, **kwargs)


def _structure(batch: Any) -> Any:
    """Keras traces anew if a batch's tensors come under other names."""
    if isinstance(batch, dict):
        return tuple((name, _structure(value)) for name, value in batch.items())
    return tuple(map(_structure, batch)) if isinstance(batch, tuple | list) else None
