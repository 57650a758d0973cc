"""One persistent tape gives the gradients of two losses."""

import keras
import tensorflow as tf
from common import X, network

encoder, decoder, optimizer = network(6), network(6), keras.optimizers.AdamW(0.01)
weights = encoder.trainable_weights + decoder.trainable_weights
for _ in range(8):
    with tf.GradientTape(persistent=True) as tape:
        code = encoder(X)
        error = tf.reduce_mean((decoder(code) - X) ** 2)
        size = error + tf.reduce_mean(code**2)
    gradients = tape.gradient(size, encoder.trainable_weights)
    optimizer.apply(gradients + tape.gradient(error, decoder.trainable_weights), weights)
result = weights
