"""A GAN that trains its two models in turn, on NumPy's noise."""

import keras
import numpy as np
import tensorflow as tf
from common import X, descend, network

generator, critic = network(6), network(1)
optimizers = [keras.optimizers.RMSprop(0.01) for _ in range(2)]
for _ in range(8):
    noise = np.random.normal(size=(23, 6))
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.nn.softplus(critic(generator(noise))) + tf.nn.softplus(-critic(X)))
    descend(optimizers[0], tape, loss, critic)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.nn.softplus(-critic(generator(noise))))
    descend(optimizers[1], tape, loss, generator)
result = [generator.weights, critic.weights]
