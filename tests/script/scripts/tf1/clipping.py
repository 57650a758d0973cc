"""Gradients are clipped, and a moving average follows the update."""

import tensorflow as tf
from common import X, Y
from older import cross_entropy, started, v1, values

x = v1.placeholder(tf.float64, [23, 6])
loss = cross_entropy(Y, v1.layers.dense(v1.layers.dense(x, 5, tf.nn.relu), 3))
weights = v1.trainable_variables()
loss += tf.add_n([tf.nn.l2_loss(weight) for weight in weights]) / 100
clipped, norm = tf.clip_by_global_norm(tf.gradients(loss, weights), 0.3)
update = v1.train.AdamOptimizer(0.05).apply_gradients(zip(clipped, weights, strict=True))
with tf.control_dependencies([update]):
    step = tf.train.ExponentialMovingAverage(0.9).apply(weights)
with started() as session:
    result = [[session.run([step, norm], {x: X})[1] for _ in range(5)], values(session)]
