"""Callbacks change the learning rate and the weights, under a strategy's scope."""

import tensorflow as tf
from common import X
from older import dense2, keras2

with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
    model = dense2(3)
    model.compile(keras2.optimizers.SGD(0.1, clipnorm=0.5), "mse")
callbacks = [
    keras2.callbacks.LearningRateScheduler(lambda epoch: 0.5 ** (epoch + 1)),
    keras2.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: model.set_weights([x * 0.9 for x in model.get_weights()])
    ),
]
model.fit(X, X[:, :3], 9, 3, verbose=0, shuffle=False, callbacks=callbacks)
result = model.get_weights()
