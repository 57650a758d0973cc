"""Two optimizers share a graph, and the noise is drawn in it."""

import tensorflow as tf
from common import X
from older import started, v1, values


def critic(x):
    with v1.variable_scope("critic", reuse=v1.AUTO_REUSE):
        return v1.layers.dense(v1.layers.dense(x, 5, tf.tanh, name="a"), 1, name="b")


real = v1.placeholder(tf.float64, [None, 6])
fake = v1.layers.dense(tf.random.normal(tf.shape(real), dtype=tf.float64), 6, name="generator")
losses = {
    "critic": tf.reduce_mean(tf.nn.softplus(critic(fake)) + tf.nn.softplus(-critic(real))),
    "generator": tf.reduce_mean(tf.nn.softplus(-critic(fake))),
}
steps = [
    v1.train.AdamOptimizer(0.02).minimize(loss, var_list=v1.trainable_variables(name))
    for name, loss in losses.items()
]
with started() as session:
    for step in steps * 4:
        session.run(step, {real: X})
    result = [fake.eval({real: X}), values(session)]
