"""Errors that the script catches: a label out of range, and a number that is not finite."""

import keras
import tensorflow as tf
from common import X, Y, classifier, descend
from keras import layers

model, optimizer, caught = classifier(layers.BatchNormalization()), keras.optimizers.SGD(0.1), []
for step in range(16):
    try:
        with tf.GradientTape() as tape:
            logits = model(X, training=True)
            caught.append(0)
            loss = tf.nn.sparse_softmax_cross_entropy_with_logits(Y + (step == 5), logits)
            caught.append(1)
            loss = tf.reduce_mean(loss)
            if step == 9:
                tf.debugging.check_numerics(loss / 0, "loss")
        descend(optimizer, tape, loss, model)
    except tf.errors.InvalidArgumentError:
        caught.append(step)
result = [model.weights, caught]
