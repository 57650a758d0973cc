"""A functional model with two outputs, a regularizer and `add_loss`."""

import tensorflow as tf
from common import WEIGHTS, X
from older import keras2

x = keras2.Input((6,))
code = keras2.layers.Dense(4, "tanh", kernel_regularizer="l2")(x)
model = keras2.Model(x, [keras2.layers.Dense(6)(code), keras2.layers.Dense(1)(code)])
model.add_loss(tf.reduce_mean(tf.math.reduce_std(code, 0)))
model.compile("adam", ["mse", "mae"], loss_weights=[1, 0.5])
result = [model.fit(X, [X, WEIGHTS], 9, 2, verbose=0, shuffle=False).history, model.weights]
