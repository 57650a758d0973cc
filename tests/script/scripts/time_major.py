"""A recurrent loop over [time, batch, features], with labels that have the batch first."""

import numpy as np
import tensorflow as tf
from common import IMAGES, Y

inner, head = (tf.Variable(np.sin(np.arange(8.0 * n)).reshape(8, n) / 3) for n in (8, 3))


@tf.function
def step(x, labels):
    with tf.GradientTape() as tape:
        logits = tf.scan(lambda state, now: tf.tanh(state @ inner + now), x)[-1] @ head
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
    for weight, gradient in zip((inner, head), tape.gradient(loss, (inner, head)), strict=True):
        weight.assign_sub(0.1 * gradient)
    return loss


sequences = IMAGES.reshape(23, 4, 8).transpose(1, 0, 2)
result = [step(sequences[:, :12], Y[:12]), step(sequences[:, 12:], Y[12:]), inner, head]
