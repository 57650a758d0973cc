"""tf_keras's layers, whose dropout draws from `tf.random`, and its legacy optimizer."""

import tensorflow as tf
from common import IMAGES, X, descend
from older import keras2

model = keras2.Sequential([keras2.layers.Conv2D(3, 2), keras2.layers.BatchNormalization()])
for layer in (keras2.layers.Flatten(), keras2.layers.Dropout(0.2), keras2.layers.Dense(3)):
    model.add(layer)
optimizer = keras2.optimizers.legacy.Adam(0.01, epsilon=1e-3)
for _ in range(8):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(model(IMAGES, training=True) - X[:, :3]))
    descend(optimizer, tape, loss, model)
result = model.weights
