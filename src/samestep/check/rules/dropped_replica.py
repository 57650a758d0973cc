"""Evaluation or prediction keeps one replica's results and drops the others.

`strategy.run` returns a part for each replica. `result.values[0]` and
`strategy.experimental_local_results(result)[0]` are the whole batch on one device, and only a part
of it on several. The same goes for a batch from a distributed dataset.

Limits: a part may be taken only to be shown. So it is an error only if that happens batch after
batch, in a pass that updates no metric and reduces nothing. It is not reported in a training step,
in a pass that runs once, or if only some batches are treated so. Parts that are unpacked and then
ignored are not seen.
"""

from collections.abc import Iterator

from samestep.check.evidence import Evidence, Step
from samestep.check.rules import Fault, severity

EXAMPLE = """
  strategy = tf.distribute.MirroredStrategy()
  with strategy.scope():
      model = network()
      model.compile("sgd", "mse")
  model.fit(x, y)
  predict = tf.function(lambda x: strategy.run(model, (x,)))
  for inputs, _ in strategy.experimental_distribute_dataset(data.batch(32)):
-     print(predict(inputs).values[0].numpy())
+     print(strategy.gather(predict(inputs), axis=0).numpy())
"""
CURED_BY_RUN = True
EXPLAINS = ("metric-reduce",)


def check(evidence: Evidence) -> Iterator[Fault]:
    passes: dict[int, list[Step]] = {}
    for step in evidence.evaluation:
        if all(lane.rows for lane in step.lanes):
            passes.setdefault(step.site, []).append(step)
    for site, (first, *later) in passes.items():
        for pick in first.picks:
            if later and all(pick in step.picks for step in later):
                trained = any(first.time < step.time < later[0].time for step in evidence.training)
                yield Fault(
                    severity(pick.alone and first.lanes != later[0].lanes and not trained),
                    pick.place,
                    "only one replica's part of each batch is kept",
                    f"in {len(later) + 1} of {len(later) + 1} traced batches, the script took part "
                    f"{pick.replica} of {pick.replicas} and never used the rest",
                    "Give the whole batch to `strategy.run`. Join its results with "
                    "`strategy.gather(result, axis=0)`, or combine numbers with `strategy.reduce`.",
                    site,
                )
