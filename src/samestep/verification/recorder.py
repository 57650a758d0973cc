"""Writing down each training step's losses, gradients and weights, inside the script's process."""

import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.verification.records import KINDS, PRECISIONS, Record, Request, Step, summarize


@dataclass
class Weight:
    """One of the script's variables."""

    key: str
    name: str
    is_trainable: bool
    shape: tf.TensorShape
    read: Callable[[], np.ndarray]
    assign: Callable[[np.ndarray], object]
    nudged_by: Any = 0.0  # The summary of all nudges so far, which the record leaves out.
    nudged_in: int = -1  # The last step before which it was nudged.


class Recorder:
    """A step lasts from `begin` to `finish`, or else to the `begin` after its gradients."""

    def __init__(self, request: Request, on_step: Callable[[], None]) -> None:
        self.record, self._request, self._on_step = Record(), request, on_step
        self.weights: list[Weight] = []
        self.has_gradients = False
        self._began: float | None = None
        self._values: dict[str, dict[str, list[float]]] = {kind: {} for kind in KINDS}
        self._computed_in: set[str] = set()
        self._stored_in: set[str] = set()

    def add(self, variable: Any, read: Callable[[], Any], assign: Callable[[Any], object]) -> str:
        """Follow a variable, and return its key."""
        key, name = str(len(self.weights)), variable.name.removesuffix(":0")
        weight = Weight(key, name, variable.trainable, variable.shape, read, assign)
        self.weights.append(weight)
        if variable.trainable:
            self._stored_in.add(variable.dtype.base_dtype.name)
        if self._began is not None and not self.has_gradients and tf.executing_eagerly():
            self._prepare(weight)  # A layer is being built in the middle of its first step.
        return key

    def note_precision(self, name: str) -> None:
        self._computed_in.add(name)

    @property
    def nudge(self) -> float:
        """The signed share by which this run's numbers are moved."""
        if not (level := self._request.nudge):
            return 0.0
        sizes = PRECISIONS[_coarsest(self._computed_in | self._stored_in)].nudges
        return float(np.sign(level)) * sizes[abs(level) - 1]

    def begin(self, *, within_a_step: bool = False) -> None:
        if self.has_gradients and not within_a_step:
            self.finish()
        if not self.record.steps and "float32" in self._stored_in and _multiplies_in_tf32():
            self.note_precision("float16")  # It has as many digits.
        for weight in self.weights:
            self._prepare(weight)
        if self._began is None or not within_a_step:
            self._began = time.perf_counter()

    def start_the_clock(self) -> None:
        self._began = time.perf_counter()

    def note(self, kind: str, values: Mapping[str, Any], *, alone: bool = False) -> None:
        """With `alone`, they replace the step's other values of this kind."""
        own = {key: summarize(np.asarray(value)).tolist() for key, value in values.items()}
        self._values[kind] = own if alone else self._values[kind] | own
        self.has_gradients = True

    def finish(self, before_reading: Callable[[], None] = lambda: None) -> None:
        if tf.executing_eagerly():
            tf.test.experimental.sync_devices()
        seconds = time.perf_counter() - (self._began or time.perf_counter())
        before_reading()
        for weight in self.weights:
            if weight.key in self.record.starts:
                value = summarize(weight.read()) - weight.nudged_by
                kind = "weights" if weight.is_trainable else "state"
                self._values[kind][weight.key] = value.tolist()
        self.record.steps.append(Step(seconds, self._values))
        self.record.precision = _coarsest(self._computed_in | self._stored_in)
        self.record.storage = _coarsest(self._stored_in)
        self._values = {kind: {} for kind in KINDS}
        self._began, self.has_gradients = None, False
        self._on_step()

    def _prepare(self, weight: Weight) -> None:
        """Write down where it starts, and nudge it once in each step."""
        step, is_new = len(self.record.steps), weight.key not in self.record.starts
        if not (is_new or (self._request.nudge and weight.nudged_in < step)):
            return
        # A variable that has no first value yet raises an error, or reads as an empty vector.
        with contextlib.suppress(tf.errors.FailedPreconditionError, tf.errors.NotFoundError):
            value = weight.read()
            if not weight.shape.is_compatible_with(value.shape):
                return
            if is_new:
                self.record.starts[weight.key] = summarize(value).tolist()
                self.record.names[weight.key] = weight.name
            if self.nudge and (weight.is_trainable or value.ndim > 1):
                weight.assign(moved := _nudged(value, self.nudge, [int(weight.key), step]))
                weight.nudged_by += summarize(moved) - summarize(value)
            weight.nudged_in = step


def _nudged(value: np.ndarray, share: float, seed: list[int]) -> np.ndarray:
    """Whole numbers stay, since they may be counts, indices or masks."""
    direction = np.random.default_rng(seed).standard_normal(value.shape, np.float32)
    moved = (value + value * (share * direction)).astype(value.dtype)
    return np.where(value == np.round(value), value, moved)


def _coarsest(precisions: set[str]) -> str:
    return next((name for name in PRECISIONS if name in precisions), "float32")


def _multiplies_in_tf32() -> bool:
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    has_it = any(one.get("compute_capability", (0, 0)) >= (8, 0) for one in details)
    return has_it and bool(tf.config.experimental.tensor_float_32_execution_enabled())
