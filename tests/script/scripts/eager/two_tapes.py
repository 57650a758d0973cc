"""Two tapes at once, and noise from `tf.random`."""

import keras
import tensorflow as tf
from common import X, descend, network
from keras import layers

generator, critic = network(6, layers.BatchNormalization()), network(1, layers.Dropout(0.3))
optimizers = [keras.optimizers.Adam(0.01, epsilon=1e-3) for _ in range(2)]
for _ in range(8):
    with tf.GradientTape() as first, tf.GradientTape() as second:
        fake = generator(tf.random.normal([23, 6], dtype=tf.float64), training=True)
        on_fake = critic(fake, training=True)
        fooled = tf.reduce_mean(tf.nn.softplus(-on_fake))
        caught = tf.reduce_mean(tf.nn.softplus(on_fake) + tf.nn.softplus(-critic(X, training=True)))
    gradients = first.gradient(fooled, generator.trainable_weights)
    descend(optimizers[1], second, caught, critic)
    optimizers[0].apply(gradients, generator.trainable_weights)
result = [generator.weights, critic.weights]
