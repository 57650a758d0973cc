"""An update is left out if a scaled gradient is not finite."""

import numpy as np
import tensorflow as tf
from common import X
from older import started, v1, values

x = v1.placeholder(tf.float64, [None, 6])
loss = tf.reduce_mean(v1.layers.dense(v1.layers.dense(x, 5), 3) ** 2)
scale, weights = v1.Variable(8, trainable=False, dtype=tf.float64), v1.trainable_variables()
gradients = [gradient / scale for gradient in tf.gradients(loss * scale, weights)]
optimizer = v1.train.AdamOptimizer(0.05)
step = tf.cond(
    tf.math.is_finite(tf.linalg.global_norm(gradients)),
    lambda: optimizer.apply_gradients(zip(gradients, weights, strict=True)),
    lambda: tf.group(scale.assign(scale / 2)),
)
with started() as session:
    for factor in (1, 1, np.inf, 1, 1, 1):
        session.run(step, {x: X * factor})
    result = values(session)
