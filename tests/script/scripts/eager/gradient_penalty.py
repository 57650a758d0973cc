"""A tape inside a tape."""

import keras
import numpy as np
import tensorflow as tf
from common import X, descend, network

critic, optimizer = network(1), keras.optimizers.Adam(0.01)
for _ in range(8):
    mixed = tf.constant(X + np.random.normal(size=X.shape))
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            inner.watch(mixed)
            scores = critic(mixed)
        norms = tf.norm(inner.gradient(scores, mixed), axis=1)
        loss = tf.reduce_mean(critic(X) ** 2) + tf.reduce_mean((norms - 1) ** 2)
    descend(optimizer, outer, loss, critic)
result = critic.weights
