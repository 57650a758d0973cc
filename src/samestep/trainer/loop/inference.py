"""Evaluating and predicting."""

import contextlib
import itertools
from typing import Any

import numpy as np
import tensorflow as tf

from samestep.data.feeds import Feed
from samestep.data.sources import Rows
from samestep.errors import InputError
from samestep.trainer.job.batches import cast_floats, unpack
from samestep.trainer.job.job import Job, keeping
from samestep.trainer.job.steps import Steps
from samestep.trainer.loop.callbacks import Callbacks
from samestep.trainer.loop.chunks import Chunks, has_strings
from samestep.trainer.loop.figures import with_metrics


class Inference:
    def __init__(self, job: Job, steps: Steps) -> None:
        self._job, self._steps = job, steps
        self._chunks = Chunks(job.placement)

    def evaluate(
        self, feed: Feed, batches: int | None = None, callbacks: Callbacks | None = None
    ) -> dict[str, Any]:
        """The loss and metrics over the first `batches`, or over all."""
        job, watched = self._job, callbacks if callbacks and callbacks.watch_test_batches else None
        if feed.endless and batches is None:
            raise InputError(
                "The data to evaluate on never ends. Remove its `.repeat()`, or say how many "
                "batches to take: `validation_steps` in `fit`, and `steps` in `evaluate`."
            )

        def prepare(rows: Rows) -> Rows:
            job.check(rows)
            return cast_floats(rows, job.options.dtype)

        chunks = self._chunks.of(
            itertools.islice(feed.batches(0), batches),
            prepare,
            has_strings=has_strings(job.example),
            cut_after=lambda _: watched is not None,
        )
        means: dict[str, float] = {}
        rows = step = 0
        # A training epoch may be under way.
        with keeping(job.state.sections()["metrics"]), contextlib.closing(chunks):
            job.reset_metrics()
            self._steps.refresh()
            job.state.model.stop_evaluating = False
            for chunk in chunks:
                if any(self._chunks.agree(chunk, job.state.model.stop_evaluating)):
                    break
                if watched:
                    watched.call("on_test_batch_begin", step, {})
                report = self._steps.run(chunk, step, "test")
                self._chunks.learn(chunk, report)
                new = chunk.rows * len(chunk.batches)
                rows, step = rows + new, step + len(chunk.batches)
                for name, values in report.figures.items():
                    before = means.get(name, 0.0)
                    mean = before * (1 - new / rows) + float(values.mean(dtype=float)) * new / rows
                    means[name] = float(values[-1]) if job.step.gives_running_means else mean
                if watched:
                    watched.call("on_test_batch_end", step - 1, with_metrics(job, means))
            return with_metrics(job, means)

    def predict(self, feed: Feed) -> Any:
        """On this worker's devices alone, so that any worker may call it without the others."""
        job = self._job
        chunks = Chunks(job.own_placement).of(
            feed.batches(0),
            lambda rows: cast_floats(unpack(rows)[0], job.options.dtype),
            has_strings=has_strings(feed.example()),
        )
        self._steps.refresh()
        outputs, order, seen = [], [], 0
        for step, chunk in enumerate(chunks):
            (batch,) = chunk.batches
            outputs.append(tf.nest.map_structure(np.asarray, self._steps.predict(chunk, step)))
            order.append(batch.indices + seen if batch.digest else batch.indices)
            seen += len(batch.indices)
        return _in_order(outputs, np.argsort(np.concatenate(order)))


def _in_order(outputs: list[Any], order: np.ndarray) -> Any:
    def join(*arrays: np.ndarray) -> Any:
        if len({array.shape[1:] for array in arrays}) == 1:
            return np.concatenate(arrays)[order]
        rows = [row for array in arrays for row in array]  # Buckets give outputs of their lengths.
        return [rows[i] for i in order]

    return tf.nest.map_structure(join, *outputs)
