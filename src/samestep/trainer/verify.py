"""Measuring the promise on the user's own job."""

import collections
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.cluster import devices as local
from samestep.cluster import workers
from samestep.errors import InputError
from samestep.report.drift import EPSILONS, distances, drift
from samestep.trainer.job.building import Models
from samestep.trainer.trainer import Trainer

TOLERANCE = 1e-9


@dataclass(frozen=True)
class Verification:
    """`drift` is |w_N - w_1| / |w_1 - w_0| over all weights; `worst` is where most of it is."""

    drift: float
    devices: int
    steps: int
    worst: str
    tolerance: float = TOLERANCE

    @property
    def ok(self) -> bool:
        return self.drift <= self.tolerance

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        verdict = "the same step" if self.ok else f"NOT the same step, most of all in {self.worst}"
        compared = f"1 device against {self.devices}, {self.steps} steps"
        return f"{compared}: drift {self.drift:.1e}, {verdict}"


def verify(
    data: Any,
    *,
    steps: int = 3,
    devices: int | None = None,
    shuffle: bool = True,
    class_weight: Any = None,
    own_precision: bool = False,
    **arguments: Any,
) -> Verification:
    """Train in float64 on one device and on `devices`, and measure how far the weights part.

    Takes the arguments of `Trainer` and the data of `fit`. It writes nothing and runs in this
    process alone. By default it uses every GPU, or with none, 4 logical CPU devices.

    With `own_precision` it trains in the job's precision, with the kernels of a real run. Rounding
    then shows: the tolerance is the square root of that precision's epsilon, and with virtual
    devices it is 0.
    """
    local.prepare(devices)
    if devices is None:
        devices = len(tf.config.list_logical_devices("GPU")) or 4
    devices = min(devices, arguments.get("virtual_devices") or devices)
    precision = arguments.get("precision", "float32") if own_precision else "float64"
    arguments |= {"precision": precision, "directory": None}
    if isinstance(data, tf.data.Dataset):  # Both runs must see one order, even if it reshuffles.
        data = data.take(steps * (arguments.get("global_batch_size") or 1)).cache()
        collections.deque(data, maxlen=0)  # A cache is kept only once it has been read to its end.

    runs: list[list[np.ndarray]] = []
    weights: list[Any] = []
    for count in (1, devices):
        with workers.alone():
            trainer = Trainer(devices=count, **arguments)
        model = Models(trainer.model) if isinstance(trainer.model, dict) else trainer.model
        for target in (0, steps):  # The first call only builds the model.
            trainer.fit(
                data, steps=target, shuffle=shuffle, class_weight=class_weight, verbose=False
            )
            if not target:
                _require_new_weights(model.weights, weights, precision)
            runs.append([np.asarray(weight, np.float64) for weight in model.get_weights()])
        weights = model.weights

    start, one, _, many = runs
    if not distances(start, one).any():
        raise InputError(f"The weights did not move in {steps} steps. Raise `steps`.")
    worst = model.weights[int(distances(one, many).argmax())].path
    epsilon = EPSILONS[precision.removeprefix("mixed_")]
    tolerance = TOLERANCE if precision == "float64" else epsilon**0.5
    tolerance = 0 if own_precision and arguments.get("virtual_devices") else tolerance
    return Verification(drift(start, one, many), devices, steps, worst, tolerance)


def _require_new_weights(weights: list[Any], earlier: list[Any], precision: str) -> None:
    """A model that was built before would start the second run where the first has ended."""
    known = set(map(id, earlier))
    for weight in weights:
        narrow = precision == "float64" and "float" in weight.dtype and weight.dtype != precision
        if id(weight) in known and (weight.trainable or narrow):
            raise InputError(
                f"The weight {weight.path} was made before `verify` called the `model` function. "
                "`verify` trains twice from the same start, in its own precision, so that function "
                "must build or load a new model each time: model=build_model"
            )
