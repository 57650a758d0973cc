"""The loss, the weights or a score become NaN or infinite.

The step in which it happens is repeated op by op, to name the first op that turns finite inputs
into such a value. If that is in the backward pass, the line is that of the forward op, such as a
square root at zero. A short last batch can leave a replica with no rows, and their mean is NaN.
That is looked for in metrics and outputs too, also in evaluation.

Limits: only the steps that are run are seen. A gradient overflow that a dynamic loss scale skips is
normal, and is not reported.
"""

from collections.abc import Iterator

from samestep.check.evidence import Evidence
from samestep.check.rules import Fault, severity

EXAMPLE = """
  model = network()
- model.compile("sgd", lambda y, out: tf.sqrt(tf.nn.relu(out - y) * y))
+ model.compile("sgd", lambda y, out: tf.sqrt(tf.nn.relu(out - y) * y + 1e-7))
  model.fit(x, y)
"""
CURED_BY_RUN = "if the cause is a mean over a replica that has no rows"
EXPLAINS = ("not-updated", "fp16-underflow")
_FIXES = {
    "Sqrt": "Add a small constant under the root: its slope at 0 is infinite.",
    "Log": "Use a loss that takes logits, or keep the argument above 0.",
    "Exp": "Bound the argument, or use `softplus`, `softmax` or `logsumexp`.",
    "RealDiv": "Keep the divisor away from 0, or use `tf.math.divide_no_nan`.",
    "Mean": "A mean of no rows is NaN. Divide a sum by the global batch size instead.",
    "SparseSoftmaxCrossEntropyWithLogits": "Keep the labels below the number of classes.",
}


def check(evidence: Evidence) -> Iterator[Fault]:
    yield from _in_training(evidence)
    for mean in evidence.empty_means:
        yield Fault(
            severity(mean.combined),
            mean.place,
            "a replica with no rows to average reports NaN",
            f"in batch {mean.call + 1}, replica {mean.replica} had no rows"
            f"{' left after a mask' * mean.masked}, and its {mean.op} gave NaN or infinity",
            "Give a metric the value of each row, or add up sums and counts and divide at the end.",
            mean.site,
            cured=not mean.masked,
        )


def _in_training(evidence: Evidence) -> Iterator[Fault]:
    found = evidence.non_finite
    if not found:
        return
    first = next((each for each in found if each.weights), found[0])
    when = f"in step {first.call + 1}"
    if first.in_data:
        cause, fix = "the input itself holds NaN or infinity", "Drop or fill in those values."
    else:
        cause = (
            f"{'the gradient of ' * first.backward}{first.op} gave NaN or infinity from finite "
            "values"
        )
        fix = _FIXES.get(
            first.op, "Scale the inputs, lower the learning rate, or clip the gradients."
        )
        if first.dtype == "float16":
            fix = "float16 ends at 65504 and 6e-8: compute this in float32. " + fix
    call = next((step.place for step in evidence.training if step.role), None)
    message = f"the {'weights become' if first.weights else 'loss becomes'} NaN or infinite"
    yield Fault(
        "error",
        first.place,
        message,
        f"{when}, {cause}",
        fix,
        cured=first.empty_replica,
        seen_at=call,
    )
