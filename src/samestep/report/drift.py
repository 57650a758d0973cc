"""How far two runs' numbers are apart, for `samestep verify` and `samestep.verify`."""

from collections.abc import Iterable

import numpy as np

EPSILONS = {"float64": 2.0**-52, "float32": 2.0**-23, "float16": 2.0**-10, "bfloat16": 2.0**-7}


def drift(start: list[np.ndarray], one: list[np.ndarray], many: list[np.ndarray]) -> float:
    """|many - one| / |one - start|, over all the arrays."""
    return float(np.linalg.norm(distances(one, many)) / np.linalg.norm(distances(start, one)))


def distances(first: Iterable[np.ndarray], second: Iterable[np.ndarray]) -> np.ndarray:
    """The Euclidean distance within each pair of arrays."""
    return np.array([np.linalg.norm(np.ravel(b - a)) for a, b in zip(first, second, strict=True)])
