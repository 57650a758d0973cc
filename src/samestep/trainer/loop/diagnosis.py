"""Where a loss that is not finite comes from."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from samestep.compat import patching, tracing
from samestep.data.feeds import Batch
from samestep.trainer.job.batches import call_model, cast_floats, unpack
from samestep.trainer.job.job import Job, keeping
from samestep.trainer.step.step import StepFunction


def first_bad_place(job: Job, batch: Batch) -> str:
    """Run the batch again, layer by layer and changing nothing, and say where it goes wrong."""
    rows = cast_floats(batch.source.take(batch.indices), job.options.dtype)
    for array in tf.nest.flatten(rows):
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            row = batch.indices[np.argwhere(~np.isfinite(array))[0][0]]
            return f"Row {row} of the {'batch' if batch.digest else 'data'} holds NaN or infinity."
    if job.step.gives_running_means:
        return "The data is finite."  # The model's own `train_step` cannot be run without training.

    bad: list[keras.Layer] = []

    def watch(call: Any, layer: keras.Layer, *args: Any, **kwargs: Any) -> Any:
        outputs = call(layer, *args, **kwargs)
        if not _finite(outputs):
            bad.append(layer)
        return outputs

    patches = [tracing.inlined_functions(autograph=False), (keras.Layer, "__call__", watch)]
    sections, step = job.state.sections(), job.step
    share = -(-len(batch.indices) // job.placement.count)
    for start in range(0, len(batch.indices), share):  # No more at once than a device has held.
        part = tf.nest.map_structure(lambda x, i=start: tf.constant(x[i : i + share]), rows)
        with (
            job.scope(),
            keeping(sections["model"] + sections["metrics"]),
            patching.overriding(patches),
        ):
            if isinstance(step, StepFunction):
                losses = step.test(part, training=True)
            else:
                x, y, weights = unpack(part)
                with step.compiled():
                    losses = step.model.compute_loss(x, y, call_model(step.model, x, True), weights)
        if bad:
            name, kind = bad[0].path or bad[0].name, type(bad[0]).__name__
            return f"The first layer whose output is not finite is {name} ({kind})."
        if not _finite(losses):
            return (
                "Every layer's output is finite; a loss or a regularizer is the first that is not."
            )
    return "The forward pass is finite, so the gradients overflow."


def _finite(values: Any) -> bool:
    tensors = [x for x in tf.nest.flatten(values) if isinstance(x, tf.Tensor)]
    return all(tf.reduce_all(tf.math.is_finite(x)) for x in tensors if x.dtype.is_floating)
