"""Small jobs for the trainer's tests."""

import keras
import numpy as np
from keras import layers

import samestep

CLASSES = 5
STOCK_OPTIMIZERS = [
    kind
    for kind in vars(keras.optimizers).values()
    if isinstance(kind, type)
    and issubclass(kind, keras.Optimizer)
    and kind.__name__ not in ("Optimizer", "LossScaleOptimizer", "MultiOptimizer")
]


def rows(count=24, shape=(6,), seed=0):
    random = np.random.default_rng(seed)
    return random.normal(size=(count, *shape)), random.integers(0, CLASSES, count)


def mlp(*middle, **dense):
    """A factory. Each of `middle` makes a layer that goes after the first."""
    return lambda: keras.Sequential(
        [
            keras.Input((6,)),
            layers.Dense(8, activation="tanh", **dense),
            *(make() for make in middle),
            layers.Dense(CLASSES),
        ]
    )


def wide():
    """Its middle kernel is large enough to be sharded, and 3 does not divide its size."""
    return keras.Sequential(
        [
            keras.Input((6,)),
            layers.Dense(131, "tanh"),
            layers.Dense(130, "tanh"),
            layers.Dense(CLASSES),
        ]
    )


def with_state(kind):
    """An optimizer of this class that has variables to shard."""
    return kind(0.01, **{"momentum": 0.9} if kind is keras.optimizers.SGD else {})


def logits_loss(**options):
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True, **options)


def arguments(**changes):
    usual = {
        "model": mlp(),
        "optimizer": lambda: keras.optimizers.SGD(0.125),
        "loss": None if "step" in changes else logits_loss(),
        "global_batch_size": 8,
        "precision": "float64",
    }
    return usual | changes


def trainer(**changes):
    return samestep.Trainer(**arguments(**changes))


def flat(model):
    models = model.values() if isinstance(model, dict) else [model]
    return np.concatenate([weight.ravel() for one in models for weight in one.get_weights()])


def trained(data, fit=None, **changes):
    """The weights before and after `fit`, and the history."""
    one = trainer(**changes)
    one.fit(data, steps=0, verbose=False)
    start = flat(one.model)
    history = one.fit(data, verbose=False, **(fit or {})).history
    return start, flat(one.model), history


def drift(start, expected, actual):
    moved = np.linalg.norm(expected - start)
    assert moved > 1e-4, "a job that does not train cannot show drift"
    return np.linalg.norm(actual - expected) / moved


def assert_same_step(data, fit=None, devices=(2, 3, 4), **changes):
    start, expected, history = trained(data, fit, devices=1, **changes)
    for count in devices:
        _, actual, other = trained(data, fit, devices=count, **changes)
        assert drift(start, expected, actual) <= 1e-9, f"{count} devices"
        assert other.keys() == history.keys()
        for name, values in history.items():
            np.testing.assert_allclose(other[name], values, rtol=1e-9, err_msg=name)
    return history


def programs(trainer, mode="train"):
    return [p for traced in trainer._steps._traced[mode] for p in traced.engine._programs.values()]


def nodes(trainer):
    """Of the first training program that was compiled."""
    return list(programs(trainer)[0].lowered.walk())


def collectives(trainer):
    """Those of the first device."""
    first = programs(trainer)[0].placement.mesh.devices[0]
    return [n for n in nodes(trainer) if n.op.startswith("Collective") and n.device == first]
