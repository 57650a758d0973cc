"""Entries picked by `gather_nd`, and a target network whose weights are set from time to time."""

import keras
import numpy as np
import tensorflow as tf
from common import WEIGHTS, X, Y, classifier, descend

model, target, optimizer = classifier(), classifier(), keras.optimizers.Adam(0.02)
for step in range(10):
    goals = WEIGHTS + 0.9 * np.max(target(X[::-1]), 1)
    with tf.GradientTape() as tape:
        values = tf.gather_nd(model(X), np.stack([np.arange(23), Y], 1))
        loss = tf.reduce_mean(tf.square(values - goals))
    descend(optimizer, tape, loss, model)
    if step % 3 == 2:
        target.set_weights(model.get_weights())
        model.layers[0].bias.assign(model.layers[0].bias / 2)
result = [model.weights, target.weights]
