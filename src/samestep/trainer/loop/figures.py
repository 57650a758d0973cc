"""The losses and metrics that a run reports, under names that do not collide."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from samestep.runs.log import unused_name
from samestep.trainer.job.job import Job


def with_metrics(job: Job, figures: Mapping[str, Any]) -> dict[str, Any]:
    """Add each metric's result. One whose name is taken gets a number, as `loss_1`."""
    merged = dict(figures)
    for metric in [] if job.step.gives_running_means else job.state.metrics:
        result = metric.result()
        for name, value in (result if isinstance(result, dict) else {metric.name: result}).items():
            merged[unused_name(name, merged)] = np.asarray(value).tolist()
    return merged
