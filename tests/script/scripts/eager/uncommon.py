"""What cannot be put off, in the middle of a step: Python, a Jacobian, a solve, ragged rows."""

import keras
import numpy as np
import tensorflow as tf
from common import LOGITS, SENTENCES, X, Y, classifier, descend


@tf.custom_gradient
def clipped(x):
    return tf.identity(x), lambda dy: tf.clip_by_value(dy, -0.02, 0.02)


model, optimizer, seen = classifier(), keras.optimizers.SGD(0.1), []
for step in range(10):
    with tf.GradientTape(persistent=True) as tape:
        logits = clipped(tf.recompute_grad(lambda x: x * 2)(model(X)))
        logits += tf.numpy_function(np.sin, [tf.stop_gradient(logits)], tf.float64) / 9
        rows = tf.gather(logits[:, 0], tf.ragged.constant(SENTENCES))
        loss = LOGITS(Y, logits) + tf.reduce_mean(tf.reduce_max(rows, 1))
    if step == 6:
        seen.append(tape.jacobian(logits, model.weights[-1]))
    descend(optimizer, tape, loss, model)
    seen.append(tf.linalg.inv(logits[:3]))
result = [model.weights, seen]
