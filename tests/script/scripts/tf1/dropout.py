"""A dropout's stream of numbers is shared by training and evaluation."""

import tensorflow as tf
from common import X, Y
from older import cross_entropy, started, v1, values

x, rate = v1.placeholder(tf.float64, [None, 6]), v1.placeholder(tf.float64)
hidden = tf.nn.dropout(v1.layers.dense(x, 5, tf.tanh), rate)
loss = cross_entropy(Y, v1.layers.dense(hidden, 3))
step, seen = v1.train.MomentumOptimizer(0.1, 0.9).minimize(loss), []
with started() as session:
    for _ in range(5):
        step.run({x: X, rate: 0.4})
        seen.append(loss.eval({x: X, rate: 0.1}))
    result = [seen, values(session)]
