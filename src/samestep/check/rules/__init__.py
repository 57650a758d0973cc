"""One file for each rule. Its name is the rule's code, and its docstring the rule's manual.

A file has:

- `check(evidence)`, which yields `Fault`s and does nothing else;
- `EXAMPLE`, written as a diff from the fault to its fix;
- `CURED_BY_RUN`, which says whether `samestep run` removes the fault from a script that has a
  strategy: True, False, or the condition in words. With a condition, `check` sets `Fault.cured`;
- perhaps `EXPLAINS`, the rules whose findings in the same step follow from an error of this one.
"""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from samestep.check.evidence import Evidence, Place
from samestep.check.report import Severity

FAMILIES = {
    "replicas": (
        *("same-batch", "dropped-data", "same-noise", "loss-scale", "no-reduce", "idle-replicas"),
        *("metric-reduce", "clip-before-reduce", "local-batch-norm", "uneven-batch"),
        *("split-dependent", "copies-differ", "dropped-replica"),
    ),
    "updates": (
        *("not-updated", "training-flag", "regularizer-dropped", "stuck-schedule"),
        "identical-units",
    ),
    "precision": (
        *("clip-before-unscale", "scale-mismatch", "fp16-underflow", "half-weights", "non-finite"),
        "local-overflow",
    ),
    "checkpoints": ("checkpoint-incomplete", "restore-incomplete"),
    "data and loss": (
        *("frozen-random", "label-mismatch", "train-test-leak", "unshuffled"),
        *("preprocess-mismatch", "logits-mismatch", "broadcast-loss", "wrong-axis"),
        *("invalid-labels", "output-activation", "metric-not-reset"),
    ),
    "crashes": ("outside-scope", "outside-replica", "nested-function", "exhausted-gradients"),
    "size": ("too-big",),
}

PREAMBLE = """\
import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(0)
x = np.random.normal(size=(256, 8)).astype("float32")
y = (x[:, :1] + x[:, 1:2] > 0).astype("float32")
data = tf.data.Dataset.from_tensor_slices((x, y))


def network(*middle):
    hidden = layers.Dense(16, activation="tanh")
    return keras.Sequential([keras.Input((8,)), hidden, *middle, layers.Dense(1)])
"""


@dataclass(frozen=True)
class Fault:
    severity: Severity
    place: Place | None
    message: str
    evidence: str
    fix: str
    site: int | None = None
    fatal: bool = False  # it is why the script stopped
    cured: bool | None = None  # by `samestep run`; None if that is as the rule says
    seen_at: Place | None = None  # where it shows; by default, the `fit` call that ran the step


@dataclass(frozen=True)
class Rule:
    code: str
    summary: str
    text: str
    example: str
    explains: frozenset[str]
    cured_by_run: bool | str
    check: Callable[[Evidence], Iterator[Fault]]

    def script(self, fixed: bool) -> str:
        """The example as a whole program."""
        dropped = "-" if fixed else "+"
        lines = [line[2:] for line in self.example.split("\n") if not line.startswith(dropped)]
        return PREAMBLE + "\n".join(lines) + "\n"


@functools.cache
def load() -> dict[str, Rule]:
    rules = {}
    for code in (code for codes in FAMILIES.values() for code in codes):
        module = importlib.import_module(f"{__name__}.{code.replace('-', '_')}")
        summary, _, text = inspect.cleandoc(module.__doc__ or "").partition("\n\n")
        explains = frozenset(getattr(module, "EXPLAINS", ()))
        example = module.EXAMPLE.strip("\n")
        rules[code] = Rule(
            code, summary, text, example, explains, module.CURED_BY_RUN, module.check
        )
    return rules


def severity(certain: object) -> Severity:
    """An error if the result of training is wrong; a warning if that may be meant, or is small."""
    return "error" if certain else "warning"
