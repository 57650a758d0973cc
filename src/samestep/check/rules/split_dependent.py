"""A result depends on which replica gets which rows.

On one device, an op that looks across rows sees the whole batch. On several, it sees one replica's
part. A contrastive loss then has fewer negatives, and a Dice score, a correlation or a mean that is
subtracted is that of a part. After `all_gather`, labels that count from 0 point at the first
replica's rows.

The step is run again from the same weights on the same global batch, after the replicas have traded
half of their rows. Gradients, metrics and outputs must stay the same. One that does not is followed
back to the first op that changed. Noise and batch norm's statistics are held fixed.

Limits: it is an error if the loss pairs rows, or picks gathered rows by position. Anything else may
be meant, and is a warning, as is all of it if each replica has an input pipeline of its own. A step
that depends on the order of a replica's rows, as mixup does, is not compared. With batch norm, the
loss is compared and its gradients are not. A reported number must move by 1%.
"""

from collections.abc import Iterator

from samestep.check.evidence import Difference, Evidence, Trade
from samestep.check.rules import Fault, severity
from samestep.check.rules._thresholds import CLOSE

EXAMPLE = """
  strategy = tf.distribute.MirroredStrategy()
  with strategy.scope():
      model, optimizer = network(), keras.optimizers.SGD()
  def step(x, y):
      with tf.GradientTape() as tape:
          queries, keys = model(x), model(tf.tanh(x))
-         negatives = keys
+         negatives = tf.distribute.get_replica_context().all_gather(keys, axis=0)
          scores = tf.matmul(queries, negatives, transpose_b=True)
          errors = tf.reduce_logsumexp(scores, 1) - tf.reduce_sum(queries * keys, 1)
          loss = tf.nn.compute_average_loss(errors, global_batch_size=32)
      optimizer.apply(tape.gradient(loss, model.weights), model.weights)
  run = tf.function(lambda batch: strategy.run(step, batch))
  for batch in strategy.experimental_distribute_dataset(data.batch(32)):
      run(batch)
"""
CURED_BY_RUN = True
EXPLAINS = ("loss-scale",)

# A score is read to two or three digits, so a smaller change of one is not worth a warning.
_REPORTED_CHANGE = 0.01
_CONTEXT = "`tf.distribute.get_replica_context()`"
_PAIRS = (
    "each row is compared only with the rows on its own replica",
    f"Gather the other side first, with `all_gather(values, axis=0)` on {_CONTEXT}. Add "
    "`replica_id_in_sync_group` times the replica's number of rows to labels that are positions.",
)
_POSITIONS = (
    "every replica picks the same positions out of the gathered rows",
    "A replica's own rows come after those of the replicas before it. Add "
    "`replica_id_in_sync_group` times the replica's number of rows to the positions.",
)
_OTHER = (
    "this is computed from one replica's rows, not from the whole batch",
    f'Add up the sums and counts that it uses with `all_reduce("SUM", value)` on {_CONTEXT}, or '
    "`all_gather` the rows. For a metric, keep the sums and divide at the end.",
)


def check(evidence: Evidence) -> Iterator[Fault]:
    own_pipelines = any(stage.per_worker for stage in evidence.stages)
    # Copies of a model that train apart differ at their first weight. That is `no-reduce`.
    apart = {
        step.site
        for step in evidence.training
        if any(0 < descent.contributors < len(step.lanes) for descent in step.descents)
    }
    found = [(t, each) for t in evidence.trades if t.site not in apart for each in t.differences]
    # Of the findings on one line, the first is shown.
    found.sort(key=lambda pair: (not pair[1].trains, pair[1].result == "loss", -pair[1].change))
    for trade, difference in found:
        cause = difference.cause
        if (difference.trains and cause.counts) or (trade.uneven and cause.kind == "mean"):
            continue  # `loss-scale` and `uneven-batch` say more
        if not difference.trains and (cause.stock or difference.change < _REPORTED_CHANGE):
            continue
        message, fix = {"pairs": _PAIRS, "positions": _POSITIONS}.get(cause.kind, _OTHER)
        large = difference.change > CLOSE or "gradient" not in trade.results
        certain = difference.trains and large and cause.kind in ("pairs", "positions")
        yield Fault(
            severity(certain and not own_pipelines),
            cause.place,
            message,
            _measured(evidence, trade, difference),
            fix,
            trade.site,
            seen_at=cause.seen_at,
        )


def _measured(evidence: Evidence, trade: Trade, difference: Difference) -> str:
    before, after = difference.totals
    values = "" if before is None else f" from {before:.6g} to {after:.6g}"
    if difference.result == "gradient":
        moved = f"the gradient moved by {difference.change:.1%}"
        moved += f", and the loss{values}" * bool(values)
    else:
        name = {"loss": "the loss", "output": "an output"}.get(difference.result)
        if difference.variable is not None:
            name = f"what the step puts in {evidence.names([difference.variable])}"
        moved = f"{name} moved{values or f' by {difference.change:.1%}'}"
    return (
        f"when the {len(trade.rows)} replicas traded rows of the same batch, {moved}; the first "
        f"value to change is this {difference.cause.op}, of shape {tuple(difference.cause.shape)}"
    )
