"""The copies of a mirrored variable stop being equal.

A variable with no `aggregation` lets each replica assign its own copy. Class centres, a codebook, a
queue or a running mean that is filled from the batch then follows other rows on each replica. A
checkpoint, and any read outside `strategy.run`, gets the first copy alone.

Limits: it is an error if the loss reads the variable, and otherwise a warning. Batch norm's
statistics, sums of gradients and a state with one entry for each row are not reported.
"""

from collections.abc import Iterator

from samestep.check.evidence import Evidence
from samestep.check.rules import Fault, severity

EXAMPLE = """
  class Centre(layers.Layer):
      def build(self, shape):
-         self.mean = self.add_weight(shape=shape[-1:], trainable=False)
+         self.mean = self.add_weight(shape=shape[-1:], trainable=False, aggregation="mean")
      def call(self, inputs):
          self.mean.assign(0.9 * self.mean + 0.1 * tf.reduce_mean(inputs, 0))
          return inputs - self.mean
  with tf.distribute.MirroredStrategy().scope():
      model = network(Centre())
      model.compile("sgd", "mse")
  model.fit(x, y, batch_size=64)
"""
CURED_BY_RUN = True
EXPLAINS = ("split-dependent",)


def check(evidence: Evidence) -> Iterator[Fault]:
    for step in evidence.steps:
        for parted in step.parted:
            made = evidence.variables[parted.variable].place
            first, other = parted.values
            yield Fault(
                severity(parted.in_loss),
                parted.place,
                "each replica writes another value to its copy of this variable",
                f"after step {step.call + 1}, {evidence.names([parted.variable])} holds "
                f"{first:.7g} on the first replica and {other:.7g} on another",
                f"Make it{f', on line {made.line},' if made else ''} with an `aggregation`: MEAN "
                "for a running mean, SUM for a total. Or `all_reduce` or `all_gather` what is "
                "assigned.",
                step.site,
            )
