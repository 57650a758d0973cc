"""What a run of the script is asked to do, and what it writes down. No TensorFlow is imported."""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

KINDS = ("loss", "gradient", "weights", "state")  # "state" is the weights that are not trained.
_WIDTH = 509  # Of a summary. Distances between summaries are right to about 3%.
_BLOCK = _WIDTH * 2048


@dataclass(frozen=True)
class Request:
    script: str
    arguments: list[str]
    as_module: bool
    dialect: str
    seed: int
    steps: int
    timeout: float
    options: dict[str, Any] | None  # Those of `samestep.enable`, or None for plain Python.
    nudge: int = 0  # 1 or 2 for one of `Precision.nudges`, and the sign for its direction.


@dataclass(frozen=True)
class Precision:
    nudges: tuple[float, float]  # By what share a number is moved: at first, and in case of doubt.
    floor: float  # A relative difference that always counts as rounding.


# A half-precision nudge moves a share of the cast weights by one unit in their last place. The
# floor of float64 allows for the constants that Keras rounds to float32.
PRECISIONS = {
    "bfloat16": Precision((2.0**-10, 2.0**-9), 2.0**-6),
    "float16": Precision((2.0**-13, 2.0**-11), 2.0**-8),
    "float32": Precision((2.0**-20, 2.0**-17), 1e-4),
    "float64": Precision((2.0**-40, 2.0**-30), 1e-6),
}


@dataclass
class Step:
    seconds: float
    values: dict[str, dict[str, list[float]]]  # Summaries, by kind and then by key.


@dataclass
class Record:
    """A variable's key is its number in the order of creation, since names need not differ."""

    steps: list[Step] = field(default_factory=list)
    starts: dict[str, list[float]] = field(default_factory=dict)  # Of the variables, by key.
    names: dict[str, str] = field(default_factory=dict)
    precision: str = "float32"  # The coarsest that the script computes in.
    storage: str = "float32"  # The coarsest that it keeps variables in.
    summary: str = ""  # The last line of `samestep run`.
    warnings: list[str] = field(default_factory=list)
    failure: str = ""  # Why the run ended early, as in "failed with exit code 1".
    output: str = ""  # The end of what a run that failed has printed.
    was_cut_off: bool = False  # The failure is a lack of time, or not the script's own.

    def write(self, path: Path) -> None:
        steps = [vars(step) for step in self.steps]
        (partial := path.with_suffix(".partial")).write_text(
            json.dumps(vars(self) | {"steps": steps})
        )
        partial.replace(path)

    @classmethod
    def read(cls, path: Path) -> "Record":
        record = cls(**json.loads(path.read_text()))
        stored: list[Any] = record.steps
        return dataclasses.replace(record, steps=[Step(**step) for step in stored])


def summarize(array: np.ndarray) -> np.ndarray:
    """A count sketch: a few sums of the elements, with fixed random signs.

    It is linear and keeps lengths, so runs can be compared without storing their weights.
    """
    flat = np.ravel(array)
    if flat.size <= _WIDTH:
        return flat.astype(np.float64)
    random, sums = np.random.default_rng(0), np.zeros(_WIDTH)
    with np.errstate(all="ignore"):
        for first in range(0, flat.size, _BLOCK):
            block = flat[first : first + _BLOCK].astype(np.float64)
            block *= random.integers(0, 2, block.size, np.int8) * 2 - 1
            sums += np.pad(block, (0, -block.size % _WIDTH)).reshape(-1, _WIDTH).sum(0)
    return sums
