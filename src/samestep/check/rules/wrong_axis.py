"""A softmax or a normalisation works over the wrong axis.

Over an axis of size 1, a softmax is always 1 and a normalisation always 0 or ±1, whatever its
input. Attention scores of shape `(batch, steps, 1)` are the usual case. Over the batch axis, each
row's result depends on the other rows in its batch.

Limits: rows are sometimes meant to compete, as in ranking or multiple-instance learning. So the
batch axis is an error only for a softmax over the scores of several classes, and is not reported
where another axis has the same size. One feature axis cannot be told from another.
"""

from collections.abc import Iterator

from samestep.check.evidence import Evidence
from samestep.check.rules import Fault, severity

EXAMPLE = """
  steps = keras.Input((8, 1))
  states = layers.Dense(16, activation="tanh")(steps)
- attention = layers.Softmax()(layers.Dense(1)(states))
+ attention = layers.Softmax(axis=1)(layers.Dense(1)(states))
  model = keras.Model(steps, layers.Dense(1)(keras.ops.sum(attention * states, axis=1)))
  model.compile("sgd", "mse")
  model.fit(x[..., None], y)
"""
CURED_BY_RUN = False
EXPLAINS = ("not-updated", "non-finite", "identical-units", "split-dependent")


def check(evidence: Evidence) -> Iterator[Fault]:
    for steps in evidence.by_site():
        everywhere = [axis for step in steps for axis in step.axes]
        at_the_loss = {squash.place for squash in steps[0].squashes if squash.constant}
        for axis in steps[0].axes:
            # A short last batch, or a decoder's first step, has one value only now and then.
            same_line = (a for a in everywhere if (a.place, a.kind) == (axis.place, axis.kind))
            if axis.place in at_the_loss or any(other.over != axis.over for other in same_line):
                continue
            shape = tuple(axis.shape)
            if axis.over == "one value":
                one_key = axis.kind == "softmax" and len(shape) == 4 and shape[-2:] == (1, 1)
                yield Fault(
                    severity(not one_key),  # attention over a sequence of one does no harm
                    axis.place,
                    f"this {axis.kind} works over an axis of size 1",
                    f"its input has shape {shape}, and each value is normalised by itself alone",
                    "Give it the axis that holds the values to compare, or remove it.",
                    steps[0].site,
                )
            elif axis.over == "batch":
                yield Fault(
                    severity(axis.kind == "softmax" and shape[-1] > 1 and steps[0].labelled),
                    axis.place,
                    f"this {axis.kind} works over the batch axis",
                    f"its input has shape {shape}, and the {shape[0]} rows are normalised together",
                    "Give it the axis of the classes or features, usually `axis=-1`.",
                    steps[0].site,
                )
