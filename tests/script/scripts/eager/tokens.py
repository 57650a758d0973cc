"""An embedding, and a recurrent cell in a Python loop that feeds it the true tokens."""

import keras
import numpy as np
import tensorflow as tf
from common import LOGITS
from keras import layers

tokens = np.random.randint(0, 10, (23, 4))
embedding, cell, head = layers.Embedding(10, 5), layers.GRUCell(4), layers.Dense(10)
optimizer = keras.optimizers.Adam(0.02)
for _ in range(8):
    with tf.GradientTape() as tape:
        loss, state = 0, [tf.zeros([23, 4], tf.float64)]
        for time in range(3):
            output, state = cell(embedding(tokens[:, time]), state)
            loss += LOGITS(tokens[:, time + 1], head(output))
    weights = embedding.weights + cell.trainable_weights + head.weights
    optimizer.apply(tape.gradient(loss, weights), weights)
result = weights
