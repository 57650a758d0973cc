"""A `train_step` of the model's own."""

import tensorflow as tf
from common import X, descend
from older import keras2


class Denoiser(keras2.Sequential):
    def train_step(self, x):
        with tf.GradientTape() as tape:
            noisy = x + tf.random.normal(tf.shape(x), dtype=x.dtype)
            loss = tf.reduce_mean(tf.square(self(noisy) - x))
        descend(self.optimizer, tape, loss, self)
        return {"loss": loss}


model = Denoiser([keras2.layers.Dense(4, "tanh"), keras2.layers.Dense(6)])
model.compile("adam")
result = [model.fit(X, batch_size=9, epochs=2, verbose=0, shuffle=False).history, model.weights]
