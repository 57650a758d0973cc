"""An output layer on the tokens that a mask picks, with targets that are sampled."""

import numpy as np
import tensorflow as tf
from common import IMAGES

body, head = (tf.Variable(np.sin(np.arange(8.0 * n)).reshape(8, n)) for n in (8, 5))


@tf.function(input_signature=[tf.TensorSpec([None, 4, 8], tf.float64)])
def step(x):
    with tf.GradientTape() as tape:
        logits = tf.boolean_mask(tf.tanh(x @ body), x[..., 0] > 0) @ head
        targets = tf.random.categorical(logits, 1)[:, 0]
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(targets, logits))
    for weight, gradient in zip((body, head), tape.gradient(loss, (body, head)), strict=True):
        weight.assign_sub(0.1 * gradient)
    return loss


rows = IMAGES.reshape(23, 4, 8)
result = [step(rows[:12]), step(rows[12:]), body, head]
