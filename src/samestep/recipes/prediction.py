"""One row of what `samestep predict` prints."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Prediction(NamedTuple):
    values: Mapping[str, Any]
    ids: Mapping[str, str] = {}
    """The cells that identify the input's row in its table, by their columns' names."""
