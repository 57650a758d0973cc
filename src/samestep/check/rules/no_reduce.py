"""The devices' gradients are not combined.

Each copy of the model follows only its own rows and the copies drift apart, or one device's
gradient is applied and the others are thrown away.

Limits: a script that later averages its copies, or lets towers update shared weights one after the
other, gets a warning.
"""

from collections.abc import Iterator

from samestep.check.evidence import Evidence
from samestep.check.rules import Fault, severity

EXAMPLE = """
  strategy = tf.distribute.MirroredStrategy()
  with strategy.scope():
-     w = tf.Variable(tf.zeros((8, 1)), aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA)
+     w = tf.Variable(tf.zeros((8, 1)), aggregation=tf.VariableAggregation.SUM)

  @tf.function
  def step(x, y):
      with tf.GradientTape() as tape:
          loss = tf.reduce_sum((x @ w - y) ** 2) / 32
      w.assign_sub(0.1 * tape.gradient(loss, w))

  for batch in strategy.experimental_distribute_dataset(data.batch(32)):
      strategy.run(step, batch)
"""
CURED_BY_RUN = True
EXPLAINS = ("loss-scale", "clip-before-reduce")


def check(evidence: Evidence) -> Iterator[Fault]:
    for steps in evidence.by_site():
        for step in steps:
            lanes = len(step.lanes) + step.unused_towers
            for descent in step.descents:
                if 0 < descent.contributors < lanes:
                    yield Fault(
                        severity(not descent.separate and not evidence.rewritten),
                        descent.update,
                        "weights are updated without the other devices' gradients",
                        f"an update used the gradients of {descent.contributors} of {lanes} "
                        "devices",
                        "Sum or average the gradients of all devices, and apply that to every "
                        "copy. Under a strategy, `apply_gradients` does so unless it is told to "
                        "skip it.",
                        step.site,
                    )
