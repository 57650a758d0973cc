"""Training runs on one device while the others wait.

There is a strategy with several replicas, but the model was built outside its scope, so `fit` never
uses it. Or the batch is too small to give each replica a row. Or all towers sit on one device.

Limits: if another part of the script does train on all replicas, the part that does not is a
warning.
"""

from collections.abc import Iterator

from samestep.check.evidence import Evidence
from samestep.check.rules import Fault, severity

EXAMPLE = """
  strategy = tf.distribute.MirroredStrategy()
- model = network()
- model.compile("sgd", "mse")
+ with strategy.scope():
+     model = network()
+     model.compile("sgd", "mse")
  model.fit(x, y)
"""
CURED_BY_RUN = True
EXPLAINS = ("uneven-batch",)


def check(evidence: Evidence) -> Iterator[Fault]:
    parallel = any(len(step.lanes) > 1 for step in evidence.training)
    if evidence.lone_strategy and evidence.training and evidence.replicas == 1:
        yield Fault(
            "warning",
            evidence.lone_strategy,
            "the strategy is given one device",
            f"it has 1 replica, and there are {evidence.devices} devices",
            "Name all the devices, or none: the default is every GPU.",
        )
    for steps in evidence.by_site():
        step = steps[0]
        weights = [evidence.variables[index] for index in step.used]
        if len(step.lanes) == 1 and evidence.replicas > 1 and not any(w.mirrored for w in weights):
            yield Fault(
                severity(not parallel),
                evidence.feed(step).model or step.place,
                f"the strategy has {evidence.replicas} replicas, but this trains on one device",
                f"one device got all {step.lanes[0].rows} rows, and none of the weights is "
                "mirrored",
                "Build and compile the model inside `with strategy.scope():`.",
                step.site,
            )
        elif all(len(s.lanes) > 1 and not s.lanes[-1].rows for s in steps):
            yield Fault(
                "error",
                step.launch or step.place,
                "some replicas get no rows",
                f"the replicas got {', '.join(str(lane.rows) for lane in step.lanes)} rows",
                "The batch size is the global one. Make it a multiple of the number of replicas.",
                step.site,
            )
        elif step.stacked > 1 and evidence.devices > 1:
            yield Fault(
                "warning",
                step.launch,
                "all towers are placed on one device",
                f"{step.stacked} towers ran on the same device",
                "Build tower i inside `with tf.device(f'/gpu:{i}'):`.",
                step.site,
            )
