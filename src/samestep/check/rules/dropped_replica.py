"""Evaluation or prediction keeps one replica's results and drops the others.

`strategy.run` returns a part for each replica. `result.values[0]` and
`strategy.experimental_local_results(result)[0]` are the whole batch on one device, and only a part
of it on several.

Limits: a part may be taken only to be shown. So it is an error only if that happens batch after
batch, in a pass that updates no metric and reduces nothing. It is not reported in a training step,
or if only some batches are treated so. Parts that are unpacked and then ignored are not seen.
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
    for step in evidence.steps:
        if not step.training and len(step.lanes) > 1 and all(lane.rows for lane in step.lanes):
            passes.setdefault(step.site, []).append(step)
    for site, steps in passes.items():
        first, last = steps[0], steps[:2][-1]
        in_a_row = first.lanes != last.lanes and not any(
            first.time < step.time < last.time for step in evidence.training
        )
        for pick in first.picks:
            if all(pick in step.picks for step in steps):
                rows = [lane.rows for lane in first.lanes]
                yield Fault(
                    severity(pick.alone and in_a_row),
                    pick.place,
                    "only one replica's results are kept",
                    f"replica {pick.replica} had {rows[pick.replica]} of the batch's {sum(rows)} "
                    "rows, and the results for the others were never used",
                    "Join the parts with `strategy.gather(result, axis=0)`, or combine numbers "
                    "with `strategy.reduce`.",
                    site,
                )
