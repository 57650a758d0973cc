"""Placeholders, reference variables and Adam. A weight is fetched between the steps."""

import tensorflow as tf
from common import X, Y
from older import cross_entropy, started, v1, values

x, y = v1.placeholder(tf.float64, [None, 6]), v1.placeholder(tf.int64, [None])
weights = v1.Variable(v1.random_normal([6, 3], dtype=tf.float64))
logits = tf.matmul(x, weights) + v1.Variable(tf.zeros(3, tf.float64))
loss = cross_entropy(y, logits)
step, seen = v1.train.AdamOptimizer(0.05).minimize(loss), []
with started() as session:
    for rows in (slice(9), slice(9, 23)) * 3:
        seen += session.run([loss, step], {x: X[rows], y: Y[rows]})[0], session.run(weights)
    result = [seen, values(session)]
