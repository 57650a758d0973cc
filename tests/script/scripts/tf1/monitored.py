"""A finalized graph with summaries, an assertion, and a branch that depends on the loss."""

import tensorflow as tf
from common import X, Y
from older import cross_entropy, v1

x = v1.placeholder(tf.float64, [None, 6])
logits = v1.layers.dense(v1.layers.dense(x, 5, tf.tanh), 3)
with tf.control_dependencies([v1.assert_less(logits, tf.constant(50, tf.float64))]):
    loss = cross_entropy(Y, tf.identity(logits))
loss = tf.cond(loss > 1, lambda: loss * 2, lambda: loss)
summary, (_, accuracy) = (
    v1.summary.scalar("loss", loss),
    v1.metrics.accuracy(Y, tf.argmax(logits, 1)),
)
step = v1.train.GradientDescentOptimizer(0.2).minimize(loss, v1.train.get_or_create_global_step())
with v1.train.MonitoredTrainingSession(hooks=[v1.train.StopAtStepHook(6)]) as session:
    result = []
    while not session.should_stop():
        _, text, share = session.run([step, summary, accuracy], {x: X})
        result += v1.Summary.FromString(text).value[0].simple_value, share
