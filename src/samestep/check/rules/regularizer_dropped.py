"""A regularizer is declared but is not part of the loss.

Outside `fit`, nothing adds `model.losses` or TF1's `REGULARIZATION_LOSSES` for you. The same goes
for a term that a layer passes to `add_loss`.

Limits: any penalty on the weight counts, also one that is written by hand. A regularizer that
adds nothing, such as `"l1l2"` or `L2(0.0)`, is not reported.
"""

from collections.abc import Iterator

from samestep.check.evidence import Evidence
from samestep.check.rules import Fault

EXAMPLE = """
  model, optimizer = network(layers.Dense(4, kernel_regularizer="l2")), keras.optimizers.SGD()
  for inputs, labels in data.batch(64):
      with tf.GradientTape() as tape:
          loss = tf.reduce_mean((model(inputs) - labels) ** 2)
+         loss += tf.add_n(model.losses)
      optimizer.apply(tape.gradient(loss, model.weights), model.weights)
"""
CURED_BY_RUN = False
_FIX = (
    "Add `tf.add_n(model.losses)` to the loss under the tape, through "
    "`tf.nn.scale_regularization_loss` if there is a strategy. In TF1, add "
    "`tf.losses.get_regularization_loss()`. Give a layer its regularizer before it is built."
)


def check(evidence: Evidence) -> Iterator[Fault]:
    penalised = {index for step in evidence.training for index in step.penalised}
    for steps in evidence.by_site():
        step = next((step for step in steps if step.updated and step.descents), None)
        if step is None:
            continue
        declared = [i for i in step.updated if evidence.variables[i].regularizer and i in step.used]
        if dropped := [index for index in declared if index not in penalised]:
            measured = (
                f"{evidence.names(dropped)}: a regularizer is set, and the loss has no penalty"
            )
            message = "the weights' regularizers are left out of the loss"
            yield Fault("error", step.descents[0].place, message, measured, _FIX, step.site)
        elif step.dropped_losses:
            measured = (
                f"the term that line {step.dropped_losses[0].line} adds does not reach the loss"
            )
            message = "a layer's `add_loss` term is left out of the loss"
            yield Fault("error", step.descents[0].place, message, measured, _FIX, step.site)
