"""A reported loss or metric depends on the number of devices.

Training is right but the number on the screen is not. Losses that are already divided by the global
batch must be added across replicas, and means over a replica's own rows must be averaged.

Limits: only values that a step returns, reduces or gives to a running mean are compared. If the
script corrects the value in plain Python, that is seen only when it prints the result.
"""

import math
from collections.abc import Iterator

from samestep.check.evidence import Evidence, Logged, Tiled
from samestep.check.rules import Fault, severity
from samestep.check.rules._thresholds import CLOSE

EXAMPLE = """
  strategy = tf.distribute.MirroredStrategy()
  with strategy.scope():
      model, optimizer = network(), keras.optimizers.SGD()

  @tf.function
  def step(x, y):
      with tf.GradientTape() as tape:
          loss = tf.reduce_sum((model(x) - y) ** 2) / 32
      optimizer.apply(tape.gradient(loss, model.weights), model.weights)
      return loss

  for batch in strategy.experimental_distribute_dataset(data.batch(32)):
      losses = strategy.run(step, batch)
-     print(float(strategy.reduce("MEAN", losses, axis=None)))
+     print(float(strategy.reduce("SUM", losses, axis=None)))
"""
CURED_BY_RUN = True
# Values are matched by size alone, so this is as tight as bfloat16's rounding (2^-7) allows.
_SAME_VALUE = 0.01


def check(evidence: Evidence) -> Iterator[Fault]:
    for step in evidence.steps:
        for index in step.partial_totals:
            yield Fault(
                "warning",
                evidence.variables[index].place,
                "this variable follows one replica's rows only",
                f"{evidence.names([index])} is updated from fewer than all {len(step.lanes)} "
                "replicas",
                "Create it with `aggregation=tf.VariableAggregation.SUM`, or use a Keras metric.",
                step.site,
            )
    for site in dict.fromkeys(tiled.site for tiled in evidence.tiled):
        many, one = evidence.comparison(site)
        if many is None or one is None:
            continue
        for logged in many.logged:
            factor = _factor(logged, many, one)
            if factor != 1 and _is_reported(logged, factor, many, one):
                size = "large" if factor > 1 else "small"
                yield Fault(
                    severity(not logged.stock and not evidence.named_devices),
                    logged.place,
                    f"the reported value is {max(factor, 1 / factor):g} times too {size}",
                    f"on the same rows it is {logged.value:.4g} on {many.lanes} devices and "
                    f"{logged.value / factor:.4g} on one",
                    "Add up (SUM) values that are divided by the global batch, and average (MEAN) "
                    "those that are means over one replica's rows. A metric, and the logs of a "
                    "Keras 3 `train_step`, average what they are given.",
                    site,
                )
            elif logged.one_lane and _only_one_is_printed(logged, many):
                yield Fault(
                    "warning",
                    logged.place,
                    "the reported value covers one device's rows only",
                    f"what is printed is the value of 1 of the {many.lanes} devices",
                    "Reduce the values of all devices before reporting.",
                    site,
                )


def _factor(logged: Logged, many: Tiled, one: Tiled) -> float:
    """By how much the value differs from its counterpart on one device; 1 if none is clear."""
    for factor in (1, many.lanes, 1 / many.lanes, 1 / many.lanes**2):
        if any(
            math.isclose(logged.value, factor * o.value, rel_tol=_SAME_VALUE) for o in one.logged
        ):
            return factor
    return 1


def _is_reported(logged: Logged, factor: float, many: Tiled, one: Tiled) -> bool:
    if one.ratio and math.isclose(one.ratio, factor, rel_tol=2 * CLOSE):
        return False  # the loss itself is wrong, and is reported as it is
    if math.isclose(factor, many.rows / one.rows) and not logged.averaged:
        return False  # a total, over a batch that grows with the devices
    if logged.one_lane:
        return _only_one_is_printed(logged, many)
    return not logged.printed or 1.0 in logged.printed


def _only_one_is_printed(logged: Logged, many: Tiled) -> bool:
    printed = [other for other in many.logged if other.printed and other.place == logged.place]
    return printed == [logged] and logged.printed == [1.0]
