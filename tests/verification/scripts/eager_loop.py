"""No seed, a layer that is built in its first step, and a file that it writes."""

from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

Path(__file__).with_name("written.txt").write_text("by the script")
model = keras.Sequential([keras.layers.Dense(16, "relu"), keras.layers.Dense(1)])
optimizer = keras.optimizers.Adam()
while True:
    x = np.random.default_rng().normal(size=(9, 4)).astype("float32")
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x) - tf.random.normal([9, 1])) ** 2)
    optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
