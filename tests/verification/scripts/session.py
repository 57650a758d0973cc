"""TensorFlow 1 code with no seed, and a hook that adds to what is fetched, as an Estimator's do."""

import numpy as np
import tensorflow.compat.v1 as tf

tf.disable_v2_behavior()
x = tf.placeholder(tf.float32, [None, 4])
loss = tf.reduce_mean(tf.tanh(x @ tf.get_variable("kernel", [4, 3])) ** 2)
train = tf.train.AdamOptimizer().minimize(loss)
with tf.train.MonitoredSession(hooks=[tf.train.NanTensorHook(loss)]) as session:
    for _ in range(9):
        session.run([train, loss], {x: np.random.rand(8, 4)})
