"""Read a run folder's `metrics.jsonl` and list its settings, without importing TensorFlow."""

from pathlib import Path
from typing import Any

from samestep.runs import log
from samestep.runs.log import Record


def read_metrics(run: Path) -> list[Record]:
    return log.read(run / "metrics.jsonl")


def flatten(value: Any, path: str = "") -> dict[str, Any]:
    """The settings in a run's description by their dotted names, without those that are None."""
    if not isinstance(value, dict):
        name = path.removeprefix(".").removeprefix("job.").removeprefix("settings.")
        return {} if value is None else {name: value}
    return {
        name: setting
        for key, item in value.items()
        for name, setting in flatten(item, f"{path}.{key}").items()
    }
