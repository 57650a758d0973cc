"""Plain variables, updates written by hand, and a learning rate that Python changes."""

import numpy as np
import tensorflow as tf
from common import X, Y

first = tf.Variable(np.random.normal(size=(6, 4)))
second = tf.Variable(np.random.normal(size=(4, 3)))
losses = []
for step in range(10):
    with tf.GradientTape() as tape:
        logits = tf.matmul(tf.tanh(tf.matmul(X, first)), second)
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(Y, logits))
        loss += tf.reduce_sum(tf.multiply(2, second) ** 2) / 100
    for weight, gradient in zip((first, second), tape.gradient(loss, [first, second]), strict=True):
        weight.assign_sub(0.5 / (1 + step) * gradient)
    losses.append(loss)
result = [first, second, tf.stack(losses)]
