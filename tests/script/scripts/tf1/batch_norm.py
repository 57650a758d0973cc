"""`is_training` is fed, and the optimizer waits for the update operations."""

import tensorflow as tf
from common import IMAGES, Y
from older import cross_entropy, started, v1, values

x, training = v1.placeholder(tf.float64, [None, 4, 4, 2]), v1.placeholder_with_default(False, [])
hidden = v1.layers.batch_normalization(v1.layers.conv2d(x, 3, 2), training=training, fused=False)
hidden = v1.layers.dropout(v1.layers.flatten(tf.nn.relu(hidden)), 0.2, training=training)
loss = cross_entropy(Y, v1.layers.dense(hidden, 3))
with tf.control_dependencies(v1.get_collection(v1.GraphKeys.UPDATE_OPS)):
    step = v1.train.GradientDescentOptimizer(0.1).minimize(loss)
with started() as session:
    seen = [session.run([step, loss], {x: IMAGES, training: True})[1] for _ in range(4)]
    result = [seen, [loss.eval({x: IMAGES}) for _ in range(4)], values(session)]
