"""Towers for GPUs that this machine lacks, whose gradients are averaged by hand."""

import tensorflow as tf
from common import X, Y
from older import cross_entropy, started, v1, values

x, y = v1.placeholder(tf.float64, [None, 6]), v1.placeholder(tf.int64, [None])
optimizer, towers = v1.train.GradientDescentOptimizer(0.3), []
for number, (own, labels) in enumerate(zip(tf.split(x, 2), tf.split(y, 2), strict=True)):
    with tf.device(f"/gpu:{number}"), v1.variable_scope("model", reuse=number > 0):
        towers.append(
            optimizer.compute_gradients(cross_entropy(labels, v1.layers.dense(own, 3, name="a")))
        )
step = optimizer.apply_gradients(((a + b) / 2, v) for (a, v), (b, _) in zip(*towers, strict=True))
with started() as session:
    for _ in range(5):
        session.run(step, {x: X[:18], y: Y[:18]})
    result = values(session)
