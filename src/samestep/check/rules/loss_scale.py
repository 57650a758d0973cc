"""The gradient depends on the number of devices.

Replicas' gradients are summed, so each must divide its loss by the *global* number of rows or
tokens, and add only its share of a weight penalty. `reduce_mean` makes the gradient N times too
large, and dividing a Keras 3 loss by N again makes it N times too small. Dividing by a replica's
own token count gives short sentences more weight than long ones.

The step is recomputed on one device and on N, from the same weights and on repeats of the same
rows, and the gradients that reach the optimizer are compared, as a whole and for each weight. A
replica's own count shows when the replicas trade rows, as under `split-dependent`.

Limits: a loss that is a plain sum, with no division at all, is taken as meant. Where a script fixes
its own list of devices, only a sum of per-device means is found.
"""

import math
from collections.abc import Iterator

from samestep.check.evidence import Descent, Evidence, Step, Trade, WeightGradient
from samestep.check.rules import Fault, severity
from samestep.check.rules._thresholds import CLOSE, FLOAT32_ROUNDING, HALF_ROUNDING

EXAMPLE = """
  strategy = tf.distribute.MirroredStrategy()
  with strategy.scope():
      model, optimizer = network(), keras.optimizers.Adam()

  @tf.function
  def step(x, y):
      with tf.GradientTape() as tape:
          errors = keras.losses.huber(y, model(x))
-         loss = tf.reduce_mean(errors)
+         loss = tf.nn.compute_average_loss(errors, global_batch_size=32)
      optimizer.apply(tape.gradient(loss, model.weights), model.weights)

  for batch in strategy.experimental_distribute_dataset(data.batch(32)):
      strategy.run(step, batch)
"""
CURED_BY_RUN = True


def check(evidence: Evidence) -> Iterator[Fault]:
    for steps in evidence.by_site():
        step = next((step for step in steps if step.updated and step.descents), None)
        if step is not None and len(step.lanes) > 1:
            yield from _scale(evidence, step)
    for trade in evidence.trades:
        yield from _counts(trade)


def _scale(evidence: Evidence, step: Step) -> Iterator[Fault]:
    lanes = len(step.lanes)
    descent = max(step.descents, key=lambda descent: descent.lane_means)
    many, one = evidence.comparison(step.site)
    summed = "the gradients are summed, and each is of a mean over one device's own rows"
    if not (many and one and one.ratio and one.error is not None) or evidence.named_devices:
        if descent.lane_means and not (
            one and one.error is not None and one.error < FLOAT32_ROUNDING
        ):
            yield _too_large(step, descent, lanes, summed)
        return
    rounding = HALF_ROUNDING if any(d.half for d in step.descents) else FLOAT32_ROUNDING
    # A gradient that should be 0, as a bias's before batch norm, is all rounding. So a weight is
    # judged only if its difference is beyond rounding when measured against the whole, too.
    off = [
        w
        for w in one.by_weight
        if w.error > CLOSE + rounding and w.error * w.share > rounding**2 and w.share > rounding**2
    ]
    if one.error < rounding and not off:
        return
    if math.isclose(one.ratio, many.rows / one.rows, rel_tol=CLOSE) and not descent.averaged:
        return
    measured = (
        f"on the same rows, the gradient on {lanes} devices is {one.ratio:.3f} times that on one"
    )
    if math.isclose(one.ratio, lanes, rel_tol=CLOSE) and len(off) >= sum(
        w.share > rounding for w in one.by_weight
    ):
        yield _too_large(step, descent, lanes, measured)
    elif math.isclose(one.ratio, 1 / lanes, rel_tol=CLOSE):
        yield Fault(
            "error",
            descent.place,
            f"the gradient is {lanes} times too small",
            measured,
            "Divide by the number of replicas once. `compute_average_loss` and Keras 3's loss "
            "objects already do, and the optimizer sums what the replicas give it.",
            step.site,
        )
    elif any(
        descent.lost > FLOAT32_ROUNDING for descent in step.descents
    ):  # float16 is why they differ
        return
    elif whole := [w for w in off if _is_multiple(w, lanes)]:
        yield _some_weights(evidence, step, whole)
    elif one.error >= rounding:
        penalty = bool(step.penalised)
        yield Fault(
            severity(penalty or one.error > CLOSE),
            descent.place,
            "part of the loss counts more or less on several devices than on one",
            f"{measured}, and differs from it by {one.error:.1%}",
            "Pass weight penalties through `tf.nn.scale_regularization_loss`, and every term that "
            "has a value for each row through `tf.nn.compute_average_loss`.",
            step.site,
        )


def _is_multiple(weight: WeightGradient, lanes: int) -> bool:
    """Whether the gradient points the same way, and is N times too long or too short."""
    same_way = weight.error < abs(weight.ratio - 1) * (1 + CLOSE)
    return same_way and any(
        math.isclose(weight.ratio, n, rel_tol=CLOSE) for n in (lanes, 1 / lanes)
    )


def _some_weights(evidence: Evidence, step: Step, off: list[WeightGradient]) -> Fault:
    first = off[0]
    descent = next((d for d in step.descents if first.weight in d.weights), step.descents[0])
    return Fault(
        "error",
        descent.merge
        if descent.merged_twice
        else descent.mean_place
        if descent.lane_means
        else descent.place,
        f"the gradients of some weights are too {'large' if first.ratio > 1 else 'small'}",
        f"on the same rows, the gradient of {evidence.names(w.weight for w in off)} on "
        f"{len(step.lanes)} devices is {first.ratio:.3f} times that on one",
        "Divide every term of the loss by the global batch size, and let the optimizer alone sum "
        "the replicas' gradients.",
        step.site,
    )


def _too_large(step: Step, descent: Descent, lanes: int, measured: str) -> Fault:
    if step.launch and descent.merged_twice and not descent.lane_means:
        place = descent.merge
        fix = "The optimizer sums the replicas' gradients itself. Do not sum them before as well."
    elif step.launch:
        place = descent.mean_place or descent.place
        fix = (
            "Use `tf.nn.compute_average_loss(per_example_loss)`, which divides by the global batch."
        )
    else:
        place = descent.merge or descent.place
        fix = "Average the towers' gradients or losses instead of adding them."
    return Fault(
        "error", place, f"the gradient is {lanes} times too large", measured, fix, step.site
    )


def _counts(trade: Trade) -> Iterator[Fault]:
    for difference in trade.differences:
        if difference.trains and (cause := difference.cause).counts:
            counts = " and ".join(f"{count:g}" for count in cause.counts)
            yield Fault(
                severity(not cause.stock),
                cause.place,
                "each replica divides its loss by its own count",
                f"in one step the replicas divided by {counts}, and the {difference.result} moved "
                f"by {difference.change:.1%} when they traded rows",
                "Divide by the count of the whole batch: "
                '`tf.distribute.get_replica_context().all_reduce("SUM", count)`. In `fit`, that '
                "takes a `train_step` or `compute_loss` of your own.",
                trade.site,
            )
