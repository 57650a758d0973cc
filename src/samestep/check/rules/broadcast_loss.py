"""The loss compares every row with every other row.

Shapes `(B,)` and `(B, 1)` broadcast to `(B, B)`. The loss still falls, and the model learns the
mean of the targets.

Limits: a vector that is compared with itself, as in a ranking loss, is not reported. An axis added
on the same line may be meant, and gets a warning.
"""

from collections.abc import Iterator

from samestep.check.evidence import Evidence
from samestep.check.rules import Fault, severity

EXAMPLE = """
  model, optimizer = network(), keras.optimizers.SGD()
  for inputs, labels in tf.data.Dataset.from_tensor_slices((x, y[:, 0])).batch(64):
      with tf.GradientTape() as tape:
-         loss = tf.reduce_mean((model(inputs) - labels) ** 2)
+         loss = tf.reduce_mean((model(inputs)[:, 0] - labels) ** 2)
      optimizer.apply(tape.gradient(loss, model.weights), model.weights)
"""
CURED_BY_RUN = False
EXPLAINS = ("split-dependent",)


def check(evidence: Evidence) -> Iterator[Fault]:
    for steps in evidence.by_site():
        found = steps[0].broadcasts
        if found:  # the first is the cause of any that follow
            first = min(found, key=lambda each: not each.against_data)
            left, right, result = map(tuple, first.shapes)
            yield Fault(
                severity(first.against_data and not first.spelled_out),
                first.place,
                "two shapes broadcast to every pair of rows",
                f"{left} and {right} gave {result} on the way to the loss",
                "Give both the same shape, with `tf.squeeze(x, -1)` or `x[:, None]`.",
                steps[0].site,
            )
