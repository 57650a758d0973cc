"""The gradient of the inputs makes the next batch, and the logits are kept until the end."""

import keras
import tensorflow as tf
from common import LOGITS, X, Y, classifier, descend

model, optimizer, kept = classifier(), keras.optimizers.Adagrad(0.1), []
for _ in range(8):
    x = tf.constant(X)
    with tf.GradientTape() as tape:
        tape.watch(x)
        loss = LOGITS(Y, model(x))
    x += 0.1 * tf.sign(tape.gradient(loss, x))
    with tf.GradientTape() as tape:
        kept.append(model(x))
        loss = LOGITS(Y, kept[-1])
    descend(optimizer, tape, loss, model)
result = [model.weights, tf.concat(kept, 0), tf.function(lambda x: kept[-1] * x)(kept[-2])]
