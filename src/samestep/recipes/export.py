"""`samestep export`: from a run's folder to the next version of a served model."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import tensorflow as tf

from samestep import recipes
from samestep.exporting.deployment import Export
from samestep.exporting.endpoint import Endpoint
from samestep.exporting.publish import publish
from samestep.recipes.run import Run
from samestep.storage.remote import Folder

MAX_ROWS = 1024
"""In one request. Without a limit, a small request of many short rows could use up the memory."""


def export_run(path: Path, directory: Folder, name: str | None = None) -> Export:
    run = Run.open(path)
    endpoint = recipes.module(run.recipe, "export").endpoint(run)
    return publish(_with_row_limit(endpoint), directory, name)


def _with_row_limit(endpoint: Endpoint) -> Endpoint:
    def answer(inputs: dict[str, tf.Tensor]) -> Mapping[str, tf.Tensor]:
        ((name, rows),) = inputs.items()
        fits = (tf.size(rows) >= 1) & (tf.size(rows) <= MAX_ROWS)
        message = f"A request must have from 1 to {MAX_ROWS} rows."
        with tf.control_dependencies([tf.debugging.Assert(fits, [message])]):
            rows = tf.identity(rows)
        return endpoint.function({name: rows})

    return dataclasses.replace(endpoint, function=answer)
