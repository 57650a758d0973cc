"""A loss whose rows mix, with a temperature that is learnt."""

import keras
import tensorflow as tf
from common import LOGITS, X, network

model, optimizer = network(4), keras.optimizers.Adam(0.02)
temperature = keras.Variable(1.0, dtype="float64")
weights = [temperature, *model.trainable_weights]
for _ in range(8):
    with tf.GradientTape() as tape:
        left, right = (tf.math.l2_normalize(model(x), 1) for x in (X, X + 0.3))
        loss = LOGITS(tf.range(23), tf.matmul(left, right, transpose_b=True) / temperature)
    optimizer.apply(tape.gradient(loss, weights), weights)
result = weights
