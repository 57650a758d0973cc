"""A batch is split unevenly, and each replica averages over its own part.

Rows on the replica with fewer of them count for more. It happens to the last batch of an epoch in
`fit`. If the very first batch is uneven, Keras 3's `fit` fails with an error about `AddN`. A score
that averages the replicas' own means is off in the same way.

Limits: a warning unless it stops the script.
"""

from collections.abc import Iterator

from samestep.check.evidence import Evidence, at_argument
from samestep.check.rules import Fault

EXAMPLE = """
  with tf.distribute.MirroredStrategy().scope():
      model = network()
      model.compile("sgd", "mse")
- model.fit(data.take(99).batch(32))
+ model.fit(data.take(99).batch(32, drop_remainder=True))
"""
CURED_BY_RUN = True
_FIX = "Batch with `drop_remainder=True`, and by a multiple of the number of replicas."


def check(evidence: Evidence) -> Iterator[Fault]:
    crash = evidence.crash
    at_start = evidence.replicas > 1 and not evidence.training
    if crash and at_start and "AddN" in crash.message and "same size and shape" in crash.message:
        measured = "Keras 3 adds the replicas' first batches to find their shape, and they differ"
        message = "the first batch does not split evenly among the replicas"
        batching = next((f.batching for f in evidence.feeds if f.call == crash.place), None)
        place = batching or at_argument(crash.place, "batch_size")
        yield Fault("error", place, message, measured, _FIX, fatal=True, seen_at=crash.place)
    by_own_rows = {s.site for s in evidence.training for d in s.descents if d.counts_own_rows}
    for stream in evidence.streams:
        if stream.uneven and stream.site in by_own_rows:
            yield Fault(
                "warning",
                evidence.feed(stream).batching or at_argument(stream.place, "batch_size"),
                "rows of an unevenly split batch get unequal weights",
                f"a batch was split into {' and '.join(map(str, stream.uneven))} rows, and each "
                "replica divides by its own number",
                _FIX,
                stream.site,
            )
    # What also changes in an even batch is `split-dependent`.
    judged = by_own_rows | {t.site for t in evidence.trades if t.differences and not t.uneven}
    for trade in evidence.trades:
        for difference in trade.differences if trade.site not in judged else ():
            cause = difference.cause
            if cause.kind == "mean" and not cause.stock:
                yield Fault(
                    "warning",
                    cause.place,
                    "rows of an unevenly split batch get unequal weights in a score",
                    f"a batch was split into {' and '.join(map(str, trade.rows))} rows, and its "
                    f"score moved by {difference.change:.1%} when the replicas traded rows",
                    "Give a metric the value of each row, or add up sums and counts and divide at "
                    "the end.",
                    trade.site,
                )
